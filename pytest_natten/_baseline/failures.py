"""Sets the op failures of a run against the baseline, whatever order the checks ran in."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from pytest_natten._baseline.excuses import is_conclusive
from pytest_natten._baseline.faults import Fault
from pytest_natten._baseline.file import Entries, FailureEntry, add, place_of
from pytest_natten._model.findings import Fixed, Verdict
from pytest_natten._util.paths import portable_id


def _is_for_the_baseline(verdict: Verdict) -> bool:
    result = verdict.result
    return result.is_a_fault and verdict.excused_by != "line"


def ratchet(
    recorded: Entries[FailureEntry],
    verdicts: Iterable[Verdict],
    has_run: Callable[[str], bool],
    is_gone: Callable[[str], bool],
    root: Path,
) -> tuple[Entries[FailureEntry], list[Fixed]]:
    """The entries after an update, and those that are fixed.

    An entry loses a test that is gone, or that gave its samples to a check which then reached a verdict.
    """
    by_place: dict[tuple[str, str, str], list[Verdict]] = defaultdict(list)
    for verdict in verdicts:
        by_place[place_of(verdict.result)].append(verdict)
    entries_at: dict[tuple[str, str, str], list[FailureEntry]] = defaultdict(list)
    for entry in sorted(recorded.values()):
        entries_at[entry.place].append(entry)

    def sources(verdict: Verdict) -> tuple[str, ...]:
        return tuple(sorted({portable_id(test, root) for test in verdict.sources}))

    updated: Entries[FailureEntry] = {}
    fixed = []
    for place in sorted({*by_place, *entries_at}):
        here, known = by_place[place], entries_at[place]
        seen = [(Fault.of(each.result), sources(each)) for each in here if _is_for_the_baseline(each)]
        judged = bool(here) and all(is_conclusive(each.result) for each in here)
        declared = {test for each in here if not each.recorded for test in sources(each)}
        for entry in known:
            left = [t for t in entry.tests if not (is_gone(t) or (judged and (t in declared or has_run(t))))]
            if left or not (entry.tests or judged):
                add(updated, replace(entry, tests=tuple(left)))
            elif not any(entry.code == fault.code and _alike(entry.fault, fault) for fault, _ in seen):
                fixed.append(Fixed(*place, str(entry.fault)))
        for fault, tests in sorted(seen):
            kin = [entry for entry in known if entry.code == fault.code]
            # An entry stays as it is while it names the fault, so that another seed does not rewrite it.
            same = next((e for e in kin if e.fault.covers(fault) and fault.covers(e.fault)), None)
            reason = next((e.reason for e in kin if _alike(e.fault, fault)), "")
            entry = same or FailureEntry(*place, fault.code, fault.input_kinds, reason)
            add(updated, replace(entry, tests=tests))
    return updated, fixed


def _alike(first: Fault, second: Fault) -> bool:
    return first.covers(second) or second.covers(first)
