"""Checks, gates and meters for PyTorch custom ops.

Names load on first use, so that the pytest plugin costs nothing, and imports no torch, until it is used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._check_op import check_op
    from ._engine.errors import Skip
    from ._results import ConformanceError, Report, Result
    from ._spec import OpSpec, Sample, conformance
    from .checks.registry import register_check
    from .meters.breaks import GraphBreakError
    from .meters.flops import FlopCount, UncountedOpsWarning, count_flops
    from .meters.graph_breaks import assert_fullgraph, record_graph_breaks
    from .meters.memory import activation_memory
    from .meters.utilisation import op_profile

_MODULES = {
    "_check_op": ("check_op",),
    "_engine.errors": ("Skip",),
    "_results": ("ConformanceError", "Report", "Result"),
    "_spec": ("OpSpec", "Sample", "conformance"),
    "checks.registry": ("register_check",),
    "meters.breaks": ("GraphBreakError",),
    "meters.flops": ("FlopCount", "UncountedOpsWarning", "count_flops"),
    "meters.graph_breaks": ("assert_fullgraph", "record_graph_breaks"),
    "meters.memory": ("activation_memory",),
    "meters.utilisation": ("op_profile",),
}

__all__ = [
    "ConformanceError",
    "FlopCount",
    "GraphBreakError",
    "OpSpec",
    "Report",
    "Result",
    "Sample",
    "Skip",
    "UncountedOpsWarning",
    "activation_memory",
    "assert_fullgraph",
    "check_op",
    "conformance",
    "count_flops",
    "op_profile",
    "record_graph_breaks",
    "register_check",
]


def __getattr__(name: str) -> Any:
    if name == "strategies":
        return importlib.import_module(f"{__name__}.strategies")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "strategies"]
