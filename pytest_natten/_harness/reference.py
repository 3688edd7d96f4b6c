"""Calls the user's reference the way the op was called."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from pytest_natten._harness.case import AFTER, Case, Values, output_values, same_bits
from pytest_natten._harness.errors import OpError, ReferenceRefuses, Skip, summarize
from pytest_natten._inputs.call import Call
from pytest_natten._inputs.variations import Omitted, Overload, SetArgument
from pytest_natten._torch_private import ops

REFERENCE = "the reference"


def _arguments(case: Case, call: Call) -> Call:
    """The call as the sample's overload would get it."""
    sample = case.sample
    if case.variation.of(Overload):
        assert case.overload
        known = {parameter.name for parameter in sample.parameters}
        for parameter in ops.parameters(case.overload):
            if parameter.name not in known and parameter.name in call.arguments:
                if not parameter.written:
                    raise Skip("the reference is written for another overload")
                call = call.without_argument(parameter.name)
        call = Call(call.arguments, sample.call.positional)
    defaults = {parameter.name: parameter.default for parameter in sample.parameters}
    for change in case.variation.of(SetArgument):
        if isinstance(change.value, Omitted):  # the op's default, which the reference need not share
            call = call.with_argument(change.name, defaults[change.name])
    return call


def like_the_op(case: Case, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, taking exactly the arguments that the op takes in this case."""

    def adapted(*args: Any, **kwargs: Any) -> Any:
        names = case.call.positional[: len(args)]
        call = _arguments(case, Call({**dict(zip(names, args, strict=True)), **kwargs}, case.call.positional))
        added = [name for name in call.arguments if name not in case.sample.call.arguments]
        if added and not _takes(function, added):
            raise Skip(f"the reference has no argument {added[0]}")
        with _beside_inputs(case, call):
            return call.apply(function)

    return adapted


def _beside_inputs(case: Case, call: Call) -> contextlib.AbstractContextManager[object]:
    """A suite that sets a default device has references that rely on it, and no worker inherits it."""
    devices = {tensor.device for tensor in call.all_tensors.values()}
    is_default = case.session.subject.has_default_device and case.session.device in devices
    return case.session.device if is_default else contextlib.nullcontext()


def _takes(function: Callable[..., Any], names: list[str]) -> bool:
    """By name: a `**kwargs` may well swallow an argument and ignore it."""
    try:
        return set(names) <= set(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return True  # a built-in function, which raises if it does not


def run_reference(case: Case, call: Call) -> Values:
    """Its results under the op's labels. Raises OpError or Skip."""
    reference = case.session.spec.reference
    assert reference
    given = call.copy()
    try:
        with case.session.step("reference", case.variation):
            values = output_values(
                case.session.invoke(lambda: given.apply(like_the_op(case, reference)), REFERENCE)
            )
    except OpError as failure:
        raise failure.error if isinstance(failure.error, Skip) else failure from None
    labels = [label for label in case.eager.values if not label.endswith(AFTER)]
    after = [label + AFTER for label in call.tensors if label in case.eager.written]
    changed = {
        label + AFTER: tensor
        for label, tensor in given.tensors.items()
        if label + AFTER in after and not same_bits(tensor, call.tensors[label])
    }
    if not labels:  # the op only writes to its arguments; the reference may return their new values
        if changed or not values:
            return {label: given.tensors[label.removesuffix(AFTER)] for label in after}
        return dict(zip(after, values.values(), strict=False))
    has_too_many = len(values) > len(labels) and len(values) != len(labels) + len(after)
    if has_too_many or values.keys() <= set(labels):  # named results may come in any order
        labels = list(values)
    return {**dict(zip([*labels, *after], values.values(), strict=False)), **changed}


def reference_values(case: Case) -> Values:
    """On the case's own input. Skips where the reference refuses it."""

    def compute() -> Values | Skip:
        try:
            return run_reference(case, case.call)
        except OpError as failure:
            return ReferenceRefuses(f"the reference raises {summarize(failure.error, 1)}")
        except Skip as skip:
            return skip

    result = case.once("reference", compute)
    if isinstance(result, Skip):
        raise result
    return result
