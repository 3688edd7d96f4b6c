"""Random combinations of changes, drawn by hypothesis.

A draw names no op: it says "the third tensor", not "weight". So one set of draws serves every op, and is
made once, in the parent process. Shrinking is ours (plan.py), because it has to survive crashes.
"""

import functools
from typing import NamedTuple

import torch

# Hypothesis mixes integers from the user's source into ranges beyond 100, and seeds would not replay.
_ANY = 60


class Draw(NamedTuple):
    """Each int picks from the op's own list, modulo its length. None leaves that aspect alone."""

    sample: int
    sizes: tuple[int | None, ...]
    layouts: tuple[tuple[int, str], ...]
    dtype: torch.dtype | None
    mixed_dtype: int | None
    pattern: str | None
    arguments: tuple[int, ...]
    share: int | None
    overload: int | None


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
    from .. import strategies

    pick = st.integers(0, _ANY - 1)
    seldom = st.tuples(st.integers(0, 3), pick).map(lambda pair: pair[1] if pair[0] == 3 else None)
    size = st.none() | strategies.sizes(1) | strategies.sizes(0, 33)
    strategy = st.builds(
        Draw,
        pick,
        st.tuples(*[size] * 6),
        st.lists(st.tuples(pick, strategies.layouts()), max_size=3).map(tuple),
        st.none() | strategies.dtypes(),
        seldom,
        st.none() | strategies.value_patterns(),
        st.lists(pick, max_size=3).map(tuple),
        seldom,
        seldom,
    )
    found: list[Draw] = []

    # Early examples are close to the simplest one, which is the sample itself: draw more, keep the last.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=3 * count + 10,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(draw: Draw) -> None:
        found.append(draw)

    collect()
    return tuple(found[::-3][:count])
