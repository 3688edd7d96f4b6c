"""Arguments that share one storage."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from pytest_natten._inputs import layouts
from pytest_natten._inputs.variations.base import Change, Draft, Impossible, Proposal, Scope, Stage, Tier

_MAX_PAIRS = 6


def interchangeable(scope: Scope) -> Iterator[tuple[str, str]]:
    """Pairs of inputs of which the second may take the values of the first."""
    sample = scope.sample
    free = [
        label
        for label, tensor in sample.call.tensors.items()
        if (tensor.dtype, tensor.device) == (sample.dtype, sample.device)
        if tensor.numel() and label not in scope.written
        if sample.domains[label].elementwise and sample.domains[label].continuous
    ]
    for first, second in itertools.combinations(free, 2):
        if sample.domains[second].contains(sample.call.tensors[first], sample.call.arguments):
            yield first, second


@dataclass(frozen=True)
class Share(Change):
    kind = "views"
    stage = Stage.SHARING
    chances = (1,)

    labels: tuple[str, ...]
    how: str  # "one tensor", "transposes", "overlapping", "adjacent" or "interleaved"

    @classmethod
    def _candidates(cls, scope: Scope) -> Iterator["Share"]:
        sample = scope.sample
        own = sample.dtype, sample.device
        tensors = {k: t for k, t in sample.call.tensors.items() if (t.dtype, t.device) == own and t.numel()}
        for pair in itertools.islice(interchangeable(scope), _MAX_PAIRS):
            first, second = (tensors[label] for label in pair)
            if first.shape == second.shape:
                yield from (cls(pair, "one tensor"), cls(pair, "overlapping"))
            if first.dim() >= 2 and first.mT.shape == second.shape:
                yield cls(pair, "transposes")
        if len(tensors) > 1:
            yield from (cls(tuple(tensors), "adjacent"), cls(tuple(tensors)[::-1], "adjacent"))
            rows = next(iter(tensors.values())).shape[:-1]
            alike = tuple(label for label, t in tensors.items() if t.dim() > 1 and t.shape[:-1] == rows)
            if len(alike) > 1:
                yield from (cls(alike, "interleaved"), cls(alike[::-1], "interleaved"))

    @classmethod
    def propose(cls, scope: Scope) -> Iterator[Proposal]:
        for index, change in enumerate(cls._candidates(scope)):
            yield Tier.SWEEP if index else Tier.CORE, scope.base.plus(change)

    def apply(self, draft: Draft) -> None:
        tensors = [draft.tensor(label) for label in self.labels]
        first, second = tensors[:2]
        if any((t.dtype, t.device) != (first.dtype, first.device) or t.numel() == 0 for t in tensors):
            raise Impossible
        if self.how == "adjacent":
            views = layouts.pack(tensors, interleaved=False)
        elif self.how == "interleaved" and all(t.dim() and t.shape[:-1] == first.shape[:-1] for t in tensors):
            views = layouts.pack(tensors, interleaved=True)
        elif self.how == "one tensor" and first.shape == second.shape:
            views = [first, first]
        elif self.how == "transposes" and first.dim() >= 2 and first.mT.shape == second.shape:
            views = [first, first.mT.detach()]
        elif self.how == "overlapping" and first.shape == second.shape:
            flat = torch.cat([first.flatten(), second.flatten()[:1]])
            views = [part.view(first.shape).detach() for part in (flat[:-1], flat[1:])]
        else:
            raise Impossible
        draft.call = draft.call.replace(dict(zip(self.labels, views, strict=True)))

    def __str__(self) -> str:
        return (
            f"{', '.join(self.labels)} as {self.how}{'' if self.how == 'one tensor' else ' in one storage'}"
        )
