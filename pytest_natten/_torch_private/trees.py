"""Finds the values nested in arguments and results, with torch's pytree registry."""

import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

_CONTAINERS = (list, tuple, dict)
_MAX_DEPTH = 8  # inside objects, which may refer to each other


def _node(value: Any) -> pytree.NodeDef | None:
    return pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    return iter(value.items() if isinstance(value, Mapping) else enumerate(value))


def argument_leaves(value: Any, label: str) -> Iterator[tuple[str, Any]]:
    """Everything inside lists, tuples and dicts, labelled as Python would index it."""
    if isinstance(value, _CONTAINERS):
        for key, item in _items(value):
            yield from argument_leaves(item, f"{label}[{key!r}]")
    else:
        yield label, value


def map_leaves(function: Callable[[str, Any], Any], value: Any, label: str) -> Any:
    """`value` with `function(label, leaf)` in place of each of its `argument_leaves`."""
    if not isinstance(value, _CONTAINERS):
        return function(label, value)
    if isinstance(value, torch.Size):
        return value
    items = {key: map_leaves(function, item, f"{label}[{key!r}]") for key, item in _items(value)}
    if node := _node(value):
        return node.unflatten_fn(list(items.values()), node.flatten_fn(value)[1])
    return items if isinstance(value, dict) else (list if isinstance(value, list) else tuple)(items.values())


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ()))
    names = [*getattr(value, "__dict__", ()), *(name for name in slots if not name.startswith("__"))]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def leaves(value: Any, label: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Everything inside a result: in containers, pytree nodes and dataclasses, and the tensors of any object.

    An object that holds no tensor is a leaf.
    """
    if isinstance(value, torch.Tensor) or value is None or callable(value) or depth > _MAX_DEPTH:
        yield label, value
        return
    tensors_only = False
    if isinstance(value, (*_CONTAINERS, Mapping)):
        items = _items(value)
    elif dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
        items = _items(_attributes(value))
    elif node := _node(value):
        items = _items(node.flatten_fn(value)[0])
    else:
        items, tensors_only = _items(_attributes(value)), True
    found = [leaf for key, item in items for leaf in leaves(item, f"{label}[{key!r}]", depth + 1)]
    if tensors_only:  # its other attributes may be counters or times
        found = [leaf for leaf in found if isinstance(leaf[1], torch.Tensor)] or [(label, value)]
    yield from found
