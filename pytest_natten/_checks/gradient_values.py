"""The gradients are the derivative of the forward."""

import contextlib
import math
from collections.abc import Sequence

import torch

from pytest_natten._checks import scripts as s
from pytest_natten._checks.registry import Mismatch, check, differing, raising
from pytest_natten._harness.backward import (
    BACKWARD,
    GRADIENT,
    Graph,
    backward_of,
    cotangent,
    differentiable,
    working_labels,
)
from pytest_natten._harness.case import Case, Values, frozen
from pytest_natten._harness.collisions import repeated_indices
from pytest_natten._harness.compare import (
    Comparison,
    Difference,
    difference_at,
    nudged,
    precision_of,
    systematic,
    typical_in_sample,
)
from pytest_natten._harness.errors import Fatal, OpError, Skip
from pytest_natten._harness.reference import like_the_op
from pytest_natten._harness.slopes import Slope, SlopeVerdict
from pytest_natten._harness.tracing import forward_ops
from pytest_natten._inputs.call import Call, argument_of, is_inexact, is_plain
from pytest_natten._inputs.variations import (
    GENERIC_PATTERNS,
    Cast,
    Fill,
    Impossible,
    Overload,
    SetArgument,
    Variation,
)
from pytest_natten._planning import planner
from pytest_natten._torch_private import ops, wording

_EFFECT = "Training silently follows a wrong gradient."
_SHOWN_ELEMENTS = 64
_FORMS = frozenset({"arguments", "ranks", "broadcasts"})
_TIED = ("ties", "constant")
_WRONG = ("differs", "flat")


def has_backward(root: Case) -> None:
    labels, reason, _ = differentiable(root)
    if not labels:
        raise Skip(reason)


def only_gradients(values: Values) -> Values:
    return {label: value for label, value in values.items() if label.startswith(GRADIENT)}


def _used_outputs(case: Case) -> list[str]:
    return case.once(
        "used outputs", lambda: list(Graph(case, case.call.copy(), differentiable(case).labels).outputs)
    )


def _same_cotangents(case: Case, graph: Graph) -> dict[str, torch.Tensor]:
    """For another run, those of the op's own: a result that overflows in one run is masked in both."""
    own, weights = backward_of(case), {}
    for label in _used_outputs(case):
        output = graph.outputs[label]
        weights[label] = cotangent(label, own[label] if own[label].shape == output.shape else output).to(
            output
        )
    return weights


def _against_reference(case: Case, labels: Sequence[str]) -> Difference | bool:
    """True if the gradients match the reference's, False if it has none to give."""
    if case.session.spec.reference is None or case.eager.random:
        return False
    return case.once("gradients against the reference", lambda: _compared_with_reference(case, labels))


def _compared_with_reference(case: Case, labels: Sequence[str], at: Call | None = None) -> Difference | bool:
    assert case.session.spec.reference
    reference, used = like_the_op(case, case.session.spec.reference), _used_outputs(case)

    def recompute(call: Call) -> Values:
        with case.session.step("reference", case.variation):
            graph = Graph(case, call.copy(), labels, reference)
            if not set(used) <= set(graph.outputs):
                raise Skip("the reference is not differentiable")
            return graph.gradients(_same_cotangents(case, graph))

    try:
        expected = recompute(at or case.call)
    except (OpError, Skip):
        return False
    comparison = Comparison(case, expected, recompute=recompute, around=at, against_truth=True)
    if not all(bool(gradient.sum().isfinite()) for gradient in expected.values()):
        return False
    return comparison.first_difference(backward_of(case)) or True


