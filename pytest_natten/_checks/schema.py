"""The kernel does what its schema says."""

import contextlib
import re
from collections.abc import Sequence

from torch import Tensor

from pytest_natten._checks import scripts as s
from pytest_natten._checks.registry import Mismatch, check, raising
from pytest_natten._harness.case import AFTER, Case, Values, output_values, same_bits
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._harness.reference import reference_values
from pytest_natten._harness.tracing import InnerCall, forward_ops, inner_calls
from pytest_natten._inputs.call import argument_of, by_storage, is_plain
from pytest_natten._planning import planner
from pytest_natten._torch_private import ops, wording

_DESTINATIONS = re.compile(r"out|dst|dest|result|cache|state|residual|buf|workspace|scratch|running|accum|_$")
_ALIAS_EFFECT = (
    "Writing to one changes the other, autograd's version check misfires, and compiled code "
    "reuses live memory."
)


def _mutation(op: ops.OpOverload, label: str, **details: object) -> Mismatch:
    name, tensors = argument_of(label), s.inputs()
    return Mismatch(
        f"the kernel writes to {label}, and the schema does not say so",
        effect="The caller's tensor is overwritten, and compiled code may reorder or drop the write.",
        fix=f"Work on a copy, or declare the write: mutates_args=({name!r},), or `Tensor(a!) "
        f"{name}` in a schema.",
        code=f"writes.{name}",
        script=s.unchanged({label: tensors[label]}, s.later(s.call(tensors))),
        inner=op,
        **details,  # type: ignore[arg-type]
    )


def _is_evidently_in_place(case: Case, label: str, outputs: Values, tensor: Tensor) -> bool:
    """The function's name, the argument's name, its results or its reference say that it writes there."""
    name = getattr(case.function, "__name__", "")
    returned = [ops.storage_key(value) for value in outputs.values() if is_plain(value)]
    if (
        not returned
        or ops.storage_key(tensor) in returned
        or name.endswith("_")
        or "inplace" in name.replace("_", "")
    ):
        return True
    if _DESTINATIONS.search(argument_of(label)) or any(
        v is True and "place" in k for k, v in case.call.arguments.items()
    ):
        return True
    with contextlib.suppress(Skip):
        if case.session.spec.reference and label + AFTER in reference_values(case):
            return True
    # What it held before does not matter, so it is there to be written.
    other = case.call.dense()
    other.tensors[label].copy_(case.eager.values[label + AFTER].flatten().roll(1).view(tensor.shape))
    with contextlib.suppress(OpError):
        again = case.run(other)
        return all(same_bits(value, again[k]) for k, value in case.eager.values.items() if is_plain(value))
    return False


def _unseen_write(case: Case) -> Mismatch | None:
    """A function has no schema, so it declares a write by raising the tensor's version, or in `mutates`."""
    if forward_ops(case) and any(p.written for op in forward_ops(case) for p in ops.parameters(op)):
        return None
    call = case.call.copy()
    versions = {label: ops.version_of(tensor) for label, tensor in call.tensors.items()}
    outputs = output_values(case.session.invoke(lambda: call.apply(case.function)))
    meant = {ops.storage_key(call.tensors[label]) for label in case.overwritten_on_purpose}
    meant |= {ops.storage_key(t) for label, t in call.tensors.items() if ops.version_of(t) != versions[label]}
    for label in sorted(case.eager.written):
        tensor, name = call.tensors[label], argument_of(label)
        if ops.storage_key(tensor) in meant or _is_evidently_in_place(case, label, outputs, tensor):
            continue
        if forward_ops(case) and any(inner.changed for inner in inner_calls(case)):
            return None  # the fault of an op that it calls
        # A write to one of two arguments in one storage shows in both.
        if case.variation.changes and len(by_storage(call.tensors)) < len(call.tensors):
            return None
        tensors = s.inputs()
        return Mismatch(
            f"the function overwrites {label}, and autograd is not told",
            {"before": case.call.tensors[label], "after": case.eager.values[label + AFTER]},
            effect="The caller's tensor is lost, and an earlier op that saved it silently gives a wrong "
            "gradient.",
            fix="Work on a copy. If the write is meant, call "
            f"torch.autograd.graph.increment_version({name}), or "
            f"declare it: mutates=({name!r},).",
            code=f"writes.{name}",
            script=s.unchanged({label: tensors[label]}, s.later(s.call(tensors))),
        )
    return None


