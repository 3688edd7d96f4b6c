"""Times the CPU kernels beside torch's alternatives, and judges the speed targets.

Prints Markdown, and writes cpu.json and cpu.png.
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import json
import os
import platform
import re
import sys
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cpu_report as report
import torch
from cpu_entries import Entry, Peer, entries_for
from cpu_timing import time_in_turns
from problems import PROBLEMS, Problem
from torch import Tensor

import natten
from natten._backends import cpu

MATRIX_SIZES = (512, 1024, 1536)


def check_agreement(name: str, results: list[Tensor], expected: list[Tensor]) -> None:
    for result, due in zip(results, expected, strict=False):
        tolerance = max(1e-4, 4 * torch.finfo(result.dtype).eps) * due.abs().max().item()
        torch.testing.assert_close(
            result.float(),
            due,
            rtol=0,
            atol=tolerance,
            msg=lambda text: f"{name} disagrees with ours: {text}",
        )


def run_with_peak_bytes(entry: Entry, which: str) -> tuple[list[Tensor], int]:
    """The peak is over everything that goes through torch's allocator, as our scratch memory does."""
    with torch.profiler.profile(profile_memory=True) as profile:
        results = entry.run(which)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return results, max(itertools.accumulate(changes, initial=0))


def multiply(matrices: Tensor, threads: int) -> float:
    torch.set_num_threads(threads)
    left, right, product = matrices
    return timeit.timeit(lambda: torch.mm(left, right, out=product), number=1)


def time_entries(entries: dict[str, Entry | Peer], options: argparse.Namespace) -> dict[str, Any]:
    """`torch.mm` takes turns too, so that it has the same chance of a quiet moment."""
    calls = {
        (which, name): functools.partial(entry.seconds, which)
        for which in report.PASSES
        for name, entry in entries.items()
        if which in entry.passes
    }
    pairs = [((which, name), (which, report.PAIRS[name])) for which, name in calls if name in report.PAIRS]
    for size in MATRIX_SIZES:
        calls["mm", str(size)] = functools.partial(multiply, torch.randn(3, size, size), options.threads)
    best, turns = time_in_turns(calls, pairs, options.rounds)

    def by_pass(values: dict[tuple[str, str], Any]) -> dict[str, dict[str, Any]]:
        return {
            which: {name: each for (of, name), each in values.items() if of == which}
            for which in report.PASSES
        }

    return {
        "seconds": by_pass(best),
        "turns": by_pass({first: each for (first, _), each in turns.items()}),
        "mm_flops_per_second": max(2 * size**3 / best["mm", str(size)] for size in MATRIX_SIZES),
    }


def check(entries: dict[str, Entry], expected: list[Tensor]) -> dict[str, dict[str, int]]:
    """Compares the results of those that run our problem, and returns the peak bytes of all."""
    peak_bytes: dict[str, dict[str, int]] = {which: {} for which in report.PASSES}
    for name, entry in entries.items():
        for which in entry.passes:
            results, peak_bytes[which][name] = run_with_peak_bytes(entry, which)
            if entry.problem == entries["ours"].problem:
                check_agreement(name, results, expected)
    return peak_bytes


def measure(problem: Problem, options: argparse.Namespace, first_sweep: bool = True) -> dict[str, Any]:
    torch.set_num_threads(options.threads)
    entries = entries_for(problem, options.threads, options.rivals)
    expected = entries["ours"].run("training")
    if "Flex" in entries:
        entries["Flex"].run("forward")  # compiles
    row = {
        "name": problem.name,
        "flops": {"forward": problem.flops(), "training": problem.flops(backward=True)},
        "bytes": check(entries, expected) if first_sweep else None,
    }
    with contextlib.ExitStack() as stack:
        timed: dict[str, Entry | Peer] = dict(entries)
        if options.peer_python and problem.stride == 1:
            timed["NATTEN"] = peer = Peer(options.peer_python, problem, options.threads, stack)
            check_agreement("NATTEN", [peer.output], expected)
        return row | time_entries(timed, options)


def merged(sweeps: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One problem's row, with each contender's best time and the turns of all sweeps."""
    seconds = {
        which: {name: min(row["seconds"][which][name] for row in sweeps) for name in names}
        for which, names in sweeps[0]["seconds"].items()
    }
    turns = {
        which: {name: [turn for row in sweeps for turn in row["turns"][which][name]] for name in names}
        for which, names in sweeps[0]["turns"].items()
    }
    rate = max(row["mm_flops_per_second"] for row in sweeps)
    return {**sweeps[0], "seconds": seconds, "turns": turns, "mm_flops_per_second": rate}


def tiny_call_seconds() -> dict[str, float]:
    grid, sequence = torch.randn(1, 4, 4, 1, 16), torch.randn(1, 1, 16, 16)
    calls = {
        "ours": lambda: natten.na2d(grid, grid, grid, 3),
        "SDPA": lambda: torch.nn.functional.scaled_dot_product_attention(sequence, sequence, sequence),
    }
    with torch.no_grad():
        rounds = [
            {name: timeit.timeit(call, number=100) / 100 for name, call in calls.items()} for _ in range(30)
        ]
    return {name: min(each[name] for each in rounds) for name in calls}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def main() -> None:
    names = [problem.name for problem in PROBLEMS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--problems", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument(
        "--rivals", nargs="*", choices=report.TORCH_CONTENDERS, default=report.TORCH_CONTENDERS
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--sweeps", type=int, default=1, help="repeats of the whole run, for a busy machine")
    parser.add_argument("--peer-python", help="an interpreter that has NATTEN 0.17 with its CPU kernels")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="a folder")
    options = parser.parse_args()
    if min(options.threads, options.rounds, options.sweeps) < 1:
        parser.error("--threads, --rounds and --sweeps must be at least 1")
    backend = cpu.load() or sys.exit("The native CPU kernels are not built.")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would log each start and stop
    options.output.mkdir(parents=True, exist_ok=True)

    sweeps: dict[str, list[dict[str, Any]]] = {name: [] for name in names if name in options.problems}
    tiny_calls = []
    for sweep, problem in itertools.product(range(options.sweeps), PROBLEMS):
        if problem.name in sweeps:
            print(f"{problem.name}...", file=sys.stderr)
            sweeps[problem.name].append(measure(problem, options, first_sweep=sweep == 0))
            tiny_calls.append(tiny_call_seconds())
    rows = [merged(each) for each in sweeps.values()]
    results = {
        "version": 1,
        "processor": processor(),
        "threads": options.threads,
        "backend": backend.description,
        "torch": torch.__version__,
        "mm_flops_per_second": max(row["mm_flops_per_second"] for row in rows),
        "tiny_call_seconds": {name: min(each[name] for each in tiny_calls) for name in tiny_calls[0]},
        "rows": rows,
    }
    print(report.markdown(results))
    (options.output / "cpu.json").write_text(json.dumps(results, indent=2) + "\n")
    if importlib.util.find_spec("matplotlib"):
        report.plot(results, options.output / "cpu.png")
    else:
        print("No plot: matplotlib is not installed.", file=sys.stderr)


if __name__ == "__main__":
    main()
