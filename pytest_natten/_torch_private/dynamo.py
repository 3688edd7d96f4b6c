"""Hooks into Dynamo that tell what a compile did. Its counters and logs each miss some of it."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from traceback import FrameSummary
from types import CodeType
from typing import Any, Protocol
from unittest.mock import patch

import torch
import torch._dynamo
from torch._dynamo import convert_frame, eval_frame, symbolic_convert, trace_rules
from torch._guards import TracingContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from pytest_natten._torch_private.eager_work import EagerWork, is_compiled_call


class Listener(Protocol):
    def compiling(self) -> None: ...

    def broke(self, text: str, stack: Sequence[FrameSummary]) -> None: ...

    def recompiling(self, code: CodeType, guards: Sequence[str]) -> None: ...

    def hit_limit(self, code: CodeType) -> None: ...

    def fell_back(self, code: CodeType, cause: str, detail: str) -> None: ...

    def ran_eagerly(self, op: str, layer: str, stance: str) -> None: ...


def reset() -> None:
    torch._dynamo.reset()


def is_compiled(fn: object) -> bool:
    """Whether `fn` came from `torch.compile`, or is a module on which `.compile()` was called."""
    if isinstance(fn, torch.nn.Module):
        return isinstance(fn, eval_frame.OptimizedModule) or fn._compiled_call_impl is not None
    code = getattr(fn, "__code__", None)
    return code is not None and is_compiled_call(code)


def original_name(function: str) -> str:
    """The user's name for a function, given that of the part which resumes it after a break."""
    while function.startswith("torch_dynamo_resume_in_"):
        function = function.removeprefix("torch_dynamo_resume_in_").rpartition("_at_")[0]
    return function


def blocking_modes() -> list[str]:
    return [
        type(mode).__name__
        for mode in _get_current_dispatch_mode_stack()
        if not mode.is_infra_mode() and not mode.ignore_compile_internals()
    ]


def _entering_compiled_region() -> bool:
    """Whether the frame that Dynamo is deciding on is the first one below `torch.compile`."""
    torch_folder = torch.__path__[0]
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if is_compiled_call(code):
            return True
        if not code.co_filename.startswith((torch_folder, __file__, "<pytest_natten")):
            return False
        frame = frame.f_back
    return False


class _Hooks:
    """Each method takes one of Dynamo's functions and returns a wrapper that also tells the listener."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.eager_work = EagerWork(listener.ran_eagerly)
        self._compiles = 0
        self._code: CodeType | None = None  # of the latest compile
        self._over_limit = False

    def on_break(self, original: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(original)

        def log_graph_break(*args: Any, **kwargs: Any) -> None:
            given = signature.bind(*args, **kwargs).arguments
            error = given.get("exc")
            if self._code is not None:
                self.eager_work.explain(self._code)
            if not getattr(error, "logged", False):
                stack = getattr(error, "real_stack", None) or given.get("user_stack")
                text = str(error or given.get("reason"))
                self._listener.broke(text, stack or TracingContext.extract_stack())
            original(*args, **kwargs)

        return log_graph_break

    def on_compile(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def compile_frame(code: CodeType, *args: Any, **kwargs: Any) -> Any:
            self._compiles, self._code, self._over_limit = self._compiles + 1, code, False
            self._listener.compiling()
            return original(code, *args, **kwargs)

        return compile_frame

    def on_recompile(self, original: Callable[..., list[str]]) -> Callable[..., list[str]]:
        def failed_guards(entries: Any, frame: Any, *args: Any, **kwargs: Any) -> list[str]:
            guards = original(entries, frame, *args, **kwargs)
            self._listener.recompiling(frame.f_code, guards)
            return guards

        return failed_guards

    def on_limit_check(self, original: Callable[..., tuple[bool, str]]) -> Callable[..., tuple[bool, str]]:
        def exceeds_recompile_limit(*args: Any, **kwargs: Any) -> tuple[bool, str]:
            self._over_limit, limit = original(*args, **kwargs)
            return self._over_limit, limit

        return exceeds_recompile_limit

    def on_suppressed_error(self, original: Callable[..., str]) -> Callable[..., str]:
        """Dynamo calls `format_error_msg` only when it swallows the error and runs the frame eagerly."""

        def format_error(error: Exception, code: CodeType, *args: Any, **kwargs: Any) -> str:
            is_generator = code.co_flags & inspect.CO_GENERATOR
            if not is_generator:
                self.eager_work.explain(code)
            if self._over_limit and code is self._code:
                self._listener.hit_limit(code)
            elif not isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError):
                self._listener.fell_back(code, "error", f"{type(error).__name__}: {str(error).strip()}")
            elif is_generator:
                # A generator called from code that already runs eagerly follows from an earlier break.
                if _entering_compiled_region():
                    self.eager_work.explain(code)
                    self._listener.fell_back(code, "generator", "")
            elif not getattr(error, "logged", False):
                start = FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
                self._listener.broke(str(error), getattr(error, "real_stack", None) or [start])
            return original(error, code, *args, **kwargs)

        return format_error

    def on_frame(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def decide(wrapper: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
            code, compiles = frame.f_code, self._compiles
            modes = [] if getattr(wrapper._torchdynamo_orig_backend, "_export", False) else blocking_modes()
            blocked = modes or torch._dynamo.config.disable
            if blocked and not trace_rules.check(code) and _entering_compiled_region():
                self.eager_work.explain(code)
                self._listener.fell_back(code, "mode" if modes else "disabled", ", ".join(modes))
            result = original(wrapper, frame, *args, **kwargs)
            ask_again = result.guarded_code is None and self.eager_work.skipped(code)
            if ask_again and not blocked and compiles == self._compiles:  # it was skipped without tracing
                return dataclasses.replace(result, apply_to_code=False)
            return result

        # Dynamo finds the caller of a frame by skipping its own file, as `disable(recursive=False)` needs.
        file = "<pytest_natten in torch/_dynamo/convert_frame.py>"
        decide.__code__ = decide.__code__.replace(co_filename=file)
        return decide


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    hooks = _Hooks(listener)
    translator = symbolic_convert.InstructionTranslatorBase
    break_logger = translator if hasattr(translator, "log_graph_break") else symbolic_convert
    wrapped: list[tuple[Any, str, Callable[..., Any]]] = [
        (break_logger, "log_graph_break", hooks.on_break),
        (convert_frame, "_compile", hooks.on_compile),
        (convert_frame, "get_and_maybe_log_recompilation_reasons", hooks.on_recompile),
        (convert_frame, "exceeds_recompile_limit", hooks.on_limit_check),
        (convert_frame, "format_error_msg", hooks.on_suppressed_error),
        (convert_frame.CatchErrorsWrapper, "__call__", hooks.on_frame),
        (eval_frame, "_is_skip_guard_eval_unsafe_stance", hooks.eager_work.on_compiled_call),
        (eval_frame, "_callback_from_stance", hooks.eager_work.on_disabled_call),
        (eval_frame, "_maybe_set_eval_frame", hooks.eager_work.on_switch),
    ]
    with ExitStack() as stack:
        for owner, name, wrap in wrapped:
            if not hasattr(owner, name):
                raise RuntimeError(
                    f"graph breaks cannot be watched on torch {torch.__version__}: "
                    f"it has no {owner.__name__}.{name}"
                )
            stack.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
        yield
