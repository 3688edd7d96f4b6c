"""Timing on a machine whose speed drifts: calls take turns, and close ones are compared turn by turn."""

import statistics
from collections.abc import Callable, Iterable, Mapping

Timed = Callable[[], float]  # runs once, and returns its seconds

SECONDS_PER_TURN = 0.04
# A call this long pays nothing that matters for following another.
SECONDS_WITHOUT_WARM_UP = 0.3
# Rounds end early once a call has run for this long, but a ratio gets enough of them for a median.
SECONDS_EACH = 2.0
FEWEST_PAIRS = 5


def take_turn(call: Timed) -> list[float]:
    """Short calls repeat, until the caches, the allocator and the threads are as a loop leaves them."""
    first = call()
    times = [first] if first >= SECONDS_WITHOUT_WARM_UP else []
    while sum(times) < SECONDS_PER_TURN:
        times.append(call())
    return times


def time_in_turns(
    calls: Mapping[str, Timed], pairs: Iterable[tuple[str, str]], rounds: int
) -> tuple[dict[str, float], dict[tuple[str, str], list[float]]]:
    """Each call's best time, and for each pair the ratios of its adjacent turns.

    The best of many short calls escapes more noise than the best of a few long ones, so the ratio of two
    best times would favour the shorter call.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    ratios: dict[tuple[str, str], list[float]] = {pair: [] for pair in pairs}
    paired = {name for pair in ratios for name in pair}

    def turn(name: str) -> float:
        seconds = take_turn(calls[name])
        times[name].extend(seconds)
        return statistics.median(seconds)

    for index in range(rounds):
        for name in calls:
            if name not in paired and sum(times[name]) < SECONDS_EACH:
                turn(name)
        for pair, so_far in ratios.items():
            if index < FEWEST_PAIRS or sum(times[pair[0]]) < SECONDS_EACH:
                seconds = {name: turn(name) for name in (pair[::-1] if index % 2 else pair)}
                so_far.append(seconds[pair[0]] / seconds[pair[1]])
    return {name: min(each) for name, each in times.items()}, ratios
