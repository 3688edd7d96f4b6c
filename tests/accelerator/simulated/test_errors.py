"""Errors that a device reports late, and some of which never pass."""

import subprocess
import sys
import threading

import pytest
import torch

from fixtures.accelerator import ops
from pytest_natten import check_op, domains
from pytest_natten._harness.session import Subject

QUICK = {"checks": ["eager", "state.global", "schema", "kernel.layout"], "examples": 2}


def randn(*shape):
    return torch.randn(shape, device="sim:1")


def faults(report):
    assert not report.errors, report
    return [(result.check, result.code) for result in report.failures]


def test_an_illegal_address_costs_one_check_and_names_its_input():
    report = check_op(ops.faults_past_a_tile, (randn(4),), **QUICK)
    assert faults(report) == [("eager.runs", "device_fault")]
    assert "x: float32[9]" in report.failures[0].message
    assert "illegal memory access" in report.failures[0].message
    assert {result.status for result in report.results[1:]} == {"passed"}
    assert check_op(ops.guarded, (randn(4),), checks=["eager"]).results[0].status == "passed"
    torch.sim.synchronize()


@pytest.mark.slow
def test_a_fault_is_seen_with_no_input_on_the_device():
    assert faults(check_op(ops.uploads, (torch.ones(4),), **QUICK)) == [("eager.runs", "device_fault")]
    report = check_op(ops.counts_up, (4, torch.device("sim:1")), checks=["eager"])
    assert faults(report) == [("eager.runs", "device_fault")]


@pytest.mark.slow
@pytest.mark.parametrize("is_rebuilt", [True, False])
def test_an_assert_on_our_own_values_is_no_failure(is_rebuilt):
    lock = is_rebuilt or threading.Lock()
    sample = (torch.rand(4, 6, device="sim:1"),)
    report = check_op(lambda x: lock and ops.doubles_probabilities(x), sample, skip=["compile"], examples=2)
    assert faults(report) == []
    torch.sim.synchronize()


@pytest.mark.slow
def test_the_script_of_an_illegal_address_shows_it():
    (failure,) = check_op(ops.faults_past_a_tile, (randn(4),), checks=["eager"]).failures
    script = subprocess.run([sys.executable, failure.repro], capture_output=True, text=True)
    assert script.returncode and "illegal memory access" in script.stderr


def test_an_assert_on_a_plain_size_is_a_failure():
    report = check_op(ops.asserts_when_empty, (randn(4),), checks=["eager"], examples=0)
    assert faults(report) == [("eager.runs", "device_assert")]


@pytest.mark.slow
def test_an_assert_on_our_own_nudges_is_no_failure():
    on_the_bounds = torch.tensor([0.0, 0.5, 1.0], device="sim:1")
    options = {"domains": {"x": domains.between(0, 1)}, "checks": ["grad.values"], "examples": 0}
    assert faults(check_op(ops.doubles_probabilities, (on_the_bounds,), **options)) == []


def test_a_fault_in_the_backward_is_the_backwards():
    report = check_op(ops.backward_faults, (randn(4),), checks=["eager", "grad.values"], examples=0)
    assert faults(report) == [("grad.values", "device_fault")]
    assert "the backward causes a fatal error" in report.failures[0].message


@pytest.mark.parametrize(
    "op",
    [ops.launches_empty_grid, ops.goes_on_after_a_launch, lambda x: ops.launches_empty_grid(x) + 1],
    ids=["left behind", "met in the kernel", "met in a wrapper"],
)
def test_an_unchecked_launch_error_is_a_failure(op):
    report = check_op(op, (randn(4),), checks=["eager", "schema.mutation"], examples=0)
    assert faults(report) == [("eager.runs", "device_launch")]
    assert "float32[0]" in report.failures[0].message


def test_a_launch_error_that_the_op_raises_is_a_refusal():
    (result,) = check_op(ops.checks_its_launch, (randn(4),), checks=["eager"]).results
    assert result.status == "passed" and "invalid configuration argument" in result.limits[0]


def lookup_sample(largest=4):
    return randn(5, 4), torch.tensor([[largest, 0, 1, 2], [3, 3, 0, 1]], device="sim:1")


@pytest.mark.slow
def test_our_own_indices_out_of_range_are_refusals(monkeypatch):
    deaths, note = [], Subject.note
    monkeypatch.setattr(Subject, "note", lambda subject, death: deaths.append(death) or note(subject, death))
    report = check_op(ops.lookup, lookup_sample(), **QUICK)
    assert {result.status for result in report.results} == {"passed"}, report
    assert {death.device_error for death in deaths} == {"assert"}


def test_in_the_users_process_no_index_is_out_of_range():
    lock = threading.Lock()  # which does not pickle
    report = check_op(lambda table, index: lock and ops.lookup(table, index), lookup_sample(), **QUICK)
    assert {result.status for result in report.results} == {"passed"}, report
    assert "only with the sample's sizes, arguments and indices" in report.results[0].caveat
    torch.sim.synchronize()


def test_the_users_own_index_out_of_range_fails():
    report = check_op(ops.lookup, lookup_sample(largest=5), checks=["eager"])
    assert faults(report) == [("eager.runs", "device_assert")]


def printed_by(statements, folder):
    """In a new process, which may lose its device."""
    script = folder / "script.py"
    script.write_text(
        f"import sys; sys.path[:] = {sys.path}\n"
        "import torch, pytest_natten\n"
        "from fixtures.accelerator import ops\n"
        f"x, checks = torch.ones(4, device='sim'), ['eager', 'schema']\n{statements}\n"
    )
    return subprocess.run([sys.executable, script], stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.slow
def test_a_device_that_the_suite_has_lost_accuses_no_op(tmp_path):
    printed = printed_by(
        "torch.sim.illegal_access()\n"
        "report = pytest_natten.check_op(ops.guarded, (x,), checks=checks)\n"
        "print(*(result.summary for result in report.errors))",
        tmp_path,
    )
    assert printed.count("earlier code has made the device unusable") == 3


@pytest.mark.slow
def test_without_a_process_of_its_own_the_run_is_red_and_the_input_is_kept(tmp_path):
    printed = printed_by(
        "report = pytest_natten.check_op(ops.faults_past_a_tile, (x,), checks=checks, isolation='none')\n"
        "print(*(result.code for result in report.results))",
        tmp_path,
    )
    assert printed.split() == ["device_fault", "device_lost", "device_lost"]
    (path,) = tmp_path.glob(".natten/repro/fatal-input-*.pt")
    assert len(torch.load(path, map_location="cpu")["args"][0]) > 8
