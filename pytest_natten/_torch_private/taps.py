"""Watches the calls of a namespace's ops from inside the dispatcher.

A dispatch mode would make compiled code run eagerly, and replacing a kernel would clash with whatever the
suite registers later. So the tap sits on BackendSelect, the last key before the device's kernel, which
every call passes through and almost no op uses.
"""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch._ops import _OpNamespace
from torch.utils._python_dispatch import _disable_current_modes

from pytest_natten._torch_private import ops

# Gets the op and its arguments, and returns a context that surrounds the real call.
Listener = Callable[[ops.OpOverload, tuple[Any, ...], dict[str, Any]], AbstractContextManager[None]]

_pauses = 0


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The checks' own calls are not the suite's."""
    global _pauses
    _pauses += 1
    try:
        yield
    finally:
        _pauses -= 1


def is_paused() -> bool:
    return _pauses > 0


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Tensor work that no mode, autograd graph or autocast of the suite's may see."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


def without_torch_function() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def is_concrete(tensor: torch.Tensor) -> bool:
    return not (
        torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
    )


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def profiler_is_running() -> bool:
    return torch.autograd._profiler_enabled()


def collectives_so_far() -> int:
    """Grows with each collective that this process takes part in."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0
    count = 0
    groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
    for group in groups:
        with contextlib.suppress(RuntimeError):  # not every back end counts
            count += group._get_sequence_number_for_group()
    return count


@contextlib.contextmanager
def announcing_saves(announce: Callable[[Any], None]) -> Iterator[None]:
    """`torch.save` opens a path in C++, where Python's audit hooks do not see it."""
    original = torch.serialization._open_zipfile_writer

    def open_writer(target: Any) -> Any:
        announce(target)
        return original(target)

    with patch.object(torch.serialization, "_open_zipfile_writer", open_writer):
        yield


def _named_by_impl(library: torch.library.Library, op_name: Any = "", *_: Any, **__: Any) -> list[str]:
    name = op_name.name() if isinstance(op_name, ops.OpOverload) else str(op_name)
    return [name if "::" in name else f"{library.ns}::{name}"]


def _owned_by(library: torch.library.Library) -> list[str]:
    return [*library._op_defs, *("::".join(key.split("/")[:2]) for key in library._op_impls)]


def _overloads_named(namespace: _OpNamespace, name: str) -> list[str]:
    schemas = torch._C._jit_get_schemas_for_operator(f"{namespace.name}::{name}")
    return [f"{schema.name}.{schema.overload_name}".rstrip(".") for schema in schemas]


class Taps:
    def __init__(self, namespaces: Collection[str], listener: Listener) -> None:
        self._namespaces = frozenset(namespaces)
        self._listener = listener
        self._libraries: dict[str, torch.library.Library] = {}
        self._hooks = contextlib.ExitStack()
        self._busy = False
        self._loaded = (0, 0)
        self.seen: set[str] = set()

    def start(self) -> None:
        """Also catches ops that are defined later, by a lazy import or inside a test."""
        library = torch.library.Library
        self._retap_around(library, "impl", _named_by_impl)
        self._retap_around(library, "_destroy", _owned_by)
        self._retap_around(_OpNamespace, "__getattr__", self._looked_up)
        self.refresh()

    def _looked_up(self, namespace: _OpNamespace, name: str) -> list[str]:
        if namespace.name not in self._namespaces or not name.isidentifier():
            return []
        return [each for each in _overloads_named(namespace, name) if each not in self._libraries]

    def _retap_around(self, owner: type, method: str, ops_changed: Callable[..., list[str]]) -> None:
        """The taps are off meanwhile, so that a registration finds its op as it would without us."""
        original = getattr(owner, method)

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._busy:
                return original(*args, **kwargs)
            names = ops_changed(*args, **kwargs)
            self._untap(names)
            try:
                return original(*args, **kwargs)
            finally:
                self._tap_all(names)

        setattr(owner, method, hooked)
        self._hooks.callback(setattr, owner, method, original)

    def stop(self) -> None:
        self._hooks.close()
        self._untap(list(self._libraries))

    def refresh(self) -> None:
        """Finds ops that native code has registered. Listing all ops is slow, so only after a load."""
        loaded = len(sys.modules), len(torch.ops.loaded_libraries)
        if loaded != self._loaded:
            self._loaded = loaded
            self._tap_all(ops.registered_names())

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._busy = True
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            self._busy = False

    def _untap(self, names: Iterable[str]) -> None:
        for name in names:
            if library := self._libraries.pop(name, None):
                with self._changing():
                    library.m.reset()  # type: ignore[union-attr]

    def _tap_all(self, names: Iterable[str]) -> None:
        for name in names:
            if name.partition("::")[0] in self._namespaces and name not in self._libraries:
                # An op may have kernels before it has a schema, or be gone.
                with self._changing(), contextlib.suppress(AttributeError, RuntimeError):
                    torch._C._dispatch_find_schema_or_throw(*name.partition(".")[::2])
                    self._tap(name, ops.lookup(name))

    def _tap(self, name: str, op: ops.OpOverload) -> None:
        self.seen.add(name)
        keys = ["BackendSelect"]
        if ops.has_kernel(op, "CompositeImplicitAutograd"):
            # It is taken apart there, and gets further down only in inference mode.
            devices = (device for device in ("CPU", "CUDA") if not ops.has_kernel(op, device))
            keys += [] if ops.has_kernel(op, "Autograd") else [f"Autograd{device}" for device in devices]
        library = torch.library.Library(name.partition("::")[0], "IMPL")
        for key in keys:
            own = key != "BackendSelect" or ops.has_kernel(op, key)
            kernel = self._kernel(name, torch.library.get_kernel(op, key) if own else None)
            library.m.impl(name, key, kernel, True)  # type: ignore[union-attr]
        self._libraries[name] = library

    def _kernel(self, name: str, previous: Any) -> Callable[..., Any]:
        # Dynamo would trace into this frame when its caller has fallen back to eager.
        @torch._disable_dynamo
        def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
            op = ops.lookup(name)
            with contextlib.nullcontext() if _pauses else self._listener(op, args, kwargs):
                if previous is not None:
                    return previous.call_boxed(keys, *args, **kwargs)
                return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)

        return kernel
