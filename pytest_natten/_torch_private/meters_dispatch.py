"""Watches the ops that really run, eager or compiled, and tells where in a model and a pass they are."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from pytest_natten._torch_private.ops import uncompiled

Observer = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]

# Higher-order ops that only call the functions they are given.
_CONTROL_FLOW = {
    "cond", "while_loop", "while_loop_stack_output", "scan", "associative_scan", "map_impl",
    "invoke_subgraph", "inductor_compiled_code",
    "run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state",
}  # fmt: skip
# Higher-order ops whose plain kernel calls the op that they wrap.
_OP_WRAPPERS = {"auto_functionalized", "auto_functionalized_v2", "with_effects"}
_MODULE_CALL = torch.nn.Module._call_impl.__code__

tree_map = pytree.tree_map
integer_product = torch._int_mm


def tensors_in(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def has_values(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and not is_fake(tensor)


def sequence_shapes(value: Any) -> list[list[int]] | None:
    """The shape of each sequence of a strided nested tensor, and None for anything else."""
    if isinstance(value, torch.Tensor) and value.is_nested and value.layout == torch.strided:
        return value._nested_tensor_size().tolist()
    return None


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


def named_arguments(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call by name, in the order of the op's main overload, defaults included."""
    variants = sorted(overloads(find_op(name)), key=lambda op: op._overloadname != "default")
    if not variants:
        return {}
    declared = variants[0]._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, args, strict=False)} | dict(kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in declared}


def ops_with_raw_formulas() -> list[str]:
    """The ops whose formulas were registered with `get_raw=True`, and so may read values."""
    wrapper_code = flop_counter.shape_wrapper(len).__code__
    return [
        op_name(op)
        for op, formula in flop_counter.flop_registry.items()
        if isinstance(op, OpOverloadPacket) and getattr(formula, "__code__", None) is not wrapper_code
    ]


@functools.cache
def _has_kernel(op: OpOverload, key: DispatchKey) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_composite(op: OpOverload) -> bool:
    """Whether the op has no kernel of its own, and only calls other ops."""
    own = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
    return _has_kernel(op, DispatchKey.CompositeImplicitAutograd) and not any(
        _has_kernel(op, key) for key in own
    )


def is_composite_name(name: str) -> bool:
    """Whether every overload of the op is composite, leaving aside those that take `out=`."""
    variants = [op for op in overloads(find_op(name)) if torch._C._dispatch_has_kernel(op.name())]
    variants = [op for op in variants if not any(argument.is_out for argument in op._schema.arguments)]
    return bool(variants) and all(map(is_composite, variants))


def runs_on_meta(op: OpOverload) -> bool:
    """Whether meta tensors are safe for it. A kernel registered for all devices would read their data."""
    return op.namespace == "aten" or _has_kernel(op, DispatchKey.Meta)


class OpObserver(TorchDispatchMode):
    """Calls `observe(op, args, kwargs, output)` after each op. Compiled code still compiles under it."""

    supports_higher_order_operators = True

    def __init__(self, observe: Observer) -> None:
        super().__init__()
        self._observe = observe
        self.running: Any = None
        """The op whose kernel is running."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def _observed(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return fn(*args, **kwargs)

        run._boxed_call = getattr(fn, "_boxed_call", False)  # type: ignore[attr-defined]
        return run

    @torch.compiler.disable  # torch 2.9 would trace it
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
        outer, self.running = self.running, func
        try:
            output = func(*args, **kwargs)
        finally:
            self.running = outer
        self._observe(func, args, kwargs, output)
        return output


# On torch 2.9, a dispatch mode in a short-lived thread ends in a segfault. 2.10 to 2.12 are untried.
MODES_ARE_SAFE_IN_THREADS = torch.__version__ >= "2.13"


@contextmanager
def observing_this_thread(observe: Observer) -> Iterator[None]:
    """Unlike entering the mode, it leaves alone the flags that torch shares between threads."""
    _push_mode(OpObserver(observe))
    try:
        yield
    finally:
        _pop_mode()


def _is_dense(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and not tensor.is_mkldnn


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def last_node_number() -> int:
    """The number of the autograd node that this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node() -> tuple[int, str] | None:
    """The number and name of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


def running_modules() -> Iterator[torch.nn.Module]:
    """The modules being called, innermost first, up to the start of the running backward pass.

    Reads the stack, since hooks would be traced by Dynamo and would change what it compiles.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code is _MODULE_CALL:
            yield uncompiled(frame.f_locals["self"])
        frame = frame.f_back
