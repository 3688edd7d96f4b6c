"""Indices that repeat in a variation though not in its sample. A scatter may keep any one of their rows."""

import contextlib
import functools
from collections.abc import Iterator

from ..inputs.call import Call, is_plain
from ..inputs.values import ExactDomain
from .case import Case, Values, same_bits
from .errors import OpError, Skip
from .poison import POISONS, PoisonedAllocations, poisoned_heap
from .reference import run_reference


def repeated_indices(case: Case) -> Iterator[str]:
    for label, index in case.call.tensors.items():
        domain = case.sample.domains.get(label)
        was_distinct = isinstance(domain, ExactDomain) and domain.distinct and not domain.partition
        if was_distinct and bool((index.sort().values.diff() == 0).any()):
            yield label


def _run(root: Case, call: Call) -> Values:
    if root.op.spec.reference:
        return run_reference(root, call)
    # With a row fewer, part of the result may never be written. It has to hold the same in every run.
    with poisoned_heap(POISONS[0]), PoisonedAllocations(POISONS[0]):
        return root.run(call.copy())


def _counts(root: Case, call: Call, usual: Values, label: str, row: tuple[slice | int, ...]) -> bool:
    """The result changes if this row is set far above, or far below, the others."""
    for sign in (1, -1):
        disturbed = call.copy()
        disturbed.tensors[label][row] = sign * (4 * float(call.tensors[label].abs().max()) + 1)
        result = _run(root, disturbed)
        if any(is_plain(value) and not same_bits(value, result[name]) for name, value in usual.items()):
            return True
    return False


def _keeps_one_row(root: Case, name: str) -> bool:
    """Of two rows that are given one index, only one counts. A reference has the last word on that."""
    call = root.call.dense()
    index = call.tensors[name]
    first = (0,) * (index.dim() - 1)
    top = int(index[first].argmax())  # the others may be padding
    index[first][top - 1] = index[first][top]
    with contextlib.suppress(OpError, Skip):
        usual = _run(root, call)
        for label in (label for label in root.floats if label not in root.eager.written):
            shape = call.tensors[label].shape
            for axis in range(len(shape) if shape.numel() else 0):
                if shape[axis : axis + index.dim()] == index.shape:
                    rows = ((slice(None),) * axis + first + (at,) for at in (top - 1, top))
                    if sum(_counts(root, call, usual, label, row) for row in rows) == 1:
                        return True
    return False


def writes_collide(case: Case) -> bool:
    root = case.root
    return any(
        root.once(("keeps one row", name), functools.partial(_keeps_one_row, root, name))
        for name in repeated_indices(case)
    )
