"""Whole pytest runs on a machine with an accelerator."""

import json
import sys
import threading

import pytest
import torch

from fixtures.accelerator import ops
from pytest_natten._inputs.call import Call
from pytest_natten._inputs.recording import Recording

RECORDED = """
import torch
from fixtures.accelerator import ops

def test_ops():
    x = torch.randn(4, device="sim:1")
    with torch.sim.device(1):
        ops.faults_past_a_tile(x), ops.guarded(x)
"""
DECLARED = """
from fixtures.accelerator import ops
from pytest_natten import OpSpec, conformance

@conformance(*(OpSpec(op, lambda make: [(make(4),)]) for op in (ops.faults_past_a_tile, ops.guarded)))
def test_ops(check):
    check()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "options"),
    [
        (RECORDED, ["--natten-ops=simulated"]),
        (RECORDED, ["--natten-ops=simulated", "-n", "2"]),
        (DECLARED, ["--natten-devices=sim:1"]),
    ],
    ids=["recorded", "xdist", "declared"],
)
def test_a_fatal_error_costs_one_check_of_the_run(pytester, monkeypatch, source, options):
    monkeypatch.setenv("PYTHONPATH", ":".join(filter(None, sys.path)))
    pytester.makepyfile(source)
    pytester.makeconftest("import fixtures.accelerator")
    options = [
        *options,
        "-p",
        "natten",
        "--natten-json=report.json",
        "--natten-checks=eager,state,schema,fake",
    ]
    assert pytester.runpytest_subprocess(*options).ret == pytest.ExitCode.TESTS_FAILED
    results = json.loads((pytester.path / "report.json").read_text())["results"]
    assert {result["device"] for result in results if result["status"] != "skipped"} == {"sim:1"}
    assert [(r["op"], r["check"], r["code"]) for r in results if r["status"] in ("failed", "error")] == [
        ("simulated::faults_past_a_tile", "eager.runs", "device_fault")
    ]
    assert not [result for result in results if "cannot be rebuilt" in result["message"]]
    for op in ("simulated::faults_past_a_tile", "simulated::guarded"):
        assert sum(result["op"] == op and result["status"] == "passed" for result in results) >= 8


def results_of(pytester, monkeypatch, source, *options):
    monkeypatch.setenv("PYTHONPATH", ":".join(filter(None, sys.path)))
    pytester.makepyfile(source)
    pytester.makeconftest("import fixtures.accelerator")
    pytester.runpytest_subprocess(*options, "--natten-json=report.json", "--natten-checks=eager")
    return json.loads((pytester.path / "report.json").read_text())["results"]


@pytest.mark.slow
def test_a_function_for_the_device_is_not_accused_on_the_cpu(pytester, monkeypatch):
    source = DECLARED.replace("ops.faults_past_a_tile, ops.guarded", "ops.only_on_device,")
    results = results_of(pytester, monkeypatch, source)
    assert [(r["device"], r["status"]) for r in results] == [("cpu", "skipped"), ("sim:0", "passed")]
    (named,) = results_of(pytester, monkeypatch, source, "--natten-devices=cpu")
    assert named["status"] == "failed"


@pytest.mark.slow
def test_a_recorded_op_that_needs_its_tests_workspace_is_not_accused(pytester, monkeypatch):
    calls = "ops.workspace.append(x), ops.needs_a_workspace(x)"
    source = RECORDED.replace("ops.faults_past_a_tile(x), ops.guarded(x)", calls)
    (result,) = results_of(pytester, monkeypatch, source, "--natten-ops=simulated")
    assert result["status"] == "skipped" and "crashes in a new process" in result["message"]


def test_a_recorded_copy_is_not_allocated_by_the_calling_thread(monkeypatch):
    """While a CUDA graph warms up, that thread allocates from the graph's pool."""
    threads, copy = [], Call.copy
    monkeypatch.setattr(Call, "copy", lambda call: threads.append(threading.get_ident()) or copy(call))
    recording, x = Recording(), torch.randn(4, device="sim:1")
    with recording.listen(torch.ops.simulated.guarded.default, (x,), {}):
        ops.guarded(x)
    (kept,) = recording.kept["simulated::guarded", "sim:1"]
    assert torch.equal(kept.call.tensors["x"], x)
    assert threads and threading.get_ident() not in threads
