"""Offsets past 2**31 elements, reached with a few pages of lazily mapped memory."""

import contextlib
import ctypes
import inspect
import itertools
import mmap
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_natten._checks import scripts as s
from pytest_natten._checks.registry import Mismatch, check, differing
from pytest_natten._checks.scripts import far
from pytest_natten._harness.backward import Graph, baseline, run_both_ways, working_labels
from pytest_natten._harness.case import AFTER, Case, Values, frozen
from pytest_natten._harness.compare import first_difference
from pytest_natten._harness.errors import Fatal, OpError, Skip
from pytest_natten._harness.poison import InsideKernels
from pytest_natten._inputs.call import Call
from pytest_natten._inputs.domains.indices import is_index
from pytest_natten._inputs.variations.base import roughly_equal
from pytest_natten._planning import planner
from pytest_natten._planning.trials import Prober

_INT32 = 1 << 31
_NEAR_BYTES = 4 << 20  # of the control run, which has the same form and small offsets
_MAX_TENSORS = 6
_MAX_SLICES = 64
_PRODUCTS = {getattr(torch.ops.aten, name) for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")}
# The scripts' own functions, to run here.
_lazily_mapped, _spread, _at_the_end = (
    inspect.unwrap(far.lazily_mapped),
    inspect.unwrap(far.spread),
    inspect.unwrap(far.at_the_end),
)


class Placement(NamedTuple):
    """A way to run the op with some tensors in large memories, which should not change the results."""

    what: str
    near: dict[str, int]  # the elements of each memory in the control run
    far: dict[str, int]
    like: Values  # the tensors that go there
    run: Callable[[Values], Values]  # on the memories
    script: Callable[[Values], s.Script]
    expected: Values


def _is_mostly_touched(memory: Tensor) -> bool:
    pages = (ctypes.c_ubyte * (memory.nbytes // mmap.PAGESIZE))()
    address, size = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
    failed = ctypes.CDLL(None).mincore(address, size, pages)
    return bool(failed) or 2 * bytes(pages).count(0) < len(pages)


def _reach(x: Tensor, axis: int) -> tuple[int, int]:
    """Elements for the near and the far memory. The far stride still fits 32 bits where it can."""
    steps, room = x.shape[axis] - 1, x.numel() + 1024 * x.shape[axis]
    far_reach = 2 * _INT32 if steps > 2 else 3 * _INT32 // 2
    return max(_NEAR_BYTES // x.itemsize, 16 * room), far_reach + room


def _axes(x: Tensor) -> list[int]:
    return [axis for axis in {0, x.dim() - 1} if x.dim() and x.numel() and 1 < x.shape[axis] <= _MAX_SLICES]


def _spread_inputs(case: Case) -> Iterator[Placement]:
    labels = working_labels(case)
    for name, x in itertools.islice(case.call.tensors.items(), _MAX_TENSORS):
        for axis in _axes(x):

            def run(memories: Values, name: str = name, axis: int = axis) -> Values:
                call = case.call.dense()
                return run_both_ways(
                    case, call.replace(_spread(call.tensors, name, axis, memories[name])), labels
                )

            def script(memories: Values, name: str = name, axis: int = axis) -> s.Script:
                return s.same(
                    s.run(far.spread(s.inputs(), name, axis, memories[name]), labels),
                    s.run(s.inputs(), labels),
                )

            near, reach = _reach(x, axis)
            what = f"{name} has a huge stride along axis {axis}"
            yield Placement(what, {name: near}, {name: reach}, {name: x}, run, script, baseline(case))


def _spread_grad_output(case: Case) -> Iterator[Placement]:
    labels = working_labels(case)
    sent = Graph(case, case.call.copy(), labels).cotangents() if labels else {}
    for name in [name for name, weights in sent.items() if 0 in _axes(weights)][:1]:

        def run(memories: Values, name: str = name) -> Values:
            graph = Graph(case, case.call.copy(), labels)
            return {**graph.values, **graph.gradients(_spread(graph.cotangents(), name, 0, memories[name]))}

        def script(memories: Values, name: str = name) -> s.Script:
            placed = far.spread(s.inputs(Call(sent, ())), name, 0, memories[name])
            return s.same(s.run(s.inputs(), labels, placed), s.run(s.inputs(), labels))

        near, reach = _reach(sent[name], 0)
        what = "grad_output has a huge stride along axis 0"
        yield Placement(what, {name: near}, {name: reach}, sent, run, script, baseline(case))


def _points_into(case: Case, index: str, tables: list[str], unit: int) -> bool:
    """With one more row in front of the tables, the results stay if, and only if, the index moves up."""
    prober, tensors = Prober(case.root, case.variation), case.call.dense().tensors
    longer = {
        name: torch.cat([tensors[name].flatten().roll(1).view_as(tensors[name])[-1:], tensors[name]])
        for name in tables
    }
    moved = torch.where(tensors[index] < 0, tensors[index], tensors[index] + unit)
    usual = prober.results(case.call) or ()

    def stays(changes: Values) -> bool:
        results = prober.results(case.call.replace(changes)) or ()
        grown = {longer[name].shape for name in tables if name in case.eager.written}
        return len(results) == len(usual) and roughly_equal(
            [r[1:] if r.shape in grown else r for r in results], usual
        )

    return bool(usual) and stays({**longer, index: moved}) and not stays(longer)


def _tables(case: Case) -> Iterator[tuple[str, list[str], int]]:
    """Each index with the tensors whose first axis it counts through, and how many counts make a row."""
    tensors = case.call.tensors
    for index, domain in case.sample.domains.items():
        if index not in tensors or not is_index(tensors[index]):
            continue
        targets = [tensors[label] for label, _ in domain.targets() if tensors[label].dim() > 1]
        for blocks, unit in dict.fromkeys((len(x), unit) for x in targets for unit in (1, *x.shape[1:-1])):
            tables = [
                k for k, x in tensors.items() if x.dim() > 1 and len(x) == blocks and x.numel() and k != index
            ]
            tables = [k for k in tables if k in case.eager.written] or tables
            if (
                tables
                and int(tensors[index].max()) < blocks * unit
                and _points_into(case, index, tables, unit)
            ):
                yield index, tables, unit
                break


def _long_tables(case: Case) -> Iterator[Placement]:
    """For kernels that take no strides: a cache or a table of which only the last rows are used."""
    tensors = case.call.tensors
    for index, tables, unit in _tables(case):
        written, blocks = [name for name in tables if name in case.eager.written], len(tensors[tables[0]])
        widths = {name: tensors[name][0].numel() for name in tables}
        near_rows, far_rows = (size // max(widths.values()) + 1 for size in (_NEAR_BYTES, _INT32))
        if (far_rows + blocks) * unit > torch.iinfo(tensors[index].dtype).max:
            continue

        def run(memories: Values, index: str = index, unit: int = unit, blocks: int = blocks) -> Values:
            call = case.call.dense()
            values = case.run(call.replace(_at_the_end(call.tensors, memories, index, unit)))
            return {k: v[-blocks:] if k.removesuffix(AFTER) in memories else v for k, v in values.items()}

        def script(
            memories: Values,
            index: str = index,
            unit: int = unit,
            written: list[str] = written,
            blocks: int = blocks,
        ) -> s.Script:
            moved = far.at_the_end(s.inputs(), memories, index, unit)
            return s.same(
                s.merged(s.outputs(moved), far.last_rows(moved, written, blocks)), s.run(s.inputs())
            )

        near, reach = (
            {k: (rows + blocks) * width for k, width in widths.items()}
            for rows in (max(near_rows, 8 * blocks), far_rows)
        )
        what = f"{index} points to the end of a huge {' and '.join(tables)}"
        yield Placement(what, near, reach, tensors, run, script, case.eager.values)


class _CompactProducts(InsideKernels):
    """Some BLAS libraries that torch calls count in 32 bits."""

    is_used = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(op, "overloadpacket", None) in _PRODUCTS:
            args, self.is_used = [each.contiguous() for each in args], True
        return super().__torch_dispatch__(op, types, args, kwargs)


def _far_memories(placement: Placement) -> Values:
    return {k: _lazily_mapped(placement.like[k], size, _INT32) for k, size in placement.far.items()}


def _is_right_with_compact_products(case: Case, placement: Placement) -> bool:
    memories = _far_memories(placement)
    with contextlib.suppress(OpError):
        with (products := _CompactProducts()):
            actual = frozen(placement.run(memories))
        return products.is_used and not first_difference(case, actual, placement.expected)
    return False


def _judge(case: Case, placement: Placement) -> Mismatch | None:
    """Raises Skip if the op is wrong, or goes through all of the memory, at small offsets already."""
    session, what = case.session, placement.what
    try:
        with session.step(f"probe in which {what}", case.variation):
            memories = {k: _lazily_mapped(placement.like[k], size, 0) for k, size in placement.near.items()}
            control = frozen(placement.run(memories))
    except (OpError, Fatal):
        raise Skip("the op takes no tensor with a large stride") from None
    if any(map(_is_mostly_touched, memories.values())) or first_difference(case, control, placement.expected):
        raise Skip("the op goes through the whole storage, or ignores strides")
    given = (
        s.inputs()
        if placement.like.keys() <= case.call.tensors.keys()
        else s.inputs(Call(placement.like, ()))
    )
    script = placement.script(
        {k: far.lazily_mapped(given[k], size, _INT32) for k, size in placement.far.items()}
    )
    advice: dict[str, Any] = {
        "effect": "Past 2**31 elements, as in a large cache or a long batch, data is read or written "
        "elsewhere.",
        "cause": "An index is multiplied by a stride in 32 bits.",
        "fix": "Widen the index first: `int64_t(row) * stride`, or `tl.program_id(0).to(tl.int64)`.",
    }
    try:
        with session.step(f"run in which {what}", case.variation):
            memories = _far_memories(placement)
            actual = frozen(placement.run(memories))
    except OSError:
        raise Skip("the system does not map this much memory") from None
    except OpError:
        raise Skip("the op refuses offsets past 2**31") from None
    except Fatal as fatal:
        if fatal.death.kind != "crash":
            raise Skip("the op needs time or memory in proportion to the storage") from None
        summary = f"the kernel crashes when {what}"
        return Mismatch(
            summary,
            {"outcome": fatal.death.text},
            code="crash",
            place=fatal.death.frame,
            script=script,
            **advice,
        )
    difference = first_difference(case, actual, placement.expected)
    if difference and _is_right_with_compact_products(case, placement):
        raise Skip("torch's own matrix product is wrong at such strides")
    summary = f"the result is wrong when {what}"
    return difference and differing(summary, difference, "far apart", "compact", script=script, **advice)


def _needs_lazy_memory(root: Case) -> None:
    if sys.platform != "linux" or root.session.device.type != "cpu":
        raise Skip("lazily mapped memory needs Linux and CPU tensors")
    if root.eager.random:
        raise Skip("the op is random")


@check(
    "kernel.offsets",
    inputs=lambda root: [planner.plan_of(root).odd],
    needs=_needs_lazy_memory,
    compares=True,
    occasional=True,
)
def offsets(case: Case) -> Mismatch | None:
    """Elements that lie more than 2**31 apart are read and written in the right place."""
    # Tables keep the sample's sizes, which the indices were made for. Odd sizes give a stride several steps.
    is_spread = case.session.shrinking or case.variation == planner.plan_of(case).odd
    placements = itertools.chain(
        () if case.variation.changes else _long_tables(case),
        *((_spread_inputs(case), _spread_grad_output(case)) if is_spread else ()),
    )
    skip: Skip | None = Skip("the op takes no tensor to spread out")
    for placement in placements:
        try:
            if mismatch := _judge(case, placement):
                return mismatch
            skip = None
        except Skip as reason:
            skip = skip and reason
    if skip:
        raise skip
    return None
