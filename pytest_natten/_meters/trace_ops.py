"""Picks the outermost ops out of a trace, and works out their FLOPs."""

import contextlib
from dataclasses import dataclass, replace
from fractions import Fraction

import torch

from pytest_natten._meters import attention, events, masks, products, recomputation, spelled_out
from pytest_natten._meters.calls import BACKWARD, FORWARD, RECOMPUTE, ProfiledCall
from pytest_natten._meters.errors import NotCountable
from pytest_natten._meters.formulas import Formulas
from pytest_natten._meters.free_ops import is_free
from pytest_natten._meters.generated import (
    hidden_products,
    masks_in_kernels,
    repeated_products,
    summed_in_kernels,
)
from pytest_natten._meters.launches import GRAPH_REPLAY
from pytest_natten._meters.model_flops import ModelFlops
from pytest_natten._meters.notes import MATH_ATTENTION, Arguments, CompiledBackward, Counted, Note, Notes
from pytest_natten._meters.trace import COMPILED_GRAPH, GRAPH_LAUNCHES, NODE_PREFIX, Event, Trace
from pytest_natten._torch_private import meters_dispatch as dispatch
from pytest_natten._torch_private.meters_inductor import GraphRun
from pytest_natten._torch_private.meters_taps import ops_hidden_from_the_profiler

GENERATED_KERNELS = "(Inductor's kernels)"

RECOMPUTATION = "(recomputation)"

_MAY_BE_MASKED = "it is counted whole, though its scores may be masked"
_NO_FORMULA = "it has no FLOP formula"
_UNRECORDED = "if it ran, this torch's profiler left it out: use the call or block form of op_profile"


@dataclass(frozen=True)
class _Place:
    """What an event inherits from those around it."""

    phase: str = FORWARD
    compiled: bool = False
    share: Fraction = Fraction(1)  # of its products that an attention's mask keeps
    in_known_graph: bool = False
    in_attention: bool = False


