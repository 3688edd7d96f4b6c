"""Makes one axis at a time as long as a budget of elements and of counted work allows."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from pytest_natten._harness.case import Case
from pytest_natten._harness.errors import Fatal, OpError
from pytest_natten._harness.reference import like_the_op
from pytest_natten._harness.session import HUGE_PROBE
from pytest_natten._inputs.call import is_plain
from pytest_natten._inputs.shapes import SizeGroup
from pytest_natten._inputs.variations import LONG, Fill, Impossible, Resize, Variation
from pytest_natten._inputs.variations.dtypes import HALVES
from pytest_natten._inputs.variations.sizes import HUGE, size_in
from pytest_natten._planning.plan import Plan
from pytest_natten._planning.trials import must_stop, works
from pytest_natten._planning.work import work_of

_LONG_WORK, _LONG_ELEMENTS = 100_000, 1 << 18
_HUGE_WORK, _HUGE_ELEMENTS = 600_000, 1 << 21
_HUGE_SIZES = (2 * HUGE + 131, HUGE + 131)
# On an accelerator, past the 65535 blocks of a grid's y and z axes: with 16, 4 or 1 elements to a block.
_GRID_SIZES = (16 * 65535 + 11, 4 * 65535 + 7, 2 * HUGE + 131)
_GRID_SPEEDUP = 64  # of the work on elements, over the CPU. Python and launches are no quicker
_GRID_ELEMENTS = 4 * _HUGE_ELEMENTS
_LARGEST_INTERMEDIATE = 1 << 22
_MAX_HUGE_AXES = 6
_PER_HIDDEN_PRODUCT = 0.001
# Native code can hide any amount of work. An input on which it takes this long is dropped, not called a hang.
_HUGE_SECONDS = 5


def _lengthened(start: Variation, group: SizeGroup, size: int) -> list[Variation]:
    """An op that wants multiples of something refuses the primes."""
    step = 256 if size > 256 else 64
    return [start.plus(Resize(group, n)) for n in (size, size // step * step + step)]


def _accepted(root: Case, start: Variation, group: SizeGroup, size: int) -> Variation | None:
    return next((v for v in _lengthened(start, group, size) if not must_stop(root) and works(root, v)), None)


def _elements_of_results(case: Case) -> int:
    return sum(value.numel() for value in case.eager.values.values() if is_plain(value))


class _Ladder:
    """Runs one axis at growing lengths, and predicts the cost of the next from the last two."""

    def __init__(
        self, root: Case, start: Variation, group: SizeGroup, trained: Sequence[str] = (), speedup: int = 1
    ) -> None:
        self._trained, self._speedup = trained, speedup
        self._root, self._start, self._group = root, start, group
        self.reached: Variation | None = None
        self._works: list[tuple[int, float]] = []
        self._largest: list[tuple[int, float]] = []
        self._elements: list[tuple[int, float]] = []
        # The tokens of queries, keys and values: a fused kernel may go through every pair, unseen.
        ranks = ((root.call.tensors[p.label].dim(), p.axis) for p in group.places if p.axis is not None)
        self._may_be_quadratic = sum(rank >= 3 and axis < rank - 1 for rank, axis in ranks) >= 3

    def climb(self, size: int, measure: bool = True) -> bool:
        """Whether the op takes about this length."""
        variation = _accepted(self._root, self._start, self._group, size)
        if variation and measure:
            case, size = self._root.varied(variation), size_in(variation, self._group)
            try:
                work = work_of(case, self._trained)
            except Fatal:
                return False
            self._works.append((size, work.on_host + work.on_elements / self._speedup))
            self._largest.append((size, work.largest))
            self._elements.append((size, max(case.call.elements, _elements_of_results(case))))
        self.reached = variation or self.reached
        return variation is not None

    def affords(self, size: int, work: float, elements: int) -> bool:
        if not self._works or _extrapolated(self._largest, size) > max(_LARGEST_INTERMEDIATE, elements):
            return False
        expected_elements = _extrapolated(self._elements, size)
        hidden = size * expected_elements * _PER_HIDDEN_PRODUCT if self._may_be_quadratic else 0
        return (
            expected_elements <= elements
            and _extrapolated(self._works, size) + hidden / self._speedup <= work
        )


def _extrapolated(points: Sequence[tuple[int, float]], size: int) -> float:
    far, after = points[-1]
    if len(points) == 1:
        return after * size / far
    near, before = points[-2]
    linear = after + max(after - before, 0) * (size - far) / (far - near)
    power = math.log(max(after, 1) / max(before, 1)) / math.log(far / near)
    # Whole tiles make linear work look a little steeper than it is.
    return max(linear, after * (size / far) ** power) if power > 1.15 else linear


def long_axes(root: Case, plan: Plan) -> list[Variation]:
    """In the sample's dtype and in half precision, with values that add up."""
    found: list[Variation] = []
    start = plan.base.plus(Fill("positive"))
    for group in plan.groups:
        ladder = _Ladder(root, start, group)
        ladder.climb(67)
        ladder.reached = None
        # Counting slows a call down, so a length is only measured if the next may be affordable.
        more = ladder.climb(LONG, measure=ladder.affords(1031, 4 * _LONG_WORK, 4 * _LONG_ELEMENTS))
        for size in (1031, 4099):
            more = (
                more and ladder.affords(size, _LONG_WORK, _LONG_ELEMENTS) and ladder.climb(size, size < 4099)
            )
        if ladder.reached:
            found += [ladder.reached, *(ladder.reached.plus(cast) for cast in plan.casts_to(*HALVES))]
    return found


