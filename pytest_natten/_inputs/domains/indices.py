"""Integers that point into an axis, or count along it: declared, or guessed from the sizes of the call."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_natten._inputs import names
from pytest_natten._inputs.call import Call
from pytest_natten._inputs.domains.base import Domain, Request, Shapes, size_of

Axis = tuple[str, int]


@dataclass(frozen=True, repr=False)
class Indices(Domain):
    """Declared. With several axes, an index counts through all of them, as a slot of a paged cache does."""

    into: str
    axes: tuple[int, ...] = (0,)
    distinct: bool = False
    padding: int | None = None
    inclusive: bool = False  # the size itself is valid too, as for a length

    continuous = False
    follows_sizes = True

    @property
    def linked_axes(self) -> tuple[int, ...]:  # type: ignore[override]
        return (-1,) if self.distinct else ()

    def contains(self, value: Any, arguments: Mapping[str, Any]) -> bool:
        bound = math.prod(size_of(arguments, self.into, axis) for axis in self.axes) + self.inclusive
        x = torch.atleast_1d(torch.as_tensor(value))
        is_padding = x == self.padding if self.padding is not None else torch.zeros_like(x, dtype=torch.bool)
        ordered = x.sort().values
        repeats = (ordered.diff() == 0) & (ordered[..., 1:] != (-1 if self.padding is None else self.padding))
        return bool((is_padding | ((x >= 0) & (x < bound))).all()) and not (self.distinct and repeats.any())

    def draw(self, request: Request) -> Tensor | None:
        target, count = request.shapes.get(self.into), math.prod(request.shape)
        if target is None:  # an int argument, which only `contains` can see
            bound = int(request.sample.max()) + 1 if request.sample.numel() else 1
        else:
            bound = math.prod(target[axis] for axis in self.axes) + self.inclusive
        if request.keeps_values and (
            target is None or tuple(target) == tuple(request.sample_shapes[self.into])
        ):
            return request.sample
        width = request.shape[-1] if request.shape else 1
        if count == 0 or bound < (width if self.distinct else 1):
            return None if count else torch.zeros(request.shape)
        if self.distinct:
            rows = (torch.randperm(bound, generator=request.generator)[:width] for _ in range(count // width))
            x = torch.stack(list(rows)).view(request.shape)
        elif request.pattern in ("zeros", "constant"):
            x = torch.full(request.shape, 0 if request.pattern == "zeros" else bound - 1)
        else:
            x = torch.randint(bound, request.shape, generator=request.generator)
            x.view(-1)[-1] = bound - 1
        if self.padding is not None and request.pattern in ("ties", "negative"):
            x = x.masked_fill(request.uniform() < (0.5 if request.pattern == "ties" else 1), self.padding)
        return x

    def options(self, value: Any) -> Sequence[Any]:
        return [0, value - 1, value + 1] if type(value) is int else []

    def targets(self) -> Sequence[Axis]:
        return [(self.into, axis) for axis in self.axes]

    def edge_values(self, sample: Tensor) -> Sequence[float]:
        return [*([] if self.padding is None else [self.padding]), *[0] * (not self.distinct)]

    def far_values(self, sample: Tensor, sample_shapes: Shapes, shapes: Shapes) -> Tensor:
        if self.into not in shapes:
            return sample
        old, new = (
            math.prod(each[self.into][axis] for axis in self.axes) for each in (sample_shapes, shapes)
        )
        # A length that has grown would be one sequence of all the elements, which no kernel has to take.
        return torch.full_like(sample, new - 1) if new > old and not self.inclusive else sample

    def describe(self) -> str:
        sizes = " * ".join(f"{self.into}.shape[{axis}]" for axis in self.axes)
        kind = "lengths up to" if self.inclusive else f"{'distinct ' * self.distinct}indices below"
        return f"{kind} {sizes}" + ("" if self.padding is None else f", or {self.padding}")


def is_index(x: Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64) and x.numel() > 0


def may_index_elsewhere(sample: Call, call: Call) -> bool:
    """The sample has indices, and the call has other sizes, other arguments, or indices of its own."""

    def form(each: Call) -> list[object]:
        found = each.leaves.items()
        return [
            (label, leaf if isinstance(leaf, int | str) else getattr(leaf, "shape", None))
            for label, leaf in found
        ]

    indices = {label: x.cpu() for label, x in sample.tensors.items() if is_index(x)}
    return bool(indices) and (
        form(sample) != form(call)
        or not all(torch.isin(call.tensors[label].cpu().to(x.dtype), x).all() for label, x in indices.items())
    )


def _shared_axes(label: str, call: Call) -> set[Axis]:
    """Leading axes of other tensors that run alongside the index's own, such as the batch."""
    own = call.tensors[label].shape
    return {
        (other, axis)
        for other, tensor in call.tensors.items()
        for axis in range(min(tensor.dim(), len(own)))
        if tensor.shape[: axis + 1] == own[: axis + 1]
    }


