"""What a run found, as plain data. The controller fills it, and every report is written from it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_natten._model.breaks import RECOMPILE, Break
from pytest_natten._model.results import Result
from pytest_natten._model.settings import Settings

NEW = "new"  # fails the run
KNOWN = "known"  # in the baseline
COUNTED = "counted"  # a recompile within the limit


@dataclass(frozen=True)
class Verdict:
    """A result, and where in the run it came from."""

    result: Result
    test: str = ""  # the node id of the item that checked
    recorded: bool = False
    sources: tuple[str, ...] = ()  # the tests that gave the samples, by absolute id
    excused_by: Literal["line", "baseline"] | None = None

    @property
    def is_red(self) -> bool:
        return self.result.status in ("failed", "error") and not self.result.expected


@dataclass(frozen=True)
class Fixed:
    """A failure in the baseline that this run showed to be gone."""

    op: str
    check: str
    device: str
    fault: str


@dataclass
class Sighting:
    """One place where a compile went wrong, over the whole run."""

    found: Break
    tests: dict[str, int] = field(default_factory=dict)  # by absolute id, with the count in each
    asserted: bool = False  # it has failed a test, through the marker or assert_fullgraph
    watched: bool = False  # the suite-wide gate saw it
    status: str = NEW


@dataclass
class Compiles:
    """What the graph-break gates saw."""

    sightings: list[Sighting] = field(default_factory=list)
    fixed: list[Break] = field(default_factory=list)  # without a line: the baseline holds none
    gated: bool = False  # the suite-wide gate was on
    frames: int = 0

    def new(self, recompiles: bool) -> list[Sighting]:
        return [
            each
            for each in self.sightings
            if each.watched and each.status == NEW and (each.found.kind == RECOMPILE) == recompiles
        ]


@dataclass
class Accepted:
    """What accept mode did to inline expectations."""

    rewritten: dict[str, int] = field(default_factory=dict)  # by file
    refused: list[str] = field(default_factory=list)


@dataclass
class Findings:
    root: Path  # pytest's rootdir
    start: Path  # where pytest was started
    settings: Settings = field(default_factory=Settings)
    exit_status: int = 0
    partial: str | None = None  # why the run ended early
    problems: list[str] = field(default_factory=list)  # each fails the run, whatever its tests did
    notes: list[str] = field(default_factory=list)
    tested: list[str] = field(default_factory=list)  # what the shipped suite ran on
    written: list[Path] = field(default_factory=list)  # the reports so far

    verdicts: list[Verdict] = field(default_factory=list)
    never_called: list[str] | None = None  # None unless ops were recorded
    unchecked: dict[str, str] = field(default_factory=dict)  # ops that were called, and why they had no check
    compiles: Compiles | None = None
    readings: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # of the meters, by section
    accepted: Accepted | None = None

    baseline: Path | None = None
    baseline_size: int | None = None  # its entries, if this run updated it
    fixed: list[Fixed] = field(default_factory=list)
    adopt: str = ""  # the command that writes this run's findings to the baseline

    @property
    def assumptions(self) -> list[Result]:
        """For each op and device, the result that says most of what was assumed."""
        results = sorted((each.result for each in self.verdicts), key=lambda r: len(str(r.assumptions)))
        fullest = {(result.op, result.device): result for result in results if result.assumptions}
        return [fullest[key] for key in sorted(fullest)]

    @property
    def failing_breaks(self) -> list[Sighting]:
        sightings = self.compiles.sightings if self.compiles else []
        return [s for s in sightings if s.asserted or (s.status == NEW and self.baseline_size is None)]

    @property
    def gate_failed(self) -> bool:
        return self.baseline_size is None and any(s.watched and s.status == NEW for s in self.failing_breaks)

    @property
    def fails_run(self) -> bool:
        """Beside the checks and gates that have failed an item of their own."""
        return bool(self.problems or self.gate_failed or (self.accepted and self.accepted.refused))
