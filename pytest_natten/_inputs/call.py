"""The arguments of one call, by name, and exact copies of them."""

import io
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from pytest_natten._torch_private.ops import storage_key
from pytest_natten._torch_private.trees import argument_leaves as leaves
from pytest_natten._torch_private.trees import map_leaves

# How much of a storage is kept on either side of the tensors that view it.
_MARGIN_BYTES = 4096
_ROOM_BYTES = 256


def argument_of(label: str) -> str:
    return label.partition("[")[0]


def is_plain(value: Any) -> bool:
    """An ordinary strided tensor. Others (sparse, quantized, subclasses) are passed on, never varied."""
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def is_inexact(value: Any) -> bool:
    """A tensor that can have a gradient, and that torch can do arithmetic on (so not float8)."""
    return (
        isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()) and value.itemsize > 1
    )


@cache
def has_float64(device: torch.device) -> bool:
    """MPS has none."""
    try:
        torch.empty((), dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def in_double(tensor: Tensor) -> Tensor:
    """In float64 or complex128: on its own device if that has them, else on the CPU."""
    tensor = tensor if has_float64(tensor.device) else tensor.cpu()
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def as_bytes(content: Any) -> bytes:
    """Unlike pickle, it keeps shared storages together, and knows newer dtypes such as float8."""
    data = io.BytesIO()
    torch.save(content, data)
    return data.getvalue()


def view_storage(storage: torch.UntypedStorage, like: Tensor, offset: int) -> Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=like.device)
    return tensor.set_(storage, offset, like.shape, like.stride())


def byte_span(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.itemsize
    if tensor.numel() == 0:
        return start, start
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def by_storage(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    groups: dict[int, dict[str, Tensor]] = {}
    for label, tensor in tensors.items():
        groups.setdefault(storage_key(tensor), {})[label] = tensor
    return list(groups.values())


def _copy_group(group: dict[str, Tensor], roomy: bool) -> dict[str, Tensor]:
    """Copies with the same strides that share a storage, and are one object, wherever the originals do."""
    first = next(iter(group.values()))
    storage = first.untyped_storage()
    if not roomy and len(group) == 1 and first.nbytes == storage.nbytes() > 0 and first.is_contiguous():
        copy = first.detach().clone()
        if copy.stride() == first.stride():
            return dict.fromkeys(group, copy)
    start = 0
    if storage.nbytes() > 2 * _MARGIN_BYTES:
        spans = [byte_span(tensor) for tensor in group.values()]
        start = max(min(low for low, _ in spans) - _MARGIN_BYTES, 0) // 64 * 64
        storage = storage[start : min(max(high for _, high in spans) + _MARGIN_BYTES, storage.nbytes())]
    size = storage.nbytes()
    room = _ROOM_BYTES if roomy and size else 0
    source, storage = (
        storage,
        torch.zeros(size + room, dtype=torch.uint8, device=first.device).untyped_storage(),
    )
    if size:
        storage[:size].copy_(source)
    copies = {
        id(tensor): view_storage(storage, tensor, int(tensor.storage_offset()) - start // tensor.itemsize)
        for tensor in group.values()
    }
    return {label: copies[id(tensor)] for label, tensor in group.items()}


def _copy_other(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.clone_state() if isinstance(value, torch.Generator) else value


class Call:
    """Named arguments. `positional` lists the names that go by position, while none before is absent."""

    def __init__(self, arguments: dict[str, Any], positional: tuple[str, ...], roomy: bool = False) -> None:
        # Copies get spare bytes, so that a write past the end is kernel.bounds' to find, and spoils no heap.
        self.roomy = roomy
        self.arguments = arguments
        self.positional = positional

    @cached_property
    def leaves(self) -> dict[str, Any]:
        """Everything inside the arguments, by label."""
        return {label: leaf for name, value in self.arguments.items() for label, leaf in leaves(value, name)}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The plain tensors, by label."""
        return {label: leaf for label, leaf in self.leaves.items() if is_plain(leaf)}

    @cached_property
    def all_tensors(self) -> dict[str, Tensor]:
        return {label: leaf for label, leaf in self.leaves.items() if isinstance(leaf, Tensor)}

    @property
    def has_generator(self) -> bool:
        return any(isinstance(leaf, torch.Generator) for leaf in self.leaves.values())

    @property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    def split(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kwargs = dict(self.arguments)
        args = []
        for name in self.positional:
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        return tuple(args), kwargs

    def apply(self, function: Callable[..., Any]) -> Any:
        args, kwargs = self.split()
        return function(*args, **kwargs)

    def map(self, function: Callable[[str, Any], Any]) -> "Call":
        arguments = {name: map_leaves(function, value, name) for name, value in self.arguments.items()}
        return Call(arguments, self.positional, self.roomy)

    def replace(self, tensors: Mapping[str, Any]) -> "Call":
        return self.map(lambda label, leaf: tensors.get(label, leaf)) if tensors else self

    def with_argument(self, name: str, value: Any) -> "Call":
        return Call({**self.arguments, name: value}, self.positional, self.roomy)

    def without_argument(self, name: str) -> "Call":
        return Call(
            {key: value for key, value in self.arguments.items() if key != name}, self.positional, self.roomy
        )

    def copy(self) -> "Call":
        """New memory with the same values, strides, offsets and sharing. Nothing requires grad."""
        copies: dict[str, Tensor] = {}
        simple = {label: t for label, t in self.tensors.items() if not (t.is_conj() or t.is_neg())}
        for group in by_storage(simple):
            copies.update(_copy_group(group, self.roomy))
        return self.map(lambda label, leaf: copies[label] if label in copies else _copy_other(leaf))

    def dense(self) -> "Call":
        """The same values, each tensor contiguous in a storage of its own."""
        contiguous = torch.contiguous_format
        return self.replace({label: t.clone(memory_format=contiguous) for label, t in self.tensors.items()})

    def on_cpu(self) -> "Call":
        def moved(label: str, leaf: Any) -> Any:
            if isinstance(leaf, torch.device):
                return torch.device("cpu")
            return leaf.cpu() if isinstance(leaf, Tensor) else leaf

        return self.map(moved)

    def precise(self) -> "Call":
        """In float64, for a reference: on the CPU if the device has none."""
        stays = all(has_float64(tensor.device) for tensor in self.all_tensors.values())
        return (self if stays else self.on_cpu()).widened(torch.float64)

    def widened(self, dtype: torch.dtype) -> "Call":
        """Contiguous, with every floating tensor at least as precise as `dtype`."""
        return self.replace(
            {
                label: t.to(
                    torch.promote_types(t.dtype, dtype), memory_format=torch.contiguous_format, copy=True
                )
                for label, t in self.tensors.items()
                if is_inexact(t)
            }
        )
