"""The GPU zoo: built wherever there is nvcc, and run where there is a GPU."""

import pytest
import torch
import torch.nn.functional as F

from fixtures import gpu_zoo
from fixtures.gpu_zoo import FAULTS, FAULTY, HEALTHY
from pytest_natten import check_op
from pytest_natten._checks.registry import all_checks
from pytest_natten._inputs.recording import Recording
from pytest_natten._torch_private.taps import Taps

GPUS = torch.cuda.device_count()
LAST = f"cuda:{GPUS - 1}"
FOR_GPUS = [check.name for check in all_checks() if check.accelerated]
needs_nvcc = pytest.mark.skipif(not gpu_zoo.NVCC, reason="needs nvcc")
needs_gpu = pytest.mark.skipif(not GPUS, reason="needs a GPU")


@pytest.fixture(autouse=True)
def _scripts_go_to_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report_on(op, name, checks, device=LAST):
    report = check_op(
        op, (torch.randn(5, 12, device=device),), reference=FAULTS[name].reference, checks=checks
    )
    assert not report.errors and "cannot be rebuilt" not in str(report), str(report)
    return report


def test_every_check_for_gpus_has_a_fault():
    assert set(FOR_GPUS) <= {fault.check for fault in FAULTS.values()}


@needs_nvcc
def test_the_kernels_build():
    assert all(hasattr(gpu_zoo.library(), fault.backward or name) for name, fault in FAULTS.items())


@pytest.mark.parametrize("name", ["rounds_towards_zero", "sum_without_atomics", "rows_on_the_y_axis"])
def test_the_fake_and_cpu_kernels_are_right(name):
    report = report_on(HEALTHY[name], name, ["fake.shape", "reference.values"], "cpu")
    assert {result.status for result in report.results} == {"passed"}


def test_the_backward_is_right():
    name = "backward_on_the_default_stream"
    (result,) = report_on(HEALTHY[name], name, ["grad.values"], "cpu").results
    assert result.status == "passed"


@needs_gpu
@needs_nvcc
@pytest.mark.parametrize("name", FAULTS)
def test_on_gpu_a_fault_is_caught(name):
    check = FAULTS[name].check
    if check == "device.guard" and GPUS < 2:
        pytest.skip("needs two GPUs")
    gpu_zoo.library()
    report = report_on(FAULTY[name], name, [check, "schema.mutation"])
    assert {result.check: result.status for result in report.results} == {
        check: "failed",
        "schema.mutation": "passed",
    }, str(report)


@needs_gpu
@needs_nvcc
@pytest.mark.parametrize("name", FAULTS)
def test_on_gpu_a_healthy_twin_is_cleared(name):
    gpu_zoo.library()
    report = report_on(HEALTHY[name], name, ["default", *FOR_GPUS])
    assert report.ok, str(report)
    passed = {result.check for result in report.results if result.status == "passed"}
    assert passed >= set(FOR_GPUS) - ({"device.guard"} if GPUS < 2 else set()), str(report)


def asserts_on_indices(x, index):
    return x.gather(0, index)


def adds_with_half_atomics(x, index):
    return x.index_select(0, index)


def convolves_in_tf32(x, weight):
    return F.conv1d(x, weight)


def draws(x):
    return F.dropout(x)


TORCH_OPS = {
    asserts_on_indices: lambda: (torch.randn(5, 4), torch.tensor([[4, 0, 1, 2], [3, 3, 0, 1]])),
    adds_with_half_atomics: lambda: (torch.randn(5, 8).half(), torch.randint(5, (300,))),
    convolves_in_tf32: lambda: (torch.randn(2, 32, 19), torch.randn(16, 32, 3)),
    draws: lambda: (torch.randn(5, 12),),
}


@needs_gpu
@pytest.mark.parametrize("function", TORCH_OPS, ids=lambda function: function.__name__)
def test_on_gpu_the_habits_of_torchs_kernels_are_no_faults(function):
    args = [tensor.to(LAST) for tensor in TORCH_OPS[function]()]
    checks = ["eager", "state", "kernel.bounds", "kernel.races", "grad.values", "mode.autocast", *FOR_GPUS]
    report = check_op(function, args, checks=checks)
    assert report.ok, str(report)


@needs_gpu
@needs_nvcc
def test_on_gpu_recording_leaves_the_pool_of_a_cuda_graph_alone():
    op, recording = HEALTHY["rows_on_the_y_axis"], Recording()
    compiled = torch.compile(lambda x: op(x + 1) + 1, mode="reduce-overhead")
    x, taps = torch.randn(5, 12, device="cuda"), Taps(["gpu_healthy"], recording.listen)
    taps.start()
    try:
        for _ in range(4):  # the warm-up, the capture, and replays
            torch.testing.assert_close(compiled(x), 2 * x + 3)
    finally:
        taps.stop()
    assert list(recording.kept) == [("gpu_healthy::rows_on_the_y_axis", "cuda:0")]
