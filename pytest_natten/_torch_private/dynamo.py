"""Hooks into Dynamo that tell what a compile did. Its counters and logs each miss some of it."""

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

_RECOMPILE_LIMIT = ("recompile limit", "cache limit", "recompile_limit")


class Listener(Protocol):
    def compiling(self) -> None: ...

    def broke(self, text: str, stack: Sequence[FrameSummary]) -> None: ...

    def recompiling(self, code: CodeType, guards: Sequence[str]) -> None: ...

    def hit_limit(self, code: CodeType) -> None: ...

    def fell_back(self, code: CodeType, cause: str, detail: str) -> None: ...


def reset() -> None:
    torch._dynamo.reset()


def is_compiled(fn: object) -> bool:
    """Whether `fn` came from `torch.compile`, or is a module on which `.compile()` was called."""
    if isinstance(fn, torch.nn.Module):
        return isinstance(fn, eval_frame.OptimizedModule) or fn._compiled_call_impl is not None
    code = getattr(fn, "__code__", None)
    return code is not None and code.co_name == "compile_wrapper" and code.co_filename == eval_frame.__file__


def original_name(function: str) -> str:
    """The user's name for a function, given that of the part which resumes it after a break."""
    while function.startswith("torch_dynamo_resume_in_"):
        function = function.removeprefix("torch_dynamo_resume_in_").rpartition("_at_")[0]
    return function


def _blocking_modes() -> list[str]:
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
        if code.co_filename == eval_frame.__file__ and code.co_name == "compile_wrapper":
            return True
        if not code.co_filename.startswith((torch_folder, __file__, "<pytest_natten")):
            return False
        frame = frame.f_back
    return False


def _break_hook(original: Callable[..., None], listener: Listener) -> Callable[..., None]:
    signature = inspect.signature(original)

    def log_graph_break(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        error = given.get("exc")
        if not getattr(error, "logged", False):
            stack = getattr(error, "real_stack", None) or given.get("user_stack")
            listener.broke(str(error or given.get("reason")), stack or TracingContext.extract_stack())
        original(*args, **kwargs)

    return log_graph_break


def _compile_hook(original: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        listener.compiling()
        return original(*args, **kwargs)

    return compile_frame


def _recompile_hook(original: Callable[..., list[str]], listener: Listener) -> Callable[..., list[str]]:
    def failed_guards(entries: Any, frame: Any, *args: Any, **kwargs: Any) -> list[str]:
        guards = original(entries, frame, *args, **kwargs)
        listener.recompiling(frame.f_code, guards)
        return guards

    return failed_guards


def _suppression_hook(original: Callable[..., str], listener: Listener) -> Callable[..., str]:
    """Dynamo formats an error this way just when it swallows it and runs the frame eagerly."""

    def format_error(error: Exception, code: CodeType, *args: Any, **kwargs: Any) -> str:
        headline = str(error).strip().partition("\n")[0]
        if not isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError):
            listener.fell_back(code, "error", f"{type(error).__name__}: {str(error).strip()}")
        elif any(words in headline for words in _RECOMPILE_LIMIT):
            listener.hit_limit(code)
        elif code.co_flags & inspect.CO_GENERATOR:
            # A generator called from code that already runs eagerly is an echo of an earlier break.
            if _entering_compiled_region():
                listener.fell_back(code, "generator", "")
        elif not getattr(error, "logged", False):
            start = FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
            listener.broke(str(error), getattr(error, "real_stack", None) or [start])
        return original(error, code, *args, **kwargs)

    return format_error


def _frame_hook(original: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
    def decide(self: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        modes = [] if getattr(self._torchdynamo_orig_backend, "_export", False) else _blocking_modes()
        skipped = modes or torch._dynamo.config.disable
        if skipped and not trace_rules.check(frame.f_code) and _entering_compiled_region():
            listener.fell_back(frame.f_code, "mode" if modes else "disabled", ", ".join(modes))
        return original(self, frame, *args, **kwargs)

    # Dynamo finds the caller of a frame by skipping its own file, as `disable(recursive=False)` needs.
    decide.__code__ = decide.__code__.replace(co_filename="<pytest_natten in torch/_dynamo/convert_frame.py>")
    return decide


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    translator = symbolic_convert.InstructionTranslatorBase
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (
            translator if hasattr(translator, "log_graph_break") else symbolic_convert,
            "log_graph_break",
            _break_hook,
        ),
        (convert_frame, "_compile", _compile_hook),
        (convert_frame, "get_and_maybe_log_recompilation_reasons", _recompile_hook),
        (convert_frame, "format_error_msg", _suppression_hook),
        (convert_frame.CatchErrorsWrapper, "__call__", _frame_hook),
    ]
    with ExitStack() as stack:
        for owner, name, hook in hooks:
            if not hasattr(owner, name):
                raise RuntimeError(
                    f"graph breaks cannot be watched on torch {torch.__version__}: "
                    f"it has no {owner.__name__}.{name}"
                )
            stack.enter_context(patch.object(owner, name, hook(getattr(owner, name), listener)))
        yield
