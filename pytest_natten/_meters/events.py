"""Reads one op's event: its dtype, its arguments, and what became of the call."""

from itertools import zip_longest
from typing import Any

import torch

from pytest_natten._meters.calls import Layout
from pytest_natten._meters.trace import Event
from pytest_natten._torch_private import meters_dispatch as dispatch

_DTYPES = {
    "float": "float32", "double": "float64", "c10::Half": "float16", "c10::BFloat16": "bfloat16",
    "c10::complex<float>": "complex64", "c10::complex<double>": "complex128", "bool": "bool",
    "long int": "int64", "long": "int64", "long long": "int64", "__int64": "int64", "int": "int32",
    "short int": "int16", "short": "int16", "signed char": "int8", "unsigned char": "uint8",
    "c10::Float8_e4m3fn": "float8_e4m3fn", "c10::Float8_e5m2": "float8_e5m2",
    "c10::Float8_e4m3fnuz": "float8_e4m3fnuz", "c10::Float8_e5m2fnuz": "float8_e5m2fnuz",
    "c10::Float8_e8m0fnu": "float8_e8m0fnu", "c10::Float4_e2m1fn_x2": "float4_e2m1fn_x2",
    "c10::quint8": "uint8", "c10::qint8": "int8",
}  # fmt: skip
# A dispatch mode or a tensor subclass took the call. What ran in the end is recorded below these events.
_PYTHON_DISPATCH = ("PythonDispatchMode", "PythonSubclass")
_PLAIN_PRODUCTS = {f"aten::{op}" for op in ("mm", "addmm", "mv", "addmv", "dot", "bmm", "baddbmm")}


def _dtype_name(recorded: str) -> str | None:
    return _DTYPES.get(recorded.removeprefix("struct "))


def dtype_of(event: Event) -> str:
    # Under autocast an op calls itself again with the cast arguments.
    innermost = [call for call in event.walk() if call.name == event.name][-1]
    names = [name for name in map(_dtype_name, innermost.types or []) if name]
    is_integer_product = names[:1] in (["int8"], ["uint8"])
    name = (
        names[0]
        if is_integer_product
        else next((name for name in names if "float" in name), names[0] if names else "")
    )
    return "tf32" if name == "float32" and event.used_tf32 else name


def layouts(event: Event) -> tuple[Layout, ...]:
    recorded = zip_longest(event.types or [], event.dims, event.strides, fillvalue=())
    return tuple(
        (tuple(dims), tuple(strides)) for kind, dims, strides in recorded if kind and _dtype_name(kind)
    )


def has_axes(event: Event) -> bool:
    return any(isinstance(value, list) and value for value in event.values)


def _argument(kind: str, dims: Any, value: Any) -> Any:
    if dtype := _dtype_name(kind):
        return torch.empty(dims, dtype=getattr(torch, dtype), device="meta")
    if kind == "TensorList":
        return [torch.empty(shape, device="meta") for shape in dims]
    return value


def restored_call(event: Event) -> tuple[Any, list[Any], dict[str, Any]]:
    """The overload, if it is registered here, and its arguments on the meta device."""
    assert event.types is not None
    values = [_argument(*recorded) for recorded in zip_longest(event.types, event.dims, event.values)]
    for overload in dispatch.overloads(dispatch.find_op(event.name)):
        declared = dispatch.schema(overload).arguments
        if len(declared) == len(values) and all(
            "Tensor" in str(argument.type)
            for argument, value in zip(declared, values, strict=True)
            if isinstance(value, torch.Tensor)
        ):
            named = {argument.name: value for argument, value in zip(declared, values, strict=True)}
            keywords = {a.name: named[a.name] for a in declared if a.kwarg_only and named[a.name] is not None}
            return overload, [named[a.name] for a in declared if not a.kwarg_only], keywords
    return None, values, {}


def _next_calls(event: Event) -> list[Event]:
    """The ops that an op calls directly, looking through the `autograd.Function` of a custom op."""
    return [
        call
        for child in event.children
        for call in ([child] if "::" in child.name or child.name in _PYTHON_DISPATCH else _next_calls(child))
    ]


def went_to_python(event: Event) -> bool:
    return any(
        call.name in _PYTHON_DISPATCH or (call.name == event.name and went_to_python(call))
        for call in _next_calls(event)
    )


def calls_itself(event: Event) -> bool:
    """Autograd and autocast do so. Under vmap the outer call has one sample's shapes, and the inner all."""
    name = event.name
    same = {name, "aten::matmul", "aten::mm", "aten::bmm"} if name in _PLAIN_PRODUCTS else {name}
    return any(call.name in same for call in _next_calls(event))


def ran_no_kernel(event: Event) -> bool:
    """A checkpoint had cached its result, or stopped recomputing once this op had saved its inputs."""
    below = {call.name.removeprefix("aten::") for child in _next_calls(event) for call in child.walk()}
    return below - {*_PYTHON_DISPATCH} == {"detach"} and not event.device_time
