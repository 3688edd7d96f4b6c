"""The kernel touches only its tensors' memory, and writes all of what it returns."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from pytest_natten._checks import scripts as s
from pytest_natten._checks.registry import Mismatch, check, differing
from pytest_natten._harness.backward import GRADIENT, baseline, run_both_ways, working_labels
from pytest_natten._harness.case import Case, Values, frozen
from pytest_natten._harness.collisions import repeated_indices
from pytest_natten._harness.compare import Comparison, Difference
from pytest_natten._harness.errors import Fatal, Skip
from pytest_natten._harness.poison import POISONS, Poison
from pytest_natten._harness.strays import FAR_OUTSIDE, STRAY, between_guards
from pytest_natten._inputs.variations import Fill, Impossible, Relayout, Share, Variation
from pytest_natten._inputs.variations.plants import Plant
from pytest_natten._planning import planner

CHECKS = ("kernel.bounds", "kernel.uninitialised")
_GUARDED = "guarded run"
_RERUNS, _CONFIRMATIONS = 6, 3  # atomics make runs differ, and by chance agree
_MASK = "Mask the loads and stores of the last tile, and check every bound against the tensor's own sizes."


class PoisonedRun(NamedTuple):
    values: Values
    overwritten: str | None


def _run(case: Case, around: Poison, allocated: Poison) -> PoisonedRun:
    """Forward and backward. An access that hits a guard page ends the process in this step."""
    labels = working_labels(case)
    try:
        with case.session.step(_GUARDED, case.variation):
            values, overwritten = between_guards(
                case.call, lambda call: run_both_ways(case, call, labels), around, allocated
            )
            return PoisonedRun(frozen(values), overwritten)
    except Fatal as fatal:
        if fatal.death.kind != "crash":
            raise Skip("the op is too slow, or too large, to run between guard bands") from None
        return PoisonedRun({}, FAR_OUTSIDE)


class Finding(NamedTuple):
    kind: str  # "write", "read" or "uninitialised"
    detail: str | Difference
    poisons: tuple[Poison, Poison]


def _examine(case: Case) -> Finding | None:
    case.skip_unless_it_repeats()
    # Neighbouring inputs take turns with the poisons, which costs less than all poisons on each.
    turn = zlib.crc32(str(case.variation).encode()) % len(POISONS)
    for poison in [POISONS[turn]] if case.variation.changes and not case.session.shrinking else POISONS:
        first = _run(case, poison, poison)
        other = POISONS[POISONS.index(poison) - 1]
        if first.overwritten:
            return Finding("write", first.overwritten, (poison, other))
        if not _difference(case, first.values, baseline(case)):
            continue
        # Only a result that follows the poison is this fault: others have checks of their own.
        reruns = [_run(case, poison, poison).values for _ in range(_RERUNS)]
        for other in (candidate for candidate in POISONS if candidate != poison):
            for kind, poisons in (("read", (other, poison)), ("uninitialised", (poison, other))):
                runs = (_run(case, *poisons).values for _ in range(_CONFIRMATIONS))
                found = (_difference(case, values, first.values, reruns) for values in runs)
                if (difference := next(found)) and all(found):
                    drifts = _difference(case, _run(case, poison, poison).values, first.values, reruns)
                    return None if drifts else Finding(kind, difference, (poison, other))
    return None


def _difference(
    case: Case, first: Values, second: Values, reruns: Sequence[Values] = ()
) -> Difference | None:
    # A sensitivity that is measured on garbage would excuse the garbage.
    return Comparison(case, second, measured=False, reruns=reruns).first_difference(first)


def _finding(case: Case) -> Finding | None:
    return case.once(("poison", case.session.shrinking), lambda: _examine(case))


def _failed_check(root: Case, variation: Variation) -> str | None:
    try:
        case = root.varied(variation)
        with case.session.step(CHECKS[0], variation):
            finding = None if case.refusal else _finding(case)
    except (Skip, Impossible, Fatal):
        return None
    return finding and CHECKS[finding.kind == "uninitialised"]


def culprit(case: Case) -> str | None:
    """The check that the input fails, layouts aside, if its result holds stray memory."""
    return _failed_check(case, case.variation.minus(*case.variation.of(Relayout), *case.variation.of(Share)))


def fails(root: Case, name: str) -> bool:
    """That check fails on an input of its own, so no other needs to report the fault."""
    inputs = (root.variation, *_inputs(root))
    return any(_failed_check(root, variation) == name for variation in inputs)


def _script(labels: Sequence[str], finding: Finding) -> s.Script:
    def guarded(poison: Poison) -> Values:
        return s.run(s.guarded(s.inputs(), poison.around_floats, poison.around_integers), labels)

    def poisoned(poison: Poison, run: Values) -> Values:
        return s.under(s.poisoned, poison.allocations, do=s.later(run))

    first, second = finding.poisons
    if finding.kind == "uninitialised":
        return s.same(*(poisoned(poison, s.run(s.inputs(), labels)) for poison in (first, second)))
    if finding.kind == "read":
        return s.same(guarded(first), guarded(second))
    return s.equal(s.after(poisoned(first, guarded(first)), s.overwritten_guards()), 0)


def stray_write(place: str, labels: Sequence[str], poisons: tuple[Poison, Poison] = POISONS[:2]) -> Mismatch:
    """`place` is the tensor next to which the op wrote, and `labels` the inputs that required grad."""
    return Mismatch(
        f"the op {'reaches far' if place == FAR_OUTSIDE else 'writes'} outside {place}",
        {"guard page": "it was touched, which ended the process"}
        if place == FAR_OUTSIDE
        else {"guard band": "the poison next to it was overwritten"},
        code="writes_outside",
        effect="Other tensors, or the heap, are corrupted.",
        cause="A whole tile is stored where only part of it fits, or strides are ignored.",
        fix=_MASK,
        script=_script(labels, Finding("write", place, poisons)),
    )


def _part(difference: Difference) -> str:
    return "backward" if difference.label.startswith(GRADIENT) else "kernel"


_SWEPT = planner.favouring(
    "sizes", "empty", "ranks", "broadcasts", "arguments", "overloads", "dtypes", layouts=("padded", "strided")
)


def _inputs(root: Case) -> list[Variation]:
    """With values on which a kernel may return early, or find nothing to write."""
    base = planner.plan_of(root).base
    special = [*planner.degenerate(root), *planner.non_finite(root)]
    # The first of each kind of plant, and all of those in masks and indices.
    by_kind = {
        (plant.value, plant.part, () if plant.labels[0] in root.floats else plant.labels): variation
        for variation in reversed(special)
        for plant in variation.of(Plant)
        if plant.part in ("in one row", "everywhere") and not plant.is_far
    }
    fills = (base.plus(Fill(pattern)) for pattern in ("zeros", "negative", "ties"))
    return [*_SWEPT(root), *fills, *reversed(by_kind.values())]


@check("kernel.bounds", inputs=_inputs, owns=STRAY)
def bounds(case: Case) -> Mismatch | None:
    """The kernel and its backward read and write nothing outside their tensors."""
    finding = _finding(case)
    if finding is None or finding.kind == "uninitialised":
        return None
    if isinstance(finding.detail, str):
        return stray_write(finding.detail, working_labels(case), finding.poisons)
    return differing(
        "the result depends on memory outside the input tensors",
        finding.detail,
        "one poison",
        "another",
        code="reads_outside",
        effect="Whatever lies next to the tensor leaks into the result, or the process crashes at a "
        "page boundary.",
        cause="A load goes past the end or ignores strides. Multiplying it by zero does not help: "
        "0 * NaN is NaN.",
        fix=_MASK,
        part=_part(finding.detail),
        script=_script(working_labels(case), finding),
    )


@check("kernel.uninitialised", inputs=_inputs)
def uninitialised(case: Case) -> Mismatch | None:
    """No result or gradient depends on what freshly allocated memory happens to hold."""
    finding = _finding(case)
    if finding is None or finding.kind != "uninitialised":
        return None
    assert isinstance(finding.detail, Difference)
    repeated = next(repeated_indices(case), None)
    return differing(
        "the result holds, or depends on, uninitialised memory",
        finding.detail,
        "one poison",
        "another",
        effect="Results vary from run to run, and are sometimes NaN.",
        cause="Part of a torch.empty is never written (padding, a tail, an early return), or it is added to.",
        fix="Write every element, or allocate with torch.zeros."
        + (f" If {repeated} must not repeat an index, raise when it does." if repeated else ""),
        part=_part(finding.detail),
        script=_script(working_labels(case), finding),
    )
