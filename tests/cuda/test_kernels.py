"""The kernels against the oracle."""

import dataclasses
import math

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from pytest_natten.suite.problems import neighborhood_problems

from .harness import assert_close, fused_inputs, fused_truth, identical, problem

HALVES = [torch.float16, torch.bfloat16]
DTYPES = [*HALVES, torch.float32, torch.float64]

TENSOR_CASES = {
    "nat": problem((14, 17), 7, heads=2, bias=True),
    "dilated": problem((15, 19), (3, 5), dilation=(2, 3), dim=16, batch=2),
    "group_with_an_empty_tile": problem((129,), 5, dilation=2, bias=True),
    "strided": problem((16, 24), 8, stride=(4, 8), dim=64),
    "odd_strides": problem((13, 21), (4, 7), stride=(3, 5), is_causal=(True, False), dim=8, bias=True),
    "video": problem((5, 9, 10), (3, 5, 4), is_causal=(True, False, False), dim=24, bias=True),
    "grouped_heads": problem((9, 9), 4, heads=4, kv_heads=2, dim=40, value_dim=64, bias=True),
    "wide_64": problem((380,), 257, dim=64),
    "wide_128": problem((15, 16), (13, 14), dim=128),
    "wide_causal": problem((500,), 450, is_causal=True, dim=48, value_dim=8),
    "narrow_128": problem((9, 10), 3, dim=96, value_dim=128, bias=True),
    "bias_table_in_global_memory": problem((9, 9), 8, dim=128, bias=True),
    "one_token": problem((1,), 1, bias=True),
}


