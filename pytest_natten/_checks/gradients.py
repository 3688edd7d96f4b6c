"""The backward works however autograd calls it."""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_natten._checks import scripts as s
from pytest_natten._checks.gradient_values import has_backward, only_gradients
from pytest_natten._checks.kernel import is_laid_out, layout_advice
from pytest_natten._checks.registry import Mismatch, check, differing, raising
from pytest_natten._harness.backward import Graph, backward_of, differentiable, needs_backward, working_labels
from pytest_natten._harness.case import Case, Values, frozen, same_bits
from pytest_natten._harness.compare import Comparison, Difference, first_difference
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._inputs import layouts
from pytest_natten._inputs.call import Call, argument_of, by_storage, byte_span
from pytest_natten._model.spec import GRAD_OUTPUT
from pytest_natten._planning import planner
from pytest_natten._torch_private import ops

_GRAD_OUTPUT_LAYOUTS = ("transposed", "expanded", "strided", "offset", "permuted", "channels_last")
_MAX_SINGLED_OUT = 8


def _compared(
    case: Case,
    summary: str,
    run: Callable[[Call], Values],
    expect: Callable[[Call], Values],
    names: tuple[str, str],
    **details: Any,
) -> Mismatch | None:
    """Two ways to get the same gradients."""
    expected = expect(case.call.copy())
    try:
        actual = run(case.call.copy())
    except OpError as failure:
        return raising(f"the backward raises {summary}", failure, part="backward", **details)
    expected = {label: value for label, value in expected.items() if label in actual}
    difference = (
        Comparison(case, expected, recompute=expect).first_difference(actual) if case.repeats else None
    )
    return difference and differing(
        f"the gradient is wrong {summary}", difference, *names, part="backward", **details
    )


def _with_grad_output(case: Case, labels: Sequence[str], layout: str) -> Mismatch | None:
    def placed(graph: Graph) -> dict[str, Tensor]:
        return {label: layouts.relayout(weights, layout) for label, weights in graph.cotangents().items()}

    def run(call: Call) -> Values:
        graph = Graph(case, call, labels)
        return graph.gradients(placed(graph))

    def expect(call: Call) -> Values:
        graph = Graph(case, call, labels)
        return graph.gradients(
            {label: w.clone(memory_format=torch.contiguous_format) for label, w in placed(graph).items()}
        )

    outputs = {
        k: v for k, v in case.eager.values.items() if isinstance(v, Tensor) and layouts.applies(layout, v)
    }
    if not outputs:
        return None
    mismatch = _compared(
        case,
        f"when grad_output is {layout}" if layout != "offset" else "when grad_output has a storage offset",
        run,
        expect,
        (layout, "contiguous"),
        effect="Training breaks when the result is later transposed, sliced or summed: .sum() sends an "
        "expanded gradient.",
        cause="The backward calls .view() on grad_output, or passes its memory to a kernel as if it "
        "were contiguous.",
        fix="Use .reshape(), or call grad_output.contiguous() first.",
    )
    if mismatch:
        given = Call(placed(Graph(case, case.call.copy(), labels)), ())
        runs = (s.run(s.inputs(), labels, each) for each in (s.inputs(given), s.contiguous(s.inputs(given))))
        mismatch.script, mismatch.code = s.same(*runs), f"grad_output_{mismatch.code}"
    return mismatch


def _is_ordinary(case: Case) -> bool:
    """Cases that get the whole set of ways to call the backward; the others vary the inputs instead."""
    return (
        case.session.shrinking
        or case.variation.kinds <= {"arguments", "overloads"}
        or case.variation == planner.plan_of(case).odd
    )


