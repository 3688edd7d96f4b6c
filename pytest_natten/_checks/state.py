"""The op keeps nothing between calls, and changes nothing outside its arguments."""

import contextlib
import functools
import io
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from pytest_natten._checks import scripts as s
from pytest_natten._checks.registry import Mismatch, check, differing
from pytest_natten._harness import state
from pytest_natten._harness.backward import Graph, working_labels
from pytest_natten._harness.case import AFTER, Case, Values, frozen, output_values, same_bits
from pytest_natten._harness.compare import Comparison, Difference, first_difference
from pytest_natten._harness.errors import OpError
from pytest_natten._harness.session import OpSession
from pytest_natten._harness.tracing import forward_ops, inner_calls, record
from pytest_natten._inputs.build import build
from pytest_natten._inputs.call import Call, as_bytes, in_double, is_inexact, is_plain
from pytest_natten._inputs.variations import Fill, SetArgument, Variation
from pytest_natten._planning import planner
from pytest_natten._torch_private import ops

_RESTORE = (
    "Save the setting and put it back in a `finally`, or use its context manager, or do not set it at all."
)
_UNUSUAL = {
    "torch.get_default_dtype()": torch.float64,
    "torch.is_grad_enabled()": False,
    "torch.get_float32_matmul_precision()": "high",
    "torch.are_deterministic_algorithms_enabled()": True,
    "torch.backends.mkldnn.enabled": False,
    "torch.backends.cudnn.benchmark": True,
}
_DRIFTING_CALLS = 10  # noise grows so many times in a row once in 40 million tries
_THREADS = "torch.get_num_threads()"


def _leak(leaked: dict[str, tuple[Any, Any]], grad: Sequence[str] = ()) -> Mismatch:
    name, (before, after) = next(iter(leaked.items()))
    write = torch.set_num_threads if name == _THREADS else state.ALL_SETTINGS[name].write
    start = (
        s.after(s.invoke(write, before), s.setting(name))
        if name in (*_UNUSUAL, _THREADS)
        else s.setting(name)
    )
    return Mismatch(
        f"{'the backward' if grad else 'the op'} changes {name}",
        {"before": before, "after": after},
        code="changes_setting",
        effect="All later code in the process runs with the changed setting.",
        fix=_RESTORE,
        part="backward" if grad else "kernel",
        script=s.equal(start, s.after(s.run(s.inputs(), grad), s.setting(name))),
    )


def _leak_from(case: Case, start: dict[str, Any]) -> Mismatch | None:
    """A kernel that sets a value shows only from another one."""
    usual = state.snapshot(case.session.device)
    start = {name: value for name, value in start.items() if usual.get(name, value) != value}
    if not start:
        return None
    call = case.call.copy()
    try:
        state.restore(start)
        case.session.invoke(lambda: call.apply(case.function))
        return _leak(case.session.leaked) if case.session.leaked else None
    except OpError:
        return None
    finally:
        state.restore(usual)


def _reseeded(case: Case) -> Mismatch | None:
    def numbers_after(seed: int) -> dict[str, float]:
        call = case.call.copy()
        case.session.invoke(lambda: call.apply(case.function), seed=seed)
        return state.next_random_numbers(case.session.device)

    first, second = numbers_after(1), numbers_after(2)
    stuck = next((source for source, number in first.items() if second.get(source) == number), None)
    if stuck is None:
        return None
    return Mismatch(
        "the op reseeds a global random generator",
        {"next number": f"{stuck} is {first[stuck]:.6f} after every call, whatever the seed was before"},
        effect="Dropout, shuffling and initialisation repeat the same numbers after each call.",
        fix="Draw from a private torch.Generator(), or wrap the seeding in torch.random.fork_rng().",
        code="reseeds",
        script=s.different(*(s.after(s.run(s.inputs(), seed=seed), s.setting(stuck)) for seed in (1, 2))),
    )


