"""The op is right on any device and stream, in a graph, and beside its own CPU kernel."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_natten._checks import scripts as s
from pytest_natten._checks.fake import run_fake
from pytest_natten._checks.registry import Mismatch, check, differing
from pytest_natten._checks.scripts import devices as programs
from pytest_natten._checks.uses import Program, Use, held_to_plain, needs_results, plain_results
from pytest_natten._harness.backward import GRADIENT, baseline, run_both_ways, working_labels
from pytest_natten._harness.case import Case
from pytest_natten._harness.compare import Comparison, Difference, precision_of, systematic
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._harness.tracing import forward_ops, inner_calls
from pytest_natten._inputs.call import Call, is_plain
from pytest_natten._inputs.variations.likeness import Alike
from pytest_natten._torch_private import fake, ops

_GUARD = Use(
    "guard",
    "while another device is the current one",
    "The kernel is launched, or its memory is allocated, on the current device and not on its inputs'.",
    "Put `const c10::cuda::CUDAGuard guard(x.device());` or `with torch.cuda.device(x.device):` around the "
    "launch and the allocations, and never call cudaSetDevice without undoing it.",
    "kernel",
)
_STREAM = Use(
    "stream",
    "on a side stream",
    "The kernel, or a memset or copy beside it, goes to the default stream, and overtakes the work that "
    "makes its inputs.",
    "Pass at::cuda::getCurrentCUDAStream() to every launch, memset, copy and library handle.",
    "kernel",
)
_GRAPH = Use(
    "graph",
    "in a CUDA graph",
    "The op synchronises, calls cudaMalloc, reads a value on the host, or launches on another stream than "
    "the current one. A capture forbids or misses these.",
    "Launch on the current stream, allocate through torch, and leave values on the device.",
    "kernel",
)

device_check = functools.partial(check, accelerated=True, occasional=True)
# These have not yet run on a GPU.
_on_request = functools.partial(device_check, inputs=None, default=False, uses=("backward",))


def needs_accelerator(root: Case) -> None:
    if root.session.device.type == "cpu":
        raise Skip("the inputs are not on an accelerator")


def _needs_results(root: Case) -> None:
    needs_accelerator(root)
    needs_results(root)


def _needs_cuda(root: Case) -> None:
    _needs_results(root)
    if root.session.device.type != "cuda":
        raise Skip("the inputs are not on a CUDA device")


def _stale(case: Case) -> Call:
    other = case.with_other_values()
    if other is None or not set(working_labels(case)) <= set(working_labels(other)):
        raise Skip("the op takes no other values")
    return other.call


def _program(function: Callable[..., Any], case: Case, *more: object) -> Program:
    return Program(function, working_labels(case), _stale(case), *more)


def _held_to_plain(case: Case, use: Use, program: Program) -> Mismatch | None:
    plain = Program(programs.in_turn, working_labels(case))
    return held_to_plain(case, use, program, plain, plain_results(case, plain))


def _death(use: Use, program: Callable[[Case], Program]) -> Callable[[Case], dict[str, Any]]:
    def fields(case: Case) -> dict[str, Any]:
        return {
            "summary": f"the op crashes, hangs or faults {use.words}",
            "cause": use.cause,
            "fix": use.fix,
            "script": s.works(program(case).in_script(), s.device_settled(case.session.device)),
        }

    return fields


def _needs_two_devices(root: Case) -> None:
    _needs_results(root)
    if torch.accelerator.device_count() < 2:
        raise Skip("the machine has one device")


def _other_device(case: Case) -> torch.device:
    return torch.device(case.session.device.type, 0 if case.session.device.index else 1)


def _guard_program(case: Case) -> Program:
    return _program(programs.with_another_device_current, case, _other_device(case).index)


@contextlib.contextmanager
def _also_watching(case: Case, device: torch.device) -> Iterator[None]:
    case.session.devices.append(device)
    try:
        yield
    finally:
        case.session.devices.remove(device)


@_on_request("device.guard", needs=_needs_two_devices, on_death=_death(_GUARD, _guard_program))
def guard(case: Case) -> Mismatch | None:
    """The op is right when its inputs are not on the current device, and leaves that one current."""
    program = _guard_program(case)
    with _also_watching(case, _other_device(case)):
        return _held_to_plain(case, _GUARD, program)


_stream_program = functools.partial(_program, programs.on_side_stream)


def _needs_queued_launches(root: Case) -> None:
    _needs_cuda(root)
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        raise Skip("CUDA_LAUNCH_BLOCKING=1 makes every launch wait")


@_on_request("device.stream", needs=_needs_queued_launches, on_death=_death(_STREAM, _stream_program))
def stream(case: Case) -> Mismatch | None:
    """The op launches on the current stream, so it is right on a side stream behind slow work."""
    return _held_to_plain(case, _STREAM, _stream_program(case))


def _needs_known_sizes(root: Case) -> None:
    _needs_queued_launches(root)
    if any(torch.Tag.cudagraph_unsafe in op.tags for op in forward_ops(root)):
        raise Skip("the op is tagged cudagraph_unsafe")
    values, other = root.eager.values, root.with_other_values()
    predicted = run_fake(root, root.function, root.call).outputs.values()
    if (
        not all(is_plain(value) or value is None for value in values.values())
        or any(fake.depends_on_data(size) for value in predicted for size in getattr(value, "shape", ()))
        or (other and any(is_plain(v) and v.shape != other.eager.values[k].shape for k, v in values.items()))
    ):
        raise Skip("the host has to know the result: its size depends on data, or it is no tensor")


_graph_program = functools.partial(_program, programs.replayed_in_graph)


@_on_request("device.graph", needs=_needs_known_sizes, on_death=_death(_GRAPH, _graph_program), spoils=True)
def graph(case: Case) -> Mismatch | None:
    """The op and its backward can be captured in a CUDA graph, and a replay is right on new data."""
    program = _graph_program(case)
    if case.eager.random:  # a replay draws other numbers, so only the capture is judged
        return held_to_plain(case, _GRAPH, program, program, {})
    return _held_to_plain(case, _GRAPH, program)


@_on_request("device.sync", needs=_needs_known_sizes, severity="minor")
def sync(case: Case) -> Mismatch | None:
    """Neither the op nor its backward makes the host wait for the device."""
    for labels in dict.fromkeys([(), working_labels(case)]):
        program = Program(programs.waits_for_device, labels)
        if plain_results(case, program):
            return Mismatch(
                f"{'the backward' if labels else 'the op'} waits for the device",
                {"compared": "it returned only after the work that was queued before it had ended"},
                code="synchronises",
                effect="The host cannot run ahead, so the device idles between kernels.",
                cause="A call of .item(), .cpu() or a synchronize function, a copy from pageable memory, "
                "cudaFree, or a branch on a tensor.",
                fix="Keep values on the device, pass sizes as ints, and allocate through torch.",
                part="backward" if labels else "kernel",
                script=s.equal(program.in_script(), False),
            )
    return None


def _needs_cpu_kernel(root: Case) -> None:
    needs_accelerator(root)
    # A kernel for all devices might hand the host's pointers to a GPU.
    if not forward_ops(root) or not all(ops.has_kernel(op, "CPU") for op in forward_ops(root)):
        raise Skip("the op has no kernel of its own for the CPU")
    if root.eager.random or root.call.has_generator:
        raise Skip("the op is random")


def _labels_on_cpu(case: Case) -> tuple[str, ...]:
    has_kernels = all(ops.has_kernel(inner.op, "CPU") for inner in inner_calls(case.root))
    return working_labels(case) if has_kernels else ()


def _against_cpu(case: Case) -> Difference | None:
    labels = _labels_on_cpu(case)

    def recompute(call: Call) -> dict[str, Any]:
        with case.session.step("probe of the CPU kernel", case.variation):
            return run_both_ways(case, call.dense().on_cpu(), labels)

    try:
        expected = recompute(case.call)
    except OpError:
        raise Skip("the CPU kernel refuses the input") from None
    # Each of the two has rounding errors of its own, and more so in differences of near-equal values.
    slack = 100 if case.variation.of(Alike) else 4
    comparison = Comparison(case, expected, recompute=recompute, against_truth=True, slack=slack)
    return comparison.first_difference(baseline(case))


@device_check("device.agrees", needs=_needs_cpu_kernel, uses=("backward",), compares=True)
def agrees(case: Case) -> Mismatch | None:
    """The results and gradients equal those of the same op's CPU kernel."""
    if case.eager.random:
        raise Skip("the op is random")
    is_half = precision_of(case).itemsize <= 2  # in which a sound formula cancels badly at a few values
    if (difference := systematic(case, _against_cpu) if is_half else _against_cpu(case)) is None:
        return None
    labels = _labels_on_cpu(case)
    return differing(
        f"the {case.session.device.type} and CPU kernels disagree",
        difference,
        case.session.device.type,
        "cpu",
        effect="A model gives other results when it moves to another device.",
        cause="The two kernels treat an argument, a border or a special value differently.",
        fix="Correct one of them. reference.values, on both devices, says which.",
        part="backward" if difference.label.startswith(GRADIENT) else "kernel",
        script=s.same(*(s.on_cpu(s.run(given, labels)) for given in (s.inputs(), s.on_cpu(s.inputs())))),
    )
