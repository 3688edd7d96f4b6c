"""Starts a recorder wherever tests run, and keeps its items out of the suite's counts."""

from __future__ import annotations

import difflib
import re
import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_natten._model.findings import Findings, Verdict
from pytest_natten._pytest import channel, options
from pytest_natten._pytest.recording.exchange import Exchange

FAILED_CATEGORY = "op checks failed"
_BUILT_IN = {"aten", "prims", "prim"}
_ITEM_PREFIX = "natten-ops::"


def _namespaces(config: pytest.Config) -> list[str]:
    names = [name.removeprefix("torch.ops.").removesuffix("::") for name in options.names(config, "ops")]
    for name in names:
        if name in _BUILT_IN:
            raise pytest.UsageError(
                f"--natten-ops is for custom ops, not {name}; use check_op on torch's own"
            )
        if not name.isidentifier():
            raise pytest.UsageError(
                f"{options.label('ops')} takes namespaces, such as mylib for mylib::rms_norm, not {name!r}"
            )
    return names


def _packages(config: pytest.Config) -> list[str]:
    names = options.names(config, "functions")
    for name in names:
        if not re.fullmatch(r"\w+(\.\w+)*(:\w+)?", name) or name.partition(".")[0] == "torch":
            raise pytest.UsageError(
                f"{options.label('functions')} takes your package by its import name, such as mylib, or "
                f"one function, such as mylib.norms:RMSNorm, not {name!r}"
            )
    return names


class RecordedOps:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._namespaces, self._packages = _namespaces(config), _packages(config)
        self._exchange: Exchange | None = None
        self._session: pytest.Session | None = None
        self._ops_shown: set[str] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if self._exchange is None:
            self._exchange = Exchange(folder := Path(tempfile.mkdtemp(prefix="natten-calls-")))
            self._config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        self._exchange.expect(node.gateway.id)
        node.workerinput["natten_exchange"] = str(self._exchange.folder)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if self._exchange:
            self._exchange.leave(node.gateway.id)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session
        if channel.runs_tests(self._config) and not self._config.option.collectonly:
            from pytest_natten._pytest.recording.recorder import Recorder

            # A worker on another machine cannot reach the folder, and checks what it has recorded itself.
            folder = getattr(self._config, "workerinput", {}).get("natten_exchange")
            exchange = Exchange(Path(folder)) if folder and Path(folder).is_dir() else None
            self._config.pluginmanager.register(
                Recorder(self._config, self._namespaces, self._packages, exchange)
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._session and report.when == "call" and report.nodeid.startswith(_ITEM_PREFIX):
            self._session.testscollected += 1  # or the progress would pass 100%

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """A letter for each op and for each failure."""
        if report.when != "call" or not report.nodeid.startswith(_ITEM_PREFIX):
            return None
        if report.failed:
            return FAILED_CATEGORY, "F", "FAILED"
        op = report.nodeid.partition("[")[2].partition("-")[0]
        letter = "" if op in self._ops_shown else "."
        self._ops_shown.add(op)
        return "", letter, "XFAIL" if hasattr(report, "wasxfail") else report.outcome.upper()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """A namespace may be registered inside the last test, so a misspelt one shows only now."""
        result = yield
        channel.of(self._config).deliver()
        letters = channel.received(self._config, "census")
        for problem in (problem for letter in letters for problem in letter["missing"]):
            raise pytest.UsageError(f"{options.label('functions')}: {problem}")
        known = sorted({name for letter in letters for name in letter["namespaces"]} - _BUILT_IN)
        for namespace in self._namespaces if letters and not channel.of(self._config).lost_workers() else ():
            if namespace not in known:
                close = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(namespace, known, 1))
                raise pytest.UsageError(
                    f"{options.label('ops')}: no op is registered in the namespace {namespace!r}.{close} "
                    f"The known namespaces are: {', '.join(known)}"
                )
        return result


def asked_for(config: pytest.Config, verdicts: list[Verdict]) -> list[Verdict]:
    """Those on an op that --natten-ops or --natten-functions names, whether recorded or declared."""
    namespaces = _namespaces(config)
    return [each for each in verdicts if each.recorded or each.result.op.partition("::")[0] in namespaces]


def conclude(config: pytest.Config, findings: Findings) -> None:
    """Lists the ops that have no verdict."""
    letters = channel.received(config, "census")
    if not (letters or findings.partial):  # as after pytest.exit(returncode=0)
        findings.partial = "it ended before the recorded ops were checked"
        findings.problems.append("the run ended before the recorded ops were checked")
    checked = {verdict.result.op for verdict in findings.verdicts}
    reasons: dict[str, set[str]] = {}
    for letter in letters:
        for op, reason in letter["not_kept"].items():
            reasons.setdefault(op, set()).add(reason)
    # "no call succeeded" is what a worker knows of an op until it knows better.
    findings.unchecked = {
        op: min(reasons[op], key=lambda reason: (reason.startswith("no call"), reason))
        for op in sorted(reasons.keys() - checked)
    }
    judged = {verdict.result.op for verdict in findings.verdicts if verdict.result.status != "skipped"}
    for verdict in findings.verdicts:
        if verdict.recorded and verdict.result.op not in judged:
            findings.unchecked.setdefault(
                verdict.result.op, f"every check was skipped: {verdict.result.message}"
            )
    silent = {op for letter in letters for op in letter["ops"]} - checked - set(reasons)
    findings.never_called = sorted(silent)
    if findings.partial:  # nobody knows what the rest of the run would have done
        findings.never_called = []
        findings.unchecked = dict.fromkeys(sorted({*silent, *findings.unchecked}), "the run ended early")
