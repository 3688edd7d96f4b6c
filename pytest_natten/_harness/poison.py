"""Fills the memory that a kernel must not use with poison: around inputs, and in what it allocates."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_natten._harness.fences import Fence, filled_buffer
from pytest_natten._inputs.call import Call, by_storage, byte_span, is_plain, leaves, view_storage
from pytest_natten._torch_private import ops

_GUARD_BYTES = 1024
_MAX_FENCED = 32  # allocations in one call: each takes three system calls
_M_PERTURB = -6
_ALLOCATORS = frozenset(
    {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted"}
)


class Poison(NamedTuple):
    """Bytes that are NaN or huge in every float type. NaN survives a product with 0; huge survives a max."""

    around_floats: int
    around_integers: int
    allocations: int  # unlike the others, so that a stray copy from one guard to another shows


POISONS = (Poison(0xFF, 0xFF, 0x7A), Poison(0x7B, 0x00, 0xFF), Poison(0xFB, 0x01, 0xFE))


def _elements(storage: torch.UntypedStorage, tensor: Tensor, offset: int) -> Tensor:
    """The bytes of the tensor's elements in `storage`, each once."""
    shape = [
        min(size, 1) if stride == 0 else size
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(storage, offset * tensor.itemsize, [*shape, tensor.itemsize], [*strides, 1])


class Guarded:
    """A copy of a call in which every byte near a tensor, but not of it, is poison.

    A `fence` lies beyond the poison. With one, no tensor can be resized.
    """

    def __init__(
        self,
        call: Call,
        poison: Poison,
        labels: Collection[str] | None = None,
        front: bool = True,
        fence: Fence = Fence.NONE,
    ) -> None:
        self._fence = fence
        self._buffers: list[tuple[Tensor, int, dict[str, Tensor]]] = []
        placed: dict[str, Tensor] = {}
        for group in by_storage(call.tensors):
            if any(t.is_conj() or t.is_neg() for t in group.values()):
                continue
            if labels is None or any(label in labels for label in group):
                placed.update(self._place(group, poison, front))
        self.call = (
            call if len(placed) == len(call.all_tensors) and not call.has_generator else call.copy()
        ).replace(placed)

    def _place(self, group: dict[str, Tensor], poison: Poison, front: bool) -> dict[str, Tensor]:
        first = next(iter(group.values()))
        end = max(byte_span(tensor)[1] for tensor in group.values())
        guard = max(_GUARD_BYTES, min(2 * end, 1 << 22)) // 64 * 64
        lead = guard if front else 0
        byte = (
            poison.around_floats
            if first.is_floating_point() or first.is_complex()
            else poison.around_integers
        )
        buffer = filled_buffer(lead + end + guard, byte, first.device, self._fence)
        storage, placed = buffer.untyped_storage(), {}
        for label, tensor in group.items():
            offset = int(tensor.storage_offset())
            placed[label] = view_storage(storage, tensor, offset + lead // tensor.itemsize)
            if tensor.is_contiguous():
                placed[label].copy_(tensor)
            else:
                source = _elements(tensor.untyped_storage(), tensor, offset)
                _elements(storage, tensor, offset + lead // tensor.itemsize).copy_(source)
        self._buffers.append((buffer, byte, {label: tensor.detach() for label, tensor in placed.items()}))
        return placed

    def overwritten(self) -> str | None:
        """The label of a tensor next to which the poison has changed."""
        for buffer, byte, tensors in self._buffers:
            rest = buffer.clone()
            for tensor in tensors.values():
                _elements(rest.untyped_storage(), tensor, int(tensor.storage_offset())).fill_(byte)
            if not _all_equal(rest, byte):
                return next(iter(tensors))
        return None


def _all_equal(buffer: Tensor, byte: int) -> bool:
    low, high = buffer.aminmax()
    return int(low) == byte == int(high)


class InsideKernels(ops.TorchDispatchMode):
    """A dispatch mode that also sees the ops which a custom op's kernel calls."""

    supports_higher_order_operators = True

    def built_in(self, op: ops.OpOverload, output: Any) -> Any:
        """What the caller of one of torch's own ops gets in place of `output`."""
        return output

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, ops.OpOverload):
            return op(*args, **kwargs)
        if ops.is_built_in(op):
            return self.built_in(op, op(*args, **kwargs))
        tensors = [leaf for _, leaf in leaves([args, kwargs], "") if isinstance(leaf, Tensor)]
        if not tensors or not all(map(is_plain, tensors)):
            return op(*args, **kwargs)
        device = max((tensor.device for tensor in tensors), key=lambda device: device.type != "cpu")
        with self:
            return ops.enter_kernel(op, device, args, kwargs)


class PoisonedAllocations(InsideKernels):
    """Makes `torch.empty` and its kin return poison with a guard band after it."""

    def __init__(self, poison: Poison, fence: Fence = Fence.NONE) -> None:
        super().__init__()
        self._byte, self._fence = poison.allocations, fence
        self._tails: list[tuple[Tensor, torch.Size, Tensor, int]] = []

    def built_in(self, op: ops.OpOverload, output: Any) -> Any:
        allocates = op.overloadpacket.__name__ in _ALLOCATORS and is_plain(output)
        return self._poisoned(output) if allocates else output

    def _poisoned(self, tensor: Tensor) -> Tensor:
        size = tensor.untyped_storage().nbytes()
        if size == 0 or tensor.is_pinned():
            return tensor
        fence = self._fence if len(self._tails) < _MAX_FENCED else Fence.NONE
        buffer = filled_buffer(size + _GUARD_BYTES, self._byte, tensor.device, fence)
        if tensor.dtype == torch.bool:  # other bytes than 0 and 1 are not valid
            buffer[:size] = self._byte & 1
        padded = view_storage(buffer.untyped_storage(), tensor, 0)
        if len(self._tails) < 256:
            self._tails.append((padded, padded.shape, buffer, size))
        return padded

    def overwritten(self) -> Tensor | None:
        """An allocation after whose end the poison has changed."""
        for tensor, shape, buffer, size in self._tails:
            untouched = tensor.shape == shape and buffer.untyped_storage().nbytes() == buffer.numel()
            if untouched and not _all_equal(buffer[size:], self._byte):
                return tensor
        return None


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextlib.contextmanager
def poisoned_heap(poison: Poison) -> Iterator[None]:
    """Reaches what native code allocates without the dispatcher. Only glibc offers it."""
    libc = _glibc()
    if libc:  # malloc fills with the complement, and 0 would switch it off
        libc.mallopt(_M_PERTURB, ~poison.allocations & 0xFF or 0x100)
    try:
        yield
    finally:
        if libc:
            libc.mallopt(_M_PERTURB, 0)
