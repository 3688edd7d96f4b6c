"""What every item that checks an op does: choose the checks, excuse known failures, report, and end."""

from collections.abc import Sequence

import pytest

from pytest_natten._baseline.excuses import Excuses
from pytest_natten._model.results import Result
from pytest_natten._model.spec import OpSpec
from pytest_natten._pytest import channel, configuration, gate, options
from pytest_natten._pytest.items import HAS_VERDICT, KNOWN_FAILURE, CheckFailed
from pytest_natten._pytest.marker import absolute_id
from pytest_natten._runner.selection import Selection

_EXCUSES = pytest.StashKey[Excuses]()
_PROPERTIES = ("op", "check", "device", "status", "cases", "refused", "caveat")


def _excuses(config: pytest.Config) -> Excuses:
    if _EXCUSES not in config.stash:
        ratchet = gate.of(config)
        config.stash[_EXCUSES] = Excuses(
            configuration.known_failures(config),
            ratchet.recorded.failures.values() if ratchet else (),
            adopting=bool(ratchet and ratchet.update),
        )
    return config.stash[_EXCUSES]


def selection(config: pytest.Config, spec: OpSpec, op: str, checks: Sequence[str] = ()) -> Selection:
    compiles = options.is_set(config, "triton-targets")
    checks, require, skip = (
        checks or options.names(config, "checks") or ["default", "triton.compiles"] * compiles,
        *(options.names(config, option) for option in ("require", "skip")),
    )
    chosen = [check.name for check in Selection(spec, checks, require, skip).checks]
    return Selection(spec, checks, require, skip, _excuses(config).checks_to_exhaust(op, chosen))


def publish(
    item: pytest.Item,
    results: Sequence[Result],
    recorded_in: Sequence[str] | None = None,
    are_all: bool = True,
) -> list[Result]:
    """Sends the results to the reports, and returns them with the known failures marked."""
    verdicts = _excuses(item.config).judge(results, are_all)
    item.stash[HAS_VERDICT] = True
    origin = {
        "test": item.nodeid,
        "recorded": recorded_in is not None,
        "sources": [absolute_id(item)] if recorded_in is None else recorded_in,
    }
    for verdict in verdicts:
        letter = {"result": verdict.result.as_dict(), "excused_by": verdict.excused_by, **origin}
        channel.send(item.config, "verdict", letter)
    judged = [verdict.result for verdict in verdicts]
    if reason := next((result.expected for result in judged if result.expected), None):
        item.stash.setdefault(KNOWN_FAILURE, reason)
    if len({(result.check, result.device) for result in judged}) == 1:
        values = ((name, getattr(judged[0], name)) for name in _PROPERTIES)
        item.user_properties += [(f"natten.{name}", value) for name, value in values if value is not None]
    else:
        item.user_properties += [
            (f"natten.{r.op}.{r.check}.{r.device}", f"{r.status}: {r.caveat}" if r.caveat else r.status)
            for r in judged
        ]
    return judged


def end_item(results: Sequence[Result]) -> None:
    """Fails or skips an item that ran one check."""
    __tracebackhide__ = True
    if red := [r.message for r in results if r.status in ("failed", "error") and not r.expected]:
        raise CheckFailed("\n\n".join(red))
    if results[0].status == "skipped":
        pytest.skip(f"{results[0].check}: {results[0].message}")
