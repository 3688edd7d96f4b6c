"""The blocks and threads of a kernel do not race."""

import math

from pytest_natten._checks import scripts as s
from pytest_natten._checks.device import device_check, needs_accelerator
from pytest_natten._checks.registry import Mismatch, differing
from pytest_natten._harness.backward import GRADIENT, run_both_ways, working_labels
from pytest_natten._harness.case import Case, frozen, same_bits
from pytest_natten._harness.compare import Comparison, longest_axis, precision_of, relative_tolerance
from pytest_natten._harness.errors import Skip
from pytest_natten._inputs.call import is_plain
from pytest_natten._inputs.variations import Fill, Variation
from pytest_natten._planning import planner

_RUNS = 8
_SLACK = 16  # atomics add in any order
_LOOSEST = 0.1  # lost updates would fit within a wider tolerance


def _needs_fixed_results(root: Case) -> None:
    needs_accelerator(root)
    root.skip_unless_it_repeats()


def _many_blocks(root: Case) -> list[Variation]:
    """With positive values, since the order of a sum that cancels shows in all its digits."""
    return [each.plus(Fill("positive")) for each in (*planner.long_axes(root), *planner.huge_axes(root))]


@device_check(
    "kernel.races", inputs=_many_blocks, needs=_needs_fixed_results, uses=("backward",), compares=True
)
def races(case: Case) -> Mismatch | None:
    """Repeated runs on inputs that take many blocks agree within rounding."""
    labels = working_labels(case)
    # In half precision, each of the atomics rounds.
    slack = _SLACK if precision_of(case).itemsize > 2 else max(_SLACK, math.sqrt(longest_axis(case)))
    # A sensitivity that is measured on a race would excuse the race.
    first = frozen(run_both_ways(case, case.call.copy(), labels))
    comparison = Comparison(case, first, measured=False, slack=slack)
    is_steady = True
    for _ in range(_RUNS - 1):
        again = run_both_ways(case, case.call.copy(), labels)
        is_steady &= all(same_bits(v, again[k]) for k, v in first.items() if is_plain(v) and k in again)
        if difference := comparison.first_difference(again):
            return differing(
                "two runs on the same input differ by more than rounding",
                difference,
                "one run",
                "another",
                code="races",
                effect="Results are wrong now and then, and more often on a larger or busier device.",
                cause="Several blocks update one address without an atomic, or threads share memory without "
                "a barrier between the write and the read.",
                fix="Use atomicAdd or a second pass, and __syncthreads(). compute-sanitizer --tool racecheck "
                "finds races in shared memory.",
                part="backward" if difference.label.startswith(GRADIENT) else "kernel",
                script=s.repeats(s.later(s.run(s.inputs(), labels))),
            )
    if not is_steady and slack * relative_tolerance(case, precision_of(case)) > _LOOSEST:
        raise Skip("in half precision, a race cannot be told from the order of atomics")
    return None
