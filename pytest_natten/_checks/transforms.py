"""vmap, forward-mode AD and torch.func."""

import functools
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pytest_natten._checks import scripts as s
from pytest_natten._checks.gradient_values import has_backward, only_gradients
from pytest_natten._checks.registry import Mismatch, check, differing, raising
from pytest_natten._harness.backward import GRADIENT, Graph, backward_of, cotangent, needs_backward
from pytest_natten._harness.case import Case, Values, output_values
from pytest_natten._harness.compare import Comparison, first_difference
from pytest_natten._harness.errors import OpError, Skip, raising_statement
from pytest_natten._harness.slopes import inner_product
from pytest_natten._harness.tracing import forward_ops
from pytest_natten._inputs.call import Call, is_inexact, is_plain
from pytest_natten._inputs.noise import noise
from pytest_natten._planning import planner
from pytest_natten._torch_private import ops, wording


def _needs_vmap_rule(root: Case) -> None:
    called = [root.overload] if root.overload and not ops.is_built_in(root.overload) else forward_ops(root)
    if root.overload and ops.has_kernel(root.overload, "CompositeImplicitAutograd"):
        called = forward_ops(root)
    if lacking := [op for op in called if not ops.has_vmap_rule(op)]:
        raise Skip(f"{lacking[0].name()} has no vmap rule")
    if not root.call.tensors:
        raise Skip("the op takes no tensor")
    if root.eager.written or root.eager.random:
        raise Skip("the op is random, or writes to an argument")


def _batchings(case: Case) -> Iterator[dict[str, int]]:
    """Which tensors are batched, and along which axis."""
    ranks = {label: tensor.dim() for label, tensor in case.call.tensors.items()}
    yield dict(ranks)
    if case.variation.changes and not case.session.shrinking and case.variation.kinds != {"arguments"}:
        return
    yield dict.fromkeys(ranks, 0)
    yield {
        label: min(index % 2 + (len(ranks) == 1), rank) for index, (label, rank) in enumerate(ranks.items())
    }
    for label in list(ranks)[:6] if len(ranks) > 1 else ():
        yield {label: min(1, ranks[label])}


def _is_stated_limit(error: Exception) -> bool:
    """Torch lacks a rule, or the rule itself says no, rather than tripping or passing bad arguments on."""
    frames = traceback.extract_tb(error.__traceback__)
    dispatches = sum(frame.name == "__call__" and frame.filename.endswith("_ops.py") for frame in frames)
    explicit = raising_statement(error) == "raise" and dispatches == 1
    return wording.declines(error) or explicit or wording.is_limit_of_vmap(error)


def _refuses_slices(case: Case, call: Call, batch: dict[str, Tensor], in_dims: dict[str, int]) -> bool:
    """The op does not take an example as it lies in the batch, so a plain loop over the batch fails too."""
    try:
        case.run(call.replace({label: batch[label].select(axis, 1) for label, axis in in_dims.items()}))
    except OpError:
        return True
    return False


def _vmapped(case: Case, examples: Sequence[Call], in_dims: dict[str, int]) -> Mismatch | None:
    def loop() -> Values:
        runs = [
            case.run(case.call.replace({label: e.tensors[label] for label in in_dims}).copy())
            for e in examples
        ]
        stackable = [
            k for k, v in runs[0].items() if is_plain(v) and all(run[k].shape == v.shape for run in runs)
        ]
        if not stackable or len(stackable) < len(runs[0]):
            raise Skip("the results are not tensors of a fixed size")
        return {label: torch.stack([run[label] for run in runs]) for label in stackable}

    def near(call: Call) -> Values:
        """The first example's sensitivity stands for all."""
        return {
            label: torch.stack([value] * len(examples)) - case.eager.values[label] + expected[label]
            if is_inexact(value)
            else expected[label]
            for label, value in case.run(call).items()
        }

    try:
        expected = loop()
    except OpError:
        return None
    batch = {
        label: torch.stack([e.tensors[label] for e in examples], axis) for label, axis in in_dims.items()
    }
    call, batched = case.call.copy(), Call(batch, ())

    def one(*tensors: Tensor) -> Values:
        return output_values(call.replace(dict(zip(batch, tensors, strict=True))).apply(case.function))

    details: dict[str, Any] = {
        "effect": "torch.vmap and per-sample gradients fail, or mix up examples.",
        "cause": "The rule assumes that every input is batched, or that the batch is axis 0, or does not "
        "shift a dim argument.",
        "fix": "Move each batched input's in_dims axis to the front, handle None for the others, and "
        "return the right out_dims.",
        "part": "vmap",
        "script": s.same(*(run(s.inputs(), s.inputs(batched), in_dims) for run in (s.vmapped, s.looped))),
    }
    has_rule = bool(case.overload or forward_ops(case))
    if not has_rule:
        details["cause"] = ""
        details["fix"] = "Give the function's autograd.Function a vmap rule, or correct the one that it has."
    try:
        actual = case.session.invoke(lambda: torch.vmap(one, tuple(in_dims.values()))(*batch.values()))
    except OpError as failure:
        if not has_rule and wording.reads_missing_memory(failure.error):
            raise Skip("the function hands its tensors to native code, and has no vmap rule") from None
        if _is_stated_limit(failure.error) or _refuses_slices(case, call, batch, in_dims):
            raise Skip(f"vmap declines: {str(failure.error).splitlines()[0][:100]}") from None
        mismatch: Mismatch | None = raising("vmap raises where a loop works", failure, **details)
    else:
        difference = Comparison(case, expected, recompute=near).first_difference(actual)
        mismatch = difference and differing("vmap and a loop disagree", difference, "vmap", "loop", **details)
    if mismatch:
        mismatch.rows = {"in_dims": f"{in_dims}, with a batch of {len(examples)}", **mismatch.rows}
    return mismatch