@check(
    "grad.layout",
    inputs=planner.favouring("layouts", "views"),
    needs=has_backward,
    uses=("backward",),
    compares=True,
)
def layout(case: Case) -> Mismatch | None:
    """The gradients do not depend on the strides of grad_output or of the inputs."""
    if not case.variation.changes or not is_laid_out(case.call):
        labels = needs_backward(case)
        chosen = _GRAD_OUTPUT_LAYOUTS if _is_ordinary(case) else _GRAD_OUTPUT_LAYOUTS[:1]
        if mismatch := next(filter(None, (_with_grad_output(case, labels, name) for name in chosen)), None):
            return mismatch
    if case.eager.random or not is_laid_out(case.call):
        return None
    labels = differentiable(case).labels
    working_labels(case)  # a crash of the plain backward is grad.values' to report
    try:
        expected = Graph(case, case.call.dense(), labels).gradients()
    except OpError:
        raise Skip("the backward raises on contiguous inputs too") from None
    script = s.same(s.run(s.inputs(), labels), s.run(s.contiguous(s.inputs()), labels))
    details: dict[str, Any] = {"part": "backward", "script": script, **layout_advice(case.call)}
    try:
        actual = backward_of(case)
    except OpError as failure:
        return raising("the backward raises on a layout that the forward accepts", failure, **details)
    difference = first_difference(case, actual, expected)
    summary = "the gradient changes with the memory layout of the inputs"
    if difference and (
        lost := sorted(_overwritten(case, case.call.dense()) - _overwritten(case, case.call.copy()))
    ):
        details.update(_lost_work_advice(case, lost[0]))
    elif (
        difference
        and len(by_storage(case.call.tensors)) < len(case.call.tensors)
        and (written := sorted(_overwritten(case, case.call.dense(), backward=True)))
    ):
        details["cause"] = f"{written[0]} is overwritten, and another argument shares its memory."
        details["fix"] = "Write the gradients to new tensors, at least where arguments overlap."
    return difference and differing(summary, difference, "as given", "contiguous", **details)


def _lost_work_advice(case: Case, label: str) -> dict[str, str]:
    """The forward overwrites this input only where it is contiguous. What it saves tells two slips apart."""
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        given = Graph(case, case.call.copy(), differentiable(case).labels).call.tensors[label]
    start = (
        f"The forward leaves its work for the backward in {label}, in place. When {label} is not contiguous, "
    )
    if any(not _overlap(each, given) and same_bits(each, given.detach()) for each in saved):
        return {
            "cause": f"{start}it saves a copy in which that work was never done. A copy that is made inside "
            "forward has requires_grad=False.",
            "fix": "Read requires_grad before .contiguous(), or use ctx.needs_input_grad.",
        }
    return {
        "cause": f"{start}that goes to a contiguous copy, and the original is saved.",
        "fix": "Save the tensor that the kernel wrote to, not the argument that it was copied from.",
    }


def _overwritten(case: Case, call: Call, backward: bool = False) -> set[str]:
    """The inputs that a forward with autograd changes, or its backward too."""
    before, graph = call.copy().tensors, Graph(case, call, differentiable(case).labels)
    if backward:
        graph.gradients()
    after = graph.call.tensors
    return {label for label, tensor in before.items() if not same_bits(tensor, after[label])}


def proper_subsets(labels: Sequence[str]) -> list[tuple[str, ...]]:
    """Each input alone, all but each, and then the others: every one for up to five inputs, else a sample."""
    first, draw = labels[:_MAX_SINGLED_OUT], random.Random(0)
    alone = ((label,) for label in first)
    all_but_one = (tuple(other for other in labels if other != label) for label in first)
    masks = (
        range(2 ** len(labels)) if len(labels) <= 5 else (draw.getrandbits(len(labels)) for _ in range(16))
    )
    others = (tuple(label for place, label in enumerate(labels) if mask >> place & 1) for mask in masks)
    return [
        subset for subset in dict.fromkeys((*alone, *all_but_one, *others)) if 0 < len(subset) < len(labels)
    ]


