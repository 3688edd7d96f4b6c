"""Puts what fails a run, but no test, into JUnit's XML. Some CI systems judge a job by that file alone."""

import pytest

from pytest_natten._model.findings import Findings
from pytest_natten._reports import wording

_NODE_ID = "natten::run"


def add_failure_of_run(config: pytest.Config, findings: Findings) -> None:
    """Call it after pytest has written the file: it makes pytest's writer add one test, and write again."""
    writers = (each for each in config.pluginmanager.get_plugins() if type(each).__name__ == "LogXML")
    if not (findings.fails_run and (writer := next(writers, None))):
        return
    place, reasons = ("natten", None, "run"), "\n".join(wording.why_the_run_fails(findings))
    for report in (
        pytest.TestReport(_NODE_ID, place, {}, "failed", reasons, "call"),
        pytest.TestReport(_NODE_ID, place, {}, "passed", None, "teardown"),
    ):
        writer.pytest_runtest_logreport(report)
    writer.pytest_sessionfinish()
