"""`@conformance` items, and the `assert_conforms` fixture."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pytest
import torch

from pytest_natten._checks.registry import Check
from pytest_natten._harness.session import Subject
from pytest_natten._inputs.functions import mentions_triton
from pytest_natten._inputs.samples import declared_samples
from pytest_natten._model.results import TEST_SKIPPED, Report, Result
from pytest_natten._model.spec import OpSpec
from pytest_natten._pytest import configuration, options, verdicts
from pytest_natten._runner.check_op import subject_of_call
from pytest_natten._runner.runner import Runner, run_checks
from pytest_natten._runner.selection import Selection
from pytest_natten._runner.subjects import name_of, new_subject
from pytest_natten._torch_private import ops

_LAST_RUNNER = pytest.StashKey[tuple[object, Runner]]()
_REFUSALS_ON_CPU = pytest.StashKey[dict[object, str | None]]()


class _Planned(NamedTuple):
    spec: OpSpec
    selection: Selection
    check: Check
    device: torch.device


def _named(spec: OpSpec, test_name: str) -> OpSpec:
    return replace(spec, name=test_name) if name_of(spec) == "<lambda>" else spec


def parametrize(metafunc: pytest.Metafunc, specs: Sequence[OpSpec]) -> None:
    test = metafunc.definition.name
    if "check" not in metafunc.fixturenames:
        pytest.fail(
            f"{test} has @conformance, so it must take an argument named `check` and call it", pytrace=False
        )
    planned = []
    for spec in (_named(spec, test) for spec in specs):
        try:
            selection = verdicts.selection(metafunc.config, spec, name_of(spec))
        except ValueError as error:
            pytest.fail(f"{test}: {error}", pytrace=False)
        # Items are made before the op has run, so only its source can tell whether it launches Triton.
        triton = options.is_set(metafunc.config, "triton") or mentions_triton(spec.op, metafunc.module)
        devices = configuration.devices(metafunc.config)
        for device in devices:
            checks = selection.on(device, any(each.type != "cpu" for each in devices))
            checks = [c for c in checks if triton or not c.relevant or c.name in selection.asked_for]
            planned += [_Planned(spec, selection, check, device) for check in checks]
    metafunc.parametrize(
        "check", planned, ids=[f"{name_of(p.spec)}-{p.check.name}-{p.device}" for p in planned]
    )


def _refusal_on(item: pytest.Item, spec: OpSpec, selection: Selection, device: torch.device) -> str | None:
    with contextlib.closing(Runner(_subject(item, spec, device), selection)) as runner:
        return runner.refusal()


def _why_not_on(item: pytest.Item, spec: OpSpec, selection: Selection, device: torch.device) -> str | None:
    """A function has no dispatch keys: it is for GPUs if it refuses CPU tensors, and takes a GPU's."""
    if (operator := ops.as_operator(spec.op)) and ops.is_for_other_devices(operator, device):
        return f"the op has no {device.type} kernel"
    accelerator = configuration.devices(item.config)[-1]
    if device.type != "cpu" or accelerator.type == "cpu":
        return None
    refusals = item.config.stash.setdefault(_REFUSALS_ON_CPU, {})
    if (key := (item.nodeid.partition("[")[0], spec)) not in refusals:
        refusal = _refusal_on(item, spec, selection, device)
        refusals[key] = refusal if refusal and not _refusal_on(item, spec, selection, accelerator) else None
    return refusals[key] and f"the op takes {accelerator.type} tensors, and on the CPU raises {refusals[key]}"


def _without_kernel(
    item: pytest.Item, spec: OpSpec, selection: Selection, checks: Sequence[Check], device: torch.device
) -> list[Result]:
    """Skips, if the op is not meant for this device and nobody asked for it by name."""
    if options.is_set(item.config, "devices") or not (reason := _why_not_on(item, spec, selection, device)):
        return []
    skips = [Result(name_of(spec), check.name, "skipped", reason, str(device)) for check in checks]
    if all(_why_not_on(item, spec, selection, each) for each in configuration.devices(item.config)):
        return list(map(selection.finish, skips))  # a required check would run nowhere
    return skips


