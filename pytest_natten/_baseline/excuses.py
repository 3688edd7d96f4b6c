"""Decides which failures are known: by a hand-written line, or by the baseline."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytest_natten._baseline.faults import Fault
from pytest_natten._baseline.file import FailureEntry, place_of
from pytest_natten._baseline.lines import EVERY_FAULT, KnownFailure, matches
from pytest_natten._model.findings import Verdict
from pytest_natten._model.results import UNEXPECTED_PASS, Result


def is_conclusive(result: Result) -> bool:
    """The check went through all its inputs, so a fault that it did not find is gone."""
    return result.is_judged and result.complete


class Excuses:
    def __init__(
        self, lines: Sequence[KnownFailure], entries: Iterable[FailureEntry], adopting: bool
    ) -> None:
        self._lines, self._adopting = lines, adopting
        self._entries: dict[str, list[FailureEntry]] = defaultdict(list)
        for entry in entries:
            self._entries[entry.op].append(entry)

    def checks_to_exhaust(self, op: str, checks: Iterable[str]) -> list[str]:
        """Those that must go on after a failure, since it may be a known one that hides another."""
        named = {entry.check for entry in self._entries.get(op, ())}
        named |= {line.check for line in self._lines if matches(line.op, op)}
        return [check for check in checks if self._adopting or check in named]

    def judge(self, results: Iterable[Result], are_all: bool = True) -> list[Verdict]:
        """Without `are_all`, another test may show the fault that a line names, so a pass stays one."""
        by_check: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
        for result in results:
            by_check[result.op, result.check, result.device].append(result)
        return [verdict for key, own in by_check.items() for verdict in self._judge(key, own, are_all)]

    def _judge(self, key: tuple[str, str, str], results: list[Result], are_all: bool) -> Iterable[Verdict]:
        lines = [line for line in self._lines if line.applies_to(*key)]
        exact = [line for line in lines if not line.is_wide(key[1])]
        for_first_fault = next((line for line in exact if line.fault is None), None)
        for result in results:
            if result.status in ("passed", "skipped"):
                stale = are_all and exact and is_conclusive(result)
                yield Verdict(_unexpectedly_passed(result, exact[0]) if stale else result)
                continue
            line = next((line for line in lines if _names(line, result)), None)
            if line is None:
                line, for_first_fault = for_first_fault, None
            if line:
                yield Verdict(replace(result, expected=line.reason), excused_by="line")
            elif reason := self._baseline_reason(result):
                yield Verdict(replace(result, expected=reason), excused_by="baseline")
            else:
                yield Verdict(replace(result, message=result.message + self._contrast(result, exact)))

    def _entries_for(self, result: Result) -> list[FailureEntry]:
        return [entry for entry in self._entries.get(result.op, ()) if entry.place == place_of(result)]

    def _baseline_reason(self, result: Result) -> str | None:
        if not result.is_judged:  # nothing was checked, and only a person may decide to live with that
            return None
        for entry in self._entries_for(result):
            if entry.fault.covers(Fault.of(result)):
                return entry.reason or "in the baseline"
        return "added to the baseline" if self._adopting else None

    def _contrast(self, result: Result, lines: Sequence[KnownFailure]) -> str:
        """Says why a failure is red although its check has known ones."""
        fault = Fault.of(result)
        if lines or not result.is_judged:
            other = "The known failure of this check is another one. " if lines else ""
            return f"\n{other}To excuse this, add the line: {result.op} {result.check}/{fault} REASON"
        if known := [entry.fault for entry in self._entries_for(result)]:
            how = "worse than" if any(map(fault.covers, known)) else "not"
            return f"\nThis is {fault}, which is {how} what the baseline allows: {', '.join(map(str, known))}"
        return ""


def _names(line: KnownFailure, result: Result) -> bool:
    if line.fault is None:
        return line.is_wide(result.check)
    return line.fault == EVERY_FAULT or line.fault.covers(Fault.of(result))


def _unexpectedly_passed(result: Result, line: KnownFailure) -> Result:
    summary = "it passes, but is a known failure: remove its line from natten_expected_failures"
    message = (
        f"{result.op} unexpectedly passed {result.check}, which is expected to fail ({line.reason}). "
        "Remove it from natten_expected_failures."
    )
    return replace(
        result, status="failed", message=message, summary=summary, code=UNEXPECTED_PASS, severity="minor"
    )
