"""The sentences that more than one report uses."""

from collections import Counter
from collections.abc import Sequence

from pytest_natten._model.breaks import RECOMPILE
from pytest_natten._model.findings import KNOWN, Compiles, Findings
from pytest_natten._reports.grid import cell_of
from pytest_natten._util.paths import short_path

_WORDS = {
    "FAIL": "failed",
    "ERROR": "no verdict",
    "ok": "passed",
    "weak": "passed weakly",
    "skip": "skipped",
    "xfail": "failed as expected",
}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some(names: Sequence[str], limit: int | None) -> str:
    """The first few, and a count of the rest."""
    if limit is None or len(names) <= limit:
        return ", ".join(names)
    return f"{', '.join(names[:limit])} and {len(names) - limit} more"


def check_tally(findings: Findings) -> str:
    results = [verdict.result for verdict in findings.verdicts]
    if not results:
        return "no op was checked"
    cells = Counter(map(cell_of, results))
    counts = ", ".join(f"{word} {cells[cell]}" for cell, word in _WORDS.items() if cells[cell])
    return f"{counted(len(results), 'check')} on {counted(len({r.op for r in results}), 'op')}: {counts}"


def break_tally(findings: Findings, compiles: Compiles) -> str:
    watched = [each for each in compiles.sightings if each.watched]
    recompiles = sum(sum(each.tests.values()) for each in watched if each.found.kind == RECOMPILE)
    parts = [counted(len(compiles.new(recompiles=False)), "new break" if findings.baseline else "break")]
    if findings.baseline:
        parts += [f"{sum(each.status == KNOWN for each in watched)} known", f"{len(compiles.fixed)} fixed"]
    tally = ", ".join([*parts, counted(recompiles, "recompile")])
    if excess := compiles.new(recompiles=True):
        tally += f" (too many in {counted(len(excess), 'place')})"
    return tally + ("" if compiles.frames or watched else " (nothing was compiled in this run)")


def why_the_run_fails(findings: Findings) -> list[str]:
    """What `Findings.fails_run` rests on."""
    breaks = [break_tally(findings, findings.compiles)] if findings.compiles and findings.gate_failed else []
    return [*findings.problems, *breaks, *(findings.accepted.refused if findings.accepted else ())]


def partial_note(findings: Findings) -> str | None:
    return findings.partial and f"These results are partial, because {findings.partial}."


def baseline_note(findings: Findings) -> str | None:
    """What the run did to the baseline, or the command to run next."""
    if findings.baseline and findings.baseline_size is not None:
        return f"{short_path(str(findings.baseline), findings.start)} now holds {findings.baseline_size}."
    failed = any(v.is_red and v.result.is_a_fault for v in findings.verdicts)
    if findings.exit_status and findings.adopt and (failed or findings.gate_failed):
        return f"To allow what is there now, and fail only on what is new: {findings.adopt}"
    if findings.adopt and (findings.fixed or (findings.compiles and findings.compiles.fixed)):
        return f"To lock in the fixes: {findings.adopt}"
    return None
