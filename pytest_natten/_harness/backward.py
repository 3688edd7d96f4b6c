"""Runs the op with autograd, and finds out which inputs it can differentiate."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_natten._harness import strays
from pytest_natten._harness.case import Case, Values, frozen, output_values
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._inputs.call import Call, is_inexact, is_plain
from pytest_natten._inputs.noise import noise
from pytest_natten._inputs.variations import Overload, SetArgument, SetLength, Variation
from pytest_natten._model.spec import GRAD_OUTPUT
from pytest_natten._torch_private import wording

GRADIENT = "gradient of "
BACKWARD = "the backward"


def cotangent(label: str, output: Tensor) -> Tensor:
    """The `grad_output` of every gradient check. It is 0 where the output is not finite, as at a mask."""
    weights, output = noise(output, "cotangent", label), output.detach()
    return weights if bool(output.sum().isfinite()) else weights.masked_fill_(~output.isfinite(), 0)


def requiring_grad(
    call: Call, labels: Collection[str], written: Collection[str] = (), keep_identity: bool = False
) -> tuple[Call, dict[str, Tensor]]:
    """The call with these tensors requiring grad, and the leaves to differentiate by."""
    tensors = call.tensors
    leaves = {
        label: (tensors[label] if keep_identity else tensors[label].detach()).requires_grad_()
        for label in labels
    }
    # Autograd forbids writing to a leaf.
    passed = {label: leaf.clone() if label in written else leaf for label, leaf in leaves.items()}
    return call.replace(passed), leaves


class Graph:
    """A forward pass with autograd, on exactly these tensors."""

    def __init__(
        self,
        case: Case,
        call: Call,
        labels: Collection[str],
        function: Callable[..., Any] | None = None,
        *,
        keep_identity: bool = False,
    ) -> None:
        self._session = case.session
        self.call, self.leaves = requiring_grad(call, labels, case.eager.written, keep_identity)
        output = case.session.invoke(lambda: self.call.apply(function or case.function))
        self.values = case.values(output, self.call)
        self.outputs = {
            label: value
            for label, value in output_values(output).items()
            if is_plain(value) and is_inexact(value) and value.requires_grad
        }

    def cotangents(self) -> dict[str, Tensor]:
        return {label: cotangent(label, output) for label, output in self.outputs.items()}

    def raw_gradients(self, cotangents: dict[str, Tensor], retain: bool = False) -> dict[str, Tensor | None]:
        if not cotangents or not self.leaves:
            return dict.fromkeys(self.leaves)
        outputs, inputs = [self.outputs[label] for label in cotangents], list(self.leaves.values())
        weights = list(cotangents.values())
        if GRAD_OUTPUT in self._session.spec.mutates:
            weights = list(Call(cotangents, ()).copy().arguments.values())
        gradients = self._session.invoke(
            lambda: torch.autograd.grad(outputs, inputs, weights, retain_graph=retain, allow_unused=True),
            BACKWARD,
        )
        return dict(zip(self.leaves, gradients, strict=True))

    def gradients(self, cotangents: dict[str, Tensor] | None = None, retain: bool = False) -> Values:
        """By label. A gradient that is None counts as zeros, as it does for an optimiser."""
        raw = self.raw_gradients(self.cotangents() if cotangents is None else cotangents, retain)
        return {
            GRADIENT + label: torch.zeros_like(self.leaves[label]) if grad is None else grad.to_dense()
            for label, grad in raw.items()
        }

    def everything(self) -> Values:
        return {**frozen(self.values), **self.gradients()}


class Differentiable(NamedTuple):
    labels: tuple[str, ...]
    reason: str = ""  # why there are none
    silent: bool = False  # differentiating raises no error either


def _keep_off_strays(case: Case, labels: Sequence[str]) -> None:
    strays.keep_off(
        case.session,
        "backward",
        case.variation,
        case.call,
        lambda call: Graph(case, call, labels).gradients(),
    )


def _attempt(case: Case, labels: Sequence[str]) -> Differentiable:
    """Those of `labels` that get a gradient when all of them require one."""
    _keep_off_strays(case, labels)
    with warnings.catch_warnings(record=True) as caught, case.session.step("backward", case.variation):
        warnings.simplefilter("always")
        try:
            graph = Graph(case, case.call.copy(), labels)
            gradients = graph.raw_gradients(graph.cotangents())
        except OpError as failure:
            if failure.where == BACKWARD and not wording.declines(failure.error):
                return Differentiable(tuple(labels))  # it tries, and grad.values reports how it fails
            return Differentiable((), "the op has no backward")
    if any(wording.lacks_autograd_kernel(warning.message) for warning in caught):
        reason = "the op has no backward, and torch only warns when it is trained through"
        return Differentiable((), reason, silent=True)
    if not graph.outputs:
        return Differentiable((), "no output requires grad", silent=True)
    return Differentiable(
        tuple(k for k, g in gradients.items() if g is not None), "the backward gives no gradient"
    )


def _find(case: Case) -> Differentiable:
    if not case.floats:
        return Differentiable((), "the op has no floating-point input")
    marked = [label for label in case.floats if label in case.sample.requires_grad]
    found = _attempt(case, case.floats)
    if not found.labels and len(case.floats) > 1:
        start = _attempt(case, marked) if marked else found
        extra = (label for label in case.floats[:8] if label not in marked)
        found = Differentiable(
            (*start.labels, *(label for label in extra if label in _attempt(case, [*marked, label]).labels)),
            start.reason,
            start.silent,
        )
    if not found.labels and "no gradient" not in found.reason:
        return found
    # A missing gradient is a fault where the user asked for one, by requires_grad or by a reference.
    asked = marked or (
        case.floats
        if case.session.spec.reference and found.labels == _attempt(case, case.floats).labels
        else ()
    )
    buffers = case.sample.keeps_form.intersection(case.session.spec.mutates) - set(marked)
    labels = (label for label in case.floats if label in found.labels or label in asked)
    return found._replace(labels=tuple(label for label in labels if label not in buffers))


def differentiable(case: Case) -> Differentiable:
    """The inputs whose gradients the checks hold the op to."""
    # Only these changes alter which tensors there are.
    shaping = tuple(c for c in case.variation.changes if isinstance(c, SetArgument | SetLength | Overload))
    model = case.varied(Variation(case.variation.sample, shaping))
    model = case if model.refusal else model
    return model.once("differentiable", lambda: _find(model))


def backward_of(case: Case) -> Values:
    """The outputs and gradients of a plain forward and backward. Raises Skip or OpError."""

    def compute() -> Values | Exception:
        labels, reason, _ = differentiable(case)
        if not labels:
            return Skip(reason)
        _keep_off_strays(case, labels)
        with case.session.step("backward", case.variation):
            try:
                return frozen(Graph(case, case.call.copy(), labels).everything())
            except OpError as failure:
                return failure

    result = case.once("backward", compute)
    if isinstance(result, Exception):
        raise result
    return result


def working_labels(case: Case) -> tuple[str, ...]:
    """The differentiable inputs; none if the backward is absent, or broken on this input."""
    try:
        backward_of(case)
    except (Skip, OpError):
        return ()
    return differentiable(case).labels


def needs_backward(case: Case) -> tuple[str, ...]:
    """For checks that compare with a plain backward."""
    if labels := working_labels(case):
        return labels
    raise Skip(
        differentiable(case).reason
        if not differentiable(case).labels
        else "the backward raises; see grad.values"
    )


def run_both_ways(
    case: Case, call: Call, labels: Collection[str], function: Callable[..., Any] | None = None
) -> Values:
    """The forward, and the backward too if there are `labels`."""
    return Graph(case, call, labels, function).everything() if labels else case.run(call, function)


def baseline(case: Case) -> Values:
    """What `run_both_ways` gives for `working_labels` on the plain input."""
    return backward_of(case) if working_labels(case) else case.eager.values
