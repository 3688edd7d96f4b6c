"""The op gives the same result in every grad mode, and works under autocast."""

import contextlib
import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_natten._checks import scripts as s
from pytest_natten._checks.fake import run_fake
from pytest_natten._checks.registry import Mismatch, check, differing, raising
from pytest_natten._harness.backward import (
    Graph,
    baseline,
    differentiable,
    requiring_grad,
    run_both_ways,
    working_labels,
)
from pytest_natten._harness.case import Case, Values, frozen, same_bits
from pytest_natten._harness.compare import Comparison, first_difference
from pytest_natten._harness.errors import Fatal, OpError, Skip, raising_statement
from pytest_natten._inputs.call import Call, is_inexact, is_plain
from pytest_natten._inputs.variations import Impossible, Resize, Variation
from pytest_natten._planning import planner
from pytest_natten._torch_private import wording
from pytest_natten._util.paths import is_users_file


def _same_as_eager(
    case: Case,
    mode: str,
    run: Callable[[Call], Values],
    tensors: Values,
    context: Callable[[], Any],
    **advice: Any,
) -> Mismatch | None:
    """`tensors` and `context` are how a script makes the same run."""
    in_mode = s.run(tensors, mode=context)
    script = s.same(in_mode, s.run(s.inputs()))
    call = case.call.copy()
    try:
        actual = run(call)
    except OpError as failure:
        return raising(f"the op raises {mode}", failure, script=script, **advice)
    for label, before in case.call.tensors.items():
        if label not in case.eager.written and not same_bits(call.tensors[label], before):
            return Mismatch(
                f"the op overwrites {label} {mode}, and not otherwise",
                {"before": before, "after": call.tensors[label]},
                effect="The caller's tensor is lost in one mode only.",
                fix="Do not work in place on an input to save memory.",
                code="overwrites_input",
                script=s.unchanged({label: tensors[label]}, s.later(in_mode)),
            )
    difference = first_difference(case, actual, case.eager.values)
    return difference and differing(
        f"the result changes {mode}", difference, "in this mode", "plain", script=script, **advice
    )


def _trainable(case: Case) -> tuple[str, ...]:
    return tuple(label for label in case.floats if label not in case.eager.written)


def _parameters(case: Case) -> tuple[str, ...]:
    """The inputs that may require grad. An op may refuse that for some, such as boxes."""
    labels = _trainable(case)
    try:
        if len(labels) > 1:
            case.run(requiring_grad(case.call.copy(), labels)[0])
    except OpError:
        return tuple(label for label in differentiable(case).labels if label in labels) or labels
    return labels


@check("mode.grad", inputs=planner.core, compares=True)
def grad_enabled(case: Case) -> Mismatch | None:
    """The forward gives the same result when its inputs require grad."""
    if not case.floats:
        raise Skip("the op has no floating-point input")
    labels = (
        differentiable(case).labels
        or tuple(k for k in _trainable(case) if k in case.sample.requires_grad)
        or _trainable(case)
    )
    mismatch = _same_as_eager(
        case,
        "when its inputs require grad",
        lambda call: Graph(case, call, labels).values,
        s.trainable(s.inputs(), labels),
        torch.enable_grad,
        effect="The op works in a test on plain tensors, and not on parameters.",
        cause="setup_context fails on this input, or the code calls .numpy() on, or branches on, a tensor "
        "that requires grad.",
        fix="Use .detach() where the code leaves torch, and do not branch on requires_grad.",
    )
    if mismatch and mismatch.error and _is_for_inference(case, mismatch.error):
        raise Skip("the op refuses inputs that require grad")
    return mismatch


def _is_for_inference(case: Case, error: BaseException) -> bool:
    """An op with no backward may refuse outright an input that requires grad."""
    is_trained = differentiable(case).labels or case.sample.requires_grad
    return wording.declines(error) or not (is_trained or _is_a_slip(error))


def _is_a_slip(error: BaseException) -> bool:
    """A refusal is the user's `raise` or `assert`, or a check in native code. This is neither."""
    if raising_statement(error) or wording.objects_to_requires_grad(error):
        return False
    # Code with a `ctx` is there to give the op a backward.
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    in_autograd_code = any("ctx" in code.co_varnames and is_users_file(code.co_filename) for code in codes)
    return in_autograd_code or not isinstance(error, RuntimeError) or wording.needs_detach_for_numpy(error)


def _unless_refused_in_any_mode(case: Case, mismatch: Mismatch | None) -> Mismatch | None:
    """A refusal of parameters is a stated limit if it is the same with grad enabled."""
    if mismatch and mismatch.error and _is_for_inference(case, mismatch.error):
        try:
            case.run(requiring_grad(case.call.copy(), _trainable(case))[0])
        except OpError as failure:
            if type(failure.error) is type(mismatch.error):
                raise Skip("the op refuses inputs that require grad") from None
    return mismatch


