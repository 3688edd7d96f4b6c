"""`check_op`: every check on one call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from pytest_natten._harness.session import Subject
from pytest_natten._inputs.samples import BoundSample, as_sample
from pytest_natten._model.results import Report
from pytest_natten._model.settings import Settings
from pytest_natten._model.spec import OpSpec, Sample
from pytest_natten._runner.runner import run_checks
from pytest_natten._runner.selection import Selection
from pytest_natten._runner.subjects import new_subject
from pytest_natten._runner.warmup import prepare_autograd

_SPEC_OPTIONS = frozenset(field.name for field in fields(OpSpec)) - {"op", "samples", "reference"}
_SETTINGS = frozenset(field.name for field in fields(Settings))

prepare_autograd()  # when a test module imports us, its tests have not compiled anything yet


def check_op(
    fn_or_op: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    *,
    checks: Sequence[str] = (),
    **options: Any,
) -> Report:
    """Check an op, or a function that calls ops, on one sample and on variations of it.

    Args:
        fn_or_op: An overload, a packet, a `custom_op` or `triton_op`, a function, an `autograd.Function`
            class, or an `nn.Module`.
        args, kwargs: A call that works. Its tensors are copied, never changed.
        reference: The same function in plain torch.
        checks: Names of checks or families to run, in place of the default ones.
        options: The keywords of `OpSpec` (shapes, domains, assume, mutates, name, dtypes, rtol, atol,
            flops, require, skip, valid), and examples, seed, timeout, memory_limit, isolation, repro_dir,
            triton and triton_targets.
    """
    subject = subject_of_call(Settings(), fn_or_op, args, kwargs, reference, options)
    return Report(
        run_checks(subject, Selection(subject.spec, [checks] if isinstance(checks, str) else checks))
    )


def subject_of_call(
    settings: Settings,
    fn_or_op: Callable[..., Any] | OpSpec,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    reference: Callable[..., Any] | None,
    options: Mapping[str, Any],
) -> Subject:
    if unknown := sorted(options.keys() - _SPEC_OPTIONS - _SETTINGS):
        known = ", ".join(sorted({"checks", *_SPEC_OPTIONS, *_SETTINGS}))
        raise TypeError(
            f"unknown option {unknown[0]!r}. The op's own keywords go in kwargs; the options are {known}"
        )
    if isinstance(fn_or_op, OpSpec):
        raise TypeError("an OpSpec has its own samples: give it alone to @conformance or assert_conforms")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(
            f"kwargs must be a dict, not {type(kwargs).__name__}: write (op, (x, y), reference=...)"
        )
    given = as_sample(args)
    sample = Sample(*given.args, **given.kwargs, **(kwargs or {}))
    spec = OpSpec(
        fn_or_op, lambda make: [sample], reference, **{k: v for k, v in options.items() if k in _SPEC_OPTIONS}
    )
    settings = replace(settings, **{k: v for k, v in options.items() if k in _SETTINGS})
    return new_subject(spec, [BoundSample(fn_or_op, sample, spec.shapes)], settings)
