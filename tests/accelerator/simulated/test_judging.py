"""What is healthy on an accelerator is not accused, and what is faulty there is."""

import pytest
import torch

from fixtures.accelerator import ops
from pytest_natten import check_op
from pytest_natten._checks.registry import all_checks
from pytest_natten._model.settings import Settings
from pytest_natten._runner.check_op import subject_of_call
from pytest_natten._runner.control import control_for
from pytest_natten._runner.runner import run_checks
from pytest_natten._runner.selection import Selection


def randn(*shape, **options):
    return torch.randn(shape, device="sim:1", **options)


def verdict(check, op, *args, **options):
    """The status, or the code of a failure."""
    (result,) = check_op(op, args, checks=[check], **{"examples": 2, **options}).results
    print(result.message)
    assert "cannot be rebuilt" not in result.message
    return result.code or result.status


def test_on_the_second_device_only_a_random_op_is_taken_for_one():
    assert verdict("process.threads", ops.guarded, randn(4)) == "passed"
    assert verdict("process.threads", ops.dropped, randn(4)) == "skipped"
    assert verdict("state.calls", ops.dropped, randn(16)) == "passed"


@pytest.mark.slow
def test_half_precision_atomics_are_not_taken_for_stray_reads():
    x, weight = randn(256, 16, dtype=torch.bfloat16), randn(16, dtype=torch.bfloat16)
    report = check_op(
        ops.scaled_columns, (x, weight), checks=["kernel.bounds", "kernel.uninitialised"], examples=0
    )
    assert [result.status for result in report.results] == ["passed", "passed"], report


@pytest.mark.slow
def test_the_tf32_tolerance_is_for_ops_that_use_it_or_may():
    double = {"reference": lambda x: 2 * x}
    assert (
        verdict("reference.values", ops.tf32_product, randn(4, 8), randn(8, 3), reference=torch.mm)
        == "passed"
    )
    assert verdict("reference.values", ops.slightly_off, randn(8), **double) == "differs"
    torch.set_float32_matmul_precision("high")
    try:
        assert verdict("reference.values", ops.slightly_off, randn(8), **double) == "passed"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_tensor_may_stay_on_the_host():
    assert verdict("eager.runs", lambda x, scale: x * scale.item(), randn(4), torch.tensor(2.0)) == "passed"


def test_a_reference_has_the_callers_default_device():
    with torch.device("sim:1"):
        ones = {"reference": lambda x: 2 * x * torch.ones(x.shape, dtype=x.dtype)}
        assert verdict("reference.values", ops.guarded, randn(4), **ones) == "passed"


def test_autocast_is_tried_in_bfloat16_too():
    assert torch.get_autocast_dtype("sim") == torch.float16
    (failure,) = check_op(ops.half_is_float16, (randn(4),), checks=["mode.autocast"]).failures
    assert "autocast to     torch.bfloat16" in failure.message
    assert verdict("mode.autocast", ops.guarded, randn(4)) == "passed"


@pytest.mark.slow
def test_native_code_may_take_long_over_a_new_size():
    assert verdict("eager.runs", ops.specialised, randn(4)) == "passed"


def test_a_changed_current_device_is_a_changed_setting():
    (failure,) = check_op(ops.selects_first_device, (randn(4),), checks=["state.global"]).failures
    assert "current_device_index" in failure.summary


@pytest.mark.slow
def test_without_float64_the_precise_reference_runs_on_the_cpu(monkeypatch):
    monkeypatch.setenv("SIM_FLOAT64", "0")  # for the workers
    checks = ["reference", "kernel", "grad.values"]
    report = check_op(ops.guarded, (randn(4, 8),), reference=lambda x: 2 * x, checks=checks, examples=2)
    assert report.ok, report
    (failure,) = check_op(
        ops.slightly_off, (randn(8),), reference=lambda x: 2 * x, checks=["reference"]
    ).failures
    assert "float32[1] on sim:1" in failure.message and "float64[1] [" in failure.message


@pytest.mark.parametrize(
    ("op", "due"),
    [
        ("guarded", "passed"),
        ("unguarded", "device_fault"),
        ("allocates_on_current_device", "guard"),
        ("sets_device", "guard"),
    ],
)
def test_device_guard(op, due):
    assert verdict("device.guard", getattr(ops, op), randn(4)) == due


def test_a_missing_guard_fails_no_other_check():
    report = check_op(
        ops.unguarded, (randn(4),), checks=["eager", "state.global", "device.guard"], examples=0
    )
    (failure,) = report.failures
    assert failure.check == "device.guard" and "CUDAGuard" in failure.message


def test_device_agrees():
    assert verdict("device.agrees", ops.same_on_both, randn(64)) == "passed"
    assert verdict("device.agrees", ops.differs_from_cpu, randn(64)) == "differs"
    assert verdict("device.agrees", ops.guarded, randn(64)) == "skipped"


@pytest.mark.slow
def test_races():
    assert verdict("kernel.races", ops.racing_sum, randn(3, 8)) == "races"
    assert verdict("kernel.races", ops.atomic_sum, randn(3, 8)) == "passed"


def test_an_axis_is_made_longer_than_a_grid():
    assert verdict("eager.runs", ops.rows_on_grid_y, randn(3, 2)) == "device_launch"


def test_streams_and_graphs_are_not_judged_without_cuda():
    report = check_op(ops.guarded, (randn(4),), checks=["device.stream", "device.graph", "device.sync"])
    assert {result.message for result in report.results} == {"the inputs are not on a CUDA device"}


@pytest.mark.slow
@pytest.mark.parametrize("check", [c for c in all_checks() if c.accelerated], ids=lambda check: check.name)
def test_no_check_for_gpus_fails_the_control_op(check):
    subject = subject_of_call(Settings(), torch.sin, (torch.ones(2, device="sim:1"),), None, None, {})
    control = control_for(check, subject, "spawn")
    (result,) = run_checks(control, Selection(control.spec, [check.name]))
    assert result.status == "passed" or (result.status == "skipped" and check.occasional)


def test_a_capture_is_not_tried_without_a_process_to_lose():
    (result,) = check_op(ops.guarded, (randn(4),), checks=["device.graph"], isolation="none").results
    assert result.status == "skipped" and "no process of their own" in result.message
