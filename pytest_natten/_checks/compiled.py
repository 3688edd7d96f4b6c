"""The op, and the Python around it, compiles and exports, and then gives the eager result."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_natten._checks import scripts as s
from pytest_natten._checks.fake import run_fake, working_answers
from pytest_natten._checks.gradient_values import has_backward
from pytest_natten._checks.registry import Mismatch, check, differing, raising
from pytest_natten._graph_breaks.record import record_graph_breaks
from pytest_natten._harness.backward import (
    BACKWARD,
    Graph,
    baseline,
    needs_backward,
    requiring_grad,
    run_both_ways,
    working_labels,
)
from pytest_natten._harness.case import Case, Values, output_values
from pytest_natten._harness.compare import Comparison, first_difference
from pytest_natten._harness.errors import OpError, Skip, summarize
from pytest_natten._harness.model import Module, model_source, new_model, taking_arguments
from pytest_natten._harness.tracing import forward_ops, inner_calls
from pytest_natten._inputs.call import Call, argument_of, is_plain
from pytest_natten._inputs.variations import Resize, SetArgument, Variation
from pytest_natten._planning import planner
from pytest_natten._torch_private import compiler, fake, ops, wording

Mode = Callable[[], Any]
_NOT_COMPILED = "torch.compile compiled nothing: it is switched off, or the call has no tensor operation"


def _under(mode: Mode) -> str:
    return "" if mode is torch.enable_grad else f" under torch.{mode.__name__}"


def _trained(case: Case) -> tuple[str, ...]:
    """AOTAutograd cannot keep an input for the backward that the graph also overwrites."""
    labels = working_labels(case)
    return () if case.eager.written & set(labels) else labels


def can_compile(root: Case) -> None:
    if compiler.is_disabled():
        raise Skip("torch.compile is switched off in this process")
    if root.call.has_generator:
        raise Skip("torch.compile does not trace a torch.Generator argument")
    if len(root.call.all_tensors) > len(root.call.tensors):
        raise Skip("the sample holds a sparse, quantized, nested or subclass tensor")
    returns_numbers = any(isinstance(value, bool | int | float) for value in root.eager.values.values())
    if returns_numbers and (root.overload or not forward_ops(root)):
        raise Skip("the op returns a Python number, which a graph cannot hold")


def _sizes_depend_on_data(case: Case) -> bool:
    """The op under test, rather than a wrapper around it, gives a size that only its values decide."""
    if forward_ops(case):
        with contextlib.suppress(Skip):
            outputs = [value for _, answer in working_answers(case) for value in answer.outputs.values()]
            return any(
                fake.depends_on_data(size)
                for v in outputs
                for size in (v.shape if isinstance(v, Tensor) else [v])
            )
        return False
    outputs = list(run_fake(case, case.function, case.call).outputs.values())
    return any(
        fake.depends_on_data(size) for value in outputs if isinstance(value, Tensor) for size in value.shape
    )


def _advice(case: Case, error: BaseException | None) -> dict[str, Any]:
    with contextlib.suppress(Skip):
        if any(
            run_fake(case, inner.op, inner.call).error
            for inner in inner_calls(case)
            if not ops.is_built_in(inner.op)
        ):
            return {"cause": "The fake kernel is missing or raises.", "fix": "See fake.runs.", "part": "fake"}
    if error is not None and wording.reads_missing_memory(error):
        return {
            "cause": "Code outside an op reads a tensor's memory, and there is none while tracing.",
            "fix": "Move that code into a custom op of its own, with a fake kernel.",
        }
    if error is None:
        return {
            "cause": "The fake kernel or the schema is untrue, or Python code around the op takes another "
            "path when traced.",
            "fix": "Fix the fake and schema checks first. Then look for values, addresses or state that "
            "are read outside the kernel.",
        }
    return {
        "cause": "The Python around the op, its backward or its fake kernel does something that "
        "cannot be traced.",
        "fix": "Move code that reads values or calls other libraries into the kernel, and fix the other "
        "failed checks first.",
    }


class _PassingOn(ops.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


def _advice_on_values(case: Case) -> dict[str, Any]:
    """Torch makes the first call of a compiled graph under a dispatch mode, which some kernels notice."""
    with contextlib.suppress(OpError):
        call, labels = case.call.copy(), working_labels(case)
        with _PassingOn():
            found = run_both_ways(case, call, labels)
        if first_difference(case, found, baseline(case)):
            return {
                "cause": "The result changes under any dispatch mode, and the first call of a compiled "
                "graph runs under one. There, torch ignores a lazy .conj() inside a kernel.",
                "fix": "Use torch.conj_physical(x) in place of x.conj(), and of the conjugate in x.mH.",
            }
    return _advice(case, None)


def _compiled_against_eager(
    case: Case,
    compiled: Callable[..., Any],
    how: str,
    runs: tuple[Values, Values],
    *,
    labels: tuple[str, ...],
    same_stream: bool = True,
) -> Mismatch | None:
    """`runs` are the compiled and the eager run, in a script."""
    script = s.same(*runs)

    def run(call: Call, function: Callable[..., Any] | None = None) -> Values:
        return Graph(case, call, labels, function, keep_identity=True).everything()

    expected = run(case.call.copy())
    try:
        actual = run(case.call.copy(), taking_arguments(case, compiled))
    except OpError as failure:
        error = compiler.innermost(failure.error)
        if compiler.lacks_toolchain(failure.error):
            raise Skip(f"Inductor cannot build code here: {summarize(error, 1)}") from None
        advice = _advice(case, error)
        if failure.where == BACKWARD:
            advice["part"] = "backward"
        return raising(f"{how} raises where eager works", error, script=script, **advice)
    for label, due in expected.items():
        if is_plain(due) and isinstance(got := actual.get(label), Tensor) and got.dtype != due.dtype:
            rows = {"compiled": got.dtype, "eager": due.dtype}
            script = s.equal(*(s.attribute(each[label], "dtype") for each in runs))
            return Mismatch(
                f"{how} changes the dtype of {label}",
                rows,
                code="other_dtype",
                script=script,
                **_advice(case, None),
            )
    if not case.repeats or (
        case.eager.random and not (same_stream and case.overload and not ops.is_built_in(case.overload))
    ):
        return None  # torch's random ops may be decomposed, and then draw other numbers
    difference = Comparison(case, expected, recompute=run).first_difference(actual)
    return difference and differing(
        f"{how} changes the result", difference, "compiled", "eager", script=script, **_advice_on_values(case)
    )


def _runs(
    options: dict[str, Any],
    labels: tuple[str, ...],
    mode: Mode = torch.enable_grad,
    first: Call | None = None,
) -> tuple[Values, Values]:
    """For a script: the compiled run, after one on `first` through the same graph, and the eager run."""
    compiled = s.compiled_model(**options)
    run = s.run(s.inputs(), labels, compiled=compiled, mode=mode)
    if first:
        run = s.after(s.run(s.inputs(first), labels, compiled=compiled, mode=mode), run)
    return run, s.run(s.inputs(), labels, mode=mode)


def _modes_with_new_paths(case: Case) -> Iterator[Mode]:
    """Grad mode always; the others where the wrapper runs other lines in them."""
    seen: frozenset[object] = frozenset()
    modes: tuple[Mode, ...] = torch.enable_grad, torch.no_grad, torch.inference_mode
    for mode in modes:
        call, _ = requiring_grad(case.call.copy(), _trained(case), case.eager.written)
        with mode():
            lines = planner.python_path(case, functools.partial(call.apply, case.function))
        if mode is torch.enable_grad or lines - seen:
            yield mode
        seen |= lines


def _model_for_dynamo(case: Case) -> Callable[..., Any]:
    outs = (tensor for label, tensor in case.call.tensors.items() if argument_of(label) == "out")
    is_keyword = case.overload and "out" in case.call.split()[1]
    if is_keyword and case.variation.changes and not all(tensor.is_contiguous() for tensor in outs):
        raise Skip("Dynamo traces no op with a non-contiguous out=")
    return new_model(case)


def _compile_and_compare(
    case: Case, how: str, mode: Mode = torch.enable_grad, **options: Any
) -> Mismatch | None:
    labels = _trained(case) if mode is torch.enable_grad else ()
    other, model = case.with_other_values(), _model_for_dynamo(case)
    how += _under(mode)
    options.update(fullgraph=True, dynamic=False)
    same_stream = options.get("backend") == "aot_eager"
    with compiler.strict_compilation(), mode():
        compiled = torch.compile(model, **options)
        runs = _runs(options, labels, mode)
        if mismatch := _compiled_against_eager(
            case, compiled, how, runs, labels=labels, same_stream=same_stream
        ):
            return mismatch
        if not compiler.was_compiled(model):
            raise Skip(_NOT_COMPILED)
        if not other or not set(labels) <= set(_trained(other)):
            return None
        # Other values through the same graph show whatever was baked in while tracing.
        runs = _runs(options, labels, mode, first=case.call)
        if mismatch := _compiled_against_eager(
            other, compiled, how, runs, labels=labels, same_stream=same_stream
        ):
            mismatch.shown = other.call
        return mismatch


@check(
    "compile.fullgraph",
    inputs=planner.new_paths,
    needs=can_compile,
    severity="compile",
    uses=("fake", "compile"),
    compares=True,
)
def fullgraph(case: Case) -> Mismatch | None:
    """Forward and backward compile with fullgraph=True, and give the eager result."""
    how = "torch.compile(fullgraph=True)"
    found = (
        _compile_and_compare(case, how, mode, backend="aot_eager") for mode in _modes_with_new_paths(case)
    )
    return next(filter(None, found), None)


@check(
    "compile.graph_breaks",
    inputs=planner.new_paths,
    needs=can_compile,
    severity="compile",
    uses=("fake", "compile"),
    compares=True,
)
def graph_breaks(case: Case) -> Mismatch | None:
    """A default torch.compile has no graph break. It accepts less than fullgraph=True does."""
    dynamic_sizes = _sizes_depend_on_data(case)
    for mode in _modes_with_new_paths(case):
        call, _ = requiring_grad(case.call.copy(), _trained(case), case.eager.written, keep_identity=True)
        model = _model_for_dynamo(case)
        compiled = taking_arguments(case, torch.compile(model, backend="eager", dynamic=False))
        with (
            compiler.strict_compilation(data_dependent_sizes=dynamic_sizes),
            record_graph_breaks(reset=case.overload is None and case.session.found_graph_break) as record,
            mode(),
        ):
            try:
                case.run(call, compiled)
            except OpError:
                raise Skip("compiling raises; see compile.fullgraph") from None
        if record.breaks:
            case.session.found_graph_break = True
            found = record.breaks[0]
            in_model = found.file == "<model>"
            advice = _advice(case, None)
            return Mismatch(
                f"torch.compile has a {found.kind}{_under(mode)}",
                {
                    "at": "the call of the op" if in_model else found.code,
                    "reason": found.reason,
                    "detail": found.detail,
                },
                effect="The model is cut in two there: nothing fuses across it, and CUDA graphs "
                "and export fail.",
                fix=advice["fix"]
                if advice.get("part")
                else found.fix or "Move this code into the op's kernel.",
                place=None if in_model else (found.file, found.line),
                code="breaks",
                script=s.works(s.without_graph_breaks(s.trainable(s.inputs(), _trained(case)), mode)),
            )
        if not compiler.was_compiled(model):
            raise Skip(_NOT_COMPILED)
    return None


def _other_sizes(root: Case) -> list[Variation]:
    plan = planner.plan_of(root)
    return [plan.odd, *(v for v in planner.fuzzed(root, 32) if v.of(Resize))]


@check(
    "compile.dynamic",
    inputs=_other_sizes,
    needs=can_compile,
    severity="compile",
    uses=("fake", "compile"),
    compares=True,
)
def dynamic(case: Case) -> Mismatch | None:
    """A graph compiled with dynamic=True gives the eager result, at other sizes too."""
    labels = _trained(case)
    options: dict[str, Any] = {"backend": "aot_eager", "fullgraph": True, "dynamic": True}
    models: dict[str, Callable[..., Any]] = case.root.once("dynamic models", dict)
    source = model_source(case)[0]
    warm = source in models and source == model_source(case.root)[0] and bool(case.variation.changes)
    if source not in models or case.session.shrinking:
        models[source] = _model_for_dynamo(case)
    compiled, how = torch.compile(models[source], **options), "torch.compile(dynamic=True)"
    runs = _runs(options, labels, first=case.root.call if warm else None)
    with compiler.strict_compilation():
        if warm and case.session.shrinking:
            _compiled_against_eager(case.root, compiled, how, runs, labels=_trained(case.root))
        mismatch = _compiled_against_eager(case, compiled, how, runs, labels=labels)
    if not (mismatch or compiler.was_compiled(models[source])):
        raise Skip(_NOT_COMPILED)
    return mismatch


@check(
    "compile.export",
    inputs=planner.new_paths,
    needs=can_compile,
    severity="compile",
    uses=("fake", "compile", "export"),
    compares=True,
)
def export(case: Case) -> Mismatch | None:
    """torch.export captures the call, and the exported program gives the eager result on other values."""
    exported = s.exported_model(s.inputs(case.call))
    example = case.call.copy()
    # Export takes a tensor that is passed twice for one input.
    example = example.replace({label: tensor.detach() for label, tensor in example.tensors.items()})
    other = case.with_other_values() or case
    try:
        with compiler.strict_compilation():
            program = case.session.invoke(
                lambda: torch.export.export(Module(new_model(case)), tuple(example.tensors.values())).module()
            )
    except OpError as failure:
        error = compiler.innermost(failure.error)
        return raising(
            "torch.export raises where eager works",
            error,
            script=s.works(exported),
            **_advice(case, error),
        )
    runs = s.run(s.inputs(), compiled=exported), s.run(s.inputs())
    if mismatch := _compiled_against_eager(other, program, "the exported program", runs, labels=()):
        mismatch.shown = other.call
    return mismatch


def _inductor_inputs(root: Case) -> list[Variation]:
    """Each compile takes seconds, so what matters most goes together, as far as the op accepts it.

    Inductor plans buffers from strides and dtypes, specialises sizes of 1, and folds flags into the graph.
    """
    plan = planner.plan_of(root)
    transposed = [change for change in plan.layouts if change.layout == "transposed"][-1:]
    flags = [c for c in plan.arguments if isinstance(c, SetArgument) and isinstance(c.value, bool)]
    found = []
    for variation, changes in (
        (plan.odd, [*transposed, *plan.casts_to(torch.bfloat16)]),
        *[(plan.base, [*flags, *(Resize(group, 1) for group in plan.groups[:1])])] * bool(flags),
    ):
        for change in changes:
            variation = variation.plus(change) if planner.works(root, variation.plus(change)) else variation
        found.append(variation)
    return [*found, *planner.fuzzed(root, 64)]


def needs_inductor(root: Case) -> None:
    can_compile(root)
    if not compiler.inductor_serves(root.session.device):
        raise Skip(f"Inductor has no back end for {root.session.device.type}")


@check(
    "compile.inductor",
    inputs=_inductor_inputs,
    needs=needs_inductor,
    severity="compile",
    uses=("fake", "compile", "inductor"),
    compares=True,
)
def inductor(case: Case) -> Mismatch | None:
    """Inductor, with its graph caches off, compiles forward and backward and gives the eager result."""
    options = compiler.uncached_inductor_options()
    return _compile_and_compare(case, "Inductor", options=options)


def _fake_backward_error(case: Case, labels: tuple[str, ...]) -> str | None:
    """A quick screen: the backward on fake tensors. Only a real compile can confirm what it finds."""
    world: fake.FakeWorld = case.session.once("fake world", fake.FakeWorld)
    fakes = {label: world.fixed(tensor) for label, tensor in case.call.all_tensors.items()}
    with world.mode:
        try:
            leaves = [fakes[label].requires_grad_() for label in labels]
            passed = {
                label: fakes[label].clone() if label in case.eager.written else fakes[label]
                for label in fakes
            }
            outputs = output_values(case.call.replace(passed).apply(case.function)).values()
        except Exception:
            raise Skip("the forward cannot be traced; see the fake and compile checks") from None
        used = [output for output in outputs if isinstance(output, Tensor) and output.requires_grad]
        try:
            torch.autograd.grad(
                used, leaves, [torch.empty_like(output) for output in used], allow_unused=True
            )
        except Exception as error:
            return type(error).__name__
    return None


def _traced_inputs(root: Case) -> list[Variation]:
    plan = planner.plan_of(root)
    return planner.few(root, *plan.casts_to(torch.bfloat16), *plan.layouts[:1])


def _can_compile_backward(root: Case) -> None:
    has_backward(root)
    can_compile(root)


@check(
    "grad.traceable",
    inputs=_traced_inputs,
    needs=_can_compile_backward,
    severity="compile",
    uses=("fake", "compile", "backward"),
    compares=True,
)
def traceable(case: Case) -> Mismatch | None:
    """The backward can be traced: it reads no values or memory outside an op."""
    labels = needs_backward(case)
    if _fake_backward_error(case, labels) is None:
        return None
    mismatch = _compile_and_compare(case, "compiling the backward", backend="aot_eager")
    if mismatch:
        mismatch.effect, mismatch.part = "Eager training works, and compiled training fails.", "backward"
        mismatch.cause = (
            "The backward calls .item(), .numpy() or .data_ptr(), branches on values, or "
            "calls an op without a fake kernel."
        )
        mismatch.fix = (
            "Make the backward a custom op of its own, with a fake kernel, and call that from "
            "the autograd formula."
        )
    return mismatch
