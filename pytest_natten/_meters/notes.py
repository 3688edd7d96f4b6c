"""Keeps what a profile lacks: offsets, masks, the lengths of nested tensors, and Inductor's graphs.

Each note is tied to its place in the profile by an event named after its number. The arithmetic is
left until the profiler has stopped, so that it costs no measured time and no wait for a GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from pytest_natten._meters import attention, products
from pytest_natten._meters.errors import NotCountable
from pytest_natten._meters.formulas import Formulas
from pytest_natten._meters.generated import mask_inputs
from pytest_natten._meters.launches import watching_launches
from pytest_natten._meters.masks import MASK_ARGUMENTS, KeysSeen, layer_keys_seen
from pytest_natten._meters.trace import NOTE_PREFIX
from pytest_natten._torch_private import meters_dispatch as dispatch
from pytest_natten._torch_private.meters_flex import FLEX_OPS, SCORE_MODS
from pytest_natten._torch_private.meters_inductor import GraphRun, watching_graphs
from pytest_natten._torch_private.meters_taps import (
    showing_custom_ops,
    span,
    tapping,
    unobserved,
    watching_compiled_backward,
)

MATH_ATTENTION = "aten::_scaled_dot_product_attention_math"


@dataclass(frozen=True)
class Arguments:
    """A call, with meta tensors in place of all but small integer tensors."""

    args: Any
    kwargs: dict[str, Any]
    output: Any


@dataclass(frozen=True)
class Counted:
    """A launch or a call whose FLOPs are known already, or known to be missing."""

    op: str
    flops: int | None


@dataclass(frozen=True)
class CompiledBackward:
    steps: Callable[[], list[tuple[str, bool]]]
    """Each op of its graph, and whether that depends on no gradient."""


Note = Arguments | Counted | GraphRun | CompiledBackward


def _light(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype in (torch.int32, torch.int64) and value.dim() <= 2:
        return value.clone()
    return torch.empty(value.shape, dtype=torch.uint8 if value.is_quantized else value.dtype, device="meta")


def _kept_call(name: str, args: Any, kwargs: dict[str, Any], output: Any) -> Arguments:
    if name in FLEX_OPS:
        real = FLEX_OPS[name] + SCORE_MODS[name]
        kept = [arg if i in real else dispatch.tree_map(_light, arg) for i, arg in enumerate(args)]
        return Arguments(kept, {}, None)
    if name in attention.FUSED_LAYERS:
        named = dispatch.named_arguments(name, args, kwargs)
        light = dispatch.tree_map(_light, named)
        if named["mask"] is not None and dispatch.has_values(named["mask"]):
            light["mask"] = layer_keys_seen(named)
        return Arguments(list(light.values()), {}, None)
    if name not in attention.FUSED_OPS and name != MATH_ATTENTION:
        return Arguments(*dispatch.tree_map(_light, (args, kwargs, output)))
    named = dispatch.named_arguments(name, args, kwargs)
    light = dispatch.tree_map(_light, named)
    for key in MASK_ARGUMENTS:
        if (mask := named.get(key)) is not None and dispatch.has_values(mask):
            tokens = -3 if "efficient_attention_" in name and "scaled_dot" not in name else -2
            lengths = named["query"].shape[tokens], named["key"].shape[tokens]
            light[key] = KeysSeen.of(mask, *lengths, bool(named.get("is_causal")))
    return Arguments((), light, None)


class Notes:
    def __init__(self, formulas: Formulas) -> None:
        self._formulas = formulas
        self._notes: list[Note | None] = []

    def __getitem__(self, event_name: str) -> Note | None:
        """The note that an event stands for, if any."""
        number = event_name.removeprefix(NOTE_PREFIX)
        return self._notes[int(number)] if number != event_name and int(number) < len(self._notes) else None

    @contextmanager
    def _noting(self, note: Note | None = None) -> Iterator[int]:
        self._notes.append(note)
        number = len(self._notes) - 1
        with span(f"{NOTE_PREFIX}{number}"):
            yield number

    def note_launch(self, name: str, flops: int | None) -> None:
        with self._noting(Counted(name, flops)):
            pass

    def _on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        name = dispatch.op_name(op)
        with self._noting() as number, unobserved(), torch.no_grad():
            if not any(tensor.is_nested for tensor in dispatch.tensors_in(args)):
                self._notes[number] = _kept_call(name, args, kwargs, output)
            elif name != MATH_ATTENTION:
                try:
                    self._notes[number] = Counted(name, self._formulas.count(name, args, kwargs, output))
                except NotCountable:
                    self._notes[number] = Counted(name, None)

    @contextmanager
    def taking(self) -> Iterator[None]:
        tapped = {*self._formulas.reading_tensors(), *attention.FUSED_LAYERS, MATH_ATTENTION}
        with (
            showing_custom_ops(),
            watching_compiled_backward(lambda steps: self._noting(CompiledBackward(steps))),
            tapping(tapped, products.PER_SEQUENCE, self._on_op),
            watching_graphs(self._noting, mask_inputs),
            watching_launches(self.note_launch),
        ):
            yield
