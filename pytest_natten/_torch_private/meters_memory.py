"""The allocator's events, the storages behind a tensor, and the partitioner's memory budget."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def storages(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    with torch._C.DisableTorchFunction(), torch.no_grad():
        if hasattr(tensor, "__tensor_flatten__"):
            parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        elif tensor.layout in _SPARSE_PARTS:
            parts = [getattr(tensor, name)() for name in _SPARSE_PARTS[tensor.layout]]
        else:
            return [tensor.untyped_storage()] if torch._C._has_storage(tensor) else []
    return [storage for part in parts if isinstance(part, torch.Tensor) for storage in storages(part)]


def graphs_compiled() -> int:
    return counters["stats"]["unique_graphs"]


def profiler_running() -> bool:
    return torch._C._autograd._profiler_enabled()


@contextmanager
def allocation_peaks() -> Iterator[dict[str, int]]:
    """Fills a dict with the most bytes that the block held at once, by device type.

    Only the allocator sees everything: Inductor's buffers and kernels' scratch bypass the dispatcher.
    """
    peaks: dict[str, int] = {}
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        yield peaks
    assert profiler.kineto_results is not None
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    held: Counter[str] = Counter()
    for event in sorted(events, key=lambda event: event.start_ns()):
        device = event.device_type().name.lower()
        held[device] += event.nbytes()
        peaks[device] = max(peaks.get(device, 0), held[device])


def memory_budget(budget: float, use_custom_formulas: bool) -> AbstractContextManager[Any]:
    settings: dict[str, Any] = {
        "activation_memory_budget": budget,
        "enable_autograd_cache": False,  # its key leaves out the FLOP formulas
    }
    if hasattr(functorch_config, "is_non_builtin_to_include"):
        settings["is_non_builtin_to_include"] = use_custom_formulas
    return functorch_config.patch(settings)
