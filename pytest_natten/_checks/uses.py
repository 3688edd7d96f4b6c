"""Runs a program of `scripts/programs.py`, and holds it to what a plain program gives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_natten._checks import scripts as s
from pytest_natten._checks.registry import Mismatch, differing, raising
from pytest_natten._checks.scripts.expression import step
from pytest_natten._harness.case import Case, Values
from pytest_natten._harness.compare import Comparison
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._harness.model import new_model
from pytest_natten._inputs.call import Call


class Program:
    """`function(model, tensors, *arguments)`. An argument that is a Call stands for its tensors."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._function, self._arguments = function, arguments

    def run(self, case: Case, call: Call) -> Any:
        """Raises OpError."""
        model = case.once("model", lambda: new_model(case))
        given = (
            each.copy().all_tensors if isinstance(each, Call) else each for each in (call, *self._arguments)
        )
        return case.session.invoke(functools.partial(self._function, model, *given))

    def in_script(self) -> Any:
        arguments = (s.inputs(each) if isinstance(each, Call) else each for each in self._arguments)
        return step(self._function)(s.MODEL, s.inputs(), *arguments)


class Use(NamedTuple):
    """One way in which ops are used, and what to tell the author of an op that fails in it."""

    code: str
    words: str  # such as "under activation checkpointing"
    cause: str
    fix: str
    part: str = "backward"


def needs_plain_inputs(root: Case) -> None:
    if root.call.has_generator or not root.repeats:
        raise Skip("the op draws from a random generator that cannot be rewound")
    if len(root.call.all_tensors) > len(root.call.tensors):
        raise Skip("the sample holds a sparse, quantized, nested or subclass tensor")


def needs_results(root: Case) -> None:
    needs_plain_inputs(root)
    if not root.eager.values:
        raise Skip("the op returns nothing and writes to nothing")


def plain_results(case: Case, plain: Program) -> Values:
    try:
        return plain.run(case, case.call)
    except OpError:
        raise Skip("the op raises in the plain program too") from None


def held_to_plain(
    case: Case, use: Use, program: Program, plain: Program, expected: Values
) -> Mismatch | None:
    """`expected` are `plain_results`. Only those that `program` gives too are compared."""
    details: dict[str, Any] = {"cause": use.cause, "fix": use.fix, "part": use.part}
    try:
        actual = program.run(case, case.call)
    except OpError as failure:
        script = s.works(program.in_script())
        return raising(
            f"the op raises {use.words}", failure, code=f"{use.code}_raises", script=script, **details
        )
    shared = {label: value for label, value in expected.items() if label in actual}
    difference = Comparison(case, shared, recompute=functools.partial(plain.run, case)).first_difference(
        actual
    )
    if difference is None:
        return None
    script = s.same(program.in_script(), plain.in_script())
    summary = f"the {difference.label} is wrong {use.words}"
    return differing(summary, difference, "in this use", "plain", code=use.code, script=script, **details)
