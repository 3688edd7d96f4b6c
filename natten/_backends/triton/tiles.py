"""Device code: which tokens a program owns, which tiles it sweeps, and which of those pairs attend.

A program owns a box of queries, or of keys, of one dilation group. A place is an index within that group.
The boxes' extents are powers of two that are known only at run time, so one variant serves every map.
Tuples have an entry for each axis, the last axis first.
"""

# ruff: noqa: RUF005 (Triton has no starred expressions)
# Its tuples grow in unrolled loops, which mypy cannot follow.
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from natten._backends.triton.arguments import DISGUISE, MAX_OTHER_BITS, Axis, Divisor

_DISGUISE = tl.constexpr(DISGUISE)
_EXTENTS = tl.constexpr(tuple(1 << bits for bits in MAX_OTHER_BITS))


class Line(NamedTuple):
    """A tile along one axis. Ranges exclude their end."""

    kernel: Any
    dilation: Any
    group: Any
    corner: Any
    own: Any  # the place of each own lane; those past the map repeat its last token
    low: Any  # each own lane meets the places from `low` to `high`
    high: Any
    start: Any  # some lane meets those from `start` to `stop`
    stop: Any
    inner_start: Any  # and every lane these
    inner_stop: Any
    bits: Any  # log2 of a swept tile's extent
    lanes: Any  # the place of each lane of a swept tile, from its origin


class Tile(NamedTuple):
    batch: Any
    head: Any
    lines: Any
    real: Any  # the own lanes that are not past the map
    codes: Any  # of the swept lanes; see `attending`
    tops: Any


@triton.jit
def plain(number: tl.tensor) -> tl.tensor:
    """The int64 that `disguised` was given."""
    return (number - _DISGUISE) >> 4


@triton.jit
def plain32(number: tl.tensor) -> tl.tensor:
    return (number >> 4).to(tl.int32)


@triton.jit
def divide(number: tl.tensor, by: Divisor) -> tl.tuple:
    """The quotient and the remainder."""
    number = tl.cast(number, tl.int32)  # in Triton's own interpreter, a loop's counter is a Python int
    product = number.to(tl.uint32).to(tl.uint64) * (by.multiplier >> 4).to(tl.uint32).to(tl.uint64)
    quotient = (product >> ((by.shift >> 4) & 63).to(tl.uint64)).to(tl.int32)
    return quotient, number - quotient * (by.value >> 4).to(tl.int32)


@triton.jit
def _partners(place: tl.tensor, length: tl.tensor, axis: Axis, OWNS_KEYS: tl.constexpr) -> tl.tuple:
    """The range of a query's keys, or of a key's queries. Both of its ends grow with `place`."""
    kernel, back, causal = plain32(axis.kernel), plain32(axis.back), plain32(axis.causal) != 0
    if OWNS_KEYS:
        ahead = place + back + plain32(axis.stride.value)
        low = tl.maximum(ahead - kernel, 0)
        low = tl.where(causal, place, tl.where(place < kernel, 0, low - divide(low, axis.stride)[1]))
        high = tl.minimum(ahead - divide(ahead, axis.stride)[1], length)
        high = tl.where(place >= length - kernel, length, high)
    else:
        low = tl.maximum(tl.minimum(place - divide(place, axis.stride)[1] - back, length - kernel), 0)
        high = tl.where(causal, place + 1, low + kernel)
    return low, high


@triton.jit
def box_lanes(axes: tl.tuple, OWN: tl.constexpr, OTHER: tl.constexpr) -> tl.tuple:
    """The coordinates of the own lanes and of the swept ones. Both boxes are numbered in row-major order."""
    own, other = tl.arange(0, OWN), tl.arange(0, OTHER)
    owns, others = (), ()
    for axis in tl.static_range(len(axes) - 1):
        own_bits, other_bits = plain32(axes[axis].own_bits), plain32(axes[axis].other_bits)
        owns, others = owns + (own & ((1 << own_bits) - 1),), others + (other & ((1 << other_bits) - 1),)
        own, other = own >> own_bits, other >> other_bits
    return owns + (own,), others + (other,)


@triton.jit
def _line(
    index: tl.tensor, axis: Axis, own: tl.tensor, other: tl.tensor, OWNS_KEYS: tl.constexpr
) -> tl.tuple:
    """Line number `index` of an axis, and which of its own lanes are not past the map."""
    dilation, own_bits = plain32(axis.dilation.value), plain32(axis.own_bits)
    row, group = divide(index, axis.dilation)
    corner, length = row << own_bits, divide(plain32(axis.size) - group + dilation - 1, axis.dilation)[0]
    places = tl.minimum(corner + own, length - 1)
    low, high = _partners(places, length, axis, OWNS_KEYS)
    start, inner_stop = _partners(tl.minimum(corner, length - 1), length, axis, OWNS_KEYS)
    inner_start, stop = _partners(tl.minimum(corner + (1 << own_bits), length) - 1, length, axis, OWNS_KEYS)
    line = Line(
        plain32(axis.kernel), dilation, group, corner, places, low, high,
        start, stop, inner_start, inner_stop, plain32(axis.other_bits), other,
    )  # fmt: skip
    return line, corner + own < length


@triton.jit
def _with_line(lines: tl.tuple, line: Line) -> tl.tuple:
    """In Triton 3.6, `lines + (line,)` loses the names of the line's fields."""
    if len(lines) == 0:
        longer = (line,)
    elif len(lines) == 1:
        longer = (lines[0], line)
    else:
        longer = (lines[0], lines[1], line)
    return longer


