"""The op runs at all."""

from pytest_natten._checks.registry import Mismatch, check, raising
from pytest_natten._harness.case import Case
from pytest_natten._harness.errors import Skip, summarize
from pytest_natten._inputs.variations import Cast
from pytest_natten._planning import planner
from pytest_natten._torch_private import wording


def _promise(case: Case) -> str | None:
    """What in the spec says that this varied input is valid."""
    spec = case.session.spec
    changes = set(case.variation.changes) - set(planner.plan_of(case).base.changes)
    valid = set(spec.valid)
    if spec.dtypes and all(change.dtype in spec.dtypes for change in case.variation.of(Cast)):
        valid.add("dtypes")
    kinds = set().union(*(change.kinds for change in changes))
    if not kinds or not kinds <= valid:
        return None
    return f"dtypes={list(spec.dtypes or ())}" if not kinds & set(spec.valid) else f"valid={list(spec.valid)}"


def _sample_fix(case: Case) -> str:
    assert case.refusal
    if wording.is_aliasing_error(case.refusal):
        return "Return a new tensor from the kernel."
    fix, device = "Fix the kernel, or give a sample that it accepts.", case.session.device.type
    if case.session.subject.has_default_device:
        return f"{fix} It runs without your default device, so give each new tensor its input's device."
    if device != "cpu" or wording.lacks_gpu(case.refusal):
        return f"{fix} If it is not meant for {device}, name other devices with --natten-devices."
    return fix


@check(
    "eager.runs", inputs=planner.everything, sees_refusals=True, owns="eager", severity="crash", any_size=True
)
def runs(case: Case) -> Mismatch | None:
    """The samples run, and no input crashes or hangs the kernel."""
    if case.refusal is None:
        return None
    if not case.variation.changes:
        family = (
            index for index, s in enumerate(case.session.subject.samples) if s.family == case.sample.family
        )
        others = (planner.works(case, case.variation._replace(sample=index)) for index in family)
        if case.sample.may_be_refused and any(others):
            raise Skip("the op refuses this dtype")
        if case.session.subject.recorded:
            raise Skip(f"the recorded call does not run outside its test: {summarize(case.refusal, 1)}")
        effect = "The other checks have nothing to start from."
        return raising(
            "the op raises on the sample itself", case.refusal, effect=effect, fix=_sample_fix(case)
        )
    if promise := _promise(case):
        return raising(
            f"the op refuses an input that the spec's {promise} declares valid",
            case.refusal,
            code="refuses_valid_input",
            fix="Make the kernel handle this input, or stop declaring it valid.",
        )
    raise Skip("the op refuses this input")
