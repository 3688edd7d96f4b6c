"""Adds to JUnit's XML what no test reports. Some CI systems judge a job by that file alone."""

from collections.abc import Iterator
from typing import Any

import pytest

from pytest_natten._model.findings import Findings
from pytest_natten._reports import wording


def _reports(name: str, outcome: Any, reason: Any) -> Iterator[pytest.TestReport]:
    node_id, place = f"natten::{name}", ("natten", None, name)
    yield pytest.TestReport(node_id, place, {}, outcome, reason, "call")
    yield pytest.TestReport(node_id, place, {}, "passed", None, "teardown")


def _extra_reports(findings: Findings) -> Iterator[pytest.TestReport]:
    for op, reason in findings.unchecked.items():
        yield from _reports(f"check[{op}]", "skipped", ("natten", 0, reason))
    if findings.fails_run:
        yield from _reports("run", "failed", "\n".join(wording.why_the_run_fails(findings)))


def complete(config: pytest.Config, findings: Findings) -> None:
    """Call it after pytest has written the file: it makes pytest's writer add tests, and write again."""
    writers = (each for each in config.pluginmanager.get_plugins() if type(each).__name__ == "LogXML")
    if (writer := next(writers, None)) and (reports := list(_extra_reports(findings))):
        for report in reports:
            writer.pytest_runtest_logreport(report)
        writer.pytest_sessionfinish()