@triton.jit
def tile_at(
    index: tl.tensor,
    axes: tl.tuple,
    heads: Divisor,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    OWNS_KEYS: tl.constexpr,
) -> Tile:
    """Tiles are numbered by batch entry, head and place, so that programs which run together share keys."""
    own, other = box_lanes(axes, OWN, OTHER)
    lines, real = (), tl.full((OWN,), True, tl.int1)
    codes, tops = tl.zeros((OTHER,), tl.uint32), tl.full((), 0, tl.uint32)
    for axis in tl.static_range(len(axes)):
        index, digit = divide(index, axes[axis].tiles)
        line, within = _line(digit, axes[axis], own[axis], other[axis], OWNS_KEYS)
        lines, real = _with_line(lines, line), real & within
        codes = _append(codes, other[axis], _EXTENTS[axis] - 1 - other[axis], _EXTENTS[axis])
        tops = (tops * 2 * _EXTENTS[axis] + _EXTENTS[axis]) * 2 * _EXTENTS[axis] + _EXTENTS[axis]
    batch, head = divide(index, heads)
    return Tile(batch, head, lines, real, codes, tops)


@triton.jit
def sweep_length(tile: Tile) -> tl.tensor:
    """How many tiles cover the union of the windows, from its corner on."""
    count = 1
    for axis in tl.static_range(len(tile.lines)):
        line = tile.lines[axis]
        count *= ((line.stop - line.start - 1) >> line.bits) + 1
    return count


@triton.jit
def first_origin(tile: Tile) -> tl.tuple:
    origin = ()
    for axis in tl.static_range(len(tile.lines)):
        origin = origin + (tile.lines[axis].start,)
    return origin


@triton.jit
def next_origin(tile: Tile, origin: tl.tuple) -> tl.tuple:
    """The next swept tile's origin, and whether that is the first one's again."""
    following, carry = (), tl.full((), True, tl.int1)
    for axis in tl.static_range(len(tile.lines)):
        line = tile.lines[axis]
        place = tl.where(carry, origin[axis] + (1 << line.bits), origin[axis])
        carry = place >= line.stop
        following = following + (tl.where(carry, line.start, place),)
    return following, carry


@triton.jit
def is_partial(tile: Tile, origin: tl.tuple) -> tl.tensor:
    """Whether some pair of the swept tile at `origin` does not attend."""
    partial = tl.full((), False, tl.int1)
    for axis in tl.static_range(len(tile.lines)):
        line = tile.lines[axis]
        partial |= (origin[axis] < line.inner_start) | (origin[axis] + (1 << line.bits) > line.inner_stop)
    return partial


@triton.jit
def _append(word: tl.tensor, first: tl.tensor, second: tl.tensor, EXTENT: tl.constexpr) -> tl.tensor:
    return (word * (2 * EXTENT) + first.to(tl.uint32)) * (2 * EXTENT) + second.to(tl.uint32)


@triton.jit
def _append_range(word: tl.tensor, low: tl.tensor, high: tl.tensor, EXTENT: tl.constexpr) -> tl.tensor:
    below, above = tl.minimum(tl.maximum(low, 0), EXTENT), tl.minimum(tl.maximum(high, 0), EXTENT)
    return _append(word, EXTENT - below, above, EXTENT)


@triton.jit
def attending(tile: Tile, origin: tl.tuple) -> tl.tensor:
    """`[own, swept]`: the pairs that attend.

    A lane is in a box if it passes two comparisons for each axis. Each has a field in one word, whose top bit
    is set in the sum of the box's code and the lane's if it holds. So a pair costs one sum and one test.
    """
    boxes = tl.full((), 0, tl.uint32)
    for axis in tl.static_range(len(tile.lines)):
        line = tile.lines[axis]
        boxes = _append_range(boxes, line.low - origin[axis], line.high - origin[axis], _EXTENTS[axis])
    return (boxes[:, None] + tile.codes[None, :]) & tile.tops == tile.tops


@triton.jit
def in_union(tile: Tile, origin: tl.tuple) -> tl.tensor:
    """The swept lanes that some own lane meets. No other is read."""
    box = tl.full((), 0, tl.uint32)
    for axis in tl.static_range(len(tile.lines)):
        line = tile.lines[axis]
        box = _append_range(box, line.start - origin[axis], line.stop - origin[axis], _EXTENTS[axis])
    return (box + tile.codes) & tile.tops == tile.tops


@triton.jit
def load_bias(
    bias: tl.tensor, tile: Tile, head: tl.tensor, origin: tl.tuple, OWNS_KEYS: tl.constexpr
) -> tl.tensor:
    """`[own, swept]`. A pair that does not attend gets some entry of the same head."""
    own, swept, entries = 0, 0, 1
    for axis in tl.static_range(len(tile.lines)):
        line = tile.lines[axis]
        own, swept = own + (line.own - origin[axis]) * entries, swept + line.lanes * entries
        entries *= 2 * line.kernel - 1
    if OWNS_KEYS:
        own, swept = -own, -swept
    entry = tl.expand_dims(entries // 2 - own, 1) + tl.expand_dims(swept, 0)
    return tl.load(bias + head.to(tl.int64) * entries + tl.minimum(tl.maximum(entry, 0), entries - 1))
