"""The one list of checks, behind `check_op`, `@conformance` and `--natten-list-checks`."""

import difflib
import importlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

from pytest_natten._checks.scripts import Script, inputs, run, works
from pytest_natten._harness.case import Case
from pytest_natten._harness.compare import Difference
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._harness.session import OpSession
from pytest_natten._inputs.call import Call
from pytest_natten._model.families import FAMILIES, family_rank
from pytest_natten._model.results import Severity
from pytest_natten._model.spec import Sample
from pytest_natten._planning import planner
from pytest_natten._torch_private.ops import OpOverload

F = TypeVar("F", bound=Callable[..., Any])

_MODULES = (
    *("eager", "state", "schema", "fake", "symbolic", "kernel", "precision", "memory"),
    *("offsets", "non_finite", "invariants", "reference"),
    *("gradient_values", "gradients", "modes", "transforms", "compiled", "flops"),
    *("triton_memory", "triton_overflow", "triton_configs", "triton_compiles"),
    *("training", "compiled_models", "process", "device", "races"),
)


@dataclass
class Mismatch:
    """What a check found wrong on one input."""

    summary: str
    rows: Mapping[str, Any] = field(default_factory=dict)  # what was seen, such as {"real": ..., "fake": ...}
    _: KW_ONLY
    code: str  # which of the check's faults this is. Baselines store it, so it outlives any wording
    effect: str = ""
    cause: str = ""
    fix: str = ""
    part: str = "kernel"  # where the fix goes: "kernel", "fake", "backward" or "vmap"
    place: tuple[str, int] | None = None  # the same, where it is known exactly
    script: Script | None = None  # shows the fault with torch alone
    difference: Difference | None = None
    error: BaseException | None = None
    shown: Call | None = None  # the input at fault, if it is not the case's own
    inner: OpOverload | None = None  # the op at fault, if it is one that the function calls
    holds_stray_memory: bool = False

    @property
    def uses_other_values(self) -> bool:
        """Its script has further inputs than the one at fault."""
        return self.script is not None and any(
            e.function == "inputs" and e.args[0] for e in self.script.walk()
        )


def differing(summary: str, difference: Difference, actual: str, expected: str, **details: Any) -> Mismatch:
    """`actual` and `expected` name the two results."""
    rows = {
        "compared": f"{difference.label}: {difference.detail}",
        actual: difference.actual,
        expected: difference.expected,
    }
    details.setdefault("code", "differs")
    return Mismatch(summary, rows, difference=difference, **details)


def raising(summary: str, failure: OpError | BaseException, **details: Any) -> Mismatch:
    details.setdefault("code", "raises")
    details.setdefault("script", works(run(inputs())))
    return Mismatch(summary, error=failure.error if isinstance(failure, OpError) else failure, **details)


@dataclass(frozen=True)
class Check:
    """A promise, with tags that say what it needs and costs. The runner reads nothing else of it."""

    name: str
    function: Callable[[Case], Mismatch | None]
    promise: str
    # The variations that it meets. With None it meets each sample in one dtype, and nothing is shrunk.
    inputs: planner.Inputs | None = planner.sweep
    needs: Callable[[Case], object] | None = None  # raises Skip on a sample that the check does not apply to
    relevant: Callable[[OpSession], bool] | None = None  # where false, it gives no result unless asked for
    default: bool = True
    occasional: bool = False  # a complete op may give it nothing to judge; see `required`
    severity: Severity = "wrong"  # of its failures. An exception is at most a "crash"
    uses: tuple[str, ...] = ()  # of "backward", "fake", "compile", "export", "inductor" and "interpreter"
    compares: bool = False  # it compares values, which stray memory and colliding writes can spoil
    any_size: bool = False  # it is cheap enough to meet a very large sample as it is
    sees_refusals: bool = False  # it is also called on inputs that the op refuses
    owns: str | None = None  # "eager", "backward" or "stray": it reports those deaths, which all checks meet
    accelerated: bool = False  # it is for accelerators, and gives no result on the CPU unless it is named
    spoils: bool = False  # its failure may leave the process unfit for other checks
    # For an input that kills the process in the check's own step: the fields of the Mismatch that differ.
    on_death: Callable[[Case], Mapping[str, Any]] | None = None
    controlled: bool = True  # it passes on the control op, so a failure there shows a fault of ours

    @property
    def is_built_in(self) -> bool:
        return self.function.__module__.startswith(__package__ or "")

    @property
    def compiles(self) -> bool:
        """It gets more time, and meets fewer inputs."""
        return "compile" in self.uses


