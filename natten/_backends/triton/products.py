"""Device code: the matrix products of a pair of tiles, and the repair of what they spoil.

A product takes whole tiles, where a masked weight of zero times a NaN is NaN. So each program marks its tile
if a result is not finite. A second launch, with `REPAIR`, does the marked tiles again more carefully.
"""

import triton
import triton.language as tl

from natten._backends.triton.tiles import Tile, attending, is_partial, load_bias, plain32

MARKS_PER_PROGRAM = tl.constexpr(16)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def logits_of(
    own: tl.tensor,
    swept: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    tile: Tile,
    head: tl.tensor,
    origin: tl.tuple,
    OWNS_KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`[own, swept]`, with `-inf` for the pairs that do not attend."""
    logits = tl.dot(own, tl.trans(swept), input_precision=PRECISION) * scale
    if bias is not None:
        logits += load_bias(bias, tile, head, origin, OWNS_KEYS)
    if is_partial(tile, origin):
        logits = tl.where(attending(tile, origin), logits, -INFINITY)
    return logits


@triton.jit
def _signs(positive: tl.tensor, negative: tl.tensor) -> tl.tensor:
    return (positive.to(tl.float32) - negative.to(tl.float32)).to(tl.float16)


@triton.jit
def add_product(
    total: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    tile: Tile,
    origin: tl.tuple,
    PRECISION: tl.constexpr,
    REPAIR: tl.constexpr,
) -> tl.tensor:
    """`total + weights @ rows`. With `REPAIR`, pairs that do not attend add nothing, whatever they hold."""
    if REPAIR:
        attends, wide = attending(tile, origin), rows.to(tl.float32)
        weights = tl.where(attends, weights, 0.0)
        finite = tl.abs(wide) < INFINITY
        # Count the terms that are not finite. Their sum is an infinity if all have one sign, and else NaN.
        terms = tl.dot(attends.to(tl.float16), (~finite).to(tl.float16))
        balance = tl.dot(_signs(weights > 0, weights < 0), _signs(wide == INFINITY, wide == -INFINITY))
        total += tl.where(terms == 0, 0.0, tl.where(tl.abs(balance) == terms, balance, 0.0) * INFINITY)
        rows = tl.where(finite, wide, 0.0).to(rows.dtype)
    return tl.dot(weights.to(rows.dtype), rows, total, input_precision=PRECISION)


@triton.jit
def is_spoilt(result: tl.tensor) -> tl.tensor:
    # One axis after the other would crash Triton 3.6 and 3.7 for sm_100.
    return tl.max(tl.where(tl.abs(result) < INFINITY, 0, 1))


@triton.jit
def tiles_to_look_at(marks: tl.tensor, tiles: tl.tensor) -> tl.tuple:
    """This program's range of tiles in a repair. It is empty unless one of them is marked."""
    first, count = tl.program_id(0) * MARKS_PER_PROGRAM, plain32(tiles)
    indices = first + tl.arange(0, MARKS_PER_PROGRAM)
    marked = tl.max(tl.load(marks + indices, indices < count, 0), 0)
    return first, tl.minimum(first + marked * MARKS_PER_PROGRAM, count)