@check("state.global")
def global_state(case: Case) -> Mismatch | None:
    """The op leaves the default dtype, thread count, grad mode and random generators alone."""
    if case.eager.leaked:
        return _leak(case.eager.leaked)
    if case.eager.random and (mismatch := _reseeded(case)):
        return mismatch
    threads = 3 if torch.get_num_threads() == 2 else 2
    other_threads = {_THREADS: threads}
    if case.variation.kinds - {"arguments", "dtypes"}:
        # One thread is what a kernel sets for small inputs.
        return _leak_from(case, other_threads) if torch.get_num_threads() == 1 else None
    if labels := working_labels(case):
        Graph(case, case.call.copy(), labels).gradients()
        if case.session.leaked:
            return _leak(case.session.leaked, labels)
    # The kernel may "restore" a default, or an earlier test's call of it may have changed one already.
    starts: list[dict[str, Any]] = [other_threads, *({k: v} for k, v in _UNUSUAL.items()), state.DEFAULTS]
    return next(filter(None, (_leak_from(case, start) for start in starts)), None)


def _overwrite(call: Call, source: Call) -> bool:
    if any(
        t.untyped_storage().nbytes() != source.tensors[k].untyped_storage().nbytes()
        for k, t in call.tensors.items()
    ):
        return False
    if any(
        t.stride() != source.tensors[k].stride() or t.shape != source.tensors[k].shape
        for k, t in call.tensors.items()
    ):
        return False
    for label, tensor in call.tensors.items():
        once = tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())
        tensor.data[once] = source.tensors[label][once]
    return True


def _stale(code: str, difference: Difference, summary: str, cause: str, script: s.Script) -> Mismatch:
    return differing(
        summary,
        difference,
        "got",
        "expected",
        effect="A result depends on the calls that came before it.",
        cause=cause,
        fix="Compute every result from the arguments alone, into new memory. An op that is random on "
        "purpose draws from torch's generator, or has the tag torch.Tag.nondeterministic_seeded.",
        script=script,
        code=code,
    )


def _run_in_order(variations: Sequence[Variation], written: frozenset[str], session: OpSession) -> bytes:
    """Runs in a new process, in which the op has never been called."""
    results = {}
    for variation in variations:
        sample = session.subject.samples[variation.sample]
        call = build(sample, variation, session.settings.seed, written).copy()
        with contextlib.suppress(OpError), session.step("probe", variation):
            results[variation] = frozen(
                output_values(session.invoke(functools.partial(call.apply, sample.function)))
            )
    return as_bytes(results)


def _in_new_process(root: Case, may_be_warm: bool) -> dict[Variation, Values]:
    """Results of a process that meets other arguments, values and dtypes before the plain inputs."""
    plan = planner.plan_of(root)
    flags = [change for change in plan.arguments if isinstance(change, SetArgument)]
    first = [
        plan.base.plus(*flags),
        *(plan.base.plus(change) for change in flags),
        plan.base,
        # The suite's own calls have filled a cache for the sample's sizes, and a fork inherits it.
        plan.odd.plus(*flags),
        *(plan.odd.plus(change) for change in flags),
        plan.odd.plus(*plan.casts_to(torch.bfloat16)),
    ]
    order = [
        *(variation.plus(Fill("random", 1)) for variation in first),
        *reversed(planner.core(root)),
        root.variation,
    ]
    usable = [v for v in dict.fromkeys(order) if "overloads" not in v.kinds and planner.works(root, v)]
    data = root.session.supervisor.in_fresh_process(
        functools.partial(_run_in_order, usable, root.eager.written), may_be_warm
    )
    return torch.load(io.BytesIO(data), weights_only=False) if data else {}


def _is_so_in_any_process(case: Case, there: Values) -> bool:
    """A constant that is drawn on import differs between processes, whatever the order of the calls."""
    again = case.root.once("in another new process", lambda: _in_new_process(case.root, may_be_warm=False))
    return not Comparison(case, there, measured=False).first_difference(again.get(case.variation, there))


