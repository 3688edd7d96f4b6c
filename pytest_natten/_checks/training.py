"""The op works inside a training step."""

from typing import Any

from pytest_natten._checks import scripts as s
from pytest_natten._checks.gradient_values import has_backward
from pytest_natten._checks.gradients import proper_subsets
from pytest_natten._checks.registry import Mismatch, check
from pytest_natten._checks.scripts import programs
from pytest_natten._checks.uses import Program, Use, held_to_plain, needs_plain_inputs, plain_results
from pytest_natten._harness.backward import needs_backward
from pytest_natten._harness.case import AFTER, Case, same_bits
from pytest_natten._harness.errors import Skip
from pytest_natten._harness.tracing import forward_ops
from pytest_natten._inputs.call import argument_of
from pytest_natten._planning import planner
from pytest_natten._torch_private import ops

_RECOMPUTING = {
    programs.checkpointed_step: Use(
        "checkpointing",
        "under activation checkpointing",
        "The backward reads ctx.saved_tensors twice, or the forward does not repeat: it keeps state, or "
        "saves other tensors the second time.",
        "Unpack ctx.saved_tensors once, into variables. Keep all that the backward needs with "
        "save_for_backward.",
    ),
    programs.reentrant_step: Use(
        "reentrant",
        "under reentrant activation checkpointing",
        "The forward runs twice there, first without grad, and the two runs disagree or share state.",
        "Compute the same result in every grad mode, from the arguments and torch's own generator alone.",
    ),
    programs.offloaded_step: Use(
        "offloading",
        "when saved tensors are offloaded",
        "Saved-tensor hooks hand the backward a copy. It relies on the original's address, identity or "
        "attributes, or on a write that comes after the tensor was saved.",
        "Use only the values of what ctx.saved_tensors returns, and save each tensor once it is complete.",
    ),
}
_ACCUMULATING = {
    programs.accumulating_step: Use(
        "accumulation",
        "when gradients are accumulated over several steps",
        "The backward returns a buffer that it uses again, writes to .grad itself, or ignores the scale of "
        "grad_output.",
        "Return new tensors from the backward, each multiplied by grad_output.",
    ),
    programs.shared_layer_step: Use(
        "shared_layer",
        "when two forward passes come before one backward",
        "The forward keeps something for the backward outside ctx, and the second call replaces it.",
        "Keep it with ctx.save_for_backward.",
    ),
}
_SECOND_ORDER = Use(
    "frozen_inputs",
    "in a second derivative, when only {} requires grad",
    "The double backward takes a missing gradient, which arrives as None, for a tensor, or saves what one "
    "input needs only if another requires grad.",
    "Treat each incoming gradient as optional, and index ctx.needs_input_grad by position.",
)


def _needs_training(root: Case) -> None:
    has_backward(root)
    needs_plain_inputs(root)


def _in_steps(case: Case, uses: dict[programs.TrainingStep, Use]) -> Mismatch | None:
    labels = needs_backward(case)
    plain = Program(programs.trained, labels, programs.plain_step)
    expected = case.once("plain step", lambda: plain_results(case, plain))
    found = (
        held_to_plain(case, use, Program(programs.trained, labels, step), plain, expected)
        for step, use in uses.items()
    )
    return next(filter(None, found), None)


_TAGS: dict[str, Any] = {
    "inputs": planner.other_arguments,
    "needs": _needs_training,
    "uses": ("backward",),
    "compares": True,
}


@check("train.checkpoint", **_TAGS)
def checkpoint(case: Case) -> Mismatch | None:
    """The gradients are right under activation checkpointing, reentrant or not, and under offloading."""
    return _in_steps(case, dict(_RECOMPUTING))


@check("train.accumulate", occasional=True, **_TAGS)
def accumulate(case: Case) -> Mismatch | None:
    """The gradients add up over several steps, and over two forward passes before one backward."""
    if case.eager.random:
        raise Skip("the op is random")
    return _in_steps(case, dict(_ACCUMULATING))


@check("train.second_order", occasional=True, **{**_TAGS, "inputs": None})
def second_order(case: Case) -> Mismatch | None:
    """Where the op has second derivatives, freezing some inputs does not change those of the others."""
    labels = needs_backward(case)
    if len(labels) < 2:
        raise Skip("the op has one differentiable input")
    for subset in proper_subsets(labels):
        plain = Program(programs.penalised, labels, subset)
        try:
            expected = plain_results(case, plain)
        except Skip:
            raise Skip("the op has no second derivative") from None
        use = _SECOND_ORDER._replace(words=_SECOND_ORDER.words.format(", ".join(subset)))
        if mismatch := held_to_plain(case, use, Program(programs.penalised, subset, subset), plain, expected):
            return mismatch
    return None


def _needs_writing_op(root: Case) -> None:
    by_schema = any(parameter.written for op in forward_ops(root) for parameter in ops.parameters(op))
    # A write that is not declared at all is for schema.mutation.
    if not (by_schema or (root.session.spec.mutates and root.eager.written)):
        raise Skip("it is not declared to write to an argument")


@check("train.version", inputs=planner.other_arguments, needs=_needs_writing_op, occasional=True)
def version(case: Case) -> Mismatch | None:
    """An op that writes in place raises the tensor's version, so that autograd notices the write."""
    # No other op saves a module's buffers.
    writable = case.declared_written if case.overload else case.eager.written - case.sample.keeps_form
    changed = [
        k for k in sorted(writable) if not same_bits(case.call.tensors[k], case.eager.values[k + AFTER])
    ]
    if not changed:
        raise Skip("the op changes none of its arguments")
    for label in changed:
        program = Program(programs.write_is_noticed, label)
        if not program.run(case, case.call):
            return Mismatch(
                f"the op overwrites {label} without raising its version",
                {
                    "compared": f"an earlier op saved {label} for its backward, and torch lets it use the "
                    "new values"
                },
                code=f"unnoticed_write.{argument_of(label)}",
                effect="That op silently gets a wrong gradient, where torch's own in-place ops make it "
                "raise.",
                cause="The kernel writes through a pointer. `Tensor(a!)` in a schema does not raise the "
                "version.",
                fix="After the write, call torch.autograd.graph.increment_version(tensor), or "
                "torch::autograd::impl::bump_version(tensor) in C++. custom_op(mutates_args=...) does it for "
                "you.",
                script=s.equal(program.in_script(), True),
            )
    return None
