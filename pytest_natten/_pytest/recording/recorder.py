"""The part of recording that runs beside the tests: it records while they run, and checks after them."""

import contextlib
import difflib
import importlib
import itertools
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_natten._inputs import effects, functions, open_files, stored_calls
from pytest_natten._inputs.function_taps import FunctionTaps
from pytest_natten._inputs.recording import RecordedCall, Recording, Target, as_samples, most_varied
from pytest_natten._inputs.stored_calls import StoredCalls
from pytest_natten._model.spec import OpSpec
from pytest_natten._pytest import channel, configuration, options
from pytest_natten._pytest.marker import absolute_id
from pytest_natten._pytest.recording.exchange import Exchange
from pytest_natten._pytest.recording.items import RecordedOp
from pytest_natten._runner.runner import Runner
from pytest_natten._runner.selection import Selection
from pytest_natten._runner.subjects import new_subject
from pytest_natten._runner.warmup import prepare_autograd
from pytest_natten._torch_private import ops
from pytest_natten._torch_private.taps import Taps

_ADDRESSES = range(1 << 40, 1 << 48)


def _holds_an_address(kept: RecordedCall) -> bool:
    """An int that may be a handle of this process alone."""
    return any(type(leaf) is int and leaf in _ADDRESSES for leaf in kept.call.leaves.values())


def _last_name(op: str) -> str:
    return re.split("[.:]", op)[-1].lower()


