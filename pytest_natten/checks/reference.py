"""The op computes what its reference computes."""

import contextlib

import torch

from .._engine import planner
from .._engine.case import Case, Values
from .._engine.compare import Comparison
from .._engine.errors import OpError, Skip
from .._engine.reference import reference_values, run_reference
from ..inputs.call import Call, is_plain
from ..inputs.variations import Fill, Resize, SetArgument, Variation
from .kernel import is_laid_out
from .registry import Mismatch, check, differing, raising


def _needs_reference(root: Case) -> None:
    if root.op.spec.reference is None:
        raise Skip("no reference was given")


def _likely_cause(case: Case) -> str:
    changes = (
        case.variation.minus(*planner.plan_of(case).base.changes)
        if case.variation.changes
        else case.variation
    )
    kinds = changes.kinds
    if changes.of(SetArgument):
        return f"The kernel mishandles {changes.of(SetArgument)[0]}."
    if is_laid_out(case.call):
        return "The kernel ignores strides or the storage offset; see kernel.layout."
    if kinds & {"dtypes", "mixed_dtypes"}:
        return "The path for this dtype is wrong, or accumulates in it; see kernel.precision."
    if "values" in kinds and case.variation.pattern != "random":
        return f"An overflow, a cancellation or a missed branch on {case.variation.pattern} values."
    if any(change.size > change.group.size or change.size % 4 for change in changes.of(Resize)):
        return (
            "The sample passes, so this size takes another path: a tail after the last whole tile, or "
            "a fixed limit."
        )
    return "The kernel and the reference compute different things."


def _structure(case: Case, expected: Values) -> Mismatch | None:
    """Judged on the samples only: a reference is seldom written with other dtypes in mind."""
    actual = case.eager.values
    if not expected or set(expected) - set(actual):
        rows = {"op": ", ".join(actual) or "nothing", "reference": ", ".join(expected) or "nothing"}
        return Mismatch(
            "the op and its reference do not return the same results",
            rows,
            fix="Return the op's results from the reference, in the same order. Trailing ones "
            "may be left out.",
            script="assert len(run(inputs())) >= len(run(inputs(), reference)) > 0",
        )
    for label, due in expected.items():
        got = actual[label]
        comparable = is_plain(got) and is_plain(due) and case.variation.sample == 0
        if (
            comparable
            and got.dtype != due.dtype
            and (got.is_floating_point(), due.dtype) != (True, torch.float64)
        ):
            if got.is_floating_point() and due.is_floating_point() and due.itemsize > got.itemsize == 2:
                continue  # the reference stays in the wide dtype that it computes in
            return Mismatch(
                f"the op and its reference disagree on the dtype of {label}",
                {"op": got.dtype, "reference": due.dtype},
                fix="Return the same dtype from both.",
                script=f"assert run(inputs())[{label!r}].dtype == run(inputs(), reference)[{label!r}].dtype",
            )
    return None


def _inputs(root: Case) -> list[Variation]:
    plan = planner.plan_of(root)
    # Squares of these overflow float16. Only a reference can tell whether that is to be expected.
    halves = plan.casts_to(torch.float16)
    return [*planner.with_long_axes(root), *(plan.base.plus(cast, Fill("large")) for cast in halves)]


@check("reference.values", inputs=_inputs, needs=_needs_reference)
def values(case: Case) -> Mismatch | None:
    """The results, and the arguments that it writes to, match the reference's."""
    if case.eager.random:
        raise Skip("the op is random")
    if not case.variation.changes and not case.variation.sample:
        try:
            run_reference(case, case.call)
        except OpError as failure:
            fix = "Give the reference the same arguments as the op."
            return raising(
                "the reference raises on the sample", failure, fix=fix, script="run(inputs(), reference)"
            )
    expected = reference_values(case)
    if not case.variation.changes and (mismatch := _structure(case, expected)):
        return mismatch

    def recompute(call: Call) -> Values:
        return run_reference(case, call)

    actual = case.eager.values
    difference = Comparison(case, expected, recompute=recompute, against_truth=True).first_difference(actual)
    script = "check(run(inputs()), run(inputs(), reference))"
    if difference:  # the reference may be the less accurate one
        with contextlib.suppress(OpError):
            wide = case.call.widened(torch.float64)
            precise = Comparison(case, recompute(wide), recompute=recompute, around=wide, against_truth=True)
            difference = precise.first_difference(actual, also_rounded=expected)
            script = "check(run(inputs()), run(widened(inputs(), torch.float64), reference))"
    if difference is None:
        return None
    return differing(
        "the op and its reference disagree",
        difference,
        "op",
        "reference",
        cause=_likely_cause(case),
        fix="Correct the kernel, or make it reject this input with an exception. If the difference is "
        "meant, set rtol and atol.",
        script=script,
    )
