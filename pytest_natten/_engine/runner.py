"""Runs checks in workers, and starts a new worker each time that one dies."""

import contextlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from .._files import write_atomically
from .._results import Result
from .._settings import Settings
from .._spec import OpSpec
from .._torch_private import ops, taps
from ..checks import registry
from ..checks.registry import Check
from ..inputs import fuzz
from ..inputs.samples import BoundSample
from ..inputs.variations import KINDS, Overload
from ..meters.graph_breaks import pause_gate
from . import state
from .case import Case
from .isolation import Death, Link, can_fork, supervise
from .op import Learned, Op, Step, Subject
from .warmup import warm_up
from .worker import CheckRun, ignore_folder

_MAX_DEATHS = 40  # for one check; more means that they do not depend on the input


def name_of(spec: OpSpec) -> str:
    if spec.name:
        return spec.name
    if operator := ops.as_operator(spec.op):
        return ops.name_of(operator)
    function = getattr(spec.op, "func", spec.op)  # a functools.partial
    return getattr(function, "__name__", type(function).__name__)


def new_subject(
    spec: OpSpec, samples: list[BoundSample], settings: Settings, recorded: bool = False
) -> Subject:
    if unknown := [kind for kind in spec.valid if kind not in KINDS]:
        raise ValueError(f"valid={unknown[0]!r} is not a kind of variation; the kinds are {', '.join(KINDS)}")
    device = next((sample.device for sample in samples if sample.device.type != "cpu"), torch.device("cpu"))
    if settings.isolation == "fork" and not (hasattr(os, "fork") and device.type == "cpu"):
        raise ValueError(
            f"isolation='fork' needs CPU tensors and os.fork; this is {device} on {sys.platform}"
        )
    return Subject(
        name_of(spec), spec, samples, device, settings, recorded, fuzz.draws(settings.seed, settings.examples)
    )


class Selection:
    """Which checks run on an op, which of them may not skip, and which are left out, with a reason."""

    def __init__(
        self, spec: OpSpec, checks: Sequence[str] = (), require: Sequence[str] = (), skip: Sequence[str] = ()
    ) -> None:
        self.required = {check.name for check in registry.named([*spec.require, *require])}
        wanted = {check.name for check in registry.named(checks or ["default"])}
        # A narrowed run stays narrow: only checks that run on request are added by being required.
        self.checks = [
            c
            for c in registry.all_checks()
            if c.name in wanted or (c.name in self.required and not c.default)
        ]
        reasons = {
            **dict.fromkeys(skip, ""),
            **(spec.skip if isinstance(spec.skip, Mapping) else dict.fromkeys(spec.skip, "")),
        }
        self.left_out = {
            check.name: reason or "left out on request"
            for name, reason in reasons.items()
            for check in registry.named([name])
        }

    def finish(self, result: Result) -> Result:
        if result.status == "skipped" and result.check in self.required and result.check not in self.left_out:
            message = f"{result.op} failed {result.check}: the check is required, and was skipped because {result.message}"
            return replace(result, status="failed", message=message)
        return result


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Varied inputs provoke warnings and logged errors that the user's suite must not see, or fail on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), pause_gate(), taps.paused():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


class _Journal:
    """Without a fork, a crash ends the session. This leaves the input that caused it on disk."""

    def __init__(self, subject: Subject) -> None:
        self.path = subject.settings.repro_dir / f"last-input-{os.getpid()}.pt"
        self.op: Op | None = None
        self._written: object = None

    def __call__(self, step: Step) -> None:
        if (
            self.op is None
            or step.variation is None
            or step.variation == self._written
            or step.variation.of(Overload)
        ):
            return
        self._written = step.variation
        with contextlib.suppress(Exception):  # a read-only folder, or an argument that cannot be saved
            args, kwargs = Case.of(self.op, step.variation).call.split()
            data = io.BytesIO()
            torch.save(
                {
                    "version": 1,
                    "op": self.op.subject.name,
                    "step": step.phase,
                    "args": args,
                    "kwargs": kwargs,
                },
                data,
            )
            write_atomically(self.path, data.getvalue(), durable=False)
            ignore_folder(self.path.parent)


def _forks(subject: Subject) -> bool:
    return subject.settings.isolation == "fork" or (
        subject.settings.isolation == "auto" and can_fork(subject.device)
    )


def _in_worker(subject: Subject, work: Callable[[Op], None], receive: Callable[[Any], None]) -> Death | None:
    limit = subject.settings.memory_limit

    def in_new_process(job: Callable[[Op], Any]) -> Any:
        answers: list[Any] = []
        _in_worker(subject, lambda op: op.link.send(job(op)), answers.append)
        return answers[-1] if answers else None

    def forked(link: Link) -> None:
        with _quiet():
            work(Op(subject, link))

    if _forks(subject):
        return supervise(forked, receive, fork=True, memory_limit=limit, answer=in_new_process)
    journal = _Journal(subject)

    def threaded(link: Link) -> None:
        journal.op = Op(subject, link, journal)
        work(journal.op)

    with _quiet(), state.generators_preserved(subject.device):
        death = supervise(threaded, receive, fork=False, memory_limit=limit)
    with contextlib.suppress(OSError):
        journal.path.unlink()
    return death


def run_checks(
    subject: Subject,
    selection: Selection,
    only: Collection[Check] | None = None,
    progress: Callable[[Result], None] = lambda result: None,
) -> list[Result]:
    """One result for each check of the selection, or for those in `only`."""
    checks = list(selection.checks if only is None else only)
    results: dict[str, Result] = {}
    active = frozenset(check.name for check in selection.checks) - set(selection.left_out)

    def receive(item: Result | Learned) -> None:
        if isinstance(item, Learned):
            getattr(subject, item.attribute)[item.key] = item.value
        else:
            results[item.check] = selection.finish(item)
            progress(results[item.check])

    def work(op: Op) -> None:
        for check in [check for check in checks if check.name not in results]:
            op.link.send(CheckRun(op, check, active).run())

    for check in checks:
        if check.name in selection.left_out:
            receive(
                Result(
                    subject.name, check.name, "skipped", selection.left_out[check.name], str(subject.device)
                )
            )
    if _forks(subject):
        warm_up(check.name for check in checks if check.name not in results)
    deaths_in_a_row, finished = 0, 0
    while len(results) < len(checks):
        death = _in_worker(subject, work, receive)
        deaths_in_a_row, finished = deaths_in_a_row + 1 if len(results) == finished else 1, len(results)
        if death and (death.step is None or death.step in subject.deaths or deaths_in_a_row > _MAX_DEATHS):
            check = next(check for check in checks if check.name not in results)
            message = f"{subject.name} failed {check.name}: {death.text}, and not at the same input twice"
            receive(Result(subject.name, check.name, "failed", message, str(subject.device)))
        elif death:
            subject.deaths[death.step] = death
    return [results[check.name] for check in checks]
