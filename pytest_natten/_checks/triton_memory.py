"""A Triton kernel stays inside its arguments, reads only what is defined, and does not race with itself."""

import contextlib
import math
import zlib
from collections.abc import Iterator
from typing import Any

from pytest_natten._checks import scripts as s
from pytest_natten._checks.registry import Mismatch, differing
from pytest_natten._checks.triton_base import first_stray, placed, plain_run, stray_mismatch, triton_check
from pytest_natten._harness.backward import working_labels
from pytest_natten._harness.case import Case, Values
from pytest_natten._harness.collisions import repeated_indices
from pytest_natten._harness.compare import Comparison, Difference
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._harness.interpreted import Observed, observe
from pytest_natten._harness.poison import POISONS
from pytest_natten._inputs.variations import Cast, Variation
from pytest_natten._planning import planner
from pytest_natten._triton_private.launches import Access, Conditions, Launch
from pytest_natten._util.paths import source_line

_UNDEFINED_BYTES = (0xFF, 0x7B, 0xFB)  # NaN survives a product with 0, and a huge number survives a maximum


def _long_axes(root: Case) -> list[Variation]:
    """A small sample may launch one program, and make one iteration of each loop."""
    return [variation for variation in planner.long_axes(root) if not variation.of(Cast)]


def _bounded_inputs(root: Case) -> list[Variation]:
    return [*planner.sweep(root), *_long_axes(root), *planner.degenerate(root), *planner.non_finite(root)]


@triton_check("triton.bounds", inputs=_bounded_inputs)
def bounds(case: Case) -> Mismatch | None:
    """No load, store or atomic leaves the argument that its pointer came from."""
    labels = working_labels(case)
    if found := first_stray(observe(case, Conditions()).launches):
        return stray_mismatch(*found, script=s.in_bounds(s.launched(s.later(plain_run(case)))))
    if labels and not case.variation.changes:
        with contextlib.suppress(OpError):  # grad.layouts reports a backward that raises
            found = first_stray(observe(case, Conditions(), summed=True).launches)
        if found:
            script = s.in_bounds(s.launched(s.later(s.summed(s.forward(s.inputs(), labels)))))
            mismatch = stray_mismatch(*found, script=script)
            mismatch.cause = "After .sum(), the backward gets a grad_output whose strides are 0."
            mismatch.fix = "Call .contiguous() on grad_output, or pass its strides to the kernel."
            return mismatch
    return None


def _difference(case: Case, first: Values, second: Values) -> Difference | None:
    # A sensitivity that is measured on garbage would excuse the garbage.
    return Comparison(case, second, measured=False).first_difference(first)


def _undefined_lanes(case: Case, plain: Observed) -> Mismatch | None:
    def differs(**conditions: Any) -> Difference | None:
        return _difference(case, observe(case, Conditions(**conditions), POISONS[0]).values, plain.values)

    loads = {place: (launch, a) for launch in plain.launches for place, a in launch.seen.undefined.items()}
    # Neighbouring inputs take turns with the bytes, which costs less than all bytes on each.
    turn = zlib.crc32(str(case.variation).encode()) % len(_UNDEFINED_BYTES)
    thorough = case.session.shrinking or not case.variation.changes
    for byte in (_UNDEFINED_BYTES if thorough else [_UNDEFINED_BYTES[turn]]) if loads else ():
        if not differs(undefined=byte) or differs():
            continue
        for place, (launch, access) in loads.items():
            if difference := differs(undefined=byte, undefined_at=place):
                poisoned = s.interpreted(s.later(plain_run(case)), undefined=byte, undefined_at=place)
                mismatch = differing(
                    f"the result depends on lanes that a load in {launch.kernel} masks off",
                    difference,
                    "poisoned lanes",
                    "lanes of 0",
                    code="masked_lanes",
                    effect="Triton leaves these lanes undefined. They may be 0 on one GPU and version, and "
                    "anything on the next.",
                    cause="They reach a sum, a maximum or a tl.dot. Multiplying by 0 does not remove them: "
                    "0 * NaN is NaN.",
                    fix="Give the load other=0.0, or other=float('-inf') before a maximum or a softmax.",
                    script=s.same(poisoned, s.interpreted(s.later(plain_run(case)))),
                )
                return placed(mismatch, launch, access)
    return None


def _witnesses(launches: list[Launch], result: Any) -> Iterator[tuple[Launch, Access, bool]]:
    """Reads of fresh memory, and then stores that leave some. Those to a tensor like `result` come first."""
    yield from ((launch, access, True) for launch in launches for access in launch.seen.unwritten.values())
    left = [(launch, launch.left_unwritten, False) for launch in reversed(launches) if launch.left_unwritten]
    size = getattr(result, "numel", int)()
    yield from sorted(left, key=lambda each: math.prod(each[0].layouts[each[1].argument].shape) != size)


