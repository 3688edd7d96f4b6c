"""Runs checks in workers, and starts a new worker each time that one dies."""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from pytest_natten._checks.opaque import needs_no_compiler
from pytest_natten._checks.registry import Check
from pytest_natten._diagnosis.deaths import code_of, unplaced
from pytest_natten._harness import devices
from pytest_natten._harness.errors import summarize
from pytest_natten._harness.session import INTERPRETS, Learned, OpSession, Subject
from pytest_natten._harness.strays import STRAY
from pytest_natten._harness.supervisor import Death
from pytest_natten._model.results import Result
from pytest_natten._planning.assumptions import assumptions_of
from pytest_natten._runner import jobs, large_samples, module_state, questions, scout, spawned
from pytest_natten._runner.check_run import COMPILE_TIME_FACTOR, error_result
from pytest_natten._runner.control import control_for
from pytest_natten._runner.hosts import Fork, Thread, can_fork
from pytest_natten._runner.jobs import Job
from pytest_natten._runner.parcel import NotRebuilt
from pytest_natten._runner.selection import Selection
from pytest_natten._runner.spawned import Spawned
from pytest_natten._runner.unforked import Journal, LostDevice, quiet
from pytest_natten._runner.warmup import is_warm, prepare_threads, warm_up
from pytest_natten._runner.worker import Worker, WorkerError
from pytest_natten._torch_private import wording
from pytest_natten._triton_private import switch

_MAX_DEATHS = 40  # for one check; more means that they do not depend on the input
_unforked_control_faults: dict[tuple[str, torch.device, str], Result | None] = {}
# By type: the devices that checks in this very process have made unusable.
_lost_devices: dict[str, LostDevice] = {}


def _lost_op(results: list[Result]) -> str | None:
    """An op that this process has, and the worker did not find."""
    missing = filter(None, (wording.missing_op(result.message) for result in results))
    return next(
        (f"{space}::{name}" for space, name in missing if hasattr(getattr(torch.ops, space), name)), None
    )


def _crashes_on_a_sample(death: Death) -> bool:
    phase, variation = death.step
    is_on_a_sample = phase == "eager" and variation is not None and not variation.changes
    return is_on_a_sample and death.kind == "crash" and death.device_error in ("", "fault")


