"""Verdicts, as plain data."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, get_args

Status = Literal["passed", "failed", "skipped", "error"]
# Gravest first: a wrong value or a memory fault; a crash, a hang or an exception; a fault that matters
# only under torch.compile or export; a wrong FLOP count, or a required check that did not run.
Severity = Literal["wrong", "crash", "compile", "minor"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
# Codes that tell of the run, and of no fault in the op.
REQUIRED = "required"  # a required check was skipped
UNEXPECTED_PASS = "unexpected_pass"  # a known failure passes
TEST_SKIPPED = "test_skipped"  # the test was skipped before its check could run


@dataclass(frozen=True)
class Assumption:
    """What was taken to be valid for one argument."""

    argument: str  # "*" for all of them together
    domain: str
    declared: bool  # or guessed from the sample
    never_tried: str

    def __str__(self) -> str:
        never = f"; never tried: {self.never_tried}" if self.never_tried else ""
        return f"{self.argument}: {self.domain} ({'declared' if self.declared else 'guessed'}){never}"


@dataclass(frozen=True)
class Result:
    """The verdict of one check on one op and device."""

    op: str
    check: str
    status: Status
    message: str
    device: str = "cpu"
    cases: int = 0  # inputs that the check judged
    refused: int = 0  # varied inputs that the op turned down with an exception
    limits: tuple[str, ...] = ()  # those refusals, one line per distinct error
    file: str | None = None  # where the likely fix goes
    line: int | None = None
    repro: str | None = None  # path of the script that reproduces a failure
    expected: str | None = None  # the reason, if the failure or error is a known one
    seconds: float = 0.0
    assumptions: tuple[Assumption, ...] = ()  # of the op's arguments
    # Of a failure or an error:
    summary: str = ""  # one line
    code: str | None = None  # which of the check's faults it is, such as "raises"; wording does not change it
    severity: Severity | None = None
    input_kinds: tuple[str, ...] = ()  # what had to vary to show it, such as "layouts" or "dtypes.float16"
    caused_by: str | None = None  # a more basic check that fails on the same input
    in_op: str | None = None  # the op at fault, if it is one that `op` calls, as its backward op is
    # The check met all its inputs, so a fault that it did not find is not there.
    complete: bool = True
    # Of a pass:
    caveat: str | None = None  # why it rests on less than usual

    @property
    def is_judged(self) -> bool:
        return self.status in ("passed", "failed") and self.code != REQUIRED

    @property
    def is_a_fault(self) -> bool:
        return self.status == "failed" and self.code not in (REQUIRED, UNEXPECTED_PASS)

    def as_dict(self) -> dict[str, Any]:
        return {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(self).items()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Result":
        """The inverse of `as_dict`. Keys that are not fields are left out."""
        given = {entry.name: data[entry.name] for entry in fields(cls) if entry.name in data}
        values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
        values["assumptions"] = tuple(Assumption(**each) for each in values.get("assumptions", ()))
        return cls(**values)


def is_no_worse(kinds: Collection[str], known: Collection[str]) -> bool:
    """Whether a fault on these kinds of input is the known one. One that needs less to show is worse.

    They need only meet, since another seed may find a fault through other companions.
    """
    named = {kind if kind in known else kind.partition(".")[0] for kind in kinds}
    return not known or (not named.isdisjoint(known) and not named < set(known))


def roots_of(results: Sequence[Result]) -> list[Result]:
    """For each result, the one among them that names its cause best: itself, if none explains it."""
    failed = {(r.op, r.device, r.check): r for r in reversed(results) if r.status == "failed"}

    def root(result: Result, depth: int = 0) -> Result:
        inner = failed.get((result.in_op or "", result.device, result.check))
        basic = failed.get((result.op, result.device, result.caused_by or "")) or inner
        return root(basic, depth + 1) if basic and depth < 8 else result  # two ops may call each other

    return [root(result) for result in results]


def _by_cause(results: Sequence[Result]) -> Iterator[str]:
    """One message for each cause, with the names of the other checks that it fails."""
    roots = roots_of(results)
    for root in {id(root): root for root in roots}.values():
        others = [r.check for r, its in zip(results, roots, strict=True) if its is root and r is not root]
        yield root.message + (f"\n  {'also fails':16}{', '.join(others)}" if others else "")


class ConformanceError(AssertionError):
    """A check failed or met an error, or all were skipped."""


@dataclass(frozen=True, repr=False)
class Report:
    """The results of all checks on one op."""

    results: list[Result] = field(default_factory=list)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def errors(self) -> list[Result]:
        """Checks on which the plugin itself could not reach a verdict."""
        return [result for result in self.results if result.status == "error"]

    @property
    def assumptions(self) -> tuple[Assumption, ...]:
        """What was taken to be valid for each argument, and so what was never tried."""
        return self.results[-1].assumptions if self.results else ()

    @property
    def ok(self) -> bool:
        """No check failed, and none met an error."""
        return not (self.failures or self.errors)

    def raise_for_failures(self) -> None:
        """Raise ConformanceError unless the report is ok, and some check passed."""
        __tracebackhide__ = True
        if not self.ok:
            raise ConformanceError("\n\n".join(_by_cause([*self.failures, *self.errors])))
        if not self:
            raise ConformanceError(f"no check reached a verdict\n{self}")

    def __bool__(self) -> bool:
        # `assert check_op(...)` must be able to fail, and must not pass on skips alone.
        return self.ok and any(result.status == "passed" for result in self.results)

    def __repr__(self) -> str:
        statuses = [result.status for result in self.results]
        shown = (status for status in get_args(Status) if status != "error" or self.errors)
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in shown)
        return f"<Report: {counts}{''.join(f'; {r.check}' for r in (*self.failures, *self.errors))}>"

    def __str__(self) -> str:
        rows = (f"{r.status:8}{r.check:22}{r.summary or r.message}".rstrip() for r in self.results)
        return "\n\n".join(["\n".join(rows), *_by_cause([*self.failures, *self.errors])])
