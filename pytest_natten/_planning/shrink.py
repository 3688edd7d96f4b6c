"""Has hypothesis shrink sizes that are known to fail."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Sequence
from unittest import mock


class _Fails(Exception):
    pass


def lower_sizes(start: Sequence[int], fails: Callable[[tuple[int, ...]], bool]) -> None:
    """Asks `fails` about smaller sizes, from 1 up, in the same order every time."""
    # Most faults need no size at all. With `examples=0`, hypothesis need not be installed.
    if not start or fails((1,) * len(start)) or not importlib.util.find_spec("hypothesis"):
        return
    import hypothesis
    from hypothesis import strategies as st
    from hypothesis.database import InMemoryExampleDatabase

    errors: list[BaseException] = []

    @functools.cache
    def verdict(sizes: tuple[int, ...]) -> bool:
        try:
            return sizes == tuple(start) or (not errors and fails(sizes))
        except BaseException as error:  # hypothesis would take it for another failure to shrink
            errors.append(error)
            return False

    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        database=InMemoryExampleDatabase(),
        deadline=None,
        phases=[hypothesis.Phase.reuse, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.seed(0)
    @hypothesis.given(st.tuples(*(st.integers(0, 2 ** size.bit_length() - 1) for size in start)))
    def test(drawn: tuple[int, ...]) -> None:
        if verdict(tuple(min(number + 1, size) for number, size in zip(drawn, start, strict=True))):
            raise _Fails

    # Hypothesis shrinks only what is in its database. Bytes of all ones draw `start`, and put it there.
    # `--hypothesis-seed` would switch that database off.
    with mock.patch("hypothesis.core.global_force_seed", None):
        with contextlib.suppress(_Fails):
            test.hypothesis.fuzz_one_input(b"\xff" * 8 * len(start))  # type: ignore[attr-defined]
        with contextlib.suppress(_Fails):
            test()
    if errors:
        raise errors[0]
