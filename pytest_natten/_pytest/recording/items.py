"""Recorded calls as pytest nodes: one collector for each op and device, and one item for each check."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_natten._checks.registry import Check
from pytest_natten._inputs import functions, stored_calls
from pytest_natten._inputs.locate import Locator
from pytest_natten._inputs.recording import as_samples
from pytest_natten._inputs.stored_calls import StoredCalls
from pytest_natten._model.results import Result
from pytest_natten._model.spec import OpSpec
from pytest_natten._pytest import channel, configuration, options, verdicts
from pytest_natten._runner.runner import Runner
from pytest_natten._runner.selection import Selection
from pytest_natten._runner.subjects import new_subject
from pytest_natten._runner.warmup import prepare_autograd
from pytest_natten._util.files import ignore_folder
from pytest_natten._util.paths import portable_id, short_path

NODE_ID = "natten-ops"
_DESCRIBABLE = [field.name for field in fields(OpSpec) if field.name not in ("op", "samples", "name")]


class _Calls(pytest.Collector):
    """The checks of one op share a runner, and with it the runs that they have in common."""

    stored: StoredCalls

    problem = ""  # with what pytest_natten_describe says of the op

    @cached_property
    def spec(self) -> OpSpec:
        name = self.stored.target[0]
        plain = OpSpec(functions.lookup(name), lambda make: [], name=name)
        try:
            described = self.config.hook.pytest_natten_describe(op=name)
            if described is not None and not isinstance(described, Mapping):
                raise TypeError(f"it must return a dict or None, not {type(described).__name__}")
            if unknown := [key for key in described or () if key not in _DESCRIBABLE]:
                raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(_DESCRIBABLE)}")
            spec = replace(plain, **(described or {}))
            verdicts.selection(self.config, spec, name)
        except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
            self.problem = f"pytest_natten_describe({name!r}): {type(error).__name__}: {error}"
            return plain
        return spec

    @cached_property
    def selection(self) -> Selection:
        return verdicts.selection(self.config, self.spec, self.stored.target[0])

    @cached_property
    def runner(self) -> Runner:
        samples = as_samples(functions.lookup(self.stored.target[0]), self.stored.calls, self.spec.shapes)
        subject = new_subject(self.spec, samples, configuration.settings(self.config), recorded=True)
        subject.spares_files = not configuration.names_op(self.config, "replay", self.stored.target[0])
        return Runner(subject, self.selection)

    @property
    def tests(self) -> list[str]:
        return sorted({call.test for call in self.stored.calls})

    def checks(self) -> list[Check]:
        try:
            return list(self.runner.relevant_checks())
        except (TypeError, ValueError):  # each item then says what is wrong
            return [check for check in self.selection.checks if not (check.relevant or check.accelerated)]

    def run(self, check: Check) -> list[Result]:
        try:
            runner = self.runner
        except (TypeError, ValueError) as error:  # the description does not fit the recorded calls
            self.problem = f"pytest_natten_describe({self.stored.target[0]!r}): {error}"
        if self.problem:
            channel.send(self.config, "problem", self.problem)
            pytest.fail(self.problem, pytrace=False)
        return runner.run([check])

    def teardown(self) -> None:
        if runner := vars(self).pop("runner", None):
            runner.close()


class RecordedCheck(pytest.Item):
    checks_recorded_calls = True
    fixturenames = ()  # other plugins expect it of every item
    parent: _Calls

    def __init__(self, *, check: Check, **node: Any) -> None:
        super().__init__(**node)
        self.check = check
        if self.config.pluginmanager.has_plugin("timeout"):  # its limit is meant for the suite's own tests
            self.add_marker(pytest.mark.timeout(0))

    def runtest(self) -> None:
        verdicts.end_item(verdicts.publish(self, self.parent.run(self.check), self.parent.tests))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class RecordedOp(_Calls):
    """The calls that this run's tests made. It is collected once they have run."""

    def __init__(self, *, stored: StoredCalls, importable: bool, **node: Any) -> None:
        # No conftest.py has loaded for this folder, so the project's hooks meet only its own tests.
        folder = configuration.settings(node["parent"].config).repro_dir
        stem = re.sub(r"[^\w.]+", "-", "-".join(stored.target))
        super().__init__(name=stem, nodeid=NODE_ID, path=folder / f"{stem}{stored_calls.SUFFIX}", **node)
        self.stored, self._importable = stored, importable

    def collect(self) -> Iterator[RecordedCheck]:
        op, device = self.stored.target
        for check in self.checks():
            yield RecordedCheck.from_parent(self, name=f"check[{op}-{check.name}-{device}]", check=check)

    def run(self, check: Check) -> list[Result]:
        return [
            replace(result, message=f"{result.message}\n  {'re-run':16}{self._command(check)}")
            if result.status in ("failed", "error")
            else result
            for result in super().run(check)
        ]

    @cached_property
    def _is_saved(self) -> bool:
        locator = Locator()
        locator.expression(self.spec.op, "op")
        saved = stored_calls.save(self.path, self.stored._replace(statements=locator.statements))
        if saved:
            ignore_folder(self.path.parent)
        return saved

    def _command(self, check: Check) -> str:
        start, op = self.config.invocation_params.dir, self.stored.target[0]
        what: Sequence[str]
        if self._importable and self._is_saved:
            what = [short_path(str(self.path), start)]
        else:
            what = [
                f"--natten-ops={op.partition('::')[0]}" if "::" in op else f"--natten-functions={op}",
                *(portable_id(test, start) for test in self.tests),
            ]
        kept = ("seed", "examples", "isolation", "triton", "triton-targets", "replay")
        flags = [f"--natten-{name}={text}" for name in kept for text in options.flag_lines(self.config, name)]
        return shlex.join(["pytest", "-p", "natten", *what, f"--natten-checks={check.name}", *flags])


class CallsFile(_Calls, pytest.File):
    """The calls that an earlier run saved, named on the command line."""

    def collect(self) -> Iterator[RecordedCheck]:
        prepare_autograd()
        try:
            self.stored = stored_calls.load(self.path)
            self.stored.register_op()
        except (ValueError, SystemExit) as error:
            raise self.CollectError(str(error)) from None
        for check in self.checks():
            yield RecordedCheck.from_parent(self, name=check.name, check=check)
