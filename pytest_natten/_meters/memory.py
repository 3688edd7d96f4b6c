"""Measures the bytes kept for backward and the peak, and sweeps the compiler's memory budget."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import torch

from pytest_natten._graph_breaks.record import pause_gate, record_graph_breaks
from pytest_natten._meters import threads
from pytest_natten._meters.flops import count_flops
from pytest_natten._meters.formulas import Formulas
from pytest_natten._meters.launches import GRAPH_REPLAY, watching_launches
from pytest_natten._meters.reading import (
    Reading,
    all_tensors,
    check_callable,
    format_table,
    is_block_form,
    module_of,
    run_backward,
)
from pytest_natten._meters.saved_tensors import SavedTensors
from pytest_natten._model.breaks import FALLBACK
from pytest_natten._torch_private import dynamo, wording
from pytest_natten._torch_private import meters_memory as private

__all__ = ["BudgetPoint", "BudgetSweep", "MemoryUse", "activation_memory"]

_BUDGETS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.0)


def _given_tensors(fn: Callable[..., Any] | None, *arguments: Any) -> list[torch.Tensor]:
    module = module_of(fn)
    return all_tensors([arguments, [*module.parameters(), *module.buffers()] if module is not None else []])


class MemoryUse(Reading):
    """The result of `activation_memory`, in bytes, and the context manager that fills it."""

    saved: int
    """Activations kept for backward. A storage counts once, and whole."""
    parameters: int
    """Parameters kept for backward."""
    inputs: int
    """Other tensors kept for backward that existed before: inputs, buffers, constants."""
    peak: int | None
    """The most allocated at once, on top of what was held before. None where nothing can be measured."""
    uncounted: dict[str, str]
    """What the figures may leave out, with the reason."""

    def __init__(self, given: list[torch.Tensor]) -> None:
        self._given = given
        self._stack = ExitStack()

    def __enter__(self) -> "MemoryUse":
        saved_tensors = SavedTensors(self._given)
        self._given = []
        self._peaks: dict[str, int] = {}
        self._missing: dict[str, str] = {}
        with ExitStack() as stack:
            stack.enter_context(watching_launches(self._on_launch))
            self._in_threads = stack.enter_context(threads.watching_threads(Formulas().covers))
            if private.profiler_running():
                self._missing["the peak"] = "another profiler is running"
            else:
                self._peaks = stack.enter_context(private.allocation_peaks())
            self._kept = stack.enter_context(saved_tensors.watch())
            self._stack = stack.pop_all()
        return self

    def _on_launch(self, name: str, _flops: int | None) -> None:
        if name == GRAPH_REPLAY:
            self._missing[name] = "a replay works in memory that was allocated when it was captured"

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, _: object
    ) -> None:
        __tracebackhide__ = True
        self._stack.close()
        if error and wording.refuses_saved_tensor_hooks(error):
            raise RuntimeError(
                "activation_memory cannot measure torch.func.grad, vjp, jacrev or hessian, which hide what "
                "they save. Measure the function that they differentiate, with inputs that require grad."
            ) from None
        self.finished = error_type is None
        self.saved, self.parameters, self.inputs = self._kept.sizes
        accelerators = [peak for device, peak in self._peaks.items() if device != "cpu"]
        self.peak = max(accelerators) if accelerators else self._peaks.get("cpu")
        if self.peak is not None and self.peak < self.saved:
            self.peak = None  # meta and fake tensors take no memory
        self.uncounted = (
            self._kept.uncounted | self._missing | dict.fromkeys(self._in_threads, threads.REASON)
        )

    def __getattr__(self, name: str) -> Any:
        if name in MemoryUse.__annotations__:
            raise RuntimeError(f"{name} is known once the `with activation_memory()` block has ended")
        raise AttributeError(f"MemoryUse has no {name!r}, only {', '.join(MemoryUse.__annotations__)}")

    def _rows(self) -> list[list[str]]:
        kept = {"activations": self.saved, "parameters": self.parameters, "inputs": self.inputs}
        return [["kept for backward", "bytes"], *([name, f"{size:,}"] for name, size in kept.items())]

    def table(self) -> str:
        peak = "not measured" if self.peak is None else f"{self.peak:,}"
        missing = [f"not counted: {name}: {why}" for name, why in self.uncounted.items()]
        return "\n".join([format_table([*self._rows(), [], ["peak allocated", peak]]), *missing])

    def _expectation(self) -> str:
        return format_table(self._rows())  # the peak holds kernels' scratch, which varies with the machine

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in MemoryUse.__annotations__}

    def __repr__(self) -> str:
        return f"<MemoryUse {self.as_dict() if 'saved' in vars(self) else 'not finished'}>"


@dataclass(frozen=True)
class BudgetPoint:
    budget: float
    saved: int
    backward_flops: int
    recomputed: dict[str, int]
    """The backward FLOPs of each op, beyond those at the largest budget."""


@dataclass(frozen=True)
class BudgetSweep(Reading):
    """Memory against backward FLOPs, from the largest budget to the smallest."""

    points: tuple[BudgetPoint, ...]
    uncounted: tuple[str, ...] = ()
    finished = True

    def __iter__(self) -> Iterator[BudgetPoint]:
        return iter(self.points)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> BudgetPoint:
        return self.points[index]

    def table(self) -> str:
        rows = [[f"{point.budget:g}", f"{point.saved:,}", f"{point.backward_flops:,}"] for point in self]
        lines = format_table([["budget", "saved bytes", "backward FLOPs"], *rows]).splitlines()
        notes = [
            "recomputed",
            *(", ".join(op.partition("::")[2] for op in point.recomputed) for point in self),
        ]
        lines = [f"{line}  {note}".rstrip() for line, note in zip(lines, notes, strict=True)]
        return "\n".join(lines + [f"not counted: {', '.join(self.uncounted)}"] * bool(self.uncounted))

    def as_dict(self) -> dict[str, Any]:
        return {"points": [asdict(point) for point in self], "uncounted": list(self.uncounted)}


def _checked_budgets(budgets: Iterable[float]) -> list[float]:
    listed = list(budgets) if isinstance(budgets, Iterable) else []
    if not listed or not all(isinstance(budget, int | float) and 0 <= budget <= 1 for budget in listed):
        raise ValueError(f"budgets must be a list of numbers from 0 to 1, not {budgets!r}")
    return sorted(set(map(float, listed)), reverse=True)


class _ActivationMemory:
    def __call__(self, fn: Callable[..., Any] | None = None, /, *args: Any, **kwargs: Any) -> MemoryUse:
        """Measures `fn(*args, **kwargs)` and, if an output requires grad, its backward pass.

        Without `fn` it is a context manager that measures its block.
        """
        __tracebackhide__ = True
        given = _given_tensors(fn, args, kwargs)
        if fn is None or is_block_form(fn, args, kwargs):
            if args or kwargs:
                raise TypeError("as a context manager, activation_memory takes no arguments")
            return MemoryUse(given)
        check_callable("activation_memory", fn)

        def measure() -> MemoryUse:
            with MemoryUse(given) as use:
                output = fn(*args, **kwargs)
                if any(tensor.requires_grad for tensor in all_tensors(output)):
                    run_backward(output)
            return use

        graphs = private.graphs_compiled()
        first = measure()
        # Compiling allocates too.
        return first if private.graphs_compiled() == graphs else measure()

    def sweep(
        self,
        fn: Callable[..., Any],
        /,
        *args: Any,
        budgets: Iterable[float] = _BUDGETS,
        backend: str | Callable[..., Any] = "aot_eager_decomp_partition",
        use_custom_formulas: bool = True,
        **kwargs: Any,
    ) -> BudgetSweep:
        """Compiles `fn` at each activation memory budget, and measures what it saves and recomputes.

        `use_custom_formulas` sets torch's `is_non_builtin_to_include`, without which the partitioner
        takes custom ops to be free.
        """
        __tracebackhide__ = True
        check_callable("activation_memory.sweep", fn)
        if backend == "eager":
            raise ValueError("the backend 'eager' has no partitioner, so the budget would do nothing")
        saved_tensors = SavedTensors(_given_tensors(fn, args, kwargs))
        points: list[BudgetPoint] = []
        uncounted: set[str] = set()
        base: dict[str, int] = {}
        for budget in _checked_budgets(budgets):
            # These compiles are the meter's own: the gate would add up their recompiles.
            with (
                private.memory_budget(budget, use_custom_formulas),
                pause_gate(),
                record_graph_breaks() as record,
            ):
                compiled = torch.compile(fn, backend=backend, dynamic=False)
                with (
                    count_flops(on_uncounted="ignore" if points else "warn") as flops,
                    saved_tensors.watch() as kept,
                ):
                    run_backward(compiled(*args, **kwargs))
            fallbacks = [str(found) for found in record.breaks if found.kind == FALLBACK]
            if fallbacks or not record.compiled_frames:
                raise RuntimeError(
                    "\n".join(["the budget does nothing, since the code ran eagerly", *fallbacks])
                )
            by_op = {name: count.backward for name, count in flops.by_op.items()}
            base = base if points else by_op
            extra = {name: n - base.get(name, 0) for name, n in by_op.items() if n > base.get(name, 0)}
            points.append(BudgetPoint(budget, kept.sizes.saved, flops.backward, extra))
            uncounted.update(flops.uncounted, kept.uncounted)
        dynamo.reset()  # or the caller's next compile of `fn` could reuse the last budget's graph
        return BudgetSweep(tuple(points), tuple(sorted(uncounted)))


activation_memory = _ActivationMemory()