def _lost_finite(case: Case, labels: Sequence[str], difference: Difference | bool) -> Mismatch | None:
    """The op's gradient is NaN or infinite where the reference's is an ordinary number."""
    if not isinstance(difference, Difference) or difference.wrong is None or precision_of(case).itemsize == 2:
        return None
    wrong = difference.wrong & ~difference.actual.isfinite().cpu()
    if not wrong.any():
        return None
    runs = s.run(s.inputs(), labels), s.run(s.inputs(), labels, reference=case.session.spec.reference)
    difference = difference_at(difference.label, difference.actual, difference.expected, wrong)
    return differing(
        f"the {difference.label} is not finite, and the reference's is",
        difference,
        "op",
        "reference",
        code="not_finite",
        effect="One such input turns every weight into NaN.",
        cause="The backward divides zero by zero, or multiplies zero by an infinity.",
        fix="Guard the formula as the forward is guarded, with a select and not with a product.",
        part="backward",
        script=s.same(*(s.at(run, difference.label, difference.worst) for run in runs)),
    )


def lost_finite_gradient(case: Case) -> Mismatch | None:
    labels = working_labels(case)
    if not labels or all(bool(g.isfinite().all()) for g in only_gradients(backward_of(case)).values()):
        return None
    return _lost_finite(case, labels, _against_reference(case, labels))


def _silently_absent(root: Case) -> Mismatch | None:
    """The sample asks for a gradient, the result has a slope, and the backward says nothing."""
    output = next(iter(root.eager.values), "")
    result = root.eager.values.get(output)
    # A recorded op may be the inside of an autograd.Function, which gives it its gradient.
    if root.session.subject.recorded or (root.overload and ops.is_built_in(root.overload)):
        return None
    # Further results may be marked as not differentiable on purpose, as a logsumexp often is.
    is_cut_off = differentiable(root).silent or (working_labels(root) and output not in _used_outputs(root))
    if not (is_cut_off and output.startswith("output") and is_plain(result) and is_inexact(result)):
        return None
    assert result is not None
    for label in (label for label in root.floats if label in root.sample.requires_grad):
        with contextlib.suppress(OpError):
            slope = Slope(root, root.call.dense(), label, {output: cotangent(output, result)})
            verdict = slope.judge(torch.zeros_like(root.call.tensors[label]), 0.0)
            if verdict.kind == "differs" and not _reference_detaches(root, label, output):
                direction = s.inputs(Call({label: slope.direction}, ()))
                others = [] if differentiable(root).silent else _used_outputs(root)
                return Mismatch(
                    f"{label} requires grad and affects the result, but gets no gradient, and no error is "
                    "raised",
                    {
                        "compared": f"the slope along a random direction is {verdict.numeric:.6g} by "
                        "finite differences"
                    },
                    code=f"no_gradient.{argument_of(label)}",
                    effect="Everything before this op silently stops learning.",
                    cause=f"Autograd does not know the op: {differentiable(root).reason}."
                    if differentiable(root).silent
                    else f"{output} is detached or marked as not differentiable, unlike the reference's.",
                    fix="Register a backward. If the op is for inference, raise when an input requires grad, "
                    "or give the sample requires_grad=False.",
                    script=s.equal(
                        s.slope_by_backward(s.inputs(), [label], direction),
                        s.slope_by_differences(s.inputs(), [output, *others], direction, verdict.step),
                        verdict.tolerance,
                    ),
                )
    return None


def _reference_detaches(root: Case, label: str, output: str) -> bool:
    """Without a reference, only an op that has no backward at all is known not to mean it."""
    reference = root.session.spec.reference
    if reference is None:
        return not differentiable(root).silent
    with contextlib.suppress(OpError):
        return output not in Graph(root, root.call.copy(), [label], like_the_op(root, reference)).outputs
    return True


def _needs_gradients(root: Case) -> None:
    if differentiable(root).labels or not root.once("silently absent", lambda: _silently_absent(root)):
        has_backward(root)


def _widest(root: Case) -> torch.dtype:
    """The most precise dtype in which forward and backward both run."""

    def compute() -> torch.dtype:
        for dtype in (torch.float64, torch.float32):
            with contextlib.suppress(OpError, TypeError):
                Graph(root, root.call.copy().widened(dtype), differentiable(root).labels).gradients()
                return dtype
        return root.sample.dtype or torch.float32

    return root.once("widest backward", compute)


