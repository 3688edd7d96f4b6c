"""Gets answers about one subject from a worker, and starts a new worker each time that one dies."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_natten._harness import devices
from pytest_natten._harness.errors import summarize
from pytest_natten._harness.session import Learned, OpSession, Subject
from pytest_natten._harness.supervisor import Death
from pytest_natten._runner import jobs, large_samples, spawned
from pytest_natten._runner.check_run import COMPILE_TIME_FACTOR
from pytest_natten._runner.hosts import Fork, Thread, can_fork
from pytest_natten._runner.jobs import Job
from pytest_natten._runner.parcel import NotRebuilt
from pytest_natten._runner.selection import Selection
from pytest_natten._runner.spawned import Spawned
from pytest_natten._runner.unforked import Journal, LostDevice, quiet
from pytest_natten._runner.warmup import prepare_threads
from pytest_natten._runner.worker import Worker, WorkerError
from pytest_natten._triton_private import switch

_MAX_DEATHS = 40  # for one check; more means that they do not depend on the input
# By type: the devices that checks in this very process have made unusable.
_lost_devices: dict[str, LostDevice] = {}


class Workers:
    """One worker at a time. It lives from one job to the next, so that checks share their runs."""

    def __init__(self, subject: Subject, selection: Selection) -> None:
        self.subject, self._selection = subject, selection
        self.isolation = subject.settings.isolation
        if self.isolation == "auto":
            self.isolation = "fork" if can_fork(subject.device) else "spawn"
        self.is_spoilt = False  # the op may have damaged its worker, which no other op should get
        self._journal = Journal(subject)
        self._worker: Worker | None = None

    @property
    def is_inherited(self) -> bool:
        """The worker has served an earlier op."""
        return isinstance(self._worker, Spawned) and self._worker.is_inherited

    def close(self) -> None:
        if isinstance(self._worker, Spawned) and not self.is_spoilt:
            self._worker.release()
            self._worker = None
        self.discard()

    def discard(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def afresh(self, isolation: str) -> contextlib.closing["Workers"]:
        """Others, which know nothing of the op yet."""
        settings = replace(self.subject.settings, isolation=isolation)
        subject = replace(self.subject, settings=settings, learned={}, deaths={}, asserted={})
        return contextlib.closing(Workers(subject, self._selection))

    def _new_worker(self, role: str) -> Worker:
        if self.isolation == "spawn":
            return spawned.worker_for(role, self.subject, self._selection)
        if self.isolation == "none":
            prepare_threads()
            return Worker(
                functools.partial(Thread, jobs.handler(self.subject, self._selection, self._journal))
            )
        # A fork stays inside these.
        with switch.interpreting(self.subject.settings.triton), quiet():
            return Worker(functools.partial(Fork, jobs.handler(self.subject, self._selection)))

    def _limits(self) -> dict[str, Any]:
        return {
            "memory_limit": large_samples.memory_limit(self.subject),
            "compile_seconds": COMPILE_TIME_FACTOR * self.subject.settings.timeout,
        }

    def in_fresh_process(self, job: Job, may_be_warm: bool = True) -> Any:
        answers: list[Any] = []
        if self.isolation != "none":
            with contextlib.suppress(NotRebuilt), contextlib.ExitStack() as stack:
                role = "second opinion" if may_be_warm else "used once"
                worker = stack.enter_context(contextlib.closing(self._new_worker(role)))
                death = worker.do(job, answers.append, **self._limits())
                is_sound = not (death or isinstance(answers[-1], Death))
                if may_be_warm and is_sound and isinstance(worker, Spawned):
                    stack.pop_all()
                    worker.release()
        return answers[-1] if answers and not isinstance(answers[-1], Death | Learned) else None

    def _attempt(self, job: Job, worker: Worker) -> Any:
        answers: list[Any] = []

        def receive(item: Any) -> None:
            if isinstance(item, Learned):
                self.subject.learned[item.key] = item.value
            else:
                answers.append(item)

        try:
            with (
                switch.interpreting(self.subject.settings.triton),
                self._journal.protecting() if self.isolation == "none" else contextlib.nullcontext(),
            ):
                death = worker.do(job, receive, self.in_fresh_process, **self._limits())
        except BaseException:
            self.discard()
            raise
        outcome = death or answers[0]
        loses_device = isinstance(outcome, Death) and outcome.loses_device
        if death or loses_device:
            self.discard()
        if self.isolation == "none" and not loses_device:
            self._journal.clear()
        return outcome

    def lost_device(self) -> LostDevice | None:
        """Why checks in this process can no longer use the device."""
        device = self.subject.device
        if self.isolation != "none" or device.type == "cpu":
            return None
        if device.type not in _lost_devices and (found := devices.pending_error(device)):
            kind, error = found
            if (death := Death("crash", summarize(error, 1), None, None, kind)).loses_device:
                _lost_devices[device.type] = LostDevice(None, death, None)
        return _lost_devices.get(device.type)

    def do(self, job: Job) -> Any:
        """The job's answer, or a Death that no input explains. Each new worker avoids the fatal steps."""
        for _ in range(_MAX_DEATHS):
            if lost := self.lost_device():
                return lost.death
            role = "control" if self.subject.is_control else "checks"
            worker = self._worker = self._worker or self._new_worker(role)
            known, is_inherited = set(self.subject.deaths), self.is_inherited
            outcome = self._attempt(job, worker)
            if not isinstance(outcome, Death):
                break
            if outcome.kind == "crash" and not outcome.device_error and is_inherited:
                continue  # an earlier op may have corrupted its heap
            if outcome.loses_device and self.isolation == "none":
                _lost_devices[self.subject.device.type] = LostDevice(
                    self.subject, outcome, self._journal.keep()
                )
            elif outcome.step is None or outcome.step in known:
                break
            else:
                self.subject.note(outcome)
        return outcome

    def answer(self, question: Callable[[OpSession], object]) -> object:
        with contextlib.suppress(WorkerError, OSError):
            return self.do(question)
        return None