def _thin(root: Case, plan: Plan) -> Variation:
    """Every size as small as the op allows. The last keeps two elements, or a row would be trivial."""
    thin = plan.base
    for group in plan.groups:
        is_last = any(p.axis == root.call.tensors[p.label].dim() - 1 for p in group.places if p.axis)
        sizes = (size for size in (1, 2, 4, 8, 16)[is_last:] if size < size_in(thin, group))
        options = (thin.plus(Resize(group, size)) for size in sizes)
        thin = next((option for option in options if not must_stop(root) and works(root, option)), thin)
    return thin


def _ends_in_time(root: Case, variation: Variation) -> bool:
    """Whether the op takes the input, and it and its reference end. A crash is left for a check to find."""
    session, reference = root.session, root.session.spec.reference
    try:
        case = root.varied(variation)
        with session.step(HUGE_PROBE, variation, _HUGE_SECONDS):
            session.invoke(lambda: case.call.copy().apply(case.function))
        with contextlib.suppress(OpError), session.step("probe of the reference", variation, _HUGE_SECONDS):
            if reference:
                session.invoke(lambda: case.call.copy().apply(like_the_op(case, reference)))
    except Fatal as fatal:
        return fatal.death.kind == "crash" and fatal.death.step.phase == HUGE_PROBE
    except (Impossible, OpError):
        return False
    return True


def _reaches_1031(ladder: _Ladder) -> bool:
    # From one length alone, what every call costs looks as if it grew with the length.
    return (
        ladder.climb(67) and ladder.affords(HUGE, 10 * _HUGE_WORK, 10 * _HUGE_ELEMENTS) and ladder.climb(1031)
    )


def _huge(root: Case, thin: Variation, group: SizeGroup, for_grid: bool = False) -> Iterator[Variation]:
    sizes, elements = (_GRID_SIZES, _GRID_ELEMENTS) if for_grid else (_HUGE_SIZES, _HUGE_ELEMENTS)
    ladder = _Ladder(root, thin, group, speedup=_GRID_SPEEDUP if for_grid else 1)
    if not _reaches_1031(ladder):
        return
    for size in sizes:
        if ladder.affords(size, _HUGE_WORK, elements):
            yield from (
                v for v in _lengthened(thin, group, size) if not must_stop(root) and _ends_in_time(root, v)
            )


def huge_axes(root: Case, plan: Plan) -> list[Variation]:
    thin, found = _thin(root, plan), []
    for group in plan.groups[:_MAX_HUGE_AXES]:
        if group.size < HUGE and (variation := next(_huge(root, thin, group), None)):
            found.append(variation)
            # A sum of whole tiles in half precision stalls only after thousands of them.
            if works(root, variation) and _elements_of_results(root.varied(variation)) < LONG:
                found.append(variation.plus(*plan.casts_to(torch.bfloat16), Fill("positive")))
        if root.session.device.type != "cpu" and group.size < HUGE:
            found += itertools.islice(_huge(root, thin, group, for_grid=True), 1)
    return list(dict.fromkeys(found))


def affords_backward(root: Case, huge: Variation, trained: Sequence[str]) -> bool:
    """A backward may loop where its forward does not, and that of a reference may take quadratic time."""
    resize = max(huge.of(Resize), key=lambda change: change.size)
    ladder = _Ladder(root, huge, resize.group, trained)
    return _reaches_1031(ladder) and ladder.affords(resize.size, _HUGE_WORK / 2, _HUGE_ELEMENTS)