def _verdicts(
    case: Case, call: Call, labels: Sequence[str], outputs: Sequence[str] | None = None, draw: int = 0
) -> dict[str, tuple[SlopeVerdict, Slope, torch.Tensor]]:
    graph = Graph(case, call.copy(), labels)
    weights = {k: w for k, w in graph.cotangents().items() if outputs is None or k in outputs}
    gradients = graph.gradients(frozen(weights))  # a backward that overwrites them is grad.repeatable's
    found = {}
    for label in labels:
        slope, gradient = Slope(case, call, label, weights, draw), gradients[GRADIENT + label]
        found[label] = slope.judge(gradient, typical_in_sample(case, GRADIENT + label)), slope, gradient
    return found


def _verdict_near(case: Case, variation: Variation, label: str) -> SlopeVerdict:
    with contextlib.suppress(Impossible, OpError, Skip, Fatal):
        other = case.varied(variation)
        if label in other.call.tensors:  # an optional one may be given by the variation alone
            return _verdicts(other, other.call.widened(_widest(case.root)), [label], draw=2)[label][0]
    return SlopeVerdict("unclear")


def _formula_advice(case: Case, wide: Call, label: str, verdict: SlopeVerdict) -> tuple[str, str] | None:
    """What other inputs tell about a formula that is wrong on this one."""
    if real := {k: t.real.to(t.dtype) for k, t in wide.tensors.items() if t.is_complex()}:
        with contextlib.suppress(OpError):
            if _verdicts(case, wide.replace(real), [label])[label][0].kind == "agrees":
                return "The backward is right where the inputs are real, so a conjugate is missing.", (
                    "Multiply grad_output by the .conj() of the derivative, as autograd expects."
                )
    repeated = next(repeated_indices(case), None)
    if repeated and _verdict_near(case, planner.plan_of(case).base, label).kind == "agrees":
        return f"{repeated} repeats an index, and the backward keeps only one of its gradients.", (
            "Add them up, with index_add_, scatter_add_ or index_put_(..., accumulate=True)."
        )
    other = _verdict_near(case, planner.at_usual_sizes(case).plus(Fill("random", 2)), label)
    if verdict.numeric and other.kind == "differs" and other.numeric:
        factor = verdict.analytic / verdict.numeric
        if math.isclose(factor, other.analytic / other.numeric, rel_tol=1e-3):
            return f"The backward gives {factor:.3g} times the derivative.", (
                "Correct the factor. If the op scales or reverses its gradient on purpose, give it a "
                "reference that does the same."
            )
    return None


def _has_own_backward(case: Case) -> bool:
    if case.overload or forward_ops(case):
        return True
    graph = Graph(case, case.call.copy(), differentiable(case).labels)
    nodes = [output.grad_fn for output in graph.outputs.values() if output.grad_fn]
    seen = set(nodes)
    for node in nodes:
        if isinstance(node, torch.autograd.function.BackwardCFunction) or "CppNode" in node.name():
            return True
        nodes += (behind := {each for each, _ in node.next_functions if each} - seen)
        seen |= behind
    return False