class CallFinder:
    def __init__(self, formulas: Formulas, on_device: bool, notes: Notes | None = None) -> None:
        self._formulas, self._on_device, self._notes = formulas, on_device, notes
        self._model_flops = ModelFlops(formulas)
        self._reading_tensors = (
            formulas.reading_tensors() - attention.FUSED_OPS - products.FROM_TENSORS.keys()
        )
        self._flops: dict[str, int | None] = {}
        self._node_shares: dict[int, Fraction] = {}
        self._attached: dict[int, Note] = {}  # by the id of the event that a note describes
        self._why_missing: dict[str, str] = {}
        self._summed_in_kernels = 0
        self.problems: dict[str, str] = {}
        """Why an op's FLOPs are missing or too high."""
        self.overhead = 0.0
        """The seconds that taking notes cost on the host."""

    def _attach_notes(self, event: Event, op: Event | None = None) -> float:
        """Takes the notes' own events out of the tree, and returns the microseconds that they took."""
        assert self._notes is not None
        spent, children = 0.0, []
        op = event if op is None or "::" in event.name else op  # an autograd.Function may lie in between
        for child in event.children:
            note = self._notes[child.name]
            if isinstance(note, Arguments) or (isinstance(note, Counted) and note.op == op.name):
                self._attached[id(op)] = note
                spent += child.end - child.start
            else:
                children.append(child)
                spent += self._attach_notes(child, op)
        event.children, event.end = children, event.end - spent
        return spent

    def _recorded_arguments(self, event: Event) -> Arguments:
        overload, args, kwargs = events.restored_call(event)
        if event.name in self._reading_tensors and (
            event.name in products.FROM_OUTPUT_SHAPE
            or any(not tensor.is_floating_point() for tensor in dispatch.tensors_in(args, kwargs))
        ):
            raise NotCountable("its formula needs more than a recorded profile holds")
        output = None
        if overload is not None and dispatch.runs_on_meta(overload):
            with contextlib.suppress(Exception), torch.no_grad():  # few formulas need the output
                output = overload(*args, **kwargs)
        return Arguments(args, kwargs, output)

    def _count(self, event: Event, note: Arguments | None) -> int | None:
        if event.types is None and note is None:
            raise ValueError(f"the profile has no shapes for {event.name}: profile with record_shapes=True")
        try:
            call = note or self._recorded_arguments(event)
            return self._model_flops(event.name, call.args, call.kwargs, call.output)
        except NotCountable as reason:
            self._why_missing[event.name] = str(reason)
        except (ValueError, TypeError, RuntimeError) as error:
            self._why_missing[event.name] = (
                f"its formula failed on the recorded arguments: {error.__cause__ or error}"
            )
        return None

    def _seconds(self, event: Event) -> float:
        return (event.device_time if self._on_device else event.end - event.start) / 1e6

    def _inner_calls(self, event: Event, place: _Place) -> list[ProfiledCall]:
        return [call for child in event.children for call in self._calls(child, place)]

    def _product_calls(self, event: Event, place: _Place) -> list[ProfiledCall]:
        """For an op that has a formula."""
        name, note = event.name, self._attached.get(id(event))
        if place.phase == RECOMPUTE and events.ran_no_kernel(event):
            return []
        if events.went_to_python(event):
            return self._inner_calls(event, place)
        signature, dtype = (
            repr((name, event.types, event.dims, event.strides, event.values)),
            events.dtype_of(event),
        )
        if isinstance(note, Counted):
            flops = note.flops
        elif isinstance(note, Arguments):
            flops = self._count(event, note)
            dtype = dtype or str(note.args[0].dtype).removeprefix("torch.")
        else:
            if signature not in self._flops:
                self._flops[signature] = self._count(event, None)
            flops = self._flops[signature]
        if flops and place.share != 1:
            flops = round(flops * place.share)
            self._node_shares[event.sequence] = place.share
        if note is None and events.calls_itself(event):
            inner = self._inner_calls(event, place)
            if sum(call.flops or 0 for call in inner) > (flops or 0) or any(
                id(e) in self._attached for e in event.walk()
            ):
                return inner
        tensors = () if place.in_attention else events.layouts(event)
        return [
            ProfiledCall(
                name, place.phase, dtype, self._seconds(event), flops, signature, place.compiled, tensors
            )
        ]

    def _graph_calls(self, event: Event, run: GraphRun, place: _Place) -> list[ProfiledCall]:
        inner = self._inner_calls(event, replace(place, in_known_graph=True))
        visible = [call for call in inner if call.op != GRAPH_REPLAY]
        seen = [(call.op, call.flops) for call in visible if call.flops != 0]
        hidden = hidden_products(run, seen, self._formulas, self._model_flops, len(visible) < len(inner))
        for product in hidden:
            if product.flops is None:
                self._why_missing.setdefault(
                    product.op, "it ran inside a compiled graph that does not give its FLOPs"
                )
        calls = visible + [
            ProfiledCall(
                product.op, place.phase, product.dtype, 0.0, product.flops, product.signature, place.compiled
            )
            for product in hidden
        ]
        if (
            place.compiled
            and (repeats := repeated_products(run, self._formulas, self._model_flops)) is not None
        ):
            recomputation.settle_by_size(calls, [(product.op, product.flops) for product in repeats])
        if place.phase == FORWARD and run.graph is not None:
            self._summed_in_kernels += summed_in_kernels(run)
            if masks_in_kernels(run.graph):
                self.problems[spelled_out.MASKED_PRODUCTS] = _MAY_BE_MASKED
        return calls

    def _node_calls(self, event: Event) -> list[ProfiledCall]:
        """For one step of the backward pass."""
        share = self._node_shares.get(event.sequence) if "BmmBackward" in event.name else None
        place = _Place(BACKWARD, "CompiledFunctionBackward" in event.name, share or Fraction(1))
        calls = []
        for part in event.children:
            is_node = event.name.endswith(part.name)
            again = 0 if place.compiled or not is_node else recomputation.recomputed_children(part)
            if not again:
                calls += self._calls(part, place)
                continue
            for position, child in enumerate(part.children):
                calls += self._calls(child, _Place(RECOMPUTE) if position < again else place)
        if event.name.endswith(products.VECTOR_PRODUCT_NODES):
            for call in calls:
                if call.op == "aten::mul" and [len(shape) for shape, _ in call.tensors] == [2, 1]:
                    call.op, call.flops = "aten::outer", 2 * call.tensors[0][0][0] * call.tensors[1][0][0]
        return calls

    def _compiled_backward_calls(self, event: Event, place: _Place) -> list[ProfiledCall]:
        """Products that come before the node's own graph are those of a checkpoint around it."""
        assert self._notes is not None
        calls = []
        for child in event.children:
            note = self._notes[child.name]
            if isinstance(note, CompiledBackward):
                own = self._inner_calls(child, place)
                recomputation.settle_in_order(own, note.steps())
                calls += own
            else:
                before = self._calls(child, replace(place, compiled=False))
                calls += [replace(call, phase=RECOMPUTE) if call.flops else call for call in before]
        return calls

    def _math_share(self, event: Event) -> Fraction:
        note = self._attached.get(id(event))
        try:
            if isinstance(note, Arguments):
                return masks.fused_share(event.name, note.kwargs)
            if event.types and event.dims[0]:
                return masks.fused_share(
                    event.name, dispatch.named_arguments(event.name, *events.restored_call(event)[1:])
                )
        except NotCountable as reason:
            self._model_flops.counted_whole[event.name] = str(reason)
        return Fraction(1)

    def _calls(self, event: Event, place: _Place) -> list[ProfiledCall]:
        name = event.name
        note = self._notes[name] if self._notes else None
        if name.startswith(NODE_PREFIX):
            return self._node_calls(event)
        if name.endswith("(dynamo_timed)"):
            return []  # the compiler ran these ops on fake tensors
        if self._notes and any(isinstance(self._notes[c.name], CompiledBackward) for c in event.children):
            return self._compiled_backward_calls(event, place)
        if isinstance(note, GraphRun):
            return self._graph_calls(event, note, place)
        if isinstance(note, Counted):
            return [
                ProfiledCall(note.op, place.phase, "" if note.flops is None else "float32", 0.0, note.flops)
            ]
        if name.startswith(GRAPH_LAUNCHES):
            return (
                []
                if self._notes
                else [ProfiledCall(GRAPH_REPLAY, place.phase, "", self._seconds(event), None)]
            )
        if name == MATH_ATTENTION:
            return self._inner_calls(event, replace(place, share=self._math_share(event), in_attention=True))
        is_op = name.count("::") == 1 and " " not in name
        if is_op and (self._formulas.covers(name) or id(event) in self._attached):
            return self._product_calls(event, place)
        inner = self._inner_calls(event, place)
        if name.startswith(COMPILED_GRAPH):
            if not place.in_known_graph:
                self.problems[GENERATED_KERNELS] = "a recorded profile does not show the products in them"
            own_seconds = max(self._seconds(event) - sum(call.seconds for call in inner), 0.0)
            return [*inner, ProfiledCall(GENERATED_KERNELS, place.phase, "", own_seconds, 0)]
        if not is_op or dispatch.is_composite_name(name):
            if not is_op and not self._notes and not name.startswith("triton_"):
                inner += [
                    ProfiledCall(kernel, place.phase, "", time / 1e6, None) for kernel, time in event.kernels
                ]
            return inner
        if any(call.flops for call in inner) or (is_free(name) and any(call.flops is None for call in inner)):
            return inner  # the products that it ran are the best account of it
        call = ProfiledCall(
            name, place.phase, events.dtype_of(event), self._seconds(event), 0 if is_free(name) else None
        )
        call.tensors, call.has_axes = events.layouts(event), events.has_axes(event)
        return [call]

    def _name_what_is_spelled_out(self, calls: list[ProfiledCall]) -> None:
        if spelled_out.has_masked_products(calls):
            self.problems[spelled_out.MASKED_PRODUCTS] = _MAY_BE_MASKED
        summed = spelled_out.summed_products(calls) + self._summed_in_kernels
        if spelled_out.is_material(summed, sum(call.flops or 0 for call in calls if call.phase == FORWARD)):
            self.problems[spelled_out.SUMMED_PRODUCTS] = (
                f"{summed:,} forward FLOPs are not written as a product"
            )

    def calls(self, trace: Trace) -> list[ProfiledCall]:
        if self._notes is not None:
            spent = sum(map(self._attach_notes, trace.roots)) / 1e6
            self.overhead = 0.0 if self._on_device else spent
        calls = [call for root in trace.roots for call in self._calls(root, _Place())]
        if recomputation.guess_from_shapes(calls):
            self.problems[RECOMPUTATION] = (
                "some compiled products may repeat forward ones, and count as gradients"
            )
        self._name_what_is_spelled_out(calls)
        for call in calls:
            if call.flops is None:
                why = "a replay does not show what it runs" if call.op == GRAPH_REPLAY else _NO_FORMULA
                self.problems[call.op] = self._why_missing.get(call.op, why)
        for name, reason in self._model_flops.counted_whole.items():
            if any(call.op == name for call in calls) or name == MATH_ATTENTION:
                self.problems.setdefault(name, f"it is counted as if it had no mask, since {reason}")
        if self._notes is None and GRAPH_REPLAY not in self.problems:
            self.problems |= dict.fromkeys(trace.stray_kernels, "it was launched outside any op")
        if self._notes is None:
            hidden = set(map(dispatch.op_name, ops_hidden_from_the_profiler())) - {call.op for call in calls}
            self.problems |= dict.fromkeys(sorted(filter(self._formulas.covers, hidden)), _UNRECORDED)
        return calls