@check("mode.no_grad", inputs=planner.core, compares=True)
def no_grad(case: Case) -> Mismatch | None:
    """The op gives the same result under torch.no_grad, on inputs that require grad."""
    labels = _parameters(case)

    def run(call: Call) -> Values:
        call, _ = requiring_grad(call, labels)
        with torch.no_grad():
            return case.run(call)

    mismatch = _same_as_eager(
        case,
        "under torch.no_grad",
        run,
        s.trainable(s.inputs(), labels),
        torch.no_grad,
        effect="Evaluation differs from training.",
        cause="The code branches on torch.is_grad_enabled() or requires_grad, or uses autograd inside.",
        fix="Compute the same result in every grad mode. Wrap inner uses of autograd in torch.enable_grad().",
    )
    return _unless_refused_in_any_mode(case, mismatch)


@check("mode.inference", inputs=planner.core, compares=True)
def inference(case: Case) -> Mismatch | None:
    """The op gives the same result under torch.inference_mode, on inference tensors and on parameters."""
    labels = _parameters(case)

    def on_inference_tensors(call: Call) -> Values:
        with torch.inference_mode():
            return case.run(call.copy())

    def on_parameters(call: Call) -> Values:
        call, _ = requiring_grad(call, labels)
        with torch.inference_mode():
            return case.run(call)

    advice = {
        "effect": "Serving fails, or differs from training.",
        "cause": "Inference tensors have no version counter, cannot be saved for backward or updated "
        "outside the mode, "
        "and skip a kernel that is registered for the Autograd key only.",
        "fix": "Do not read tensor._version or keep tensors between calls, and register the kernel "
        "for a device key.",
    }
    inside = s.under(torch.inference_mode, do=s.later(s.inputs()))
    parameters = s.trainable(s.inputs(), labels)
    mode = "under torch.inference_mode"
    mismatch = _same_as_eager(case, mode, on_inference_tensors, inside, torch.inference_mode, **advice)
    with contextlib.suppress(Skip):
        mismatch = mismatch or _unless_refused_in_any_mode(
            case, _same_as_eager(case, mode, on_parameters, parameters, torch.inference_mode, **advice)
        )
    return mismatch or _after_inference(case, advice)


def _after_inference(case: Case, advice: dict[str, Any]) -> Mismatch | None:
    """A cache that is first filled under inference mode. A size that nothing has used yet finds it empty."""
    groups = [] if case.variation.changes else planner.plan_of(case).groups
    try:
        unseen = case.varied(
            planner.plan_of(case).base.plus(*(Resize(g, 10 if g.size < 8 else 40) for g in groups[-2:]))
        )
        if not groups:
            return None
        with torch.inference_mode():
            case.run(unseen.call.copy())
    except (OpError, Impossible):
        return None
    labels = working_labels(case)
    try:
        run_both_ways(case, unseen.call.copy(), labels)
    except OpError as failure:
        if wording.misuses_inference_tensor(failure.error):
            first = s.under(torch.inference_mode, do=s.later(s.run(s.inputs())))
            script = s.works(first, s.run(s.inputs(), labels))
            summary = "the op raises after a call under torch.inference_mode"
            return raising(
                summary, failure, code="raises_afterwards", script=script, shown=unseen.call, **advice
            )
    return None


def _autocast_inputs(root: Case) -> list[Variation]:
    casts = planner.plan_of(root).casts
    return planner.few(root, *(cast for cast in casts if cast.dtype in (torch.float32, torch.bfloat16)))


def _fake_dtypes(case: Case) -> dict[str, torch.dtype]:
    answer = run_fake(case, case.function, case.call)
    return {label: value.dtype for label, value in answer.outputs.items() if isinstance(value, Tensor)}