def _likely_cause(
    case: Case, wide: Call, label: str, verdict: SlopeVerdict, gradient: torch.Tensor
) -> tuple[str, str]:
    outputs = _used_outputs(case)
    if not bool(gradient.isfinite().all()):
        return (
            "The backward divides by zero or overflows where the forward is smooth.",
            "Rewrite the formula so that it is finite there.",
        )
    if len(outputs) > 1:
        wrong = [o for o in outputs if _verdicts(case, wide, [label], [o])[label][0].kind == "differs"]
        if 0 < len(wrong) < len(outputs):
            return f"The backward mishandles or ignores the gradient that arrives for {wrong[0]}.", (
                "Propagate it, or call ctx.mark_non_differentiable on that output in setup_context."
            )
    if not bool(gradient.any()):
        return f"The backward returns None or zeros for {label}.", (
            f"Return its gradient. If {label} is never trained, give the sample requires_grad=True on the "
            "other inputs only."
        )
    fix = "Derive the formula again, and compare it with autograd on a plain torch version."
    for change in (change for change in case.variation.changes if change.kinds & _FORMS):
        if _verdict_near(case, case.variation.minus(change), label).kind == "agrees":
            return f"The backward does not account for {change}: it is right without that.", fix
    if advice := _formula_advice(case, wide, label, verdict):
        return advice
    if _has_own_backward(case):
        return "A term or a factor is missing from the formula, or it holds for some sizes only.", fix
    return (
        "No backward is written by hand, so the forward stops a gradient, as .detach() does.",
        "Keep the value in the graph. If that is meant, give the op a reference that does the same.",
    )


def _code_of(label: str) -> str:
    return f"wrong_gradient.{argument_of(label)}"


def _wrong_slope(
    case: Case, wide: Call, label: str, verdict: SlopeVerdict, slope: Slope, gradient: torch.Tensor
) -> Mismatch:
    rows: dict[str, object] = {
        "compared": f"the slope along one direction: {verdict.analytic:.6g} by the backward, "
        f"{verdict.numeric:.6g} by finite differences"
    }
    if gradient.numel() <= _SHOWN_ELEMENTS and not gradient.is_complex():
        rows.update({"backward": gradient, "numerical": slope.elementwise(verdict.step)})
    cause, fix = _likely_cause(case, wide, label, verdict, gradient)
    direction = s.inputs(Call({label: slope.direction}, ()))
    return Mismatch(
        f"the gradient of {label} is not the derivative of the forward",
        rows,
        effect=_EFFECT,
        cause=cause,
        fix=fix,
        part="backward",
        code=_code_of(label),
        script=s.equal(
            s.slope_by_backward(s.inputs(wide), differentiable(case).labels, direction),
            s.slope_by_differences(s.inputs(wide), _used_outputs(case), direction, verdict.step),
            verdict.tolerance,
        ),
    )


def _is_step_function(case: Case) -> bool:
    """Flat on ordinary values, not only where it saturates. Its gradient is then a surrogate, by design."""
    plan = planner.plan_of(case)
    ordinary = case.varied(plan.base.plus(*case.variation.of(SetArgument), *case.variation.of(Overload)))

    def compute() -> bool:
        found = _verdicts(
            ordinary, ordinary.call.widened(_widest(case.root)), differentiable(ordinary).labels
        )
        return any(verdict.kind in ("flat", "stepped") for verdict, _, _ in found.values())

    return ordinary.once("step function", compute)


def _by_finite_differences(case: Case, wide: Call, labels: Sequence[str]) -> Mismatch | str:
    """A mismatch, or "agrees", "flat" or "unclear"."""
    found = _verdicts(case, wide, labels)
    kinds = {verdict.kind for verdict, _, _ in found.values()}
    if "stepped" in kinds or ("flat" in kinds and _is_step_function(case)):
        return "flat"
    for label, (verdict, slope, gradient) in found.items():
        if verdict.kind not in _WRONG or _code_of(label) in case.session.settled_codes:
            continue
        # At a tie, any subgradient is right. Just beside it there is only one.
        beside = nudged(case, wide, max(1e-2, 4 * torch.finfo(gradient.dtype).eps), trial=2, zeros_as=10)
        degenerate = 0 in case.call.tensors[label].stride()  # equal rows: a singular matrix, for one
        if (
            not (degenerate or bool(gradient.isfinite().all()))
            or _verdicts(case, beside, [label], draw=1)[label][0].kind in _WRONG
        ):
            return _wrong_slope(case, wide, label, verdict, slope, gradient)
    for label, (verdict, slope, gradient) in found.items() if case.variation.pattern in _TIED else ():
        domain = case.sample.domains.get(label)
        if verdict.kind != "agrees" and domain and domain.elementwise and bool(gradient.isfinite().all()):
            # Along a direction that keeps the ties, every subgradient gives the same slope.
            slope.keep_ties()
            verdict = slope.judge(gradient, typical_in_sample(case, GRADIENT + label))
            if verdict.kind == "differs" and not _agrees_with_reference(case, labels):
                mismatch = _wrong_slope(case, wide, label, verdict, slope, gradient)
                mismatch.cause = "Elements that tie each get the whole gradient, or none of them does."
                mismatch.fix = "Give it to one of them, or share it among them."
                return mismatch
    return "agrees" if kinds == {"agrees"} else "unclear"


