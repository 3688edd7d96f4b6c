"""Schemas, registrations and dispatch of operators."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.simple_registry import singleton
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode"]

_BUILT_IN = frozenset({"aten", "prims", "prim", "profiler"})
_KERNEL_KEYS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


class Parameter(NamedTuple):
    name: str
    type: str  # without "Optional": Tensor, Tensor[], bool, int, SymInt, float, number, ScalarType, ...
    optional: bool = False
    default: Any = inspect.Parameter.empty
    keyword_only: bool = False
    written: bool = False
    aliases: frozenset[str] = frozenset()

    @property
    def has_default(self) -> bool:
        return self.default is not inspect.Parameter.empty


def _type_name(kind: Any) -> str:
    if isinstance(kind, torch.OptionalType):
        return _type_name(kind.getElementType())
    if isinstance(kind, torch.ListType):
        return _type_name(kind.getElementType()) + "[]"
    return "SymInt" if isinstance(kind, torch.SymIntType) else str(kind)


def _parameter(argument: Any) -> Parameter:
    alias = argument.alias_info
    return Parameter(
        argument.name,
        _type_name(argument.real_type),
        isinstance(argument.real_type, torch.OptionalType),
        argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
        argument.kwarg_only,
        alias is not None and alias.is_write,
        # The annotation of a list's elements is not exposed, so it counts as "may alias anything".
        frozenset() if alias is None else frozenset(alias.before_set or {"*"}),
    )


_SCHEMAS: dict[str, tuple[tuple[Parameter, ...], tuple[Parameter, ...]]] = {}


def _parsed(op: OpOverload) -> tuple[tuple[Parameter, ...], tuple[Parameter, ...]]:
    text = schema_text(op)
    if text not in _SCHEMAS:
        schema = op._schema
        _SCHEMAS[text] = tuple(map(_parameter, schema.arguments)), tuple(map(_parameter, schema.returns))
    return _SCHEMAS[text]


def parameters(op: OpOverload) -> tuple[Parameter, ...]:
    return _parsed(op)[0]


def returns(op: OpOverload) -> tuple[Parameter, ...]:
    return _parsed(op)[1]


def schema_text(op: OpOverload) -> str:
    return str(op._schema)


def as_operator(target: Any) -> OpOverload | OpOverloadPacket | None:
    if isinstance(target, CustomOpDef):
        return target._opoverload
    return target if isinstance(target, OpOverload | OpOverloadPacket) else None


def name_of(op: OpOverload | OpOverloadPacket) -> str:
    """`mylib::op`, or `mylib::op.overload`."""
    return op.name() if isinstance(op, OpOverload) else op._qualified_op_name


def overloads(packet: OpOverloadPacket) -> list[OpOverload]:
    """Those that the dispatcher knows: the rest exist for TorchScript only."""
    candidates = (getattr(packet, name) for name in packet.overloads())
    return [op for op in candidates if torch._C._dispatch_has_kernel(op.name())]


def resolve(packet: OpOverloadPacket, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpOverload:
    """The overload that this call selects. Raises RuntimeError if none fits."""
    return getattr(packet, torch._C._jit_resolve_packet(name_of(packet), *args, **kwargs))


def is_built_in(op: OpOverload) -> bool:
    return op.namespace in _BUILT_IN


def has_kernel(op: OpOverload, key: str) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_for_other_devices(op: OpOverload | OpOverloadPacket, device: torch.device) -> bool:
    """It has kernels for some devices, and none that serves this one."""
    own = torch._C._dispatch_key_for_device(device.type)
    candidates = [op] if isinstance(op, OpOverload) else overloads(op)
    serving, others = {own, *_KERNEL_KEYS[2:]}, {"CPU", "CUDA", "MPS", "XPU", "PrivateUse1"}
    keys = {key for key in serving | others for each in candidates if has_kernel(each, key)}
    return bool(keys) and not keys & serving


def has_vmap_rule(op: OpOverload) -> bool:
    return has_kernel(op, "FuncTorchBatched") or has_kernel(op, "FuncTorchBatchedDecomposition")


def registered_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def packet(name: str) -> OpOverloadPacket:
    namespace, _, rest = name.partition("::")
    return getattr(getattr(torch.ops, namespace), rest.partition(".")[0])


def lookup(name: str) -> OpOverload:
    return getattr(packet(name), name.partition(".")[2] or "default")


def definition(name: str) -> CustomOpDef:
    """What `custom_op` returned."""
    return OPDEFS[name]


def registrations(op: OpOverload) -> str:
    """Equal in two processes that have registered the same parts of the op, from the same places."""
    lines = torch._C._dispatch_dump(op.name()).splitlines()
    # Recording puts kernels of its own on these keys.
    keys = {line.partition(":")[0].partition(" ")[0] for line in lines} - {"BackendSelect"}
    keys -= {"AutogradCPU", "AutogradCUDA"} if has_kernel(op, "CompositeImplicitAutograd") else set()
    counter = sys.modules.get("torch.utils.flop_counter")
    has_formula = counter is not None and op.overloadpacket in counter.flop_registry
    places = [source_of(op, part) for part in ("fake", "backward", "vmap")] if op.name() in OPDEFS else []
    return repr((schema_text(op), sorted(keys), has_formula, places))


def enter_kernel(op: OpOverload, device: torch.device, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the device's kernel directly, so that an active dispatch mode sees what the kernel calls."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def _defined_at(function: Callable[..., Any] | None) -> tuple[str, int] | None:
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    return (code.co_filename, code.co_firstlineno) if code else None


def _file_and_line(source: str) -> tuple[str, int] | None:
    file, _, line = source.strip().rpartition(":")
    return (file, int(line)) if line.isdigit() and not file.startswith(torch.__path__[0]) else None


def source_of(op: OpOverload, part: str) -> tuple[str, int] | None:
    """Where the op's "kernel", "fake", "backward" or "vmap" rule was written, if that is known."""
    if definition := OPDEFS.get(op.name()):
        attribute = {"fake": "_abstract_fn", "backward": "_backward_fn", "vmap": "_vmap_fn"}.get(part)
        return _defined_at(getattr(definition, attribute or "_init_fn", None) or definition._init_fn)
    fake = singleton.find(op.name()).fake_impl.kernel
    places = [fake.source] if fake and part == "fake" else []
    with contextlib.suppress(RuntimeError):
        for line in torch._C._dispatch_dump(op.name()).splitlines():
            if line.startswith(_KERNEL_KEYS) and "registered at " in line:
                places.append(line.split("registered at ")[1].split(" :: ")[0])
    return next(filter(None, map(_file_and_line, places)), None)


def version_of(tensor: torch.Tensor) -> int:
    """How many writes to the tensor autograd knows of."""
    return tensor._version


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, fake and empty ones too."""
    return tensor.untyped_storage()._cdata


def uncompiled(function: Any) -> Any:
    """What `torch.compile` was given, if `function` is its result. Anything else is returned as it is."""
    if isinstance(function, torch.nn.Module):
        return function._orig_mod if "_orig_mod" in function._modules else function
    own = getattr(function, "__dict__", {})
    # `functools.wraps` copies these attributes to any wrapper, and `torch.compiler.disable` sets them too.
    is_wrapper = "get_compiler_config" in own and own.get("__wrapped__") is own.get(
        "_torchdynamo_orig_callable"
    )
    return own["__wrapped__"] if is_wrapper and not own.get("_torchdynamo_disable") else function
