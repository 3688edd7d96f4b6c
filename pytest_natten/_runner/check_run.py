"""Runs one check over its inputs, inside a worker, and gives its verdict."""

import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_natten._checks.judging import judge, require_needs
from pytest_natten._checks.registry import Check
from pytest_natten._diagnosis.deaths import fatal_mismatch
from pytest_natten._diagnosis.failure import explain
from pytest_natten._diagnosis.root_cause import op_at_fault, root_cause
from pytest_natten._harness.case import Case
from pytest_natten._harness.errors import Fatal, ReferenceRefuses, Skip, summarize
from pytest_natten._harness.session import OpSession, Subject
from pytest_natten._harness.strays import STRAY
from pytest_natten._harness.supervisor import Death
from pytest_natten._inputs.variations import Impossible, Variation
from pytest_natten._model.results import Result, Status, is_no_worse
from pytest_natten._planning import planner
from pytest_natten._runner.shrinking import Failure, kinds_of, shrink
from pytest_natten._torch_private import wording
from pytest_natten._triton_private.launches import interpreter_limit

COMPILE_TIME_FACTOR = 5
MAX_VARIED_SAMPLES = 8
MAX_FAULTS = 16  # that one exhaustive check reports
_SHRINK_ATTEMPTS = 80
_COMPILE_SHRINK_ATTEMPTS = 6
_MAX_LIMITS = 8
# What the forwards of one check's varied inputs may cost the Triton interpreter, and the fewest inputs.
_INTERPRETER_STEPS = 150_000
_BACKWARD_STEPS_FACTOR = 4
_LEAST_INPUTS = 12


def error_result(subject: Subject, check: Check, summary: str, detail: str, code: str = "internal") -> Result:
    """A fault of ours must neither accuse the op nor pass it."""
    message = (
        f"pytest_natten reached no verdict on {check.name} for {subject.name}: {summary}\n"
        f"This says nothing about the op. Please report it as a bug of the plugin, with this text.\n{detail}"
    )
    return Result(
        subject.name, check.name, "error", message.rstrip(), str(subject.device), summary=summary, code=code
    )


