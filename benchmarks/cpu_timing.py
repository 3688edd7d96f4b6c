"""Timing on a machine whose speed drifts: calls take turns, and those that are compared are adjacent."""

from collections.abc import Callable, Iterable, Mapping
from statistics import median
from typing import TypeVar

Name = TypeVar("Name")
Timed = Callable[[], float]  # runs once, and returns its seconds

SECONDS_PER_TURN = 0.04
# A call leaves the rounds once it has run for this long, but a pair gets enough of them for a median.
SECONDS_EACH = 2.0
FEWEST_PAIRS = 4


def take_turn(call: Timed) -> list[float]:
    """The first call only leaves the caches, the allocator and the threads as a loop would."""
    first = call()
    times = [first] if first >= SECONDS_EACH else []
    while sum(times) < SECONDS_PER_TURN:
        times.append(call())
    return times


def time_in_turns(
    calls: Mapping[Name, Timed], pairs: Iterable[tuple[Name, Name]], rounds: int
) -> tuple[dict[Name, float], dict[tuple[Name, Name], list[tuple[float, float]]]]:
    """Each call's best time, and for each pair the median times of its adjacent turns."""
    times: dict[Name, list[float]] = {name: [] for name in calls}
    turns: dict[tuple[Name, Name], list[tuple[float, float]]] = {pair: [] for pair in pairs}
    paired = {name for pair in turns for name in pair}

    def turn(name: Name) -> float:
        seconds = take_turn(calls[name])
        times[name].extend(seconds)
        return median(seconds)

    for index in range(rounds):
        for name in calls:
            if name not in paired and sum(times[name]) < SECONDS_EACH:
                turn(name)
        for pair, so_far in turns.items():
            if index < FEWEST_PAIRS or sum(times[pair[0]]) < SECONDS_EACH:
                seconds = {name: turn(name) for name in (pair[::-1] if index % 2 else pair)}
                so_far.append((seconds[pair[0]], seconds[pair[1]]))
    return {name: min(each) for name, each in times.items()}, turns