class Recorder:
    def __init__(
        self, config: pytest.Config, namespaces: list[str], packages: list[str], exchange: Exchange | None
    ) -> None:
        self._config, self._namespaces, self._exchange = config, namespaces, exchange
        self._worker = getattr(config, "workerinput", {}).get("workerid", "")
        open_files.ignore_output()
        self._recording = Recording()
        self._taps = Taps(namespaces, self._recording.listen)
        # Before collection, since a test module may bind a function to a name or a parameter of its own.
        self._function_taps = FunctionTaps(packages, self._recording.listen_to)
        self._function_taps.start()
        config.add_cleanup(self._function_taps.stop)
        self._importable: set[str] = set()  # registered by collection, and so in every worker
        self._listening = False

    @property
    def _seen(self) -> set[str]:
        return self._taps.seen | self._function_taps.seen

    # Innermost, so that pytest-cov is still measuring.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        prepare_autograd()
        try:
            with self._recording_calls():
                result = yield
            if self._exchange and (session.shouldfail or session.shouldstop):
                self._exchange.stop()
            self._offer()
        finally:
            if self._exchange:
                self._exchange.leave(self._worker)
        for stored in self._calls_to_check():
            self._check(session, stored)
            if session.shouldfail or session.shouldstop:
                if self._exchange:
                    self._exchange.stop()
                break
        self._send_census()
        return result

    @contextlib.contextmanager
    def _recording_calls(self) -> Iterator[None]:
        self._taps.start()
        self._importable, self._listening = self._seen, True
        try:
            with effects.listening():
                yield
        finally:
            self._listening = False
            self._taps.stop()
            self._function_taps.stop()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._listening:
            self._recording.test = absolute_id(item)
            self._taps.refresh()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        self.pytest_runtest_setup(item)

    def _offer(self) -> None:
        if not self._exchange:
            return
        files = {}
        for number, (target, calls) in enumerate(self._recording.kept.items()):
            path = self._exchange.folder / f"{self._worker}-{number}{stored_calls.SUFFIX}"
            if not any(map(_holds_an_address, calls)) and stored_calls.save(path, StoredCalls(target, calls)):
                files[target] = path.name
        self._exchange.offer(self._worker, files, self._recording.acting_outside)

    def _refusal(self, op: str) -> str | None:
        if configuration.names_op(self._config, "no-replay", op):
            return "--natten-no-replay names it"
        for pattern in options.names(self._config, "no-replay"):
            is_close = difflib.get_close_matches(_last_name(pattern), [_last_name(op)], cutoff=0.7)
            if is_close and not any(configuration.spells(pattern, each) for each in self._seen):
                return f"--natten-no-replay={pattern} names no op, and may mean this one"
        sign = self._recording.acting_outside.get(op)
        if sign and not configuration.names_op(self._config, "replay", op):
            return (
                f"it may act outside its tensors ({sign}); if more calls are safe, add --natten-replay={op}"
            )
        try:
            functions.lookup(op)
        except (AttributeError, ImportError, RuntimeError):
            return "it was unregistered before the suite ended"
        return None

    def _working_here(self, name: str, calls: list[RecordedCall]) -> list[RecordedCall]:
        """Another worker's call may lean on something that only its tests set up."""
        op = functions.lookup(name)
        spec, samples = OpSpec(op, lambda make: [], name=name), [as_samples(op, [kept])[0] for kept in calls]
        subject = new_subject(spec, samples, configuration.settings(self._config), recorded=True)
        subject.spares_files = not configuration.names_op(self._config, "replay", name)
        with contextlib.closing(Runner(subject, Selection(spec, []))) as runner:
            return list(itertools.compress(calls, runner.working_samples()))

    def _calls_to_check(self) -> Iterator[StoredCalls]:
        """This worker's share: first the ops that its own tests called, then any that are still unclaimed."""
        recording, exchange = self._recording, self._exchange
        offered: dict[Target, list[Path]] = {}
        if exchange:
            offered, acting_outside = exchange.offers_to(self._worker)
            recording.acting_outside |= acting_outside
        others = (
            target for target in offered if target not in recording.kept and target[0] in self._importable
        )
        for target in [*sorted(recording.kept), *sorted(others, reverse=True)]:
            calls = recording.kept.pop(target, [])
            if refusal := self._refusal(target[0]):
                recording.not_kept[target[0]] = refusal
                continue
            if exchange and (exchange.is_stopped or exchange.is_claimed(target)):
                continue
            had_own = bool(calls)
            for path in offered.get(target, ()):
                theirs = stored_calls.load(path).calls
                usable = self._working_here(target[0], theirs)
                if not had_own and len(usable) < len(theirs):
                    calls = []  # better left to a worker that recorded it
                    break
                calls = most_varied([*calls, *usable])
            if calls and (exchange is None or exchange.claim(target)):
                yield StoredCalls(target, calls)

    def _check(self, session: pytest.Session, stored: StoredCalls) -> None:
        node = RecordedOp.from_parent(session, stored=stored, importable=stored.target[0] in self._importable)
        deselected = tuple(self._config.getoption("deselect") or ())
        items = [item for item in node.collect() if not item.nodeid.startswith(deselected)]
        if not items:
            node.teardown()
        # xdist's worker reports the item at its `item_index`.
        plugins = self._config.pluginmanager.get_plugins()
        worker: Any = next((each for each in plugins if type(each).__name__ == "WorkerInteractor"), None)
        for item, following in itertools.zip_longest(items, items[1:]):
            session.items.append(item)
            if worker:
                worker.item_index = len(session.items) - 1
            try:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
            finally:
                session.items.pop()
            if session.shouldfail or session.shouldstop:
                break

    def _send_census(self) -> None:
        def registered() -> set[str]:
            return {*self._taps.seen, *ops.registered_names()}

        for namespace in set(self._namespaces) - {name.partition("::")[0] for name in registered()}:
            with contextlib.suppress(ImportError):  # a suite may never have imported it
                importlib.import_module(namespace)
        names, missing = registered(), list(self._function_taps.missing())
        census = {
            "namespaces": sorted({name.partition("::")[0] for name in names}),
            "ops": [name for name in names if name.partition("::")[0] in self._namespaces]
            + sorted(self._function_taps.seen - self._function_taps.called_inside),
            "missing": missing,
            "not_kept": self._recording.not_kept,
        }
        channel.send(self._config, "census", census)
