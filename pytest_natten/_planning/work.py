"""Counts the work of a call, so that what is affordable does not depend on the machine or on its load."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from pytest_natten._harness.backward import Graph
from pytest_natten._harness.case import Case
from pytest_natten._harness.errors import OpError
from pytest_natten._harness.poison import InsideKernels
from pytest_natten._harness.reference import like_the_op
from pytest_natten._inputs.call import is_plain
from pytest_natten._torch_private import ops
from pytest_natten._triton_private import switch

# In units of about a microsecond.
_PER_LINE = 0.3
_PER_TORCH_CALL = 5
_PER_ELEMENT = 0.003
_PER_INTERPRETER_STEP = 30
_NOT_COUNTED = ("torch", "pytest_natten", "importlib")


class Work(NamedTuple):
    on_host: float
    on_elements: float  # which an accelerator does far sooner
    largest: int  # the elements of the largest tensor that was made on the way


class _Counter(InsideKernels):
    """Lines of Python, calls of torch's ops, and the elements that those return. Native code is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.work, self.elements, self.largest = 0.0, 0, 0

    def built_in(self, op: ops.OpOverload, output: Any) -> Any:
        self.work += _PER_TORCH_CALL
        if is_plain(output) and not op.is_view:
            self.elements += output.numel()
            self.largest = max(self.largest, output.numel())
        return output

    def on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        return None if package in _NOT_COUNTED or switch.is_busy() else self.on_line

    def on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        self.work += _PER_LINE
        return self.on_line


def _count(case: Case, function: Callable[..., Any], trained: Sequence[str]) -> _Counter:
    counter, call = _Counter(), case.call.copy()

    def counted() -> None:
        previous = sys.gettrace()
        sys.settrace(counter.on_call)
        try:
            with counter:
                Graph(case, call, trained, function).gradients() if trained else call.apply(function)
        finally:
            sys.settrace(previous)

    with contextlib.suppress(OpError):
        case.session.invoke(counted)
    counter.work += _PER_INTERPRETER_STEP * sum(launch.steps for launch in case.session.launches)
    return counter


def work_of(case: Case, trained: Sequence[str] = ()) -> Work:
    """Of one call of the op, which has run on this input before, and one of its reference.

    With `trained` inputs, their backward passes count too.
    """
    reference = case.session.spec.reference
    functions = [case.function, *([like_the_op(case, reference)] if reference else [])]
    with case.session.step("count of work", case.variation):
        counters = [_count(case, function, trained) for function in functions]
    return Work(
        sum(each.work for each in counters),
        _PER_ELEMENT * sum(each.elements for each in counters),
        max(each.largest for each in counters),
    )
