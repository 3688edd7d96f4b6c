"""The benchmark's contenders agree, and its report tells a missed target from a met one."""

import argparse
import importlib
import sys
from pathlib import Path

import pytest


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("cpu")


def measure(benchmark, problem, rivals, peer=None):
    return benchmark.measure(
        problem, argparse.Namespace(threads=1, rounds=1, rivals=rivals, peer_python=peer)
    )


def test_report(benchmark):
    problem = benchmark.Problem("Small", 2, (6, 8), 2, 8, (3, 4), dilation=2, is_causal=True, has_bias=True)
    row = measure(benchmark, problem, ["SDPA", "unfold"])
    assert row["bytes"]["training"]["ours"] >= 4 * problem.tensors()[0].nbytes
    for times in row["seconds"].values():
        times.update({"ours": 1.0, "SDPA": 2.5, "unfold": 9.0, "unfused": 2.0})
        times.update({"one token": 0.2, "one map, one thread": 1.0, "ten times the batch": 10.5})
    results = {
        "processor": "",
        "threads": 2,
        "backend": "",
        "torch": "",
        "mm_flops_per_second": 1,
        "rows": [row],
    }
    text = benchmark.report.markdown({**results, "tiny_call_seconds": {"ours": 6, "SDPA": 1}})
    assert "- Best torch / ours: MISSED on Small forward (2.5, target 3.0), Small training" in text
    assert "- Unfused / fused: met" in text
    assert "- NATTEN / ours: not measured" in text
    assert "- Tiny call: MISSED" in text
    assert "| 1.67 / 1.67 | 10.5 / 10.5 |" in text  # a fifth of the call cannot be shared


def test_each_contender_keeps_its_best_sweep(benchmark):
    sweeps = [{"name": "Small", "seconds": {"forward": {"ours": a, "SDPA": b}}} for a, b in ((1, 9), (2, 7))]
    assert benchmark.best_of(sweeps) == {"name": "Small", "seconds": {"forward": {"ours": 1, "SDPA": 7}}}


def test_a_wrong_contender_stops_the_run(benchmark, monkeypatch):
    monkeypatch.setattr(benchmark.contenders, "unfold", lambda problem: lambda query, *others: query * 1)
    with pytest.raises(AssertionError, match="unfold disagrees with ours"):
        measure(benchmark, benchmark.Problem("Small", 1, (9,), 1, 8, (3,)), ["unfold"])


@pytest.mark.slow
def test_flex_and_a_peer(benchmark):
    """This package stands in for the peer: it takes the same calls."""
    problem = benchmark.Problem("Small", 1, (12, 12), 2, 16, (5, 5), has_bias=True)
    seconds = measure(benchmark, problem, ["Flex"], sys.executable)["seconds"]
    assert min(seconds["forward"]["Flex"], seconds["training"]["NATTEN"]) > 0
