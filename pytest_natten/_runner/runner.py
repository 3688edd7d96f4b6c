"""Runs checks in workers, and makes sure that a failure is the op's before it is reported."""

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
from pytest_natten._harness.session import INTERPRETS, Subject
from pytest_natten._harness.strays import STRAY
from pytest_natten._harness.supervisor import Death
from pytest_natten._model.results import Result
from pytest_natten._planning.assumptions import assumptions_of
from pytest_natten._runner import large_samples, questions, scout
from pytest_natten._runner.check_run import error_result
from pytest_natten._runner.control import control_for
from pytest_natten._runner.lifecycle import Workers
from pytest_natten._runner.parcel import NotRebuilt
from pytest_natten._runner.process_choice import ProcessChoice
from pytest_natten._runner.selection import Selection
from pytest_natten._runner.warmup import is_warm, warm_up
from pytest_natten._runner.worker import WorkerError

_unforked_control_faults: dict[tuple[str, torch.device, str], Result | None] = {}


class Runner:
    """Runs one subject's checks."""

    def __init__(self, subject: Subject, selection: Selection) -> None:
        self.subject, self._selection = subject, selection
        self._workers = Workers(subject, selection)
        self._choice = ProcessChoice(self._workers)
        self._has_scouted = False
        self._large = large_samples.without_stand_in(subject)

    def close(self) -> None:
        self._workers.close()

    def _add_stand_ins(self) -> None:
        while self._large:
            index = self._large.pop(0)
            # The checks meet any such error too.
            with contextlib.suppress(WorkerError), contextlib.closing(self):
                arguments = self._workers.do(functools.partial(large_samples.smaller_arguments, index))
                if isinstance(arguments, bytes):
                    large_samples.add_stand_in(self.subject, index, arguments)

    def _judged(self, check: Check) -> list[Result]:
        try:
            outcome = self._workers.do(check.name)
        except (WorkerError, OSError, NotRebuilt) as error:
            return [error_result(self.subject, check, "its worker failed", str(error))]
        if not isinstance(outcome, Death):
            return outcome
        if lost := self._workers.lost_device():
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
        control = control_for(check, self.subject, self._workers.isolation)
        with contextlib.closing(Runner(control, Selection(control.spec, [check.name]))) as runner:
            return next((r for r in runner._judged(check) if r.status in ("failed", "error")), None)

    def _finds_strays(self, check: Check, result: Result) -> bool:
        """Asked once, at the first sign that a corrupt heap could explain. A healthy op pays nothing."""
        subject = self.subject
        owner = next((each.name for each in self._selection.active if each.owns == STRAY), None)
        if not owner or self._has_scouted or self._workers.isolation == "none":
            return False
        if INTERPRETS in subject.learned or not scout.is_suspicious(subject, result):
            return False
        self._has_scouted = True
        with contextlib.closing(Workers(scout.suspected(subject, owner), self._selection)) as other:
            other.isolation, other.is_spoilt = self._workers.isolation, True
            # On an input that the owner never meets, the owner would pass: this check has to report it.
            for reporter, inputs_of in ((owner, owner), (check.name, None)):
                found = other.answer(functools.partial(scout.first_stray, inputs_of))
                if isinstance(found, list) and found:
                    self._workers.discard()
                    subject.stray_reporter, subject.learned = reporter, other.subject.learned
                    subject.deaths = {**other.subject.deaths, found[0].step: found[0]}
                    return True
        return False

    def _known_control_fault(self, check: Check) -> Result | None:
        key = check.name, self.subject.device, self._workers.isolation
        if key not in _unforked_control_faults:
            _unforked_control_faults[key] = self._control_fault(check)
        return _unforked_control_faults[key]

    def _with_notice(self, result: Result) -> Result:
        if not self._choice.notice or result.status != "passed":
            return result
        notice, self._choice.notice = self._choice.notice, ""
        caveat = ", ".join(filter(None, (result.caveat, notice)))
        return replace(result, message=f"{result.message}, {notice}", caveat=caveat)

    def working_samples(self) -> list[bool]:
        """Whether the op takes each sample. Empty if its worker cannot tell."""
        self._choice.settle()
        return answer if isinstance(answer := self._workers.answer(questions.working_samples), list) else []

    def refusal(self) -> str | None:
        """What the first sample raises, if it does so in every dtype."""
        self._choice.settle()
        answer = self._workers.answer(questions.refusal_of_sample)
        return answer if isinstance(answer, str) else None

    def relevant_checks(self) -> Iterator[Check]:
        """The selection, without the checks for another kind of op that nobody asked for by name."""
        self._choice.settle()
        answer = functools.cache(self._workers.answer)
        for check in self._selection.on(self.subject.device):
            asked_for = check.name in self._selection.asked_for
            if not check.relevant or asked_for or answer(check.relevant) is not False:
                yield check

    def _reason_to_skip(self, check: Check) -> str:
        if reason := self._selection.left_out.get(check.name) or self._choice.not_checked:
            return reason
        if check.spoils and self._workers.isolation == "none" and self.subject.device.type != "cpu":
            return "a failure would leave the device unusable, and the checks have no process of their own"
        return ""

    def _results(self, check: Check) -> list[Result]:
        if reason := self._reason_to_skip(check):
            return [Result(self.subject.name, check.name, "skipped", reason, str(self.subject.device))]
        if lost := self._workers.lost_device():
            return [lost.result(self.subject, check)]
        if check.controlled and self._workers.isolation == "none":
            self._known_control_fault(check)  # this process is untouched only before the op has run
        results = self._judged(check)
        if self._choice.leaves_new_process(results):
            return self._results(check)
        if self._choice.leaves_fork() or self._finds_strays(check, results[0]):
            results = self._judged(check)
        self._workers.is_spoilt |= any(r.severity == "wrong" or r.status == "error" for r in results)
        if check.spoils and results[0].status in ("failed", "error"):
            self._workers.discard()
        if not (check.controlled and results[0].status == "failed"):
            return results
        find_fault = self._control_fault if self._workers.isolation == "fork" else self._known_control_fault
        if fault := find_fault(check):
            summary = "the check fails on a trivial healthy op too"
            return [error_result(self.subject, check, summary, fault.message, code="control_fails")]
        return results

    def _warm_up_for(self, checks: Collection[Check]) -> None:
        uses = {use for check in checks if check.name not in self._selection.left_out for use in check.uses}
        # Warming the compiler up takes longer than all checks of a function that it will not be given.
        may_be_opaque = "triton" in sys.modules and not any(s.overload for s in self.subject.samples)
        if may_be_opaque and not is_warm(uses) and self._workers.in_fresh_process(needs_no_compiler):
            uses &= {"fake"}
        if warm_up(uses):
            self.close()  # so that the next worker inherits it

    def run(
        self, checks: Collection[Check] | None = None, on_result: Callable[[Result], None] | None = None
    ) -> list[Result]:
        """The results of these checks; by default, of the whole selection. `on_result` gets each at once."""
        self._choice.settle()
        if self._workers.isolation == "fork":
            self._warm_up_for(self._selection.on(self.subject.device) if checks is None else checks)
        self._add_stand_ins()
        results = []
        for check in self.relevant_checks() if checks is None else checks:
            for result in map(self._selection.finish, self._results(check)):
                result = self._with_notice(result)
                if not self._workers.lost_device():  # or the samples can no longer be read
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
