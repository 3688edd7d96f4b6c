"""Holds a finished run to what it was asked to check, whatever its tests did."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import pytest

from pytest_natten._baseline.excuses import is_conclusive
from pytest_natten._baseline.lines import matches
from pytest_natten._model.findings import Findings
from pytest_natten._model.results import TEST_SKIPPED, Result
from pytest_natten._pytest import channel, configuration, options
from pytest_natten._pytest.recording import controller as recording


def _why_nothing_was_judged(findings: Findings, results: Sequence[Result], functions: bool) -> str:
    if results:
        return f"no check reached a verdict ({results[0].check}: {results[0].summary or results[0].message})"
    if findings.unchecked:
        return "none of the ops that were called could be replayed"
    if findings.never_called is not None and functions:
        return "no test called an autograd.Function or a Triton launcher of the package in this process"
    if findings.never_called is not None:
        return "no test called an op of the namespace in this process"
    return "no test declares an op, and --natten-ops is not set"


def _required_in_vain(config: pytest.Config, findings: Findings) -> Iterator[str]:
    (required, *_), label = channel.received(config, "required"), options.label("require")
    results = [verdict.result for verdict in findings.verdicts]
    # A required check that the op skips has failed, and a line may excuse that.
    judged = {result.check for result in results if result.status in ("passed", "failed")}
    accounted = {*(result.check for result in results), *required["left_out"]}
    ran = {(r.op, r.check) for r in results if r.code != TEST_SKIPPED}
    for name, checks in required["names"].items():
        missing = [c for c in checks if c not in accounted] if judged.intersection(checks) else checks
        if missing:
            yield f"{label} asks for {name}, but {', '.join(missing)} did not run"
        wanted = (r for r in results if r.check in checks and r.check not in required["left_out"])
        for op, why in {r.op: r.message for r in wanted if (r.op, r.check) not in ran}.items():
            yield f"{label} asks for {name}, but on {op} {why}"
    for op in findings.unchecked:
        if not configuration.names_op(config, "no-replay", op):
            yield f"{label} asks for checks, but {op} was called and got none"


def unkept(config: pytest.Config, findings: Findings) -> Iterator[str]:
    records, required = options.records(config), channel.received(config, "required")
    verdicts = recording.asked_for(config, findings.verdicts) if records else findings.verdicts
    results, is_wanted = [verdict.result for verdict in verdicts], options.plugin_is_wanted(config)
    has_tried = any(is_wanted or result.code != TEST_SKIPPED for result in results)
    asked = has_tried or records or options.flag_lines(config, "checks")
    if not any(result.is_judged for result in results) and (
        required or (asked and not configuration.is_narrowed(config, by_hand=True))
    ):
        why = _why_nothing_was_judged(findings, results, options.is_set(config, "functions"))
        yield f"no op was checked: {why}"
    elif required:
        yield from _required_in_vain(config, findings)


def review_lines(config: pytest.Config, findings: Findings) -> None:
    """Finds the known-failure lines that excused nothing."""
    results, notes = [verdict.result for verdict in findings.verdicts], []
    for known in configuration.known_failures(config) if results else ():
        own = [result for result in results if matches(known.op, result.op)]
        covered = [r for r in own if known.applies_to(r.op, r.check, r.device)]
        if not own:
            notes.append(f"natten_expected_failures names {known.op}, which this run did not check")
        elif any(r.is_judged for r in covered) and not any(r.status in ("failed", "error") for r in covered):
            idle = (
                f"natten_expected_failures excuses {known.op} {known.check}, which did not fail in this run"
            )
            is_stale = not known.is_wide(covered[0].check) and all(map(is_conclusive, covered))
            if is_stale and not (findings.partial or configuration.is_narrowed(config)):
                findings.problems.append(f"{idle}: remove the line")
            else:
                notes.append(idle)
    findings.notes += dict.fromkeys(notes)


def review_swallowed(findings: Findings, green_tests: Collection[str]) -> None:
    """A test may expect a fault, by xfail or by catching it. A check without a verdict it cannot excuse."""
    for place, verdict in enumerate(findings.verdicts):
        result = verdict.result
        if not (verdict.is_red and verdict.test in green_tests):
            continue
        if result.is_judged:
            findings.verdicts[place] = replace(verdict, result=replace(result, expected="its test allows it"))
        else:
            lacking = f"{result.check} has no verdict on {result.op}"
            findings.problems.append(f"{verdict.test} did not fail, but {lacking}: {result.summary}")