def _looks_paged(label: str, call: Call, sizes: Mapping[Axis, int], high: int) -> bool:
    """The index may count through several axes, or through a table of pages."""
    integers = {other: x for other, x in call.tensors.items() if is_index(x)}
    if any(other in names.PAGED for other in integers):
        return True
    has_cache = any(x.dim() >= 3 and (other, 0) in sizes for other, x in call.tensors.items())
    if has_cache and len({x.dim() for x in integers.values()}) > 1:
        return True
    return any(
        x.dim() >= 3 and (other, 0) in sizes and x.shape[0] <= high < x.shape[0] * max(x.shape[1:])
        for other, x in call.tensors.items()
        if x.dim() >= 4 or high >= max(x.shape, default=0)
    )


class SampleIndices(Domain):
    """The guess for int32 and int64 tensors.

    Where one size of the call is evidently the bound, the values follow it as it shrinks. Otherwise they
    stay as they are, and no axis that they may point into gets shorter.
    """

    precedence = 10
    continuous = False
    follows_sizes = True

    def __init__(self, label: str, call: Call) -> None:
        x = self._sample = call.tensors[label].detach().cpu()
        self.high = int(x.max())
        row = x.reshape(-1, x.shape[-1])[0] if x.dim() else x.view(1)
        self.distinct = len(row) > 1 and len(row.unique()) == len(row)
        self.is_sorted = len(row) > 1 and bool((x.diff() >= 0).all())
        self._permutation = self.distinct and self.high == len(row) - 1 and not self.is_sorted
        self.linked_axes = (-1,)

        every = {
            (k, axis): n for k, t in call.tensors.items() if k != label for axis, n in enumerate(t.shape)
        }
        shared = _shared_axes(label, call)
        sizes = {axis: size for axis, size in every.items() if axis not in shared}
        self._fitting = [axis for axis, size in every.items() if size >= self.high]
        self._label = label
        counts = label in names.SIZE or label in names.OFFSET or self.is_sorted
        bounds = {size for size in sizes.values() if size >= self.high + (not counts)}
        evident = (
            len(bounds) == 1 or min(bounds, default=-1) in (self.high, self.high + 1) or self._permutation
        )
        self._counts = counts and self.high in every.values()
        products = [
            axis
            for pair in itertools.combinations(sizes, 2)
            if max(sizes[each] for each in pair) < self.high + (not counts) <= sizes[pair[0]] * sizes[pair[1]]
            for axis in pair
        ]
        self.certain = not _looks_paged(label, call, sizes, self.high) and (
            evident or not (bounds or products)
        )
        self.pins_targets = not self.certain
        self._pinned = set() if self.certain else set(products)
        self.likely_targets = [axis for axis in self._fitting if axis in sizes]

    @classmethod
    def guess(cls, label: str, call: Call) -> Domain | None:
        return cls(label, call) if is_index(call.tensors[label]) else None

    def contains(self, value: Any, arguments: Mapping[str, Any]) -> bool:
        return not value.numel() or int(value.min()) >= min(int(self._sample.min()), 0)

    def targets(self) -> Sequence[Axis]:
        return list(dict.fromkeys([*self._fitting, *sorted(self._pinned)]))

    def edge_values(self, sample: Tensor) -> Sequence[float]:
        least = int(sample.min())
        return [least] if self.certain and not self.is_sorted and (least < 0 or not self.distinct) else []

    def values_beyond(self, defaults: Mapping[str, Any]) -> Sequence[float]:
        if self.is_sorted:
            return []
        if self._label in names.LENGTH:
            return [0]
        return [-100] * (self.certain and self._label in names.LABEL and defaults.get("ignore_index") == -100)

    def far_values(self, sample: Tensor, sample_shapes: Shapes, shapes: Shapes) -> Tensor:
        """The last row of a table, or the last block or slot of a cache."""
        for target, _ in () if self._label in names.SIZE else self.targets():
            old, new = sample_shapes[target], shapes[target]
            if len(old) >= 2 and new[0] > old[0] and self.high < old[0]:
                return torch.full_like(sample, new[0] - 1)
            if len(old) >= 3 and new[0] > old[0] and self.high < old[0] * old[1]:
                return torch.full_like(sample, new[0] * new[1] - 1)
        return sample

    def _resized(self, request: Request) -> dict[Axis, tuple[int, int]]:
        """The old and new sizes of the targets that change."""
        sizes = {
            (label, axis): (request.sample_shapes[label][axis], request.shapes[label][axis])
            for label, axis in self.targets()
        }
        return {axis: (old, new) for axis, (old, new) in sizes.items() if old != new}

    def draw(self, request: Request) -> Tensor | None:
        if math.prod(request.shape) == 0:
            return torch.zeros(request.shape)
        if len(request.shape) < self._sample.dim():
            return None
        return self._following(request) if self.certain else self._kept(request)

    def _kept(self, request: Request) -> Tensor | None:
        """Whole rows of the sample, so that a row of a table stays beside its length."""
        x = self._sample
        is_ordered = self.is_sorted and x.dim() == 1  # as offsets are
        for axis, (old, new) in self._resized(request).items():
            if axis in self._pinned and new < old:
                return None
            if axis in self.likely_targets and new < min(old, self.high + 1):
                return None
            if axis not in self._pinned and axis not in self.likely_targets and new <= self.high < old:
                return None
        for own, (old, new) in enumerate(
            zip(x.shape, request.shape[len(request.shape) - x.dim() :], strict=True)
        ):
            places = torch.arange(new)
            x = x.index_select(own, places.clamp(max=old - 1) if own or is_ordered else places % old)
        return x.expand(request.shape)

    def _following(self, request: Request) -> Tensor | None:
        sample, shape = self._sample, request.shape
        if request.keeps_values:
            x = sample.clone()
        elif self._permutation:
            x = request.uniform().argsort()
        elif self.distinct and shape[-1] <= sample.shape[-1]:  # they repeat only where they have to
            rows = sample.reshape(-1, sample.shape[-1])[:, -shape[-1] :]
            rows = rows[torch.arange(math.prod(shape[:-1])) % len(rows)].view(shape)
            x = rows.gather(-1, request.uniform().argsort())
        else:
            x = request.picked_from(sample)
        last = None
        for old, new in sorted(self._resized(request).values(), reverse=True):
            if self.high < old:
                if new == 0 or (self._permutation and new < shape[-1]):
                    return None
                x = x if self._permutation else torch.where(x < -old, x, x.clamp(-new, new - 1))
            elif self._counts:
                x, last = torch.where(x == old, new, x.clamp(max=new)), new
            else:
                x = x.clamp(max=new)
        if self.is_sorted:
            x = x.sort().values
            if x.shape[-1] > 1:
                x[..., 0] = x.min().clamp(max=sample.min())
                x[..., -1] = x.max() if last is None else last
        return x

    def never_tried(self, has_reference: bool) -> str:
        return "values that the sample lacks" + ("" if self.certain else "; those axes too short for them")

    def declaration(self) -> str:
        return "domains.fixed()"

    def describe(self) -> str:
        kind = f"{'sorted ' * self.is_sorted}{'distinct ' * self.distinct}indices or lengths"
        places = [f"{label}.shape[{axis}]" for label, axis in self.likely_targets or self.targets()]
        if not places:
            return f"integers up to {self.high}"
        shown = " or ".join(places[:4]) + " or others" * (len(places) > 4)
        return (
            f"{kind}, {'within' if self.certain else 'kept as they are, since they may point into'} {shown}"
        )