def _agrees_with_reference(case: Case, labels: Sequence[str]) -> bool:
    return _against_reference(case, labels) is True


def _against_wide_reference(case: Case, labels: Sequence[str]) -> Mismatch | None:
    """For a backward that takes half precision alone, whose long sums nothing else can judge."""
    difference = systematic(case, lambda each: _difference_from_wide_reference(each, labels))
    wide = s.run(s.precise(s.inputs()), labels, reference=case.session.spec.reference)
    return difference and differing(
        "along a long axis, the gradient is far from the reference's",
        difference,
        "op",
        "reference",
        effect=_EFFECT,
        cause="The backward accumulates in half precision.",
        fix="Accumulate in float32 or wider, and round once at the end.",
        part="backward",
        code="imprecise",
        script=s.same(s.run(s.inputs(), labels), wide),
    )


def _difference_from_wide_reference(case: Case, labels: Sequence[str]) -> Difference | None:
    found = _compared_with_reference(case, labels, case.call.precise())
    return found if isinstance(found, Difference) else None


def _against_wide(case: Case, labels: Sequence[str]) -> Mismatch | None:
    if case.variation.is_long and not forward_ops(case):
        return None  # how torch's own backward formulas accumulate is not the function's doing
    if case.variation.kinds & {"layouts", "views"} and not case.variation.of(Cast):
        return None  # the widened input is contiguous too, so a difference is for grad.layout to explain
    dtype = _widest(case.root)

    def find(each: Case) -> Difference | None:
        wide = each.call.copy().widened(dtype)

        def recompute(call: Call) -> Values:
            graph = Graph(each, call.copy(), labels)
            return graph.gradients(_same_cotangents(each, graph))

        # Backward formulas subtract near-equal terms, so they get more room, except where sums are the point.
        slack = 1 if each.variation.is_long else 4
        comparison = Comparison(
            each, recompute(wide), recompute=recompute, around=wide, against_truth=True, slack=slack
        )
        own = backward_of(each)
        difference = comparison.first_difference(own)
        # A result that overflowed gets no grad_output, and zero times infinity is NaN in any formula.
        overflows = any(own[label].isinf().any() for label in _used_outputs(each))
        return None if difference and overflows and difference.actual.isnan().any() else difference

    difference = systematic(case, find)
    return difference and differing(
        f"the gradient is far from what the backward itself gives in {dtype}",
        difference,
        "as given",
        "widened",
        effect=_EFFECT,
        cause="The backward accumulates in the input's dtype, or its path for this dtype is wrong.",
        fix="Accumulate in float32 or wider, and round once at the end.",
        part="backward",
        code="imprecise",
        script=s.same(s.run(s.inputs(), labels), s.run(s.widened(s.inputs(), dtype), labels)),
    )


_SWEPT = planner.favouring(
    "sizes", "empty", "ranks", "broadcasts", "dtypes", "mixed_dtypes", "values", "arguments", "overloads"
)