@check("grad.partial", inputs=planner.few, needs=has_backward, uses=("backward",), compares=True)
def partial(case: Case) -> Mismatch | None:
    """The backward works when only some inputs need a gradient, or only some outputs are used."""
    labels = needs_backward(case)
    subsets = proper_subsets(labels)
    for subset in subsets if _is_ordinary(case) else subsets[: 2 * len(labels)]:
        if mismatch := _compared(
            case,
            f"when only {', '.join(subset)} requires grad",
            lambda call, subset=subset: Graph(case, call, subset).gradients(),  # type: ignore[misc]
            lambda call: Graph(case, call, labels).gradients(),
            ("frozen others", "all trained"),
            effect="Freezing a weight, or feeding data that needs no gradient, breaks training.",
            cause="What is saved or computed for one input's gradient is tied to whether another "
            "input needs one.",
            fix="Save each tensor if any gradient that uses it is needed, and index "
            "ctx.needs_input_grad by position.",
            script=s.same(s.run(s.inputs(), subset), s.run(s.inputs(), labels)),
        ):
            return mismatch
    cotangents = Graph(case, case.call.copy(), labels).cotangents()
    for used in list(cotangents)[:8] if len(cotangents) > 1 else ():
        alone = {used: cotangents[used]}
        sent = alone, {**{label: torch.zeros_like(w) for label, w in cotangents.items()}, **alone}

        def gradients(call: Call, zeros: bool, used: str = used) -> Values:
            graph = Graph(case, call, labels)
            weights = {
                k: w if k == used else torch.zeros_like(w)
                for k, w in graph.cotangents().items()
                if zeros or k == used
            }
            return graph.gradients(weights)

        if mismatch := _compared(
            case,
            f"when only {used} is used",
            lambda call, gradients=gradients: gradients(call, False),  # type: ignore[misc]
            lambda call, gradients=gradients: (
                {k: v for k, v in gradients(call, True).items() if v.isfinite().all()}
                or gradients(call, False)
            ),  # type: ignore[misc]
            ("others unused", "others zero"),
            cause="With set_materialize_grads(False), and in C++, an unused output's gradient "
            "arrives as None.",
            fix="Treat a missing gradient as zeros.",
            code="unused_output",
            script=s.same(*(s.run(s.inputs(), labels, s.inputs(Call(each, ()))) for each in sent)),
        ):
            return mismatch
    return None


def _overlap(first: Tensor, second: Tensor) -> bool:
    if (
        first.layout != torch.strided
        or second.layout != torch.strided
        or ops.storage_key(first) != ops.storage_key(second)
    ):
        return False
    (first_start, first_end), (second_start, second_end) = byte_span(first), byte_span(second)
    return max(first_start, second_start) < min(first_end, second_end)


@check("grad.aliasing", inputs=planner.few, needs=has_backward, uses=("backward",), compares=True)
def aliasing(case: Case) -> Mismatch | None:
    """Each input's .grad has memory of its own."""
    labels = needs_backward(case)
    graph = Graph(case, case.call.dense(), labels)
    cotangents = graph.cotangents()
    if not cotangents:
        return None
    # As a loss would send them: with no other reference, so that autograd may keep them without a copy.
    losses = [(graph.outputs[label] * weights).real.sum() for label, weights in cotangents.items()]
    case.session.invoke(lambda: torch.autograd.backward(losses, inputs=list(graph.leaves.values())))
    grads = {f"{label}.grad": leaf.grad for label, leaf in graph.leaves.items() if leaf.grad is not None}
    kept = {label: leaf for label, leaf in graph.leaves.items() if label not in case.overwritten_on_purpose}
    others = {**kept, **graph.outputs}
    for (name, grad), (other_name, other) in (
        *itertools.combinations(grads.items(), 2),
        *itertools.product(grads.items(), others.items()),
    ):
        if _overlap(grad, other):
            found = s.accumulated_gradients(s.contiguous(s.inputs()), labels, list(cotangents))
            return Mismatch(
                f"{name} shares memory with {other_name}",
                effect="Accumulating, clipping or zeroing one gradient changes the other tensor.",
                cause="The backward returns views of one tensor. Autograd copies a tensor that is returned "
                "twice, but not its views."
                if other_name in grads
                else f"The backward returns {other_name} itself, or a view of it.",
                fix="Return a .clone() for one of them.",
                part="backward",
                code="aliases",
                script=s.apart(found[name], found[other_name]),
            )
    return None


