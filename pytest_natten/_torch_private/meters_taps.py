"""Shows the real arguments of a few ops while a profiler runs, and leaves all other ops at full speed."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DispatchKey
from torch._guards import TracingContext
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from pytest_natten._torch_private.meters_dispatch import Observer, find_op, is_composite, op_name, overloads
from pytest_natten._torch_private.meters_flex import FLEX_OPS

_DENSE_KEYS = ("CPU", "CUDA", "QuantizedCPU")
_NESTED_KEYS = ("NestedTensorCPU", "NestedTensorCUDA")


def span(name: str) -> AbstractContextManager[Any]:
    """An event in the running profile. Unlike `record_function`, it calls no op."""
    return torch._C._profiler._RecordFunctionFast(name)


def unobserved() -> AbstractContextManager[Any]:
    """Hides a meter's own ops from every dispatch mode."""
    return _disable_current_modes()


def ops_hidden_from_the_profiler() -> list[Any]:
    """From torch 2.14, a `custom_op` takes a short cut past the dispatcher, where the profiler listens."""
    defined = (definition._opoverload for definition in list(OPDEFS.values()))
    return [op for op in defined if getattr(op, "_pyobj_dispatcher", None)]


@contextmanager
def showing_custom_ops() -> Iterator[None]:
    """Closes that short cut, also for ops that are defined meanwhile."""
    if not (enable := getattr(OpOverload, "_enable_pyobj_dispatch", None)):
        yield
        return
    hidden = ops_hidden_from_the_profiler()
    for op in hidden:
        enable(op, False)
    try:
        with patch.object(
            OpOverload, "_enable_pyobj_dispatch", lambda op, enabled=True: hidden.extend([op] * enabled)
        ):
            yield
    finally:
        for op in hidden:
            enable(op, True)


def _key_to_override(op: OpOverload, key: str) -> str | None:
    """Under which key a tap can replace the kernel that serves `key`, if there is one."""
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    if is_composite(op) and key in _DENSE_KEYS:  # a kernel for one device would break its autograd
        return "CompositeImplicitAutograd" if key == "CPU" else None
    serving = [key, "CompositeExplicitAutograd"] if key in ("CPU", "CUDA") else [key]
    return (
        key if any(op.has_kernel_for_dispatch_key(getattr(DispatchKey, name)) for name in serving) else None
    )


def _tap(library: torch.library.Library, op: OpOverload, key: str, under: str, observe: Observer) -> None:
    original = torch.library.get_kernel(op, key)

    @torch.compiler.disable
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        output = original.call_boxed(keys, *args, **kwargs)
        if TracingContext.try_get() is None:
            observe(op, args, kwargs, output)
        return output

    library.impl(op, kernel, under, with_keyset=True, allow_override=True)


@contextmanager
def _tapping_flex(name: str, observe: Observer) -> Iterator[None]:
    op, key = find_op(name), DispatchKey.CompositeExplicitAutograd
    original = op.py_kernels[key]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with span(name):
            output = original(*args, **kwargs)
            observe(op, args, kwargs, output)
            return output

    op._dispatch_cache.clear()
    try:
        with patch.dict(op.py_kernels, {key: kernel}):
            yield
    finally:
        op._dispatch_cache.clear()


@contextmanager
def tapping(dense: Iterable[str], nested: Iterable[str], observe: Observer) -> Iterator[None]:
    """Calls `observe` after each of the ops named, on dense or on nested tensors, and after FlexAttention."""
    import torch._higher_order_ops.flex_attention

    wanted = [(name, key) for name in dense for key in _DENSE_KEYS]
    wanted += [(name, key) for name in nested for key in _NESTED_KEYS]
    with ExitStack() as stack:
        libraries = {
            name: torch.library.Library(name, "IMPL")
            for name in {name.partition("::")[0] for name, _ in wanted}
        }
        for library in libraries.values():
            stack.callback(library._destroy)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the first kernel that is overridden
            for name, key in wanted:
                for op in overloads(find_op(name)):
                    if under := _key_to_override(op, key):
                        _tap(libraries[op.namespace], op, key, under, observe)
        for name in FLEX_OPS:
            stack.enter_context(_tapping_flex(name, observe))
        yield


def _steps(graph: torch.fx.Graph) -> list[tuple[str, bool]]:
    """Each op of a backward graph, and whether it is independent of the gradients that come in."""
    dependent: set[torch.fx.Node] = set()
    for node in graph.nodes:
        if node.name.startswith("tangents") or not dependent.isdisjoint(node.all_input_nodes):
            dependent.add(node)
    return [(op_name(n.target), n not in dependent) for n in graph.nodes if isinstance(n.target, OpOverload)]


@contextmanager
def watching_compiled_backward(
    around: Callable[[Callable[[], list[tuple[str, bool]]]], AbstractContextManager[Any]],
) -> Iterator[None]:
    """Runs each compiled backward graph inside `around(steps)`. One from a cache has no `steps()`."""
    from torch._functorch._aot_autograd import runtime_wrappers

    original = runtime_wrappers.call_func_at_runtime_with_args

    def call(compiled: Any, *args: Any, **kwargs: Any) -> Any:
        function = getattr(torch._C._current_autograd_node(), "_forward_cls", None)
        is_backward = compiled is getattr(function, "compiled_bw", None)
        if not is_backward:
            return original(compiled, *args, **kwargs)
        module = getattr(getattr(function, "_lazy_backward_info", None), "bw_module", None)
        with around(lambda: [] if module is None else _steps(module.graph)):
            return original(compiled, *args, **kwargs)

    with patch.object(runtime_wrappers, "call_func_at_runtime_with_args", call):
        yield