def _subject(item: pytest.Item, spec: OpSpec, device: torch.device) -> Subject:
    settings = configuration.settings(item.config)
    return new_subject(spec, declared_samples(spec, device, settings.seed), settings)


def _run_item(item: pytest.Function, planned: _Planned) -> list[Result]:
    """Consecutive items of one test and op share a worker, and with it the runs that their checks share."""
    spec, selection, check, device = planned
    if skips := _without_kernel(item, spec, selection, [check], device):
        return skips
    params = item.callspec.params
    key = (
        item.nodeid.partition("[")[0],
        spec,
        device,
        [id(v) for name, v in params.items() if name != "check"],
    )
    last_key, runner = item.config.stash.get(_LAST_RUNNER, (None, None))
    if runner is None or last_key != key:
        if runner:
            runner.close()
        runner = Runner(_subject(item, spec, device), selection)
        item.config.stash[_LAST_RUNNER] = key, runner
        item.config.add_cleanup(functools.partial(_close_last, item.config))
    if set(inspect.signature(item.function).parameters) - set(params):
        runner.close()  # a forked worker would not see this item's fixtures
    return runner.run([check])


def _close_last(config: pytest.Config) -> None:
    config.stash[_LAST_RUNNER][1].close()


@contextlib.contextmanager
def bound_check(item: pytest.Function) -> Iterator[None]:
    """Gives the test its `check`. A test that never calls it would pass without checking anything."""
    __tracebackhide__ = True
    planned, called = item.callspec.params["check"], False
    assert isinstance(planned, _Planned)

    def check() -> Result:
        __tracebackhide__ = True
        nonlocal called
        called = True
        results = verdicts.publish(item, _run_item(item, planned))
        verdicts.end_item(results)
        return results[0]

    check.__dict__.update(name=planned.check.name, device=planned.device, spec=planned.spec)
    item.funcargs["check"] = check
    yield
    if not called:
        pytest.fail(f"{item.originalname} never called check()", pytrace=False)


def publish_skip(item: pytest.Function, reason: str) -> None:
    """For a test that was skipped before its check could run."""
    planned = item.callspec.params["check"]
    assert isinstance(planned, _Planned)
    place = name_of(planned.spec), planned.check.name
    result = Result(
        *place, "skipped", f"its test was skipped: {reason}", str(planned.device), code=TEST_SKIPPED
    )
    verdicts.publish(item, [result])


class _ExcusedReport(Report):
    """Its known failures are among its results, and leave it ok."""

    @property
    def failures(self) -> list[Result]:
        return [result for result in super().failures if not result.expected]

    @property
    def errors(self) -> list[Result]:
        return [result for result in super().errors if not result.expected]


def asserting_check_op(item: pytest.Item) -> Callable[..., Report]:
    def assert_conforms(
        fn_or_op: Callable[..., Any] | OpSpec,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        reference: Callable[..., Any] | None = None,
        *,
        checks: Sequence[str] = (),
        **options: Any,
    ) -> Report:
        __tracebackhide__ = True
        config, test = item.config, item.name.partition("[")[0]
        names = [checks] if isinstance(checks, str) else list(checks)
        results: list[Result] = []
        try:
            if isinstance(fn_or_op, OpSpec) and not (len(args) or kwargs or reference or options):
                spec = _named(fn_or_op, test)
                selection = verdicts.selection(config, spec, name_of(spec), names)
                for device in configuration.devices(config):
                    if skips := _without_kernel(
                        item, spec, selection, [c for c in selection.on(device) if not c.relevant], device
                    ):
                        results += skips
                    else:
                        run_checks(_subject(item, spec, device), selection, results.append)
            else:
                settings = configuration.settings(config)
                subject = subject_of_call(settings, fn_or_op, args, kwargs, reference, options)
                subject.name = name_of(_named(subject.spec, test))
                run_checks(
                    subject, verdicts.selection(config, subject.spec, subject.name, names), results.append
                )
        finally:  # what has finished outlives a Ctrl-C
            report = _ExcusedReport(verdicts.publish(item, results, are_all=False))
        if not report.ok:  # whether anything was judged is for the whole run to say
            report.raise_for_failures()
        return report

    return assert_conforms
