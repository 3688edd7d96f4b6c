"""Compares a finished run with the baseline. Only what the run could have seen can count as fixed."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_natten._baseline import breaks, failures
from pytest_natten._baseline.file import Baseline, BreakEntry
from pytest_natten._model.breaks import Break
from pytest_natten._model.findings import Compiles, Findings
from pytest_natten._pytest import channel, configuration
from pytest_natten._util.paths import portable_id


@dataclass
class Ratchet:
    _config: pytest.Config
    _root: Path  # of the baseline's paths
    _max_recompiles: int | None

    def _gone(self, recorded: Baseline) -> tuple[set[str], set[str]]:
        """The recorded tests that no longer exist; and those of them whose whole function does not."""
        letters = channel.received(self._config, "collected")
        present = {test for letter in letters for test in letter["present"]}
        tests = {test for test in recorded.tests if not test.startswith("site-packages/")}
        deleted = {test for test in tests if not (self._root / test.partition("::")[0]).exists()}
        if deleted == tests:  # the baseline has more likely moved than the whole suite gone
            deleted = set()
        absent, removed = (
            {test for letter in letters for test in letter[name]} - present for name in ("absent", "removed")
        )
        return absent | deleted, removed | deleted

    def compare(self, recorded: Baseline, findings: Findings, compiles: Compiles) -> Baseline:
        """Marks what is new and what is fixed, and returns the baseline that an update would write."""
        root, letters = self._root, channel.received(self._config, "compiles")
        # Only a test that ran to its end can show that something is gone.
        finished = {portable_id(letter["test"], root) for letter in letters if letter.get("passed")}
        unfinished = {portable_id(letter["test"], root) for letter in letters if not letter.get("passed")}
        finished -= unfinished
        absent, removed = self._gone(recorded)
        watched = finished - self._blind(recorded, finished, findings, compiles)
        kept_breaks = breaks.ratchet(
            recorded.breaks, compiles.sightings, watched | absent, root, self._max_recompiles
        )
        compiles.fixed = [
            _as_break(e, root) for e in sorted(recorded.breaks.values()) if e.key not in kept_breaks
        ]
        # Our options decide which items a @conformance test has, so only a whole run can miss one of them.
        whole = not (configuration.is_narrowed(self._config) or findings.partial)
        kept_failures, findings.fixed = failures.ratchet(
            recorded.failures,
            findings.verdicts,
            lambda test: test in finished or (whole and test in absent),
            removed.__contains__,
            root,
        )
        return Baseline(kept_failures, kept_breaks)

    def _blind(
        self, recorded: Baseline, finished: set[str], findings: Findings, compiles: Compiles
    ) -> set[str]:
        """The tests in which torch.compile was off. That is a problem unless only a few chose it."""
        letters = [letter for letter in channel.received(self._config, "compiles") if letter.get("switch")]
        blind = {portable_id(letter["test"], self._root): letter for letter in letters}
        showing = {test for entry in recorded.breaks.values() for test in entry.tests} & finished
        worrying = [test for test, letter in blind.items() if letter["leaked"] or test in showing]
        if worrying := sorted(worrying or (blind if not compiles.frames else ())):
            findings.problems.append(
                f"{blind[worrying[0]]['switch']} turned torch.compile off in {len(worrying)} of the tests, "
                f"such as {worrying[0]}, so no graph break could be seen there"
            )
        elif showing and not (compiles.frames or compiles.sightings):
            findings.problems.append(
                f"nothing was compiled, although the baseline has graph breaks in {min(showing)}. "
                "If that test no longer compiles, take its entries out of the baseline"
            )
            return finished
        return set(blind)


def _as_break(entry: BreakEntry, root: Path) -> Break:
    file = os.path.normpath(root / entry.file)
    return Break(entry.kind, file, 0, entry.function, entry.code, entry.cause)