def _kept_state(
    code: str, summary: str, difference: Difference, cause: str, fix: str, script: s.Script
) -> Mismatch:
    return differing(
        summary,
        difference,
        "got",
        "expected",
        cause=cause,
        fix=fix,
        part="backward",
        script=script,
        code=code,
    )


@check("grad.repeatable", inputs=planner.few, needs=has_backward, uses=("backward",), compares=True)
def repeatable(case: Case) -> Mismatch | None:
    """The backward overwrites nothing, can run twice, and is not confused by a forward in between."""
    labels = needs_backward(case)
    case.skip_unless_it_repeats()
    expected, other = only_gradients(backward_of(case)), case.with_other_values()
    graph = Graph(case, case.call.copy(), labels)
    tensors = s.inputs()
    forward, usual = s.forward(tensors, labels), s.run(s.inputs(), labels)
    if other:
        Graph(other, other.call.copy(), labels)
    cotangents = graph.cotangents()
    watched = {
        **graph.call.tensors,
        **graph.outputs,
        **{f"the grad_output of {k}": w for k, w in cotangents.items()},
    }
    before = frozen(watched)
    gradients = graph.gradients(cotangents, retain=True)
    for label, tensor in watched.items():
        if not same_bits(tensor, before[label]) and label not in case.overwritten_on_purpose:
            sent = s.inputs(Call({k: before[f"the grad_output of {k}"] for k in cotangents}, ()))
            name = label.removeprefix("the grad_output of ")
            among = sent if name != label else forward["results"] if label in graph.outputs else tensors
            script = s.unchanged({label: among[name]}, s.later(s.after(forward, s.backward(forward, sent))))
            return _kept_state(
                "overwrites",
                f"the backward overwrites {label}",
                Difference(label, "it changed during the backward", tensor, before[label]),
                "Autograd hands the same tensor to other branches, such as a residual connection.",
                "Do not work in place on grad_output or on saved tensors. If callers know of it, declare it: "
                f"mutates=({GRAD_OUTPUT if name != label else argument_of(label)!r},).",
                script,
            )
    if any(not same_bits(watched[label], before[label]) for label in case.overwritten_on_purpose):
        return None  # then the gradients may live in those tensors, and a second backward cannot work
    if other and (difference := first_difference(case, gradients, expected)):
        return _kept_state(
            "shared_state",
            "the gradient is wrong when another forward runs before the backward",
            difference,
            "The forward keeps something for the backward in a global or a reused buffer.",
            "Return it as an output and keep it with ctx.save_for_backward.",
            s.same(
                s.after(forward, s.after(s.run(s.inputs(other.call), labels), s.backward(forward))), usual
            ),
        )
    if other:
        copies = frozen(gradients)
        Graph(other, other.call.copy(), labels).gradients()
        if changed := next(
            (label for label in copies if not same_bits(gradients[label], copies[label])), None
        ):
            return _kept_state(
                "reuses_buffer",
                "a later backward overwrites an earlier gradient",
                Difference(
                    changed, "it changed during the next backward", gradients[changed], copies[changed]
                ),
                "The backward returns a buffer that it uses again.",
                "Allocate the gradients anew in each call.",
                s.unchanged(s.backward(forward), s.later(s.run(s.inputs(other.call), labels))),
            )
        graph = Graph(case, case.call.copy(), labels)
        graph.gradients(retain=True)
    details: dict[str, Any] = {
        "cause": "The backward frees or overwrites what the forward saved.",
        "fix": "Leave ctx and the saved tensors as they are.",
    }
    script = s.same(s.after(s.backward(forward), s.backward(forward)), usual)
    try:
        again = graph.gradients()
    except OpError as failure:
        return raising(
            "a second backward with retain_graph=True raises",
            failure,
            part="backward",
            script=script,
            **details,
        )
    difference = first_difference(case, again, expected)
    summary = "a second backward with retain_graph=True gives another gradient"
    return difference and _kept_state("differs", summary, difference, script=script, **details)
