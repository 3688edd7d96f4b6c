"""Hooks on every test item: they parametrise it, give it its `check`, and show its known failures."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import pytest

from pytest_natten._model.results import ConformanceError
from pytest_natten._pytest import fixtures

MARKER = "natten_conformance"
KNOWN_FAILURE = pytest.StashKey[str]()  # the reason, on an item that met one
HAS_VERDICT = pytest.StashKey[bool]()
FAILED_BY_CHECK = "natten_failed_by_check"  # an attribute of the report


class CheckFailed(pytest.fail.Exception):  # type: ignore[name-defined]
    """Fails an item with the messages of its failed checks, and no traceback."""

    def __init__(self, msg: str) -> None:
        super().__init__(msg, pytrace=False)


def _given_names(metafunc: pytest.Metafunc) -> Iterator[str]:
    """What a hook has parametrised, or a mark is about to."""
    yield from metafunc._calls[0].params if metafunc._calls else ()
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        yield from names.replace(",", " ").split() if isinstance(names, str) else names


def _needs_values(metafunc: pytest.Metafunc, name: str) -> bool:
    """The test uses our fixture of this name, and nothing has chosen its values."""
    for definition in reversed(metafunc._arg2fixturedefs.get(name, ())):
        if definition.func.__module__ == fixtures.__name__:
            return name not in _given_names(metafunc)
        if name not in definition.argnames:  # an override that does not build on ours
            break
    return False


def _values(config: pytest.Config, fixture: str) -> Sequence[object]:
    from pytest_natten._pytest import configuration

    if fixture == "grad_mode":
        return list(fixtures.GRAD_MODES)
    return configuration.devices(config) if fixture == "op_device" else configuration.dtypes(config)


def _give_values(metafunc: pytest.Metafunc, fixture: str) -> None:
    if _needs_values(metafunc, fixture):
        values = _values(metafunc.config, fixture)
        ids = [str(value).removeprefix("torch.") for value in values]
        metafunc.parametrize(fixture, values, indirect=True, ids=ids)


def parametrize(metafunc: pytest.Metafunc) -> None:
    _give_values(metafunc, "grad_mode")
    if specs := [spec for mark in metafunc.definition.iter_markers(MARKER) for spec in mark.args]:
        from pytest_natten._pytest import declared

        declared.parametrize(metafunc, specs)
    _give_values(metafunc, "op_device")
    _give_values(metafunc, "op_dtype")


def pytest_collection_finish(session: pytest.Session) -> None:
    def checks_ops(item: pytest.Item) -> bool:
        return bool(item.get_closest_marker(MARKER)) or "assert_conforms" in getattr(item, "fixturenames", ())

    if not session.config.option.collectonly and any(map(checks_ops, session.items)):
        from pytest_natten._runner.warmup import prepare_autograd

        prepare_autograd()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    __tracebackhide__ = True
    if pyfuncitem.get_closest_marker(MARKER) is None:
        return (yield)
    from pytest_natten._pytest import declared

    with declared.bound_check(pyfuncitem):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped and call.excinfo and HAS_VERDICT not in item.stash and item.get_closest_marker(MARKER):
        from pytest_natten._pytest import declared

        declared.publish_skip(item, str(call.excinfo.value))  # type: ignore[arg-type]
    if call.when != "call":
        return report
    if report.passed and KNOWN_FAILURE in item.stash:  # only now, so that the rest of the test has run
        report.outcome, report.wasxfail = "skipped", item.stash[KNOWN_FAILURE]
    elif report.failed and call.excinfo and call.excinfo.errisinstance((CheckFailed, ConformanceError)):
        setattr(report, FAILED_BY_CHECK, True)
    elif report.skipped and isinstance(report.longrepr, tuple) and item.get_closest_marker(MARKER):
        report.longrepr = str(item.path), (item.location[1] or 0) + 1, report.longrepr[2]  # not our own line
    return report


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix != ".natten-calls" or not parent.session.isinitpath(file_path):
        return None
    from pytest_natten._pytest.recording.items import CallsFile

    return CallsFile.from_parent(parent, path=file_path)