class Runner:
    """Runs one subject's checks. Its worker lives from one check to the next, and shares their runs."""

    def __init__(self, subject: Subject, selection: Selection) -> None:
        self.subject, self._selection = subject, selection
        self._isolation = subject.settings.isolation
        if self._isolation == "auto":
            self._isolation = "fork" if can_fork(subject.device) else "spawn"
        self._journal = Journal(subject)
        self._worker: Worker | None = None
        self._has_scouted = False
        self._large = large_samples.without_stand_in(subject)
        self._is_rebuilt = False
        self._has_tried_spawning = self._isolation != "fork" or subject.settings.isolation != "auto"
        self._is_spoilt = False  # the op may have damaged its worker, which no other op should get
        self._notice = ""  # for the next pass
        self._not_checked = ""  # why no check can run

    def close(self) -> None:
        if isinstance(self._worker, Spawned) and not self._is_spoilt:
            self._worker.release()
            self._worker = None
        self._discard_worker()

    def _discard_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def _new_worker(self, role: str) -> Worker:
        if self._isolation == "spawn":
            return spawned.worker_for(role, self.subject, self._selection)
        if self._isolation == "none":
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

    def _in_fresh_process(self, job: Job) -> Any:
        answers: list[Any] = []
        if self._isolation != "none":
            with contextlib.suppress(NotRebuilt), contextlib.ExitStack() as stack:
                worker = stack.enter_context(contextlib.closing(self._new_worker("second opinion")))
                death = worker.do(job, answers.append, **self._limits())
                if isinstance(worker, Spawned) and not (death or isinstance(answers[-1], Death)):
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
                self._journal.protecting() if self._isolation == "none" else contextlib.nullcontext(),
            ):
                death = worker.do(job, receive, self._in_fresh_process, **self._limits())
        except BaseException:
            self._discard_worker()
            raise
        outcome = death or answers[0]
        loses_device = isinstance(outcome, Death) and outcome.loses_device
        if death or loses_device:
            self._discard_worker()
        if self._isolation == "none" and not loses_device:
            self._journal.clear()
        return outcome

    def _lost_device(self) -> LostDevice | None:
        """Why checks in this process can no longer use the device."""
        device = self.subject.device
        if self._isolation != "none" or device.type == "cpu":
            return None
        if device.type not in _lost_devices and (found := devices.pending_error(device)):
            kind, error = found
            if (death := Death("crash", summarize(error, 1), None, None, kind)).loses_device:
                _lost_devices[device.type] = LostDevice(None, death, None)
        return _lost_devices.get(device.type)

    def _do(self, job: Job) -> Any:
        """The job's answer, or a Death that no input explains. Each new worker avoids the fatal steps."""
        for _ in range(_MAX_DEATHS):
            if lost := self._lost_device():
                return lost.death
            role = "control" if self.subject.is_control else "checks"
            worker = self._worker = self._worker or self._new_worker(role)
            known = set(self.subject.deaths)
            outcome = self._attempt(job, worker)
            if not isinstance(outcome, Death):
                break
            if (
                outcome.kind == "crash"
                and not outcome.device_error
                and getattr(worker, "is_inherited", False)
            ):
                continue  # an earlier op may have corrupted its heap
            if outcome.loses_device and self._isolation == "none":
                _lost_devices[self.subject.device.type] = LostDevice(
                    self.subject, outcome, self._journal.keep()
                )
            elif outcome.step is None or outcome.step in known:
                break
            else:
                self.subject.note(outcome)
        return outcome

    def _stop_spawning(self, reason: object) -> None:
        self.close()
        self._isolation = "fork" if can_fork(self.subject.device) else "none"
        where = "a fork" if self._isolation == "fork" else "this process, which a crash would end"
        self._notice = f"the op cannot be rebuilt in a new process ({reason}), so its checks ran in {where}"
        self.subject.learned.clear()
        self.subject.spares_device = self.subject.device.type != "cpu"
        if self.subject.spares_device and any(sample.has_indices for sample in self.subject.samples):
            self._notice += ", and only with the sample's sizes, arguments and indices"

    def _refusal_in_new_process(self) -> str | None:
        """What the sample raises there. Raises NotRebuilt, also if the op would take another path."""
        answer = self._answer(questions.first_contact)
        if type(answer) is not tuple:  # the checks will meet this Death too
            return None
        refusal, read = answer
        if variable := module_state.first_difference(read):
            if not getattr(self._worker, "is_inherited", False):
                raise NotRebuilt(f"there {variable} has another value")
            self._discard_worker()  # an earlier op may have changed it
            return self._refusal_in_new_process()
        return refusal

    def _isolated_by(self, isolation: str) -> contextlib.closing["Runner"]:
        """A runner that knows nothing of the op yet."""
        settings = replace(self.subject.settings, isolation=isolation)
        subject = replace(self.subject, settings=settings, learned={}, deaths={}, asserted={})
        return contextlib.closing(Runner(subject, self._selection))

    def _rebuild(self) -> None:
        """Finds out, once, whether a new process has the op that this one has."""
        if self._isolation != "spawn" or self._is_rebuilt:
            return
        self._is_rebuilt = True
        try:
            refusal = self._refusal_in_new_process()
        except NotRebuilt as reason:
            return self._stop_spawning(reason)
        if refusal:  # it may need something that the test has set up
            with self._isolated_by("fork" if can_fork(self.subject.device) else "none") as here:
                if here._do(questions.refusal_of_sample) is None:
                    self._stop_spawning(f"there the sample raises {refusal}")
        elif any(_crashes_on_a_sample(death) for death in self.subject.deaths.values()):
            self._rule_out_native_state()

    def _rule_out_native_state(self) -> None:
        """A test may have made a workspace or a handle in native code, which a new process lacks."""
        if can_fork(self.subject.device):
            with self._isolated_by("fork") as here:
                if here.refusal() is None and not here.subject.deaths:
                    self._stop_spawning("there the sample crashes")
                    self.subject.deaths = {}
        elif self.subject.recorded:  # to try it here, after its test has ended, could end the whole run
            self._not_checked = "the recorded call crashes in a new process, which lacks what its test set up"
        else:
            hint = "\nIf the op needs native state that a fixture sets up, this new process lacked it."
            self.subject.deaths = {
                step: death._replace(text=death.text + hint) if _crashes_on_a_sample(death) else death
                for step, death in self.subject.deaths.items()
            }
            self._discard_worker()

    def _add_stand_ins(self) -> None:
        while self._large:
            index = self._large.pop(0)
            with (
                contextlib.suppress(WorkerError),
                contextlib.closing(self),
            ):  # the checks meet any such error too
                if isinstance(
                    arguments := self._do(functools.partial(large_samples.smaller_arguments, index)), bytes
                ):
                    large_samples.add_stand_in(self.subject, index, arguments)

    def _judged(self, check: Check) -> list[Result]:
        try:
            outcome = self._do(check.name)
        except (WorkerError, OSError, NotRebuilt) as error:
            return [error_result(self.subject, check, "its worker failed", str(error))]
        if not isinstance(outcome, Death):
            return outcome
        if lost := self._lost_device():
            return [lost.result(self.subject, check)]
        name, summary = self.subject.name, unplaced(outcome)
        message = f"{name} failed {check.name}: {summary}"
        details: dict[str, Any] = {
            "summary": summary.partition("\n")[0],
            "code": code_of(outcome),
            "severity": "crash",
        }
        return [Result(name, check.name, "failed", message, str(self.subject.device), **details)]

    def _control_fault(self, check: Check) -> Result | None:
        """How the check goes wrong on the control op, if it does."""
        control = control_for(check, self.subject, self._isolation)
        with contextlib.closing(Runner(control, Selection(control.spec, [check.name]))) as runner:
            return next((r for r in runner._judged(check) if r.status in ("failed", "error")), None)

    def _finds_strays(self, check: Check, result: Result) -> bool:
        """Asked once, at the first sign that a corrupt heap could explain. A healthy op pays nothing."""
        subject = self.subject
        owner = next((each.name for each in self._selection.active if each.owns == STRAY), None)
        if not owner or self._has_scouted or self._isolation == "none" or INTERPRETS in subject.learned:
            return False
        if not scout.is_suspicious(subject, result):
            return False
        self._has_scouted = True
        with contextlib.closing(Runner(scout.suspected(subject, owner), self._selection)) as other:
            other._isolation, other._is_spoilt = self._isolation, True
            # On an input that the owner never meets, the owner would pass: this check has to report it.
            for reporter, inputs_of in ((owner, owner), (check.name, None)):
                found = other._answer(functools.partial(scout.first_stray, inputs_of))
                if isinstance(found, list) and found:
                    self._discard_worker()
                    subject.stray_reporter, subject.learned = reporter, other.subject.learned
                    subject.deaths = {**other.subject.deaths, found[0].step: found[0]}
                    return True
        return False

    def _known_control_fault(self, check: Check) -> Result | None:
        key = check.name, self.subject.device, self._isolation
        if key not in _unforked_control_faults:
            _unforked_control_faults[key] = self._control_fault(check)
        return _unforked_control_faults[key]

    def _with_notice(self, result: Result) -> Result:
        if not self._notice or result.status != "passed":
            return result
        notice, self._notice = self._notice, ""
        caveat = ", ".join(filter(None, (result.caveat, notice)))
        return replace(result, message=f"{result.message}, {notice}", caveat=caveat)

    def _answer(self, question: Callable[[OpSession], object]) -> object:
        with contextlib.suppress(WorkerError, OSError):
            return self._do(question)
        return None

    def working_samples(self) -> list[bool]:
        """Whether the op takes each sample. Empty if its worker cannot tell."""
        self._rebuild()
        return answer if isinstance(answer := self._answer(questions.working_samples), list) else []

    def refusal(self) -> str | None:
        """What the first sample raises, if it does so in every dtype."""
        self._rebuild()
        return answer if isinstance(answer := self._answer(questions.refusal_of_sample), str) else None

    def _hangs_only_in_a_fork(self) -> bool:
        """A fork lacks the threads that the op has started, such as a pool's. Then it spawns from now on."""
        subject = self.subject
        hung = (step.variation for step, death in subject.deaths.items() if death.kind == "hang")
        if self._has_tried_spawning or not any(each and not each.changes for each in hung):
            return False
        self._has_tried_spawning = True
        with contextlib.suppress(NotRebuilt), self._isolated_by("spawn") as other:
            if other._refusal_in_new_process() is None and not other.subject.deaths:
                self._discard_worker()
                self._isolation, self._is_rebuilt, subject.deaths, subject.learned = "spawn", True, {}, {}
                self._notice = "the op hangs in a fork of this process, so its checks ran in a new one"
                return True
        return False

    def relevant_checks(self) -> Iterator[Check]:
        """The selection, without the checks for another kind of op that nobody asked for by name."""
        self._rebuild()
        answer = functools.cache(self._answer)
        for check in self._selection.on(self.subject.device):
            asked_for = check.name in self._selection.asked_for
            if not check.relevant or asked_for or answer(check.relevant) is not False:
                yield check

    def _reason_to_skip(self, check: Check) -> str:
        if reason := self._selection.left_out.get(check.name) or self._not_checked:
            return reason
        if check.spoils and self._isolation == "none" and self.subject.device.type != "cpu":
            return "a failure would leave the device unusable, and the checks have no process of their own"
        return ""

    def _results(self, check: Check) -> list[Result]:
        if reason := self._reason_to_skip(check):
            return [Result(self.subject.name, check.name, "skipped", reason, str(self.subject.device))]
        if lost := self._lost_device():
            return [lost.result(self.subject, check)]
        if check.controlled and self._isolation == "none":
            self._known_control_fault(check)  # this process is untouched only before the op has run
        results = self._judged(check)
        if self._isolation == "spawn" and (name := _lost_op(results)):
            self._stop_spawning(f"importing its modules does not register {name}")
            return self._results(check)
        if self._hangs_only_in_a_fork() or self._finds_strays(check, results[0]):
            results = self._judged(check)
        self._is_spoilt |= any(result.severity == "wrong" or result.status == "error" for result in results)
        if check.spoils and results[0].status in ("failed", "error"):
            self._discard_worker()
        if not (check.controlled and results[0].status == "failed"):
            return results
        find_fault = self._control_fault if self._isolation == "fork" else self._known_control_fault
        if fault := find_fault(check):
            summary = "the check fails on a trivial healthy op too"
            return [error_result(self.subject, check, summary, fault.message, code="control_fails")]
        return results

    def run(
        self, checks: Collection[Check] | None = None, on_result: Callable[[Result], None] | None = None
    ) -> list[Result]:
        """The results of these checks; by default, of the whole selection. `on_result` gets each at once."""
        self._rebuild()
        planned = self._selection.on(self.subject.device) if checks is None else checks
        uses = {use for check in planned if check.name not in self._selection.left_out for use in check.uses}
        # Warming the compiler up takes longer than all checks of a function that it will not be given.
        may_be_opaque = "triton" in sys.modules and not any(s.overload for s in self.subject.samples)
        forks = self._isolation == "fork"
        if forks and may_be_opaque and not is_warm(uses) and self._in_fresh_process(needs_no_compiler):
            uses &= {"fake"}
        if forks and warm_up(uses):
            self.close()  # so that the next worker inherits it
        self._add_stand_ins()
        results = []
        for check in self.relevant_checks() if checks is None else checks:
            for result in map(self._selection.finish, self._results(check)):
                result = self._with_notice(result)
                if not self._lost_device():  # or the samples can no longer be read
                    result = replace(result, assumptions=assumptions_of(self.subject))
                results.append(result)
                if on_result:
                    on_result(result)
        return results


def run_checks(
    subject: Subject, selection: Selection, on_result: Callable[[Result], None] | None = None
) -> list[Result]:
    with contextlib.closing(Runner(subject, selection)) as runner:
        return runner.run(on_result=on_result)