@check("schema.mutation", inputs=planner.with_extremes)
def mutation(case: Case) -> Mismatch | None:
    """The kernel writes only to the arguments that its schema, or a function's `mutates`, marks."""
    if case.overload and (undeclared := sorted(case.eager.written - case.declared_written)):
        label = undeclared[0]
        rows = {"before": case.call.tensors[label], "after": case.eager.values[f"{label} after the call"]}
        if not _shares_with(case, label):
            return _mutation(case.overload, label, rows=rows)
    if not case.overload and case.eager.written and (mismatch := _unseen_write(case)):
        return mismatch
    try:
        calls = inner_calls(case)
    except Skip:
        return None  # native code alone, whose writes have just been looked for
    # The schema of torch's own batch norm hides a write, which its caller cannot mend.
    for inner in (each for each in calls if each.op is case.overload or not ops.is_built_in(each.op)):
        written = {parameter.name for parameter in ops.parameters(inner.op) if parameter.written}
        storages = {ops.storage_key(t) for k, t in inner.call.tensors.items() if argument_of(k) in written}
        for label, after in inner.changed.items():
            if ops.storage_key(inner.call.tensors[label]) not in storages:
                rows = {"before": inner.call.tensors[label], "after": after}
                return _mutation(inner.op, label, rows=rows, shown=inner.call)
    return None


def _shares_with(case: Case, label: str) -> bool:
    """A declared write may show through another argument that views the same memory."""
    key = ops.storage_key(case.call.tensors[label])
    return any(ops.storage_key(case.call.tensors[other]) == key for other in case.declared_written)


def _annotations(op: ops.OpOverload, label: str) -> frozenset[str]:
    if not label.startswith("output"):
        return next((p.aliases for p in ops.parameters(op) if p.name == argument_of(label)), frozenset())
    returns = ops.returns(op)
    return returns[int(label.split("[")[1].rstrip("]")) if len(returns) > 1 else 0].aliases


def undeclared_alias(inner: InnerCall, aliases: Sequence[tuple[str, str]]) -> tuple[str, str] | None:
    for output, other in aliases:
        declared = _annotations(inner.op, output)
        # An output that may view one argument also views whatever that argument shares memory with.
        if not declared and not ops.is_built_in(inner.op):
            return output, other
        if not declared and not _annotations(inner.op, other) and "unsafe" not in inner.op.name():
            return output, other
    return None


@check("schema.aliasing", inputs=planner.with_extremes, sees_refusals=True)
def aliasing(case: Case) -> Mismatch | None:
    """Outputs share no memory with the inputs or each other, unless the schema says so."""
    if case.refusal and not wording.is_aliasing_error(case.refusal):
        raise Skip("the op refuses this input")
    cause = (
        "A path of the kernel returns its input or a view, as .contiguous(), .to() and .reshape() do "
        "when they can."
    )
    fix = "Allocate each output on its own, or .clone() it."
    for inner in inner_calls(case):
        if inner.aliasing_error:
            summary = "the kernel returns an alias, which custom_op rejects"
            return raising(
                summary,
                inner.aliasing_error,
                code="aliases",
                cause=cause,
                fix=fix,
                inner=inner.op,
                shown=inner.call,
            )
        if pair := undeclared_alias(inner, inner.aliases):
            output, other = pair
            tensors = s.inputs()
            found = s.merged(tensors, s.outputs(tensors))
            between_outputs = other.startswith("output")
            return Mismatch(
                f"{output} shares its storage with {other}, and the schema does not say so",
                {"schema": ops.schema_text(inner.op)},
                effect=_ALIAS_EFFECT,
                cause="The outputs are parts of one allocation." if between_outputs else cause,
                fix=fix,
                code="aliases",
                script=s.apart(found[output], found[other]),
                inner=inner.op,
                shown=inner.call,
            )
    return None
