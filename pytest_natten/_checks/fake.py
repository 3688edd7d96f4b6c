"""The fake kernel predicts what the real kernel returns."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_natten._checks import scripts as s
from pytest_natten._checks.registry import Mismatch, check, raising
from pytest_natten._checks.schema import undeclared_alias
from pytest_natten._harness.case import Case, Values, output_values
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._harness.tracing import InnerCall, inner_calls, shared_storages
from pytest_natten._inputs.call import Call, is_plain
from pytest_natten._inputs.variations import Omitted, SetArgument
from pytest_natten._planning import planner
from pytest_natten._torch_private import fake, ops, wording

NO_COMPILE = "No model that makes this call can be compiled or exported."
_PLANNED = (
    "torch.compile plans the code after this op from the fake result, and computes wrong values or fails."
)


class FakeAnswer(NamedTuple):
    outputs: Values
    aliases: list[tuple[str, str]]
    error: Exception | None = None


def run_fake(case: Case, function: Any, call: Call) -> FakeAnswer:
    world: fake.FakeWorld = case.session.once("fake world", fake.FakeWorld)
    try:
        fakes = {label: world.fixed(tensor) for label, tensor in call.all_tensors.items()}
        with world.mode:
            outputs = output_values(call.replace(fakes).apply(function))
    except Exception as error:
        return FakeAnswer({}, [], error)
    return FakeAnswer(outputs, shared_storages(fakes, outputs))


def _answers(case: Case) -> Iterator[tuple[InnerCall, FakeAnswer]]:
    judged = False
    for inner in inner_calls(case):
        if any(t.is_nested and t.layout == torch.strided for t in inner.call.all_tensors.values()):
            continue  # torch has no fake ones
        inner.fake = inner.fake or run_fake(case, inner.op, inner.call)
        error = inner.fake.error
        # Torch itself knows which of its own ops cannot be faked, and works round them.
        known = (
            error and ops.is_built_in(inner.op) and (fake.reads_data(error) or fake.lacks_fake_kernel(error))
        )
        if not known and not (error and fake.cannot_be_faked(error)):
            judged = True
            yield inner, inner.fake
    if not judged:
        raise Skip("torch does not run this call on fake tensors")


def working_answers(case: Case) -> list[tuple[InnerCall, FakeAnswer]]:
    if answers := [(inner, answer) for inner, answer in _answers(case) if not answer.error]:
        return answers
    raise Skip("the fake kernel does not run; see fake.runs")


def _tensor_pairs(case: Case) -> Iterator[tuple[InnerCall, str, Tensor, Tensor]]:
    for inner, answer in working_answers(case):
        # Inside a function, the further results of torch's own ops are its bookkeeping, which nobody sees.
        hidden = ops.is_built_in(inner.op) and inner.op != case.overload
        for label, real in list(inner.outputs.items())[: 1 if hidden else None]:
            if isinstance(real, Tensor) and isinstance(predicted := answer.outputs.get(label), Tensor):
                yield inner, label, real, predicted


def disagreement(
    inner: InnerCall, label: str, what: str, real: Any, predicted: Any, **details: Any
) -> Mismatch:
    details.setdefault("effect", _PLANNED)
    name = what.strip(".()")
    details.setdefault("code", "differs")
    if "script" not in details:
        pair = s.outputs(s.inputs())[label], s.fake_results(s.inputs())[label]
        details["script"] = s.equal(*(s.attribute(each, name) if name else each for each in pair))
    summary = f"the fake and real kernels disagree on {label}{what}"
    rows = {"real": str(real), "fake": str(predicted)}
    return Mismatch(summary, rows, part="fake", inner=inner.op, shown=inner.call, **details)


def _why_it_raises(case: Case, inner: InnerCall, error: Exception) -> tuple[str, str]:
    if fake.lacks_fake_kernel(error):
        return "The op has no fake kernel.", (
            f"Add one with @torch.library.register_fake({inner.op.name()!r}) that returns empty tensors "
            "of the real results' shapes, dtypes and strides."
        )
    if fake.reads_data(error) or wording.reads_missing_memory(error):
        return "The fake kernel reads the values of a tensor, and fake tensors have none.", (
            "For a size that depends on data, use torch.library.get_ctx().new_dynamic_size(). "
            "Leave checks of values to the real kernel."
        )
    omitted = any(isinstance(change.value, Omitted) for change in case.variation.of(SetArgument))
    if wording.lacks_argument(error) or (omitted and isinstance(error, TypeError)):
        return "Torch drops arguments that equal their default before it calls the fake kernel.", (
            "Give the fake kernel the same parameters and defaults as the schema."
        )
    if wording.uses_none(error):
        return "The fake kernel uses an optional argument that is None.", "Test it with `is not None` first."
    if any(tensor.numel() == 0 for tensor in inner.call.tensors.values()):
        return (
            "The fake kernel does not handle an empty tensor.",
            "Do not divide by a size, or infer one with -1.",
        )
    return "The fake kernel is stricter than the real one.", "Make both accept the same inputs."


@check("fake.runs", severity="compile", uses=("fake",))
def runs(case: Case) -> Mismatch | None:
    """There is a fake kernel, and it accepts every input that the real kernel accepts."""
    for inner, answer in _answers(case):
        if answer.error:
            cause, fix = _why_it_raises(case, inner, answer.error)
            missing = fake.lacks_fake_kernel(answer.error)
            return raising(
                "there is no fake kernel"
                if missing
                else "the fake kernel raises where the real kernel works",
                answer.error,
                effect=NO_COMPILE,
                cause=cause,
                fix=fix,
                part="fake",
                code="missing" if missing else "raises",
                script=s.works(s.call(s.inputs()), s.fake_results(s.inputs())),
                inner=inner.op,
                shown=inner.call,
            )
    return None


def _shape_script(label: str) -> s.Script:
    real = s.outputs(s.inputs())[label]
    return s.equal(s.attribute(real, "shape"), s.predicted_shape(s.fake_results(s.inputs())[label], real))


def _structure(values: Values) -> dict[str, str]:
    return {
        label: "None" if v is None else "tensor" if isinstance(v, Tensor) else "number"
        for label, v in values.items()
    }


def _sizes_follow_values(case: Case) -> bool:
    def sizes(values: Values) -> list[Any]:
        return [value.shape if isinstance(value, Tensor) else value for value in values.values()]

    others = (case.with_other_values(draw) for draw in range(1, 6))
    return any(other and sizes(other.eager.values) != sizes(case.eager.values) for other in others)


def _is_right_on_sample(root: Case) -> bool:
    with contextlib.suppress(Skip):
        return shape(root) is None
    return False


def _size_advice(case: Case, predicted: Sequence[Any]) -> dict[str, str]:
    if any(map(fake.depends_on_data, predicted)):
        return {
            "cause": "The fake kernel gives a size that depends on data, with bounds that exclude the "
            "real one.",
            "fix": "Widen the bounds: get_ctx().new_dynamic_size(min=0) admits every size, while "
            "create_unbacked_symint() excludes 0 and 1.",
        }
    if _sizes_follow_values(case):
        return {
            "cause": "The real size depends on the values of the input, and the fake kernel "
            "gives a fixed one.",
            "fix": "Use torch.library.get_ctx().new_dynamic_size() for it, with bounds that admit 0. "
            "If the size is meant to be fixed, pad the real result to it.",
        }
    others = [change for change in case.variation.changes if not change.kinds & {"sizes", "empty"}]
    hint = ""
    if case.variation.changes and _is_right_on_sample(case.root):
        where = f"the fake kernel does not follow {others[0]}" if len(others) == 1 else ""
        where = where if others else "look for rounding, or for sizes that are equal there"
        hint = f"It is right on the sample{': ' * bool(where)}{where}."
    return {
        "cause": f"The two kernels compute the size differently. {hint}".strip(),
        "fix": "Compute the shape in one function, and call it from both kernels.",
    }


@check("fake.shape", inputs=planner.with_extremes, severity="compile", uses=("fake",))
def shape(case: Case) -> Mismatch | None:
    """The fake kernel predicts the number and shapes of the results."""
    for inner, answer in working_answers(case):
        real_structure, fake_structure = _structure(inner.outputs), _structure(answer.outputs)
        # Torch's own kernels return None or an empty tensor, as they please, for a result that is not wanted.
        if real_structure != fake_structure and not (
            ops.is_built_in(inner.op) and "None" in real_structure.values()
        ):
            script = s.equal(s.structure(s.outputs(s.inputs())), s.structure(s.fake_results(s.inputs())))
            fix = "Return as many results from the fake kernel as from the real one."
            return disagreement(
                inner,
                "the results",
                "",
                real_structure,
                fake_structure,
                script=script,
                fix=fix,
                code="other_results",
            )
        for label, real in inner.outputs.items():
            predicted = answer.outputs.get(label)
            if isinstance(real, Tensor) and isinstance(predicted, Tensor) and not real.is_nested:
                if real.dim() != predicted.dim() or not all(map(fake.may_equal, predicted.shape, real.shape)):
                    return disagreement(
                        inner,
                        label,
                        ".shape",
                        list(real.shape),
                        list(predicted.shape),
                        script=_shape_script(label),
                        **_size_advice(case, predicted.shape),
                    )
            elif isinstance(real, int | float) and not fake.depends_on_data(predicted) and real != predicted:
                return disagreement(inner, label, "", real, predicted, **_size_advice(case, ()))
    return None


def _why_dtypes_differ(call: Call, real: torch.dtype) -> tuple[str, str]:
    fix = "Pass the real result's dtype in the fake kernel"
    if name := next((name for name, value in call.arguments.items() if value is real), None):
        return f"The real kernel follows the argument {name}, and the fake kernel does not.", f"{fix}."
    if len({tensor.dtype for tensor in call.tensors.values() if tensor.is_floating_point()}) > 1:
        return "The inputs differ in dtype, and the kernels promote them differently.", (
            f"{fix}, or make the real kernel reject inputs of different dtypes."
        )
    return (
        "new_empty and empty_like copy the input's dtype, and torch.empty takes the default one.",
        f"{fix}.",
    )


@check("fake.dtype", severity="compile", uses=("fake",))
def dtype(case: Case) -> Mismatch | None:
    """The fake kernel predicts the dtypes of the results."""
    for inner, label, real, predicted in _tensor_pairs(case):
        if real.dtype != predicted.dtype:
            cause, fix = _why_dtypes_differ(inner.call, real.dtype)
            return disagreement(inner, label, ".dtype", real.dtype, predicted.dtype, cause=cause, fix=fix)
    return None


def significant_strides(tensor: Tensor) -> list[int | None] | None:
    """A size-1 axis, and any axis of an empty tensor, may have any stride."""
    sizes = [fake.value_of(size) for size in tensor.shape]
    if 0 in sizes or None in sizes:
        return None
    return [
        fake.value_of(stride) if size != 1 else None
        for size, stride in zip(sizes, tensor.stride(), strict=True)
    ]


@check("fake.strides", severity="compile", uses=("fake",))
def strides(case: Case) -> Mismatch | None:
    """The fake kernel predicts the strides of the results."""
    for inner, label, real, predicted in _tensor_pairs(case):
        if ops.is_built_in(inner.op):
            raise Skip("the compiler chooses the layouts of torch's own ops itself")
        if not is_plain(real) or predicted.layout != torch.strided:
            continue
        expected = significant_strides(predicted)
        if expected is None or real.shape != predicted.shape or significant_strides(real) == expected:
            continue
        if real.is_contiguous():
            cause = "empty_like(x) keeps the layout of x, while the kernel returns a contiguous tensor."
            fix = "Return x.new_empty(shape) from the fake kernel."
        else:
            cause = (
                "The kernel's result is not contiguous: pointwise ops, clone and empty_like keep their "
                "input's layout."
                if not all(tensor.is_contiguous() for tensor in inner.call.tensors.values())
                else "The kernel's result is not contiguous, though its inputs are: it ends in a transpose "
                "or a slice, or in torch.linalg, torch.fft or einsum, which choose their own layout."
            )
            fix = (
                "Call .contiguous() on the kernel's result and return x.new_empty(shape) from the fake, "
                "or give the fake these strides."
            )
        return disagreement(
            inner, label, ".stride()", real.stride(), predicted.stride(), cause=cause, fix=fix
        )
    return None


def _stays_behind(case: Case, inner: InnerCall) -> tuple[str, torch.device] | None:
    """A result that stays on the default device when the inputs are on another."""
    if not inner.call.tensors or any(
        isinstance(v, torch.device | str) for v in inner.call.arguments.values()
    ):
        return None

    def devices(default: str) -> dict[str, torch.device]:
        on_meta = inner.call.replace(
            {k: torch.empty_like(t, device="meta") for k, t in inner.call.tensors.items()}
        )
        with torch.device(default):
            outputs = output_values(case.session.invoke(lambda: on_meta.apply(inner.op)))
        return {label: value.device for label, value in outputs.items() if isinstance(value, Tensor)}

    with contextlib.suppress(OpError):
        usual = devices("cpu")
        stray = [label for label, device in usual.items() if device.type != "meta"]
        # A result that is put on the CPU by name, next to others that follow the input, is meant to be there.
        if stray and len(stray) < len(usual):
            stray = [
                label for label, device in devices("meta").items() if label in stray and device.type == "meta"
            ]
        if stray and all(inner.outputs[stray[0]].device == t.device for t in inner.call.tensors.values()):
            return stray[0], usual[stray[0]]
    return None


@check("fake.device", inputs=planner.core, severity="compile", uses=("fake",))
def device(case: Case) -> Mismatch | None:
    """The fake kernel puts the results on the right device, also when the inputs are on another."""
    fix = "Allocate with x.new_empty(...), or pass device=x.device."
    for inner, label, real, predicted in _tensor_pairs(case):
        if real.device != predicted.device:
            return disagreement(inner, label, ".device", real.device, predicted.device, fix=fix)
    for inner, _ in working_answers(case):
        if case.variation.kinds <= {"arguments"} and (stray := _stays_behind(case, inner)):
            label, found = stray
            script = s.equal(s.attribute(s.outputs(s.on_meta(s.inputs()))[label], "is_meta"), True)
            effect = (
                "On the meta device, and on a GPU, the code after this op is planned for the wrong device."
            )
            cause = "torch.empty allocates on the default device."
            expected = "the device of the inputs"
            return disagreement(
                inner,
                label,
                ".device",
                expected,
                f"{found}, for inputs on meta",
                script=script,
                effect=effect,
                cause=cause,
                fix=fix,
            )
    return None


@check("fake.aliasing", inputs=planner.core, severity="compile", uses=("fake",))
def aliasing(case: Case) -> Mismatch | None:
    """The fake kernel returns new tensors, as the real kernel does."""
    for inner, answer in working_answers(case):
        pair = undeclared_alias(inner, [pair for pair in answer.aliases if pair not in inner.aliases])
        if pair:
            found = s.fake_results(s.inputs(), with_inputs=True)
            script = s.apart(found[pair[0]], found[pair[1]])
            return disagreement(
                inner,
                pair[0],
                "'s storage",
                "its own",
                f"shared with {pair[1]}",
                effect="Compiled code takes the two for one tensor, and returns or overwrites the wrong one.",
                fix="Allocate each result on its own in the fake kernel, with torch.empty_like or new_empty.",
                script=script,
            )
    return None