_INPUTS = functools.partial(planner.few, overloads=False)


@check("mode.vmap", inputs=_INPUTS, needs=_needs_vmap_rule, compares=True)
def vmap(case: Case) -> Mismatch | None:
    """The vmap rule equals a loop, whichever inputs are batched and along whichever axis."""
    others = [case.with_other_values(draw) for draw in (1, 2)]
    if not all(others) or case.eager.random or case.eager.written or not case.call.elements:
        raise Skip("no batch of valid examples could be made")
    examples = [case.call, *(other.call for other in others if other)]
    skips = []
    batchings = list(_batchings(case))
    for in_dims in batchings:
        try:
            if mismatch := _vmapped(case, examples, in_dims):
                return mismatch
        except Skip as skip:
            skips.append(skip)
    if len(skips) == len(batchings):
        raise skips[0]
    return None


@check(
    "grad.forward_mode", inputs=_INPUTS, needs=has_backward, default=False, uses=("backward",), compares=True
)
def forward_mode(case: Case) -> Mismatch | None:
    """Forward-mode AD agrees with the backward, or raises: it never gives zeros in silence."""
    labels = needs_backward(case)
    call, gradients = case.call.dense(), backward_of(case)
    tangents = {label: noise(call.tensors[label], "tangent", label) for label in labels}
    used = list(Graph(case, case.call.copy(), labels).outputs)

    def push_forward() -> Values:
        with forward_ad.dual_level():
            duals = {
                label: forward_ad.make_dual(call.tensors[label], tangent)
                for label, tangent in tangents.items()
            }
            outputs = output_values(call.replace(duals).apply(case.function))
            return {label: forward_ad.unpack_dual(outputs[label]).tangent for label in used}

    direction = s.inputs(Call(tangents, ()))
    by_forward = s.slope_by_forward_mode(s.contiguous(s.inputs()), used, direction)
    details: dict[str, Any] = {"part": "backward", "script": s.works(by_forward)}
    try:
        pushed = case.session.invoke(push_forward)
    except OpError as failure:
        if wording.lacks_jvp(failure.error):
            raise Skip("the op refuses forward-mode AD") from None
        return raising(
            "forward-mode AD raises", failure, fix="Correct the jvp, or raise NotImplementedError.", **details
        )
    backward_terms = torch.cat(
        [inner_product(gradients[GRADIENT + k], t).flatten() for k, t in tangents.items()]
    )
    forward_terms = [
        inner_product(cotangent(k, gradients[k]), t).flatten() for k, t in pushed.items() if t is not None
    ]
    by_backward, by_jvp = float(backward_terms.sum()), float(sum(terms.sum() for terms in forward_terms))
    scale = float(torch.cat([backward_terms, *forward_terms]).norm())
    coarse = any(call.tensors[label].itemsize == 2 for label in labels)
    tolerance = (0.1 if coarse else 1e-3) * (scale + 0.1)
    if case.variation.pattern or not abs(by_jvp - by_backward) > tolerance:
        return None
    details["script"] = s.equal(by_forward, s.slope_by_backward(s.inputs(), labels, direction), tolerance)
    return Mismatch(
        "forward-mode AD and the backward disagree",
        {
            "forward mode": f"{by_jvp:.6g}" if forward_terms else "no tangent",
            "backward": f"{by_backward:.6g}",
        },
        code="differs",
        effect="torch.func.jvp and jacfwd silently give wrong values, often zeros.",
        cause="register_autograd defines no forward rule, and the tangent is dropped."
        if not by_jvp
        else "The jvp formula is wrong.",
        fix="Wrap the op in a torch.autograd.Function with a jvp. Without one, such a Function raises, "
        "which is also sound.",
        **details,
    )


@check("grad.func", inputs=_INPUTS, needs=has_backward, default=False, uses=("backward",), compares=True)
def func(case: Case) -> Mismatch | None:
    """torch.func.grad works, and gives the same gradients as the backward."""
    labels = needs_backward(case)
    call, expected = case.call.copy(), backward_of(case)
    weights = {
        label: cotangent(label, expected[label]) for label in Graph(case, case.call.copy(), labels).outputs
    }

    def loss(tensors: dict[str, Tensor]) -> Tensor:
        fresh = {label: t.clone() if label in case.eager.written else t for label, t in tensors.items()}
        outputs = output_values(call.replace(fresh).apply(case.function))
        return torch.stack(
            [inner_product(weight, outputs[label]).sum() for label, weight in weights.items()]
        ).sum()

    details: dict[str, Any] = {
        "effect": "Per-sample gradients, meta-learning and everything else built on torch.func fail.",
        "cause": "register_autograd does not work under torch.func.",
        "fix": "Wrap the op in a torch.autograd.Function with setup_context and generate_vmap_rule = True.",
        "part": "backward",
        "script": s.same(s.func_gradients(s.inputs(), labels, list(weights)), s.run(s.inputs(), labels)),
    }
    try:
        gradients = case.session.invoke(
            lambda: torch.func.grad(loss)({label: call.tensors[label] for label in labels})
        )
    except OpError as failure:
        return raising("torch.func.grad raises", failure, **details)
    difference = first_difference(
        case, {GRADIENT + k: g for k, g in gradients.items()}, only_gradients(expected)
    )
    return difference and differing(
        "torch.func.grad and the backward disagree", difference, "torch.func", "backward", **details
    )