def fuzz(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def budgets(quick):
    return pytest.mark.parametrize("examples", [quick, pytest.param(8 * quick, marks=pytest.mark.slow)])


def pairs(case):
    return case.batch * case.heads * math.prod(case.space) * math.prod(case.kernel_size)


@pytest.mark.parametrize("name", TENSOR_CASES)
def test_tensor_cores(kernels, name):
    kernels.check_fused(TENSOR_CASES[name], torch.float16)
    if kernels.emulator:
        assert sum(launch.mma > 0 for launch in kernels.emulator.launches) == 3
        assert not any(launch.bank_conflicts for launch in kernels.emulator.launches)


@budgets(80)
def test_fuzz_tensor_cores(kernels, examples):
    @fuzz(examples)
    @given(
        neighborhood_problems(dims=(8, 24, 32, 56, 64, 128), min_kernel=1),
        st.sampled_from(HALVES),
        st.integers(0, 5),
    )
    def check(case, dtype, order):
        assume(case.batch * case.heads * math.prod(case.dilation) <= 24)
        if kernels.emulator:
            kernels.emulator.settings.order = order
        kernels.check_fused(case, dtype)

    check()


@st.composite
def many_tiles(draw):
    """Larger than `neighborhood_problems` draws, with windows wide enough for tiles of 128 queries."""
    space = draw(st.sampled_from([(391,), (513,), (17, 33), (24, 19), (6, 9, 10)]))
    kernel = tuple(size - draw(st.integers(0, size - 2)) for size in space)
    return problem(
        space,
        kernel,
        draw(st.sampled_from([64, 72, 16])),
        stride=tuple(draw(st.just(1) | st.integers(1, size)) for size in kernel),
        is_causal=tuple(draw(st.booleans()) for _ in space),
        bias=draw(st.sampled_from([False, False, True])),
    )


@budgets(12)
def test_fuzz_many_tiles(kernels, examples):
    @fuzz(examples)
    @given(many_tiles(), st.sampled_from(HALVES))
    def check(case, dtype):
        kernels.check_fused(case, dtype)

    check()
    if kernels.emulator:
        assert any(launch.kernel.endswith(", 4>") for launch in kernels.emulator.launches)


@budgets(100)
def test_fuzz_simt(kernels, examples):
    @fuzz(examples)
    @given(neighborhood_problems(dims=(1, 3, 4, 12, 17, 36, 65, 132)), st.sampled_from(DTYPES))
    def check(case, dtype):
        assume(pairs(case) * max(case.dim, case.value_dim) < 500_000)
        kernels.check_fused(case, dtype)

    check()


@budgets(100)
def test_fuzz_unfused(kernels, examples):
    @fuzz(examples)
    @given(neighborhood_problems(grouped_heads=False), st.sampled_from(DTYPES))
    def check(case, dtype):
        assume(pairs(case) * case.dim < 1_000_000)
        kernels.check_unfused(case, dtype)

    check()


def test_every_stride_and_kernel_of_a_short_axis(kernels):
    """The keys' gradients need the inverse of the window, which is computed in closed form."""
    for size in (7, 8):
        for kernel in range(1, size + 1):
            for stride in range(1, kernel + 1):
                for causal in (False, True):
                    kernels.check_fused(
                        problem((size,), kernel, 2, stride=stride, is_causal=causal), torch.float64
                    )


@pytest.mark.parametrize(("dim", "value_dim"), [(256, 256), (300, 5), (5, 520)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_long_head_dims(kernels, dim, value_dim, dtype):
    case = problem((7,), 3, dim, value_dim=value_dim, heads=2, bias=True)
    kernels.check_fused(case, dtype)
    kernels.check_unfused(case, dtype)


@pytest.mark.parametrize("scale", [0.0, -0.3, 1.0])
def test_scales(kernels, scale):
    kernels.check_fused(problem((20,), 5, 16, bias=True), torch.float16, scale)


def test_optional_gradients_may_be_absent(kernels, monkeypatch):
    case = problem((9, 9), 3, bias=True)
    backward = kernels.backend.backward
    monkeypatch.setattr(kernels.backend, "backward", lambda *arguments: backward(*arguments[:-1], None))
    for dtype in (torch.float16, torch.float32):
        inputs = fused_inputs(case, dtype) | {"grad_logsumexp": None}
        truth = fused_truth(case, inputs)
        del truth["grad_bias"]
        assert_close(kernels.fused(case, inputs), truth, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_logits_that_keep_growing(kernels, dtype):
    """Each tile of keys outgrows the last, some by less than the slack of the lazy rescaling."""
    case = problem((200,), 190, 8, bias=True)
    inputs = fused_inputs(case, dtype)
    inputs["bias"] = inputs["bias"] + torch.linspace(0, 5, 379).square()
    kernels.check_fused(case, dtype, inputs=inputs)


def test_huge_logits_pick_one_key(kernels):
    case = problem((70,), 9)
    inputs = fused_inputs(case, torch.float16)
    inputs["query"], inputs["key"] = inputs["query"] * 1e4, inputs["key"] * 1e4
    results, truth = kernels.fused(case, inputs, backward=False), fused_truth(case, inputs)
    assert_close(results, {name: truth[name] for name in results}, torch.float16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["query", "key", "value", "grad_output"])
def test_a_nan_stays_within_its_windows(kernels, name, dtype):
    case = problem((9, 10), 3, 16, heads=2, kv_heads=1, bias=True)
    inputs = fused_inputs(case, dtype)
    inputs[name][0, 0, 4, 0] = math.nan
    # The oracle goes one query at a time only if the forward has a non-finite input. A bias of -inf is one.
    inputs["bias"][0, 0, 1] = -math.inf
    truth = fused_truth(case, inputs)
    assert truth["grad_key"].isnan().any() and truth["grad_key"][0, 5:].isfinite().all()
    assert_close(kernels.fused(case, inputs), truth, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_infinities(kernels, dtype):
    case = problem((80,), 5, 8, heads=4, bias=True)
    inputs = fused_inputs(case, dtype)
    inputs["bias"][0] = -math.inf
    inputs["bias"][1, 1] = math.inf
    inputs["bias"][2] = torch.finfo(torch.float32).min
    inputs["value"][0, 40, 3, 0] = math.inf
    results, truth = kernels.fused(case, inputs, backward=False), fused_truth(case, inputs)
    assert_close(results, {"output": truth["output"]}, dtype)
    torch.testing.assert_close(results["logsumexp"].cpu(), truth["logsumexp"].float())


def test_a_bias_of_minus_infinity_stays_on_tensor_cores(kernels):
    case = problem((150,), 100, 8, bias=True)
    inputs = fused_inputs(case, torch.float16)
    inputs["bias"][0, :99] = -math.inf
    kernels.check_fused(case, torch.float16, inputs=inputs)


def test_a_result_does_not_depend_on_the_rest_of_the_batch(kernels):
    case = problem((10, 12), 5, batch=2)
    inputs = fused_inputs(case, torch.bfloat16)
    alone = {name: x if x is None else x[1:] for name, x in inputs.items()}
    together = {name: x[1:] for name, x in kernels.fused(case, inputs).items()}
    assert identical(kernels.fused(dataclasses.replace(case, batch=1), alone), together)
