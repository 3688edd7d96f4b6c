"""Random combinations of changes, drawn by hypothesis.

A draw names no op: it says "the third layout", not "weight transposed". So one set of draws serves every op,
and is made once, in the parent process.
"""

import contextlib
import functools
import itertools
from typing import NamedTuple

from pytest_natten._inputs.variations import Cast, Change, Fill, Resize, Variation
from pytest_natten._inputs.variations.dtypes import HALVES
from pytest_natten._inputs.variations.fills import OFF_SCALE_PATTERNS
from pytest_natten._planning.plan import Plan

# Hypothesis mixes integers from the user's source into ranges beyond 100, and seeds would not replay.
_ANY = 60
_PER_EXAMPLE = 16
_ROLLS = 17
_MAX_GROWTH = 64  # of all sizes together


class Draw(NamedTuple):
    sizes: tuple[int | None, ...]  # None leaves a size alone
    rolls: tuple[tuple[int, int], ...]  # a throw from 0 to 7 for whether to pick a change, and which one


def combination(plan: Plan, draw: Draw) -> Variation:
    changes: list[Change] = []
    room = _MAX_GROWTH
    for group, size in zip(plan.groups, itertools.cycle(draw.sizes)):
        if size is not None and size != group.size and size <= room * max(group.size, 1):
            changes.append(Resize(group, size))
            room = max(room * max(group.size, 1) // max(size, group.size, 1), 1)
    chances = ((kind, chance) for kind in Change.classes() for chance in kind.chances)
    for (kind, chance), (throw, pick) in zip(chances, itertools.cycle(draw.rolls)):
        if throw >= 8 - chance and (options := plan.combinable(kind)):
            changes.append(options[pick % len(options)])
    variation = plan.base.plus(*changes)
    if variation.pattern in OFF_SCALE_PATTERNS and any(cast.dtype in HALVES for cast in variation.of(Cast)):
        return variation.minus(*variation.of(Fill))
    return variation


@functools.cache
def draws(seed: int, count: int) -> tuple[Draw, ...]:
    if count == 0:
        return ()
    try:
        import hypothesis
        from hypothesis import strategies as st
    except ImportError as error:
        raise ImportError(
            "fuzzing needs hypothesis: install the `testing` extra, or set examples=0"
        ) from error
    from pytest_natten._inputs import strategies

    size = st.tuples(st.integers(0, 7), strategies.sizes()).map(lambda pair: pair[1] if pair[0] > 2 else None)
    roll = st.tuples(st.sampled_from(range(8)), st.integers(0, _ANY - 1))
    one = st.builds(Draw, st.tuples(*[size] * 6), st.tuples(*[roll] * _ROLLS))
    found: dict[Draw, None] = {}

    class Enough(BaseException):
        pass

    # Consecutive examples are mutations of each other, while the draws within one are independent.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count + 9,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(st.tuples(*[one] * _PER_EXAMPLE))
    def collect(example: tuple[Draw, ...]) -> None:
        known = {draw.sizes for draw in found}
        found.update(dict.fromkeys(d for d in example if d.sizes not in known and any(d.sizes)))
        if len(found) >= count:
            raise Enough

    with contextlib.suppress(Enough):
        collect()
    return tuple(found)[:count]