def _assumes_float16(case: Case) -> Mismatch | None:
    """Under autocast to bfloat16, the result is float16, or overflows as float16 would."""
    device = case.session.device.type
    if any(case.call.tensors[label].dtype == torch.float16 for label in case.floats):
        return None
    loud = case.call.dense()
    for label in case.floats[:1]:
        loud.tensors[label].mul_(
            2**20 if case.sample.domains[label].elementwise and case.sample.domains[label].continuous else 1
        )
    mode = functools.partial(torch.autocast, device, torch.bfloat16)
    advice: dict[str, Any] = {
        "code": "assumes_float16",
        "effect": "Training in bfloat16, which uses no loss scaling, overflows and underflows in this op.",
        "cause": "The op casts to float16 whenever autocast is on, as "
        "custom_fwd(cast_inputs=torch.float16) does.",
        "fix": f"Cast to torch.get_autocast_dtype({device!r}).",
    }
    with contextlib.suppress(OpError), mode():
        for label, value in case.run(case.call.copy()).items():
            if is_plain(value) and value.dtype == torch.float16 != case.eager.values[label].dtype:
                dtype = s.attribute(s.run(s.inputs(), mode=mode)[label], "dtype")
                is_half = s.is_among(dtype, [torch.float16])
                return Mismatch(
                    f"under autocast to bfloat16, {label} is float16",
                    script=s.equal(is_half, False),
                    **advice,
                )
    if not case.sample.domains[case.floats[0]].contains(loud.tensors[case.floats[0]], loud.arguments):
        return None
    with contextlib.suppress(OpError, Fatal), case.session.step("probe of large values", case.variation):
        with mode():
            actual = case.run(loud.copy())
        spoilt = [
            label for label, value in actual.items() if is_inexact(value) and not value.isfinite().all()
        ]
        # In bfloat16 itself, and in the sample's dtype, the result has to be finite.
        others = [
            loud.replace({k: loud.tensors[k].bfloat16().to(loud.tensors[k].dtype) for k in case.floats}),
            loud,
        ]
        for label in spoilt:
            if all(case.run(call.copy())[label].abs().max() < 1e30 for call in others):
                result = s.run(s.inputs(), mode=mode)[label]
                script = s.equal(
                    s.attribute(s.attribute(s.attribute(result, "isfinite"), "all"), "item"), True
                )
                summary = f"under autocast to bfloat16, {label} overflows where float16 would"
                return Mismatch(summary, {"result": actual[label]}, script=script, shown=loud, **advice)
    return None


@check("mode.autocast", inputs=_autocast_inputs, uses=("fake",), compares=True)
def autocast(case: Case) -> Mismatch | None:
    """Under autocast the op runs, forward and backward, and returns the dtype that its fake kernel says."""
    if not case.floats:
        raise Skip("the op has no floating-point input")
    if not case.variation.changes and (mismatch := _assumes_float16(case)):
        return mismatch
    halves = {
        case.call.tensors[label].dtype for label in case.floats if case.call.tensors[label].itemsize == 2
    }
    skips, dtypes = [], [dtype for dtype in _autocast_dtypes(case.session.device.type) if halves <= {dtype}]
    for dtype in dtypes:
        try:
            if mismatch := _under_autocast(case, dtype):
                mismatch.rows = {"autocast to": dtype, **mismatch.rows}
                return mismatch
        except Skip as skip:
            skips.append(skip)
    if len(skips) == len(dtypes):
        raise next(iter(skips), Skip("autocast does not mix the two half-precision dtypes"))
    return None


def _autocast_dtypes(device: str) -> list[torch.dtype]:
    """On a GPU the default is float16, while most training runs in bfloat16."""
    lacks_bfloat16 = device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return list(dict.fromkeys([torch.get_autocast_dtype(device), *[torch.bfloat16] * (not lacks_bfloat16)]))


def _under_autocast(case: Case, dtype: torch.dtype) -> Mismatch | None:
    device, labels = case.session.device.type, working_labels(case)
    advice: dict[str, Any] = {
        "cause": "Autocast stays on inside a custom op's kernel, and changes the dtype of the matrix "
        "products there.",
        "fix": f"Wrap the kernel's body in `with torch.autocast({device!r}, enabled=False)`, or use "
        "torch.library.register_autocast.",
    }
    autocasting = s.run(s.inputs(), labels, mode=functools.partial(torch.autocast, device, dtype))
    try:
        with torch.autocast(device, dtype):
            graph = Graph(case, case.call.copy(), labels)
        actual = {**frozen(graph.values), **graph.gradients()}
    except OpError as failure:
        if wording.declines(failure.error) and not case.overload:
            raise Skip("the op has no kernel for autocast's dtype") from None
        return raising(
            f"{failure.where} raises under autocast",
            failure,
            effect="Mixed-precision training fails.",
            script=s.works(autocasting),
            **advice,
        )
    plain = case.eager.values
    with torch.autocast(device, dtype):
        predicted = _fake_dtypes(case)
    for label, fake_dtype in predicted.items():
        real = actual.get(label)
        if (
            isinstance(real, Tensor)
            and real.dtype != fake_dtype
            and _fake_dtypes(case).get(label) == plain[label].dtype
        ):
            faked = s.under(torch.autocast, device, dtype, do=s.later(s.fake_results(s.inputs())))
            return Mismatch(
                f"under autocast, the fake and real kernels disagree on {label}.dtype",
                {"real": real.dtype, "fake": fake_dtype},
                effect="Compiled code under autocast reads the result as the wrong dtype, or "
                "differs from eager.",
                code="fake_dtype",
                script=s.equal(*(s.attribute(run[label], "dtype") for run in (autocasting, faked))),
                **advice,
            )
    if case.eager.random or case.variation.pattern:
        return None
    expected = {k: v for k, v in baseline(case).items() if is_inexact(v) and k in plain}
    difference = Comparison(case, expected, precision=dtype).first_difference(actual)
    summary = "under autocast, the result changes by more than rounding"
    return difference and differing(
        summary, difference, "autocast", "plain", script=s.same(autocasting, s.run(s.inputs())), **advice
    )