def _unwritten_memory(case: Case, plain: Observed) -> Mismatch | None:
    if not any(_witnesses(plain.launches, None)):
        return None
    difference = _difference(case, observe(case, Conditions(), POISONS[1]).values, plain.values)
    if not difference or _difference(case, observe(case, Conditions(), POISONS[0]).values, plain.values):
        return None
    launch, access, reads = next(_witnesses(plain.launches, plain.values.get(difference.label)))
    runs = (s.under(s.poisoned, poison.allocations, do=s.later(plain_run(case))) for poison in POISONS[:2])
    mismatch = differing(
        f"{launch.kernel} reads a part of {access.argument} that nothing wrote"
        if reads
        else f"{launch.kernel} leaves a part of {access.argument} unwritten, and the result holds it",
        difference,
        "one poison",
        "another",
        code="reads_unwritten" if reads else "leaves_unwritten",
        effect="Results vary from run to run, and are sometimes NaN.",
        cause="The tensor comes from torch.empty, and the kernel adds to it or reads what another skipped."
        if reads
        else "The tensor comes from torch.empty, and the mask, the grid or a return skips this offset.",
        fix="Write every element first, or allocate the tensor with torch.zeros.",
        script=s.same(*runs),
    )
    return placed(mismatch, launch, access)


def _undefined_inputs(root: Case) -> list[Variation]:
    """The likeliest first, since the budget may end the list."""
    return [*planner.favouring("sizes", "arguments")(root), *planner.sweep(root)]


@triton_check("triton.uninitialised", inputs=_undefined_inputs)
def uninitialised(case: Case) -> Mismatch | None:
    """No result depends on masked-off lanes, or on memory that nothing wrote."""
    case.skip_unless_it_repeats()
    try:
        plain = observe(case, Conditions(unwritten=POISONS[0].allocations), POISONS[0])
        return _undefined_lanes(case, plain) or _unwritten_memory(case, plain)
    except OpError:
        raise Skip("the op raises when its memory is poisoned") from None


def _racing_inputs(root: Case) -> list[Variation]:
    return [*planner.favouring("sizes", "arguments")(root), *_long_axes(root)]


@triton_check("triton.races", inputs=_racing_inputs)
def races(case: Case) -> Mismatch | None:
    """The result does not depend on the order in which a launch's programs run."""
    case.skip_unless_it_repeats()
    launches = observe(case, Conditions(races=True)).launches
    racing = [launch for launch in launches if launch.race]
    if not racing:
        return None
    # A forward that only reads through an index takes it twice, and then its backward has to.
    if any(repeated_indices(case)) and any(launch.race for launch in launches[: len(case.launches)]):
        raise Skip("the op is given an index twice, and either write may win")
    together = Comparison(case, observe(case, Conditions(), POISONS[0]).values)
    for order in ("forward", "reverse"):
        if difference := together.first_difference(observe(case, Conditions(order), POISONS[0]).values):
            if together.first_difference(observe(case, Conditions(), POISONS[0]).values):
                raise Skip("the result differs from one call to the next; see state.calls")
            alone = (
                observe(case, Conditions(order, only_kernel=each.kernel), POISONS[0]).values
                for each in racing
            )
            guilty = (
                each for each, values in zip(racing, alone, strict=True) if together.first_difference(values)
            )
            if launch := next(guilty, None):
                return _race_mismatch(case, launch, order, difference)
    return None


def _race_mismatch(case: Case, launch: Launch, order: str, difference: Difference) -> Mismatch:
    assert launch.race
    write, other = launch.race
    reads = other.kind == "load"
    mismatch = differing(
        f"one program of {launch.kernel} reads what another writes to {write.argument}"
        if reads
        else f"two programs of {launch.kernel} store different values to one element of {write.argument}",
        difference,
        "one by one" if order == "forward" else "last to first",
        "all at once",
        code="read_and_write" if reads else "two_writes",
        effect="A GPU runs programs at once and in any order, so the result changes from run to run.",
        cause="Programs add to one element with a load and a store, or work in place across their blocks."
        if reads
        else "The offset leaves out a program id, or the programs' blocks overlap.",
        fix="Use tl.atomic_add, or let each program write to a part of its own and combine the parts in a "
        "second launch.",
        script=s.same(*(s.interpreted(s.later(plain_run(case)), order=each) for each in (order, "together"))),
    )
    rival = (
        f"program {other.program} {'reads' if reads else 'writes'} {other.value:.7g} there, at line "
        f"{other.place[1]}: {source_line(*other.place)}"
    )
    return placed(mismatch, launch, write, writes=f"{write.value:.7g}", meanwhile=rival)