class CheckRun:
    def __init__(self, session: OpSession, check: Check, selected: Sequence[Check], exhaustive: bool) -> None:
        self._session, self._check, self._exhaustive = session, check, exhaustive
        self._checks = selected
        self._selected = frozenset(each.name for each in selected)
        # By shared run: the other check that reports its crashes.
        owners = {each.owns: each.name for each in selected if each.owns}
        owners[STRAY] = session.subject.stray_reporter or ""
        self._owned = {check.owns, *(phase for phase, name in owners.items() if name == check.name)}
        self._owners = {phase: name for phase, name in owners.items() if name != check.name}
        self._start = time.monotonic()
        self._judged = 0
        self._refusals: Counter[str] = Counter()
        self._uncompared = 0  # of those judged
        self._refused_by_reference = 0
        self._has_fixed_sizes: list[bool] = []  # for each sample that was varied
        self._skip_reason = ""  # the first
        # Kinds of input that kill the process, each with the check that reports it.
        self._avoided: dict[frozenset[str], str] = {}
        self._left_out_for = ""  # the check to see, once an input was left out
        self._out_of_time = False
        self._steps = 0
        self._over_budget = False
        self._stopped_at_faults = False

    def _avoid(self, death: Death, reporter: str) -> None:
        """Each real death costs a process, so inputs of its kind are left out from then on."""
        if death.kind != STRAY and (kinds := death.step.variation and death.step.variation.kinds):
            self._avoided[kinds] = reporter

    def _variations(self, root: Case) -> list[Variation]:
        try:
            variations = []
            if self._check.inputs:
                variations = self._check.inputs(root)
                self._has_fixed_sizes.append(planner.has_fixed_sizes(root))
        except Fatal as fatal:
            return [fatal.death.step.variation]
        # Planning may have met a fatal input that is not part of the plan.
        fatal_inputs = (step.variation for step in self._session.subject.deaths if step.phase in self._owned)
        known = [each for each in fatal_inputs if each and each.sample == root.variation.sample]
        return [variation for variation in dict.fromkeys([*known, *variations]) if variation.changes]

    def _inputs(self) -> Iterator[Variation]:
        """Every sample, then the variations of one sample of each family."""
        varied: dict[int, Case] = {}
        stood_in_for = self._session.subject.stood_in_for
        for index, sample in enumerate(self._session.subject.samples):
            if index in stood_in_for and not (self._check.any_size and stood_in_for[index]):
                continue
            root = Case.of(self._session, Variation(index))
            usable = planner.works(root, root.variation)
            if usable:
                try:
                    with self._session.step(self._check.name, root.variation):
                        require_needs(self._check, root, self._selected)
                except Skip as skip:
                    self._skip_reason = self._skip_reason or str(skip)
                    continue
                except Fatal:
                    usable = False
            # A compile is too costly to repeat for each dtype of each sample.
            if sample.family not in varied or (self._check.inputs and not self._check.compiles):
                yield root.variation
            if usable and index not in stood_in_for:
                varied.setdefault(sample.family, root)
        for root in list(varied.values())[:MAX_VARIED_SAMPLES]:
            yield from self._variations(root)

    def _fatal(self, death: Death) -> Failure:
        case = Case.of(self._session, death.step.variation)
        return Failure(case, fatal_mismatch(self._check, case, death), death)

    def _try(self, variation: Variation) -> Failure | None:
        try:
            case = Case.of(self._session, variation)
            error = case.refusal
            if variation.changes:
                self._steps += case.steps * (
                    _BACKWARD_STEPS_FACTOR if {"backward", "interpreter"} & set(self._check.uses) else 1
                )
            if (
                error
                and not interpreter_limit(error)
                and not wording.is_aliasing_error(error)
                and (variation.changes or case.sample.may_be_refused)
            ):
                self._refusals[summarize(error, 1)] += 1
            mismatch = judge(self._check, case, self._selected)
        except Impossible:
            return None
        except Skip as skip:
            self._refused_by_reference += isinstance(skip, ReferenceRefuses)
            self._skip_reason = self._skip_reason or str(skip)
            return None
        except Fatal as fatal:
            if fatal.death.step.phase == "reference" and fatal.death.kind != "crash" and variation.changes:
                self._refused_by_reference += 1  # a slow or hungry reference says nothing of the op
                return None
            owner = self._owners.get(fatal.death.step.phase)
            self._avoid(fatal.death, owner or self._check.name)
            self._left_out_for = owner or self._left_out_for
            return None if owner else self._fatal(fatal.death)
        self._judged += 1
        if self._check.compares and not error and not (case.repeats and case.eager.values):
            self._uncompared += 1
        return Failure(case, mismatch) if mismatch else None

    def _try_smaller(self, variation: Variation) -> Failure | None:
        try:
            case = Case.of(self._session, variation)
            if case.refusal and not variation.changes:
                return None
            mismatch = judge(self._check, case, self._selected)
        except (Skip, Impossible):
            return None
        except Fatal as fatal:
            return self._fatal(fatal.death)
        return Failure(case, mismatch) if mismatch else None

    def _failures(self) -> list[Failure]:
        """One for each fault, which is a code and the kinds of input that show it."""
        for step, death in self._session.subject.deaths.items():
            if step.phase == "eager" and (owner := self._owners.get(step.phase)):
                self._avoid(death, owner)
        found: list[Failure] = []

        def is_new(failure: Failure) -> bool:
            alike = (known.input_kinds for known in found if known.mismatch.code == failure.mismatch.code)
            return not any(is_no_worse(failure.input_kinds, known) for known in alike)

        def adds_faults(variation: Variation) -> bool:
            subject, before = self._session.subject, len(found)
            while failure := self._try(variation):
                failure = failure._replace(input_kinds=kinds_of(variation, subject))
                if not is_new(failure):
                    break
                shrinks = self._check.inputs and variation.sample not in subject.stood_in_for
                budget = _COMPILE_SHRINK_ATTEMPTS if self._check.compiles else _SHRINK_ATTEMPTS
                failure = shrink(failure, self._try_smaller, budget) if shrinks else failure
                found.extend([failure] if is_new(failure) else [])
                if failure.input_kinds or failure.death or not self._exhaustive:
                    break
                # It shows on every input, so the check may look past it, here too.
                self._session.settled_codes.add(failure.mismatch.code)
            return len(found) > before

        for variation in self._inputs():
            if reporter := next(
                (by for kinds, by in self._avoided.items() if kinds <= variation.kinds), None
            ):
                self._left_out_for = reporter
            elif variation.changes and self._session.out_of_time:
                self._out_of_time = True
                break
            elif self._steps > _INTERPRETER_STEPS and self._judged >= _LEAST_INPUTS:
                self._over_budget = True
                break
            elif adds_faults(variation):
                if len(found) >= (MAX_FAULTS if self._exhaustive else 1):
                    self._stopped_at_faults = True
                    break
            elif self._judged and self._session.subject.is_control:
                break
        return found

    def _result(self, status: Status, message: str, **details: Any) -> Result:
        return Result(
            self._session.subject.name,
            self._check.name,
            status,
            message,
            str(self._session.device),
            self._judged,
            self._refusals.total(),
            tuple(text for text, _ in self._refusals.most_common(_MAX_LIMITS)),
            seconds=round(time.monotonic() - self._start, 3),
            complete=self._left_out_for in ("", self._check.name)
            and not (self._out_of_time or self._over_budget or self._stopped_at_faults),
            **details,
        )

    def _failed(self, failure: Failure, number: int) -> Result:
        case, mismatch, death, kinds = failure
        caused_by = None if death else root_cause(self._check, case, mismatch, self._checks)
        if caused_by:
            mismatch.cause, mismatch.fix = f"This input fails {caused_by} too.", f"Fix {caused_by} first."
        explained = explain(self._check.name, case, mismatch, number, may_run=not death)
        raises = (death and death.kind != STRAY) or (mismatch.error and self._check.severity == "wrong")
        return self._result(
            "failed",
            **explained._asdict(),
            summary=mismatch.summary,
            code=mismatch.code,
            severity="crash" if raises else self._check.severity,
            input_kinds=tuple(sorted(kinds)),
            caused_by=caused_by,
            in_op=op_at_fault(case, mismatch),
        )

    def _verdict(self) -> list[Result]:
        try:
            failures = self._failures()
        finally:
            self._session.settled_codes.clear()
        if failures:
            return [self._failed(failure, number) for number, failure in enumerate(failures, 1)]
        left_out = (
            self._left_out_for
            and f"inputs that kill or corrupt the process were left out; see {self._left_out_for}"
        )
        if not self._judged:
            return [self._result("skipped", left_out or self._skip_reason or "no input applies")]
        refused = self._refusals.total()
        caveats = (
            left_out,
            self._out_of_time and "stopped early, at the time limit",
            self._over_budget and "stopped early, at the Triton interpreter's budget",
            self._has_fixed_sizes and all(self._has_fixed_sizes) and "no size could be varied",
            refused > self._judged and "most varied inputs were refused",
            self._refused_by_reference > self._judged
            and "the reference raises on most inputs that the op takes",
            self._uncompared == self._judged
            and "no values were compared, as the op returns none that repeat",
        )
        caveat = ", ".join(each for each in caveats if each)
        notes = (
            f"{self._judged} input{'s' * (self._judged != 1)}",
            refused and f"{refused} more refused by the op",
            self._refused_by_reference and f"{self._refused_by_reference} more refused by the reference",
            caveat,
        )
        return [self._result("passed", ", ".join(note for note in notes if note), caveat=caveat or None)]

    def run(self) -> list[Result]:
        """One result, or one for each fault. Raises Fatal for a death that no input explains."""
        self._session.started = self._start
        factor = COMPILE_TIME_FACTOR if self._check.compiles else 1
        self._session.time_limit = self._session.settings.timeout * factor
        try:
            with self._session.step(self._check.name, None):
                return self._verdict()
        except Fatal:
            raise
        except Exception as error:
            summary = f"the plugin raised {summarize(error, 1)}"
            return [error_result(self._session.subject, self._check, summary, traceback.format_exc())]
