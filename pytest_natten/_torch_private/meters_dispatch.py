"""Watches the ops that really run, eager or compiled, and tells where in a model and a pass they are."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

Observer = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]

# Higher-order ops that only call the functions they are given.
_CONTROL_FLOW = {
    "cond", "while_loop", "while_loop_stack_output", "scan", "associative_scan", "map_impl",
    "invoke_subgraph", "inductor_compiled_code",
    "run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state",
}  # fmt: skip
# Higher-order ops whose plain kernel calls the op that they wrap.
_OP_WRAPPERS = {"auto_functionalized", "auto_functionalized_v2", "with_effects"}
_PRODUCTS = ("mv", "addmv", "dot", "mm", "addmm", "bmm", "baddbmm", "convolution", "flex_attention")
_MODULE_CALL = torch.nn.Module._call_impl.__code__

tree_map = pytree.tree_map


def tensors_in(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def op_name(op: Any) -> str:
    """`mylib::rms_norm`, for a name, an overload, a packet, a `custom_op` or a higher-order op."""
    op = getattr(op, "_opoverload", op) if isinstance(op, torch.library.CustomOpDef) else op
    if isinstance(op, OpOverload):
        return op._schema.name
    if isinstance(op, OpOverloadPacket):
        return op._qualified_op_name
    if isinstance(op, HigherOrderOperator):
        return f"higher_order::{op.name()}"
    if isinstance(op, str):
        return op if "::" in op else op.removeprefix("torch.ops.").replace(".", "::", 1)
    raise TypeError(f"expected an op such as torch.ops.mylib.my_op or its name, not {op!r}")


def find_op(name: str) -> Any:
    """The packet or higher-order op of that name, or None."""
    namespace, _, short = name.partition("::")
    found = getattr(getattr(torch.ops, namespace, None), short, None) if short else None
    return found if isinstance(found, OpOverloadPacket | HigherOrderOperator) else None


def overloads(op: Any) -> list[OpOverload]:
    return [getattr(op, name) for name in op.overloads()] if isinstance(op, OpOverloadPacket) else []


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


@functools.cache
def _has_kernel(op: OpOverload, key: DispatchKey) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_composite(op: OpOverload) -> bool:
    """Whether the op is only a recipe of other ops."""
    own = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
    return _has_kernel(op, DispatchKey.CompositeImplicitAutograd) and not any(
        _has_kernel(op, key) for key in own
    )


def is_composite_name(name: str) -> bool:
    """Whether the op is only a recipe of other ops, whichever way it is called without `out=`."""
    variants = [op for op in overloads(find_op(name)) if torch._C._dispatch_has_kernel(op.name())]
    variants = [op for op in variants if not any(argument.is_out for argument in op._schema.arguments)]
    return bool(variants) and all(map(is_composite, variants))


def runs_on_meta(op: OpOverload) -> bool:
    """A custom kernel registered for every device could read through a meta tensor's null pointer."""
    return op.namespace == "aten" or _has_kernel(op, DispatchKey.Meta)


class OpObserver(TorchDispatchMode):
    """Calls `observe(op, args, kwargs, output)` after each op. Compiled code still compiles under it."""

    supports_higher_order_operators = True

    def __init__(self, observe: Observer) -> None:
        super().__init__()
        self._observe = observe

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def _observed(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return fn(*args, **kwargs)

        run._boxed_call = getattr(fn, "_boxed_call", False)  # type: ignore[attr-defined]
        return run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, HigherOrderOperator):
            if func.name() in _CONTROL_FLOW:
                return func(*(self._observed(arg) if callable(arg) else arg for arg in args), **kwargs)
            if func.name() in _OP_WRAPPERS:
                return self._observed(func.py_kernels[DispatchKey.CompositeExplicitAutograd])(*args, **kwargs)
        elif any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper such as DTensor comes back as ops on plain tensors
        elif is_composite(func) and all(_is_dense(tensor) for tensor in tensors_in(args)):
            # Autograd splits these up before a mode sees them, except under inference_mode.
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        output = func(*args, **kwargs)
        self._observe(func, args, kwargs, output)
        return output


def _is_dense(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and not tensor.is_mkldnn


@functools.lru_cache(maxsize=64)
def _fused_products(source: str) -> list[str]:
    """The products that Inductor's generated code computes itself, out of the dispatcher's sight."""
    # A kernel is named after the ops that it came from, but so is a mere copy of a library call's operand.
    called = " ".join(re.findall(r"(?m)(?:^.*Original ATen: .*\n)?.*extern_kernels\..*", source))
    found: set[str] = set()
    for kernel in re.findall(r"(?m)^(\w*fused\w+) = async_compile", source):
        template = "_tem_" in kernel or "micro_gemm" in source
        named = [op for op in _PRODUCTS if f"_{op}_" in kernel.replace("dot_product", "")]
        found.update(op for op in named if template or not re.search(rf"\.{op}\b", called))
    return sorted(found)


@contextmanager
def watching_inductor(on_fused_product: Callable[[str], None]) -> Iterator[None]:
    from torch._inductor.output_code import CompiledFxGraph

    original = CompiledFxGraph.__call__

    def call(graph: CompiledFxGraph, *args: Any) -> Any:
        for op in _fused_products(getattr(graph, "source_code", "")):
            on_fused_product(op)
        return original(graph, *args)

    with patch.object(CompiledFxGraph, "__call__", call):
        yield


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def last_node_number() -> int:
    """The number of the autograd node that this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node() -> tuple[int, str] | None:
    """The number and name of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


def unwrap_compiled(module: torch.nn.Module) -> torch.nn.Module:
    return module._orig_mod if "_orig_mod" in module._modules else module  # type: ignore[return-value]


def running_modules() -> Iterator[torch.nn.Module]:
    """The modules being called, innermost first, up to the start of the running backward pass.

    Reads the stack, since hooks would be traced by Dynamo and would change what it compiles.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code is _MODULE_CALL:
            yield unwrap_compiled(frame.f_locals["self"])
        frame = frame.f_back
