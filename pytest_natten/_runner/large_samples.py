"""Gives a very large sample a small stand-in, since most checks hold many copies of their input."""

import io
from collections.abc import Iterator
from typing import Any

import torch

from pytest_natten._harness.case import Case
from pytest_natten._harness.session import OpSession, Subject
from pytest_natten._inputs.call import as_bytes, is_plain
from pytest_natten._inputs.samples import BoundSample
from pytest_natten._inputs.shapes import Place, SizeGroup
from pytest_natten._inputs.variations import Resize, Variation
from pytest_natten._model.spec import Sample
from pytest_natten._planning.trials import Prober, works

LARGE_ELEMENTS = 1 << 22
_SMALL_ELEMENTS = 1 << 17
_COPIES = 16  # of a sample, that the checks themselves may hold


def without_stand_in(subject: Subject) -> list[int]:
    """The first large sample of each family."""
    large = ((s.family, index) for index, s in enumerate(subject.samples) if s.call.elements > LARGE_ELEMENTS)
    return sorted(dict(reversed(list(large))).values())


def memory_limit(subject: Subject) -> float:
    """In MiB: the user's limit is for the op, so our own copies come on top."""
    largest = max(sum(tensor.nbytes for tensor in sample.call.tensors.values()) for sample in subject.samples)
    return subject.settings.memory_limit + _COPIES * (largest >> 20)


def _groups(sample: BoundSample) -> Iterator[SizeGroup]:
    """Largest first: the axes of one size, with and without the int arguments that equal it."""
    if sample.declared_sizes:
        yield from sorted(sample.declared_sizes.groups, reverse=True)
        return
    axes = [
        (n, Place(label, axis)) for label, t in sample.call.tensors.items() for axis, n in enumerate(t.shape)
    ]
    for size in sorted({n for n, _ in axes}, reverse=True):
        places = tuple(place for n, place in axes if n == size)
        if ints := [Place(k, None) for k, v in sample.call.arguments.items() if type(v) is int and v == size]:
            yield SizeGroup(size, (*places, *ints))
        yield SizeGroup(size, places)


def _smaller(root: Case) -> Variation:
    """Planning also tries larger sizes, which would take minutes here. So this only shrinks."""
    variation, done = root.variation, set()
    for group in _groups(root.sample):
        if root.varied(variation).call.elements > _SMALL_ELEMENTS and group.places[0] not in done:
            prober = Prober(root, variation)
            options = (Resize(group, size) for size in (24, 128, 1024) if size < group.size)
            if accepted := next(filter(prober.accepts, options), None):
                variation = variation.plus(accepted)
                done.add(group.places[0])
    return variation


def smaller_arguments(index: int, session: OpSession) -> bytes | None:
    """A worker's job: the tensors and sizes of a small call that the op accepts, if there is one."""
    root = Case.of(session, Variation(index))
    with session.step("probe", None):
        if not works(root, root.variation):
            return None
        call = root.varied(_smaller(root)).call
    if call.elements > LARGE_ELEMENTS:
        return None
    return as_bytes(
        {label: leaf for label, leaf in call.leaves.items() if is_plain(leaf) or type(leaf) is int}
    )


def add_stand_in(subject: Subject, index: int, arguments: bytes) -> None:
    large = subject.samples[index]
    changed: dict[str, Any] = torch.load(io.BytesIO(arguments), weights_only=False)
    args, kwargs = large.call.replace(changed).split()
    small = BoundSample(large.function, Sample(*args, **kwargs), subject.spec.shapes)
    for name in ("requires_grad", "may_be_refused", "family", "pinned", "in_backward"):
        setattr(small, name, getattr(large, name))
    small.declare(subject.spec)
    subject.stood_in_for.update(
        (at, at == index)
        for at, sample in enumerate(subject.samples)
        if sample.family == large.family and sample.call.elements > LARGE_ELEMENTS
    )
    subject.samples.append(small)
