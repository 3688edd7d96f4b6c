"""The end of a run, on the controller: letters become findings, and findings an exit status and reports."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any

import pytest

from pytest_natten._model.findings import Findings, Verdict
from pytest_natten._model.results import Result
from pytest_natten._pytest import accept, channel, configuration, gate, junit, options, outputs, promises
from pytest_natten._pytest.items import FAILED_BY_CHECK
from pytest_natten._pytest.recording import controller as recording
from pytest_natten._reports import github, github_annotations, terminal
from pytest_natten._reports.ranking import report_order

_ExitCode = pytest.ExitCode
_EARLY_ENDS: dict[int, str] = {
    _ExitCode.INTERRUPTED: "it was interrupted",
    _ExitCode.INTERNAL_ERROR: "pytest met an internal error",
    _ExitCode.USAGE_ERROR: "of a usage error",
}


def _verdicts(config: pytest.Config) -> list[Verdict]:
    verdicts = [
        Verdict(
            **{**letter, "result": Result.from_dict(letter["result"]), "sources": tuple(letter["sources"])}
        )
        for letter in channel.received(config, "verdict")
    ]
    # Workers finish in any order.
    return verdicts if channel.runs_tests(config) else sorted(verdicts, key=report_order)


def _gather(session: pytest.Session, green_tests: set[str]) -> Findings:
    config = session.config
    findings = Findings(config.rootpath, config.invocation_params.dir, configuration.settings(config))
    findings.verdicts = _verdicts(config)
    findings.problems, findings.notes, findings.tested = (
        list(dict.fromkeys(channel.received(config, topic))) for topic in ("problem", "note", "tested")
    )
    for section, reading in sorted(channel.received(config, "reading"), key=lambda letter: letter[1]["test"]):
        findings.readings.setdefault(section, []).append(reading)
    stopped = session.shouldfail or session.shouldstop
    findings.partial = _EARLY_ENDS.get(session.exitstatus) or ("it stopped at a failure" if stopped else None)
    if not findings.partial and (lost := channel.of(config).lost_workers()):
        findings.partial = "a worker was lost"
        findings.problems += [f"{loss}, so what it had to check may be unchecked" for loss in lost]
    ran_tests = not options.only_collects(config)
    if options.records(config) and ran_tests:
        recording.conclude(config, findings)
    if ran_tests and not findings.partial:
        findings.problems += promises.unkept(config, findings)
    promises.review_lines(config, findings)
    promises.review_swallowed(findings, green_tests)
    gate.conclude(config, findings)
    accept.conclude(config, findings)
    return findings


class Conclusion:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._outputs = outputs.chosen(config)
        self.findings: Findings | None = None
        self._announced: set[str] = set()
        self._failed_reports: list[pytest.TestReport] = []
        self._green_tests: set[str] = set()
        channel.of(config).listeners["tested"] = self._announce

    def _announce(self, tested: str) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter and tested not in self._announced:
            self._announced.add(tested)
            reporter.write_line(github.inert(f"testing {tested}"))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.outcome == "rerun":  # pytest-rerunfailures: the last try counts
            letters = channel.received(self._config, "verdict")
            letters[:] = [letter for letter in letters if letter["test"] != report.nodeid]
        elif report.failed:
            self._green_tests.discard(report.nodeid)
        elif report.when == "call":
            self._green_tests.add(report.nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self._config
        has_letters = any(channel.of(config).received.values())
        if not (has_letters or options.plugin_is_wanted(config)):
            return
        has_run = channel.received(config, "verdict") or channel.received(config, "census")
        if session.exitstatus == _ExitCode.USAGE_ERROR and not has_run:
            return
        findings = self.findings = _gather(session, self._green_tests)
        self._set_exit_status(session, findings)
        if not options.only_collects(config):
            outputs.write(self._outputs, findings)
            junit.complete(config, findings)
            self._set_exit_status(session, findings)

    @staticmethod
    def _set_exit_status(session: pytest.Session, findings: Findings) -> None:
        if findings.fails_run and session.exitstatus in (_ExitCode.OK, _ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = _ExitCode.TESTS_FAILED
        findings.exit_status = int(session.exitstatus)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_opening(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, None, None]:
        """pytest would print every failed check in full, as they ran. It is left the gravest few."""
        if self.findings:
            verbose = self._config.get_verbosity() > 0
            in_full = terminal.shown_in_full(self.findings, verbose)
            failed, red = (
                terminalreporter.stats.get("failed", []),
                {v.test for v in self.findings.verdicts if v.is_red},
            )
            ours = {r.nodeid: r for r in failed if getattr(r, FAILED_BY_CHECK, False) and r.nodeid in red}
            _write(terminalreporter, terminal.opening(self.findings, verbose, printed_by_pytest=ours))
            if ours:
                first = [ours[test] for test in dict.fromkeys(v.test for v in in_full) if test in ours]
                terminalreporter.stats["failed"] = first + [r for r in failed if ours.get(r.nodeid) is not r]
                self._failed_reports = failed
        return (yield)

    @pytest.hookimpl(tryfirst=True)  # right after pytest has printed the failures
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._failed_reports:
            terminalreporter.stats["failed"] = self._failed_reports
        if self.findings:
            _write(terminalreporter, terminal.closing(self.findings, self._config.get_verbosity() > 0))
            for command in github_annotations.render(self.findings) if github.enabled() else ():
                terminalreporter.write_line(command)


def _write(reporter: pytest.TerminalReporter, lines: Iterable[terminal.Line]) -> None:
    for line in lines:
        markup: dict[str, Any] = dict.fromkeys(line.style.split(), True)
        if line.is_title:
            reporter.section(line.text, **markup)
        else:
            reporter.write_line(github.inert(line.text), **markup)
