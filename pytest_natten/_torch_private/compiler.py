"""Switches of Dynamo, AOTAutograd and Inductor for the compile checks."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
from torch._dynamo import eval_frame

from pytest_natten._torch_private.dynamo import blocking_modes

_NO_LIMIT = 1 << 30


class _Stance:
    """As `force_eager`, except for our own compiles and for those of `torch.cond` and FlexAttention."""

    def __init__(self, compiles: bool) -> None:
        self.given, self._compiles = _given_stance(), compiles

    def __getattr__(self, name: str) -> Any:
        return getattr(self.given, name)

    @property
    def stance(self) -> str:
        # Those two need Dynamo to find their closures, and set this switch meanwhile.
        is_wanted = self._compiles or torch._dynamo.config.allow_empty_graphs
        # Dynamo skips for good a frame that it meets under a dispatch mode, and `torch.cond` then raises.
        return self.given.stance if is_wanted and not blocking_modes() else "force_eager"


def _given_stance() -> Any:
    return getattr(eval_frame._stance, "given", eval_frame._stance)


def without_inner_compiles() -> contextlib.AbstractContextManager[object]:
    """What the op has compiled runs eagerly, except inside `strict_compilation`.

    Under `fullgraph=True` it would raise, once varied inputs had used up its recompiles.
    """
    if isinstance(eval_frame._stance, _Stance):
        return contextlib.nullcontext()
    return mock.patch.object(eval_frame, "_stance", _Stance(compiles=False))


@contextlib.contextmanager
def strict_compilation(*, data_dependent_sizes: bool = False) -> Iterator[None]:
    """No cached graph, and no error turned into a silent eager run."""
    dynamo: dict[str, Any] = {
        "suppress_errors": False,
        "run_gc_after_compile": False,
        "log_compilation_metrics": False,
        "recompile_limit": _NO_LIMIT,
        "accumulated_recompile_limit": _NO_LIMIT,
    }
    if data_dependent_sizes:
        dynamo.update(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
    with (
        mock.patch.object(eval_frame, "_stance", _Stance(compiles=True)),
        torch._dynamo.config.patch(dynamo),
        torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        # For a log line, Dynamo times its guards after flushing the CPU's caches: a third of a small compile.
        mock.patch.object(torch._dynamo.guards, "profile_guard_manager", lambda *args: 0.0, create=True),
    ):
        yield


def is_disabled() -> bool:
    forced_eager = _given_stance().stance == "force_eager"
    return bool(forced_eager or torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1")


def was_compiled(function: Callable[..., Any]) -> bool:
    return bool(eval_frame._debug_get_cache_entry_list(function.__code__))


def uncached_inductor_options() -> dict[str, Any]:
    """The graph caches are keyed without the op's code, so they would serve an old backward.

    Built C++ stays cached: it is keyed by its whole source.
    """
    return {"fx_graph_cache": False, "fx_graph_remote_cache": False, "compile_threads": 1}


def inductor_serves(device: torch.device) -> bool:
    from torch._inductor.codegen import common

    common.init_backend_registration()
    return common.get_scheduling_for_device(device.type) is not None


def innermost(error: BaseException) -> BaseException:
    """The user's own exception, out of the wrappers that the compiler puts around it."""
    while type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        inner = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
        if inner is None or type(inner).__module__.startswith("torch._dynamo"):
            break
        error = inner
    return error


def lacks_toolchain(error: BaseException) -> bool:
    return type(innermost(error)).__name__ in {"InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton"}
