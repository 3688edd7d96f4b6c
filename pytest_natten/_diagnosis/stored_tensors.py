"""Source that rebuilds the tensors of a call: written out if they are small, else loaded from a file."""

from pathlib import Path
from typing import Any

from torch import Tensor

from pytest_natten._inputs.call import Call, as_bytes, by_storage
from pytest_natten._inputs.layouts import has_odd_strides
from pytest_natten._inputs.source import literal
from pytest_natten._util.files import write_atomically

_INLINE_ELEMENTS = 256


def _tensor_source(tensor: Tensor) -> str:
    values = ", ".join(literal(value) or "0" for value in tensor.flatten().tolist())
    device = "" if tensor.device.type == "cpu" else f", device={str(tensor.device)!r}"
    return f"torch.tensor([{values}], dtype={tensor.dtype}{device})"


def _inline(call: Call) -> list[str] | None:
    """Statements that build the tensors with their layouts, if they are small and ordinary."""
    lines = []
    for index, group in enumerate(by_storage(call.tensors)):
        first = next(iter(group.values()))
        length = first.untyped_storage().nbytes() // first.itemsize
        if (
            length > _INLINE_ELEMENTS
            or any(t.dtype != first.dtype or t.is_conj() for t in group.values())
            or first.is_complex()
        ):
            return None
        whole = first.as_strided((length,), (1,), 0)
        if len(group) == 1 and length == first.numel() and not has_odd_strides(first):
            lines.append(
                f"tensors[{next(iter(group))!r}] = {_tensor_source(whole)}.view({list(first.shape)}).clone()"
            )
            continue
        lines.append(f"storage{index} = {_tensor_source(whole)}")
        for label, t in group.items():
            lines.append(
                f"tensors[{label!r}] = storage{index}.as_strided({list(t.shape)}, {list(t.stride())}, "
                f"{t.storage_offset()}).detach()"
            )
    return lines if len(call.tensors) == len(call.all_tensors) else None


def saved(value: Any, name: str, script_path: Path) -> str:
    """Saves it next to the script, and returns the expression that loads it."""
    path = script_path.with_suffix(f".{name}.pt")
    write_atomically(path, as_bytes(value))
    return f"torch.load(os.path.join(os.path.dirname(__file__), {path.name!r}))"


def inputs_function(name: str, call: Call, script_path: Path) -> str:
    lines = _inline(call)
    if lines is not None:
        body = [f"tensors = dict.fromkeys({list(call.all_tensors)!r})", *lines, "return tensors"]
    else:
        body = [f"return {saved(call.copy().all_tensors, name, script_path)}"]
    return f"def {name}():\n" + "".join(f"    {line}\n" for line in body).rstrip()
