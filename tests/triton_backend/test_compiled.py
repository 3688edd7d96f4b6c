"""The Triton kernels, compiled for GPUs that are not there."""

import itertools

import pytest
import torch

from ..cuda.harness import Harness, fused_inputs, problem
from ..cuda.scripts import import_benchmark

MATRIX_INSTRUCTIONS = {"sm_80": "mma.sync", "sm_90": "wgmma", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}


@pytest.fixture
def report():
    return import_benchmark("gpu_triton_resources")


def assert_fits(report, launch, target):
    resources = report.resources_of(launch, target)
    assert resources.matrix_instructions[MATRIX_INSTRUCTIONS[target]], launch.name
    assert resources.shared_bytes <= report.SHARED_BYTES[target], launch.name
    return resources


def test_the_forward_compiles(report):
    forward = report.launches_of("sm_90", torch.bfloat16, 32, "bias")[0]
    assert assert_fits(report, forward, "sm_90").stack_bytes <= 8


@pytest.mark.slow
def test_the_kernels_for_mma_sync_do_not_spill_at_a_head_dim_of_64(report):
    pytest.importorskip("triton", "3.7", reason="older releases need a few more registers")
    launches = [
        each for each in report.launches_of("sm_80", torch.float16, 64, "plain") if "repair" not in each.name
    ]
    assert [assert_fits(report, launch, "sm_80").stack_bytes for launch in launches] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "dim", "kind", "rank"),
    [
        ("sm_80", torch.float32, 32, "plain", 1),
        ("sm_90", torch.bfloat16, 128, "wide", 2),
        ("sm_100", torch.float16, 64, "bias", 3),
        ("gfx942", torch.float16, 128, "bias", 2),
    ],
    ids=str,
)
def test_every_kernel_compiles(report, target, dtype, dim, kind, rank):
    for launch in report.launches_of(target, dtype, dim, kind, rank):
        assert_fits(report, launch, target)


def test_no_size_and_no_window_makes_a_variant(report):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    recorder, backend = report.Recorder("sm_90", wide=False), make_backend(GPUTarget("cuda", 90, 32))
    for size, kernel, step, count in itertools.product([16, 33], [3, 8], [1, 2], [1, 16]):
        window = {"stride": step, "dilation": step, "is_causal": step == 2}
        case = problem((size, 17), kernel, 8, batch=count, heads=count, kv_heads=1, bias=True, **window)
        Harness(recorder, "cpu").fused(case, fused_inputs(case, torch.float16))
    variants = set()
    for kernel, arguments, options in recorder.launches:
        function = JITFunction(kernel.fn)
        bind = create_function_from_signature(function.signature, function.params, backend)
        variants.add((kernel, repr(bind(*arguments, **options)[1:])))
    assert len(recorder.launches) == 16 * 7 and len(variants) == 7
