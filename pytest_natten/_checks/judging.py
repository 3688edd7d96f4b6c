"""Puts one input to one check, and sets aside mismatches that are no fault, or another check's."""

from pytest_natten._checks import eager, memory, opaque
from pytest_natten._checks import scripts as s
from pytest_natten._checks.registry import Check, Mismatch, raising
from pytest_natten._harness.case import Case
from pytest_natten._harness.collisions import with_equal_writes, writes_collide
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._triton_private.launches import interpreter_limit


def require_needs(check: Check, root: Case, selected: frozenset[str]) -> None:
    """Raises Skip if the check does not apply to this sample, which the op accepts."""
    opaque.skip_if_opaque(check, root, selected)
    if check.needs:
        check.needs(root)


def judge(check: Check, case: Case, selected: frozenset[str]) -> Mismatch | None:
    """`selected` names all checks of this run. Raises Skip, Impossible or Fatal."""
    if limit := interpreter_limit(case.refusal):
        raise Skip(str(limit))
    case.session.gave_up = None
    try:
        mismatch = _judge(check, case, selected)
    except Skip:
        if case.session.gave_up and not case.variation.changes:  # the truer reason
            raise Skip(str(case.session.gave_up)) from None
        raise
    if mismatch and (limit := interpreter_limit(mismatch.error) or case.session.gave_up):
        raise Skip(str(limit))
    return mismatch


def _judge(check: Check, case: Case, selected: frozenset[str]) -> Mismatch | None:
    if case.refusal and not check.sees_refusals:
        if not case.variation.changes and "eager.runs" not in selected:
            return eager.runs(case)  # or the run would be green with nothing checked
        raise Skip("the sample does not run; see eager.runs")
    unlimited = check.compiles or not case.variation.changes
    with case.session.step(
        check.name, case.variation, float("inf") if unlimited else 3 * case.session.call_seconds
    ):
        try:
            mismatch = opaque.verdict(check, case, selected)
            if mismatch and not mismatch.error and check.compares:
                _skip_if_explained(check, case, mismatch, selected)
            return mismatch
        except OpError as failure:
            return raising(
                f"{failure.where} raises on an input that it accepted before",
                failure,
                code="raises_sometimes",
                cause="It keeps state between calls, or depends on where its inputs lie in memory.",
                script=s.repeats(s.later(s.run(s.inputs()))),
            )


def _skip_if_explained(check: Check, case: Case, mismatch: Mismatch, selected: frozenset[str]) -> None:
    """Values may differ because two writes collide, which is no fault, or because they hold stray memory."""
    if case.variation.changes and writes_collide(case) and not _fails_either_way(check, case, mismatch):
        raise Skip("the op writes twice to one index, and either write may win")
    culprit = memory.culprit(case)
    if not culprit and mismatch.uses_other_values and (other := case.with_other_values()):
        culprit = memory.culprit(other)
    if culprit and culprit in selected and not case.session.shrinking and memory.fails(case.root, culprit):
        raise Skip(f"the result holds stray memory; see {culprit}")
    if culprit:
        mismatch.cause, mismatch.fix = "The result holds stray memory on this input.", f"See {culprit}."
        mismatch.holds_stray_memory = True


def _fails_either_way(check: Check, case: Case, mismatch: Mismatch) -> bool:
    """It fails with equal data in the colliding rows too.

    That cannot be tried for gradients, since finite differences make the rows unequal again, nor where
    further inputs are involved, which have collisions of their own.
    """
    if "backward" in check.uses or mismatch.uses_other_values:
        return False
    settled = with_equal_writes(case)
    return settled is not None and check.function(settled) is not None
