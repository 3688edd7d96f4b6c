"""Whichever config an autotuner picks, a kernel gives the same result."""

import zlib
from typing import Any

from pytest_natten._checks import scripts as s
from pytest_natten._checks.registry import Mismatch, differing, raising
from pytest_natten._checks.triton_base import (
    first_stray,
    needs_launches,
    placed,
    plain_run,
    stray_mismatch,
    triton_check,
)
from pytest_natten._harness.case import Case
from pytest_natten._harness.compare import Comparison
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._harness.interpreted import Observed, observe
from pytest_natten._harness.poison import POISONS
from pytest_natten._planning import planner
from pytest_natten._triton_private.launches import Conditions, Launch

_CONFIGS_ON_VARIED_INPUTS = 3
_TRIALS_ON_SAMPLES = 15


def _needs_autotuner(root: Case) -> None:
    needs_launches(root)
    try:
        launches = observe(root, Conditions()).launches
    except OpError:
        return
    if not any(launch.tuning and launch.tuning.benchmarks for launch in launches):
        raise Skip("no kernel has several autotune configs")


def _run(case: Case, **conditions: Any) -> Any:
    return s.interpreted(s.later(plain_run(case)), **conditions)


def _tuned(launches: list[Launch]) -> dict[str, Launch]:
    return {launch.kernel: launch for launch in launches if launch.tuning and launch.tuning.benchmarks}


def _is_thorough(case: Case) -> bool:
    return case.session.shrinking or not case.variation.changes


def _tuning_corrupts(case: Case, usual: Observed, comparison: Comparison, config: int) -> Mismatch | None:
    """With that config as the winner. One may overwrite what the trials left, and another add to it."""
    trials = _TRIALS_ON_SAMPLES if _is_thorough(case) else _CONFIGS_ON_VARIED_INPUTS
    if not comparison.first_difference(
        observe(case, Conditions(config=config, trials=trials), POISONS[0]).values
    ):
        return None
    for kernel in _tuned(usual.launches):
        winning: dict[str, Any] = {"config": config, "only_kernel": kernel}
        tuned = observe(case, Conditions(trials=trials, **winning), POISONS[0])
        difference = comparison.first_difference(tuned.values)
        if difference and not comparison.first_difference(
            observe(case, Conditions(**winning), POISONS[0]).values
        ):
            launch = _tuned(tuned.launches)[kernel]
            mismatch = differing(
                f"autotuning {kernel} changes the result",
                difference,
                "while tuning",
                "once tuned",
                code="tuning_corrupts",
                effect="The first call with each new key is wrong if this config wins. Later ones are right.",
                cause="The autotuner times each config on the real arguments, and the kernel updates one.",
                fix="Name that argument in restore_value of @triton.autotune, or in reset_to_zero if it "
                "always starts as zeros.",
                place=launch.place,
                script=s.same(_run(case, trials=trials, **winning), _run(case, **winning)),
            )
            assert launch.tuning
            stores = [
                each for each in launch.seen.stores.values() if each.argument not in launch.tuning.restored
            ]
            stores.sort(key=lambda store: store.argument not in launch.seen.read)
            return placed(mismatch, launch, stores[0]) if stores else mismatch
    return None


def _config_differs(
    case: Case, usual: Observed, comparison: Comparison, **conditions: Any
) -> Mismatch | None:
    try:
        other = observe(case, Conditions(**conditions), POISONS[0])
    except OpError as failure:
        return raising(
            "an autotune config raises where the first one works",
            failure,
            effect="Autotuning tries every config, so the call raises.",
            fix="Remove the config, or leave it out for such sizes with prune_configs_by.",
            script=s.works(_run(case, **conditions)),
        )
    if (stray := first_stray(other.launches)) and not first_stray(usual.launches):
        return stray_mismatch(*stray, script=s.in_bounds(s.launched(s.later(plain_run(case)), **conditions)))
    difference = not case.eager.random and comparison.first_difference(other.values)
    if not difference:
        return None
    kernel = conditions.get("only_kernel") or next(iter(_tuned(other.launches)))
    first, launch = _tuned(usual.launches)[kernel], _tuned(other.launches)[kernel]
    assert first.tuning and launch.tuning
    mismatch = differing(
        f"the autotune configs of {kernel} give different results",
        difference,
        "with it",
        "with the first",
        code="configs_differ",
        effect="The result depends on which config is fastest on the machine at hand.",
        cause="The grid or a buffer is sized for one block size, or the kernel needs a block to cover a "
        "whole axis.",
        fix="Compute the grid from the config, as in `lambda meta: (triton.cdiv(n, meta['BLOCK']),)`, and "
        "loop over any axis that a block may not cover.",
        place=launch.place,
        script=s.same(_run(case, **conditions), _run(case)),
    )
    rows = {"first config": f"{first.tuning.config}, on the grid {first.grid}"}
    rows["other config"] = f"{launch.tuning.config}, on the grid {launch.grid}"
    mismatch.rows = {**rows, **mismatch.rows}
    return mismatch


def _turn(case: Case) -> int:
    return zlib.crc32(str(case.variation).encode())


def _other_configs(case: Case, launches: list[Launch]) -> list[int]:
    """All on a sample. Varied inputs take turns, and always get the last, which is mostly the extreme."""
    count = max((launch.tuning.configs for launch in launches if launch.tuning), default=1)
    others = list(range(1, count))
    if not _is_thorough(case) and len(others) > _CONFIGS_ON_VARIED_INPUTS:
        turn = _turn(case)
        return [
            *(others[(turn + step) % len(others)] for step in range(_CONFIGS_ON_VARIED_INPUTS - 1)),
            count - 1,
        ]
    return others


@triton_check("triton.configs", inputs=planner.favouring("sizes"), needs=_needs_autotuner)
def configs(case: Case) -> Mismatch | None:
    """Every autotune config gives the same result, and tuning leaves the arguments as they were."""
    case.skip_unless_it_repeats()
    usual = observe(case, Conditions(), POISONS[0])
    comparison = Comparison(case, usual.values)
    if comparison.first_difference(observe(case, Conditions(), POISONS[0]).values):
        raise Skip("the result differs from one call to the next; see state.calls")
    others = _other_configs(case, usual.launches)
    for config in others:
        if mismatch := _config_differs(case, usual, comparison, config=config):
            alone = (
                _config_differs(case, usual, comparison, config=config, only_kernel=k)
                for k in _tuned(usual.launches)
            )
            return next(filter(None, alone), mismatch)
    # A varied input tunes once, and the winners take turns.
    winners = [0, *others]
    winners = winners if _is_thorough(case) else [winners[_turn(case) % len(winners)]]
    return next(filter(None, (_tuning_corrupts(case, usual, comparison, each) for each in winners)), None)
