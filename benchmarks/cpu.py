"""Times the CPU kernels beside torch's alternatives, and judges the speed targets.

Prints Markdown, and writes cpu.json and cpu.png. Contenders take turns, and each keeps its best time.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import itertools
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cpu_contenders as contenders
import cpu_report as report
import torch
from problems import PROBLEMS, Problem
from torch import Tensor

import natten
from natten._backends import cpu

# A contender leaves the rounds once it has run for this long.
SECONDS_EACH = 2.0
SECONDS_PER_TURN = 0.05
LARGEST_UNFOLD = 2**30


class Entry:
    """One contender, ready to run a problem."""

    def __init__(
        self,
        build: Callable[[Problem], contenders.Attention],
        problem: Problem,
        threads: int,
        dtype: torch.dtype = torch.float32,
        trains: bool = True,
    ) -> None:
        self.attend, self.problem, self.threads = build(problem), problem, threads
        self.passes = report.PASSES if trains else report.PASSES[:1]
        self.inputs = [
            None if each is None else each.requires_grad_(trains) for each in problem.tensors(dtype)
        ]
        self.grad_output = self.inputs[0].detach().flip(-1)

    def run(self, which: str) -> list[Tensor]:
        """The output, and after training the gradients of the query, key and value."""
        with torch.set_grad_enabled(which == "training"):
            output = self.attend(*self.inputs)
        if which == "forward":
            return [output]
        leaves = [each for each in self.inputs if each is not None]
        return [
            output.detach(),
            *torch.autograd.grad(output, leaves, self.grad_output, allow_unused=True)[:3],
        ]

    def seconds(self, which: str) -> float:
        torch.set_num_threads(self.threads)
        start = time.perf_counter()
        self.run(which)
        return time.perf_counter() - start


class Peer:
    """NATTEN itself, in another interpreter."""

    passes = report.PASSES

    def __init__(self, python: str, problem: Problem, threads: int, stack: contextlib.ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        *inputs, bias = problem.tensors()
        window = {name: value for name, value in problem.window.items() if name != "stride"}
        torch.save({"inputs": inputs, "bias": bias, "window": window, "threads": threads}, folder / "inputs")
        command = [
            python,
            "-I",
            Path(__file__).with_name("cpu_peer.py"),
            folder / "inputs",
            folder / "output",
        ]
        pipe = subprocess.PIPE
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1)
        )
        if "ready\n" not in self.process.stdout:
            sys.exit(f"--peer-python: {python} could not run NATTEN's unfused CPU ops")
        self.output = torch.load(folder / "output")

    def seconds(self, which: str) -> float:
        print(which, file=self.process.stdin)
        return float(self.process.stdout.readline())


def entries_for(problem: Problem, threads: int, rivals: list[str]) -> dict[str, Entry]:
    one_map = dataclasses.replace(problem, batch=1, heads=1)
    taller = dataclasses.replace(problem, space=(10 * problem.space[0], *problem.space[1:]))
    ones = (1,) * len(problem.space)
    one_token = dataclasses.replace(one_map, space=ones, kernel_size=ones, stride=1, dilation=1)
    entries = {
        "ours": Entry(contenders.fused, problem, threads),
        "bfloat16": Entry(contenders.fused, problem, threads, torch.bfloat16),
        "float16": Entry(contenders.fused, problem, threads, torch.float16),
        "one thread": Entry(contenders.fused, problem, 1),
        "one map": Entry(contenders.fused, one_map, threads),
        "one map, one thread": Entry(contenders.fused, one_map, 1),
        "one token": Entry(contenders.fused, one_token, 1),
        "ten times the tokens": Entry(contenders.fused, taller, threads),
        "ten times the batch": Entry(
            contenders.fused, dataclasses.replace(problem, batch=10 * problem.batch), threads
        ),
    }
    if problem.stride == 1:
        entries["unfused"] = Entry(contenders.unfused, problem, threads)
    if "SDPA" in rivals:
        entries["SDPA"] = Entry(contenders.masked_sdpa, problem, threads)
    if "Flex" in rivals:
        entries["Flex"] = Entry(contenders.flex, problem, threads, trains=False)
    if "unfold" in rivals:
        trains = contenders.unfolded_bytes(problem) <= LARGEST_UNFOLD
        entries["unfold"] = Entry(contenders.unfold, problem, threads, trains=trains)
    return entries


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
    return results, max(itertools.accumulate(changes))


def matrix_rates(threads: int) -> Iterator[float]:
    torch.set_num_threads(threads)
    for size in (512, 1024, 1536):
        left, right, product = torch.randn(3, size, size)
        seconds = min(timeit.repeat(lambda: torch.mm(left, right, out=product), number=1, repeat=5))  # noqa: B023
        yield 2 * size**3 / seconds


def take_turn(entry: Entry | Peer, which: str) -> list[float]:
    """Short calls repeat, until the caches, the allocator and the threads are as a loop leaves them."""
    times = [entry.seconds(which)]
    while sum(times) < SECONDS_PER_TURN or (len(times) == 1 and times[0] < SECONDS_EACH / 2):
        times.append(entry.seconds(which))
    return times


def measure(problem: Problem, options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(options.threads)
    entries = entries_for(problem, options.threads, options.rivals)
    expected = entries["ours"].run("training")
    if "Flex" in entries:
        entries["Flex"].run("forward")  # compiles
    peak_bytes: dict[str, dict[str, int]] = {which: {} for which in report.PASSES}
    for name, entry in entries.items():
        for which in entry.passes:
            results, peak_bytes[which][name] = run_with_peak_bytes(entry, which)
            if entry.problem == problem:
                check_agreement(name, results, expected)
    with contextlib.ExitStack() as stack:
        timed: dict[str, Entry | Peer] = dict(entries)
        if options.peer_python and problem.stride == 1:
            timed["NATTEN"] = peer = Peer(options.peer_python, problem, options.threads, stack)
            check_agreement("NATTEN", [peer.output], expected)
        times = {
            which: {name: [] for name in timed if which in timed[name].passes} for which in report.PASSES
        }
        for _, which in itertools.product(range(options.rounds), report.PASSES):
            for name, so_far in times[which].items():
                if sum(so_far) < SECONDS_EACH:
                    so_far.extend(take_turn(timed[name], which))
    return {
        "name": problem.name,
        "flops": {"forward": problem.flops(), "training": problem.flops(backward=True)},
        "seconds": {which: {name: min(each) for name, each in times[which].items()} for which in times},
        "bytes": peak_bytes,
    }


def best_of(sweeps: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One problem's row, with each contender's best time."""
    seconds = {
        which: {name: min(row["seconds"][which][name] for row in sweeps) for name in names}
        for which, names in sweeps[0]["seconds"].items()
    }
    return {**sweeps[0], "seconds": seconds}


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
    parser.add_argument("--rounds", type=int, default=10)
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
    rates, tiny_calls = [], []
    for _, problem in itertools.product(range(options.sweeps), PROBLEMS):
        if problem.name in sweeps:
            print(f"{problem.name}...", file=sys.stderr)
            sweeps[problem.name].append(measure(problem, options))
            rates.extend(matrix_rates(options.threads))
            tiny_calls.append(tiny_call_seconds())
    results = {
        "version": 1,
        "processor": processor(),
        "threads": options.threads,
        "backend": backend.description,
        "torch": torch.__version__,
        "mm_flops_per_second": max(rates),
        "tiny_call_seconds": {name: min(each[name] for each in tiny_calls) for name in tiny_calls[0]},
        "rows": [best_of(rows) for rows in sweeps.values()],
    }
    print(report.markdown(results))
    (options.output / "cpu.json").write_text(json.dumps(results, indent=2) + "\n")
    if importlib.util.find_spec("matplotlib"):
        report.plot(results, options.output / "cpu.png")
    else:
        print("No plot: matplotlib is not installed.", file=sys.stderr)


if __name__ == "__main__":
    main()
