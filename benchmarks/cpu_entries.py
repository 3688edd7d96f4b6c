"""The calls that `cpu.py` times, each with its own inputs and thread count."""

import contextlib
import dataclasses
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cpu_contenders as contenders
import cpu_report as report
import torch
from problems import Problem
from torch import Tensor

from natten._backends import select
from natten._backends.interface import Window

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


class KernelsAlone(Entry):
    """Another entry's call without the dispatcher and autograd, into results that are reused."""

    def __init__(self, other: Entry) -> None:
        vars(self).update(vars(other))
        query = self.inputs[0]
        self.backend, self.window = select(query.device), Window(**self.problem.window)
        self.results = torch.empty_like(query), torch.empty(query.shape[:-1])
        self.grads = [None if each is None else torch.empty_like(each) for each in self.inputs]

    def run(self, which: str) -> list[Tensor]:
        arguments = (self.window, self.problem.dim**-0.5, *self.inputs, *self.results)
        self.backend.forward(*arguments)
        if which == "forward":
            return [self.results[0]]
        self.backend.backward(*arguments, self.grad_output, None, *self.grads)
        return [self.results[0], *self.grads[:3]]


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
    }
    for name in ("ours", "one map", "one map, one thread", "ten times the tokens"):
        entries[f"{name}, kernels alone"] = KernelsAlone(entries[name])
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
