"""Candidates for a smaller failing input."""

import itertools
import math
from collections.abc import Iterator, Sequence

from pytest_natten._inputs.shapes import SizeGroup
from pytest_natten._inputs.variations import Resize, Variation
from pytest_natten._inputs.variations.fills import NearSample
from pytest_natten._inputs.variations.sizes import HUGE, LONG, size_in

_SIZES = (1, 2, 3, 5, 9, 17, 33, 65, 129, 257, 513, 1025, 2049, HUGE + 1)


def simpler(variation: Variation, groups: Sequence[SizeGroup]) -> Iterator[Variation]:
    """Fewer changes first, then simpler ones, then smaller sizes."""
    for change in variation.changes:
        makes_smaller = isinstance(change, Resize) and 0 < change.size <= change.group.size
        if not (makes_smaller or (isinstance(change, NearSample) and len(variation.changes) > 1)):
            yield variation.minus(change)
    for change in variation.changes:
        yield from (variation.minus(change).plus(other) for other in change.simpler())
    sizes = {group: size_in(variation, group) for group in groups}

    def capped(cap: int) -> Variation:
        return variation.plus(*(Resize(group, cap) for group, size in sizes.items() if size > cap))

    # Axes that do not matter go first: beside a short axis that does, they might be needed.
    yield capped(1)
    yield from (variation.plus(Resize(group, 1)) for group, size in sizes.items() if size > 1)
    yield from map(capped, _SIZES[1:])
    for group, size in sizes.items():
        yield from (variation.plus(Resize(group, smaller)) for smaller in _SIZES if smaller < size)


def a_little_smaller(variation: Variation, groups: Sequence[SizeGroup]) -> Iterator[Variation]:
    """Below a long axis that passes, a shorter one may fail again, as where rounding errors add up."""
    for group in groups:
        size = size_in(variation, group)
        sizes = (size * step // 16 for step in range(8, 16)) if 16 < size < HUGE else ()
        yield from (variation.plus(Resize(group, smaller)) for smaller in sizes)


def trades(variation: Variation, groups: Sequence[SizeGroup], longest: int) -> Iterator[Variation]:
    """One size lower and another higher, at the same product. `longest` is known to be affordable."""
    sizes = {group: size_in(variation, group) for group in groups}
    for (falling, size), (rising, other) in itertools.permutations(sizes.items(), 2):
        for lower in dict.fromkeys((1, (size + 1) // 2)) if size > 1 and other else ():
            if (higher := math.ceil(size * other / lower)) <= max(longest, LONG):
                yield variation.plus(Resize(falling, lower), Resize(rising, higher))


def size_below(size: int) -> int:
    """The next smaller size that `simpler` tries."""
    return max((smaller for smaller in _SIZES if smaller < size), default=0)