def _handed_out_twice(case: Case) -> Mismatch | None:
    earlier = inner_calls(case) if forward_ops(case) else []
    for first, second in zip(earlier, record(case) if earlier else (), strict=False):
        views = {label for label, _ in first.aliases}
        for label, tensor in first.outputs.items():
            again = second.outputs.get(label)
            if label in views or not (is_plain(tensor) and tensor.numel() and is_plain(again)):
                continue
            assert again is not None
            if ops.storage_key(tensor) == ops.storage_key(again):
                return Mismatch(
                    f"two calls return the same memory as {label}",
                    effect="A later call overwrites the result, and a caller who writes to it, as Inductor "
                    "does, spoils the op.",
                    cause="The kernel returns a cached tensor, or a buffer that it uses again.",
                    fix="Return a .clone() of it.",
                    code="reuses_buffer",
                    script=s.apart(s.outputs(s.inputs())[label], s.outputs(s.inputs())[label]),
                    inner=first.op,
                    shown=first.call,
                )
    return None


def _drift(case: Case, second: Values) -> Difference | None:
    """A counter moves the runs that measure the op's sensitivity too. Unlike noise, it moves them one way."""
    first = {label: v for label, v in case.eager.values.items() if is_plain(v) and is_inexact(v)}

    def distance(run: Values) -> float:
        pairs = ((run[label], v) for label, v in first.items() if run[label].shape == v.shape)
        return sum(float((in_double(a) - in_double(b)).abs().nan_to_num(0, 0).sum()) for a, b in pairs)

    if all(same_bits(second[label], value) for label, value in first.items()):
        return None
    so_far = distance(second)
    for _ in range(_DRIFTING_CALLS):
        last = case.run(case.call.copy())
        if (further := distance(last)) <= so_far:
            return None
        so_far = further
    return Comparison(case, first, measured=False).first_difference(last)


@check("state.calls", inputs=planner.core, compares=True)
def calls_are_independent(case: Case) -> Mismatch | None:
    """A result depends on the arguments alone: no stale cache, counter or reused buffer."""
    case.skip_unless_it_repeats()
    call = case.call.copy()
    first = case.run(call)
    if difference := first_difference(case, first, case.eager.values) or _drift(case, first):
        script = s.repeats(s.later(s.run(s.inputs())))
        cause = "A counter, an accumulator that is not reset, or memory that is never written."
        return _stale(
            "does_not_repeat",
            difference,
            "two calls with the same input and seed give different results",
            cause,
            script,
        )
    if mismatch := _handed_out_twice(case):
        return mismatch
    other = case.with_other_values()
    if other is None:
        return None
    kept = {label: value for label, value in first.items() if is_plain(value) and not label.endswith(AFTER)}
    before = frozen(kept)
    case.run(other.call.copy())
    for label, tensor in kept.items():
        if not same_bits(tensor, before[label]):
            script = s.unchanged(s.outputs(s.inputs()), s.later(s.run(s.inputs(other.call))))
            difference = Difference(label, "it changed during the next call", tensor, before[label])
            cause = "The kernel returns a buffer that it uses again."
            return _stale(
                "reuses_buffer", difference, "a later call overwrites an earlier result", cause, script
            )
    case.run(call)
    if (
        not call.has_generator
        and _overwrite(call, other.call)
        and (difference := first_difference(other, case.run(call), other.eager.values))
    ):
        tensors = s.inputs()
        updated = s.after(s.run(tensors), s.refilled(tensors, s.inputs(other.call)))
        script = s.same(s.run(updated), s.run(s.inputs(other.call)))
        cause = "A cache keyed by address or identity. An optimiser step changes the values and keeps both."
        return _stale(
            "stale_cache",
            difference,
            "the result is stale after the inputs are updated in place",
            cause,
            script,
        )
    fresh = case.root.once("in a new process", lambda: _in_new_process(case.root, may_be_warm=True))
    there = fresh.get(case.variation, case.eager.values)
    if (difference := first_difference(case, there, _outputs(case))) and _is_so_in_any_process(case, there):
        cause = "A cache whose key leaves out an argument's values, dtype or size, or a flag."
        earlier = [case.varied(v).call for v in itertools.takewhile(case.variation.__ne__, fresh)]
        earlier += [case.root.call] if case.variation.changes else []
        script = s.same(
            s.in_fork(s.later(s.run(s.inputs()))), s.after(s.replayed(earlier), s.run(s.inputs()))
        )
        return _stale(
            "depends_on_order", difference, "the result depends on the order of calls", cause, script
        )
    return None


def _outputs(case: Case) -> Values:
    return {label: value for label, value in case.eager.values.items() if not label.endswith(AFTER)}
