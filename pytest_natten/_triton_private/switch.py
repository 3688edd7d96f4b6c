"""Sends Triton's launches to the interpreter, and tells listeners of them, whatever was imported first."""

import contextlib
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from pytest_natten._triton_private.launches import Budget, CannotInterpret, Conditions, Launch, Tuning
from pytest_natten._util.imports import after_import

_OLDEST = (3, 8)


class _State:
    """Shared by all threads, since autograd runs a backward on threads of its own."""

    def __init__(self) -> None:
        self.modes: list[str] = []
        self.conditions = Conditions()
        self.listeners: list[Callable[[Launch], None]] = []
        self.budget = Budget()
        self.wants_stand_ins = 0
        self.stand_ins: contextlib.ExitStack | None = None
        self.hooked = False
        self.busy = False


_state = _State()
_tuning = threading.local()


def _hook() -> None:
    """For good: libraries wrap these methods too, so they cannot be put back. Idle, they pass calls on."""
    interpreter = importlib.import_module("triton.runtime.interpreter")
    runtime = sys.modules["triton.runtime"]
    for owner, handler in (
        (runtime.JITFunction, _launch),
        (interpreter.InterpretedFunction, _launch),
        (runtime.Autotuner, _tune),
    ):
        if hasattr(owner, "run"):  # in Triton 3.5, which comes with torch 2.9, InterpretedFunction has none
            owner.run = _hooked(owner.run, handler)
    _state.hooked = True


def _hooked(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(original, self, args, kwargs) if _state.modes else original(self, *args, **kwargs)

    return run


def _update() -> None:
    loaded = hasattr(sys.modules.get("triton"), "jit")
    if _state.modes and loaded and not _state.hooked:
        _hook()
    if _state.wants_stand_ins and loaded and not _state.stand_ins:
        from pytest_natten._triton_private import stand_ins

        _state.stand_ins = contextlib.ExitStack()
        stand_ins.install(_state.stand_ins)
    elif _state.stand_ins and not _state.wants_stand_ins:
        _state.stand_ins.close()
        _state.stand_ins = None


@contextlib.contextmanager
def interpreting(mode: str = "auto", stand_ins: bool = True) -> Iterator[None]:
    """Under "auto", a launch is interpreted if its tensors are not on an accelerator."""
    stand_ins = stand_ins and mode != "native"
    _state.modes.append(mode)
    _state.wants_stand_ins += stand_ins
    try:
        _update()
        with after_import("triton".__eq__, lambda module: _update()):
            yield
    finally:
        _state.modes.pop()
        _state.wants_stand_ins -= stand_ins
        _update()


def interpret_triton() -> contextlib.AbstractContextManager[None]:
    """A context in which Triton kernels run on CPU tensors, in the interpreter that the checks use."""
    return interpreting()


@contextlib.contextmanager
def listening(listener: Callable[[Launch], None]) -> Iterator[None]:
    """`listener` gets each launch when it has ended, well or not."""
    _state.listeners.append(listener)
    try:
        with contextlib.nullcontext() if _state.modes else interpreting(stand_ins=False):
            yield
    finally:
        _state.listeners.remove(listener)


@contextlib.contextmanager
def under(conditions: Conditions) -> Iterator[list[Launch]]:
    """Yields the launches that are made under these conditions."""
    launches: list[Launch] = []
    before, _state.conditions = _state.conditions, conditions
    try:
        with listening(lambda launch: launches.append(launch)):
            yield launches
    finally:
        _state.conditions = before


@contextlib.contextmanager
def limited_to(budget: Budget) -> Iterator[None]:
    """Launches raise TooCostly once they have spent it."""
    before, _state.budget = _state.budget, budget
    try:
        yield
    finally:
        _state.budget = before


def is_busy() -> bool:
    """A launch is being interpreted."""
    return _state.busy


def is_kernel(value: object) -> bool:
    """Made by `@triton.jit`, with or without `@triton.autotune` and `@triton.heuristics`."""
    return issubclass(type(value), getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", ()))


def function_of(kernel: Any) -> Any:
    return _innermost(kernel).fn


def _innermost(kernel: Any) -> Any:
    return kernel if inspect.isfunction(kernel.fn) else _innermost(kernel.fn)


def _is_interpreted(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if _state.modes[-1] == "native":
        return False
    if _state.modes[-1] == "interpret" or _state.conditions.on_any_device:
        return True
    if type(_innermost(kernel)).__name__ == "InterpretedFunction":  # TRITON_INTERPRET=1
        return True
    values = [
        item for value in (*args, *kwargs.values()) for item in (value if type(value) is tuple else [value])
    ]
    tensors = [v.base if type(v).__name__ == "TensorDescriptor" else v for v in values]
    return all(
        t.device.type in ("cpu", "meta") for t in tensors if hasattr(t, "data_ptr") and hasattr(t, "device")
    )


def _require_support(kernel: Any) -> None:
    version = sys.modules["triton"].__version__
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise CannotInterpret(f"interpreting kernels takes triton {oldest} or later, and this is {version}")
    if getattr(_innermost(kernel), "is_gluon", bool)():
        raise CannotInterpret("the Triton interpreter lacks Gluon")


def _tune(original: Callable[..., Any], tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("warmup") or not _is_interpreted(tuner, args, kwargs):
        return original(tuner, *args, **kwargs)
    _require_support(tuner)
    from pytest_natten._triton_private import tuning

    def announce(chosen: Tuning) -> None:
        _tuning.chosen = chosen

    try:
        return tuning.run(tuner, args, kwargs, _state.conditions.for_kernel(tuner.base_fn.__name__), announce)
    finally:
        _tuning.chosen = None


def inside_an_op() -> bool:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch._ops":
        frame = frame.f_back
    return frame is not None


def _launch(original: Callable[..., Any], kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    interpreted = _is_interpreted(kernel, args, kwargs)
    if kwargs.get("warmup"):
        return None if interpreted else original(kernel, *args, **kwargs)
    function = kernel.fn
    place = function.__code__.co_filename, function.__code__.co_firstlineno
    launch = Launch(function.__name__, place, not inside_an_op(), interpreted)
    launch.tuning = getattr(_tuning, "chosen", None)
    try:
        if not interpreted:
            launch.compiled = original(kernel, *args, **kwargs)
            return launch.compiled
        _require_support(kernel)
        from pytest_natten._triton_private import execute

        conditions = _state.conditions.for_kernel(launch.kernel)
        _state.busy = True
        return execute.run(kernel, args, kwargs, launch, conditions, _state.budget)
    finally:
        _state.busy = False
        for listener in list(_state.listeners):
            listener(launch)