def _inputs(root: Case) -> list[Variation]:
    if not differentiable(root).labels:
        return []
    huge = planner.huge_axes_for_training(root, working_labels(root)) if working_labels(root) else []
    beyond = (v for v in planner.beyond(root) if not (v.kinds & {"ranks", "broadcasts"} or v.is_long))
    return [*_SWEPT(root), *planner.degenerate(root), *planner.long_axes(root), *huge, *beyond]


def _has_reference_gradient(case: Case) -> bool:
    """And so finite differences, which know no domain, have a second opinion."""
    if not (planner.is_valid_by_reference(case) and working_labels(case)):
        return False
    return _against_reference(case, working_labels(case)) is not False


@check(
    "grad.values",
    inputs=_inputs,
    needs=_needs_gradients,
    owns="backward",
    uses=("backward",),
    compares=True,
)
def values(case: Case) -> Mismatch | None:
    """The backward runs, and gives the derivative: by the reference's gradient, or by finite differences."""
    labels = differentiable(case).labels
    if not case.variation.changes and ((absent := _silently_absent(case)) or not labels):
        return absent
    is_beyond = case.variation.changes and (
        "beyond" in case.variation.kinds or case.variation in planner.beyond(case.root)
    )
    if is_beyond and not _has_reference_gradient(case):
        raise Skip("the reference gives no finite gradient")
    try:
        backward_of(case)
    except OpError as failure:
        if failure.where != BACKWARD or wording.declines(failure.error):
            raise Skip("the op declines to differentiate this input") from None
        return raising(
            "the backward raises where the forward works",
            failure,
            effect="The op works for inference and fails in training.",
            fix="Handle this input in the backward, or reject it in the forward.",
            part="backward",
            script=s.works(s.run(s.inputs(), labels)),
        )
    case.skip_unless_it_repeats()
    if not any(case.call.tensors[label].numel() for label in labels):
        return None
    by_reference = _against_reference(case, labels)
    if by_reference is True and precision_of(case).itemsize > 2:
        return None
    if case.variation.pattern == "degenerate" and (mismatch := _lost_finite(case, labels, by_reference)):
        return mismatch
    generic = case.variation.pattern in (None, *GENERIC_PATTERNS)
    is_half_only = precision_of(case).itemsize == 2 == _widest(case.root).itemsize
    if is_half_only and case.variation.is_long and generic and isinstance(by_reference, Difference):
        return _against_wide_reference(case, labels)
    try:
        wide = case.call.copy().widened(_widest(case.root))
        # Other dtypes and long axes are about precision: the formula is judged on the other inputs.
        precision_only = by_reference is True or (
            precision_of(case).itemsize == 2 and case.variation.kinds & {"dtypes", "mixed_dtypes"}
        )
        outcome = "agrees" if precision_only else _by_finite_differences(case, wide, labels)
        if isinstance(outcome, Mismatch):
            return outcome
        if (
            outcome == "flat"
            and isinstance(by_reference, Difference)
            and generic
            and _reference_has_slope(by_reference)
        ):
            reference = case.session.spec.reference
            script = s.same(s.run(s.inputs(), labels), s.run(s.inputs(), labels, reference=reference))
            fix = "Return the same surrogate gradient as the reference."
            return differing(
                "the gradient differs from the reference's",
                by_reference,
                "op",
                "reference",
                effect=_EFFECT,
                fix=fix,
                part="backward",
                script=script,
            )
        if outcome != "agrees":
            raise Skip("finite differences say nothing here: the op is a step function, or has a kink")
        narrower = any(case.call.tensors[label].dtype != wide.tensors[label].dtype for label in labels)
        return _against_wide(case, labels) if narrower and generic and not case.eager.random else None
    except OpError:
        raise Skip("the op refuses the inputs next to this one") from None


def _reference_has_slope(difference: Difference) -> bool:
    """A reference that is simply a step function has a zero gradient, and says nothing of a surrogate."""
    return bool(difference.expected.any())
