"""The suite-wide gate and the baseline: their settings, and the reading and writing of the file."""

from __future__ import annotations

import os
import shlex

import pytest

from pytest_natten._baseline import breaks
from pytest_natten._baseline import file as baseline
from pytest_natten._baseline.file import Baseline, BaselineError
from pytest_natten._model.findings import Compiles, Findings
from pytest_natten._pytest import channel, configuration, options
from pytest_natten._pytest.ratchet import Ratchet
from pytest_natten._torch_private.switches import DISABLING_VARIABLES

NAME = "natten-gate"
_SUGGESTED_FILE = "natten-baseline.json"


def is_on(config: pytest.Config) -> bool:
    names = ("graph-breaks", "baseline", "update-baseline", "max-recompiles")
    return any(options.is_set(config, name) for name in names)


def of(config: pytest.Config) -> Gate | None:
    return config.pluginmanager.get_plugin(NAME)


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("it must be a whole number from 0 up")
    return int(text)


class Gate:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.path = options.path(config, "baseline")
        self.update = options.switch(config, "update-baseline")
        self._root = self.path.parent.resolve() if self.path else config.rootpath
        self._ratchet = Ratchet(config, self._root, options.value(config, "max-recompiles", _whole_number))
        if self.update and self.path is None:
            raise pytest.UsageError(
                "--natten-update-baseline needs --natten-baseline FILE or natten_baseline"
            )
        for variable in DISABLING_VARIABLES:
            if os.environ.get(variable) == "1":
                raise pytest.UsageError(
                    f"{variable}=1 turns torch.compile off, so no graph break could be seen"
                )
        try:
            self.recorded = self._read()
        except BaselineError as error:
            raise pytest.UsageError(str(error)) from None

    def _read(self) -> Baseline:
        return baseline.read(self.path, missing_ok=self.update) if self.path else Baseline()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        if channel.runs_tests(self._config):
            from pytest_natten._pytest.watcher import Watcher

            self._config.pluginmanager.register(Watcher(self._config, self._root, self.recorded.tests))

    def conclude(self, findings: Findings, compiles: Compiles) -> None:
        findings.baseline, compiles.gated = self.path, True
        is_partial = findings.partial or options.only_collects(self._config)
        if self.recorded.failures and not (
            findings.verdicts or is_partial or configuration.is_narrowed(self._config, by_hand=True)
        ):
            findings.problems.append(
                "the baseline holds failures of ops, but no op was checked: is --natten-ops set? "
                "A run for graph breaks alone needs a baseline of its own"
            )
        if not (self.path and self.update):
            self._ratchet.compare(self.recorded, findings, compiles)
            return
        with baseline.locked(self.path):
            recorded = self._read()  # again: another run may have updated it meanwhile
            updated = self._ratchet.compare(recorded, findings, compiles)
            if updated != recorded or not self.path.exists():
                baseline.write(self.path, updated)
        findings.baseline_size = len(updated)


def _adopting_command(config: pytest.Config, gate: Gate | None) -> str:
    more = [] if gate and gate.path else [f"--natten-baseline={_SUGGESTED_FILE}"]
    given = [str(each) for each in config.invocation_params.args if each not in ("-x", "--exitfirst")]
    return shlex.join(["pytest", *given, *more, "--natten-update-baseline"])


def conclude(config: pytest.Config, findings: Findings) -> None:
    gate, letters = of(config), channel.received(config, "compiles")
    if not (gate and gate.update):
        findings.adopt = _adopting_command(config, gate)
    if gate or letters:
        frames = sum(letter.get("frames", 0) for letter in letters)
        findings.compiles = Compiles(breaks.sightings_in(letters), frames=frames)
    try:
        if gate and findings.compiles:
            gate.conclude(findings, findings.compiles)
    except (BaselineError, OSError) as error:
        findings.problems.append(f"the baseline was not written: {error}")