_CHECKS: dict[str, Check] = {}


def _add(entry: Check) -> None:
    known = _CHECKS.get(entry.name)
    if known and known.is_built_in and known.function is not entry.function:
        raise ValueError(f"{entry.name!r} is the name of a built-in check")
    _CHECKS[entry.name] = entry


def check(name: str, **options: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        _add(Check(name, function, (function.__doc__ or "").strip().splitlines()[0], **options))
        return function

    return register


def register_check(name: str, *, default: bool = True) -> Callable[[F], F]:
    """Add a check of your own. It is isolated, fuzzed, shrunk and reported like the built-in ones.

    The function gets the op and a `Sample` that the op is known to accept, with fresh tensors. It fails by
    raising AssertionError, and does not apply if it raises `Skip(reason)`. With `default=False` it runs
    only where it is asked for by name.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*(\.\w+)*", name):
        raise ValueError(
            f"a check's name is words joined by dots, as in @register_check('mylib.finite'), not {name!r}"
        )
    all_checks()
    if name in (*FAMILIES, "all", "default"):
        raise ValueError(f"{name!r} is the name of a family of checks")

    def register(function: F) -> F:
        def adapted(case: Case) -> Mismatch | None:
            args, kwargs = case.call.copy().split()
            try:
                answer = case.session.invoke(
                    lambda: function(case.function, Sample(*args, **kwargs)), "the check"
                )
            except OpError as failure:
                if isinstance(failure.error, Skip):
                    raise failure.error from None
                return raising(promise or "the check raised", failure, script=None)
            return Mismatch("the check returned False", code="returned_false") if answer is False else None

        adapted.__module__ = function.__module__
        promise = (function.__doc__ or "").strip().partition("\n")[0]
        _add(Check(name, adapted, promise, default=default, controlled=False))
        return function

    return register


def all_checks() -> list[Check]:
    for module in _MODULES:
        importlib.import_module(f"{__package__}.{module}")
    return sorted(_CHECKS.values(), key=lambda entry: family_rank(entry.name))


def named(names: Iterable[str]) -> list[Check]:
    """The checks that these names select: a check, a family's default checks, "default" or "all"."""
    checks, chosen = all_checks(), set()
    for name in [names] if isinstance(names, str) else names:
        matches = {
            entry.name
            for entry in checks
            if name in (entry.name, "all")
            or (entry.default and (name == "default" or entry.name.startswith(f"{name}.")))
        }
        if not matches:
            close = difflib.get_close_matches(str(name), [*_CHECKS, *FAMILIES], 3, 0.5)
            hint = f"Did you mean {' or '.join(close)}?" if close else "--natten-list-checks lists them."
            raise ValueError(f"there is no check or family of checks named {name!r}. {hint}")
        chosen |= matches
    return [entry for entry in checks if entry.name in chosen]


def required(names: Iterable[str]) -> list[Check]:
    """The checks that may not skip. A group requires its occasional checks only if it has no others."""
    groups = (named([name]) for name in names)
    return [entry for group in groups for entry in [e for e in group if not e.occasional] or group]


def check_list() -> str:
    checks = all_checks()
    width = max(len(check.name) for check in checks) + 2
    return "\n".join(
        f"{check.name:{width}}{check.promise}{'' if check.default else ' (on request)'}" for check in checks
    )
