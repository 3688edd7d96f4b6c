"""The unfused functions and their four ops."""

import math

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import natten
from natten import functional
from pytest_natten.suite import oracle

WINDOWS = [
    ((9,), (4,), (2,), (True,)),
    ((5, 6), (3, 2), (1, 2), (False, True)),
    ((3, 4, 5), (3, 2, 3), (1, 2, 1), (False, False, False)),
]


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(("space", "kernel", "dilation", "causal"), WINDOWS, ids=["1d", "2d", "3d"])
def test_values_and_gradients_match_the_oracle(space, kernel, dilation, causal, backend):
    q, k, v = (random(2, 3, *space, dim) for dim in (4, 4, 5))
    extra_k, extra_v, rpb = random(2, 3, 2, 4), random(2, 3, 2, 5), random(3, *(2 * n - 1 for n in kernel))
    qk, av = (getattr(functional, f"na{len(space)}d_{part}") for part in ("qk", "av"))
    attn = qk(q, k, kernel, dilation, extra_k, causal, rpb)
    output = av(attn.softmax(-1), v, kernel, dilation, extra_v, causal)

    extra_scores = torch.einsum("bh...d,bhmd->bh...m", q, extra_k)
    expected_attn = torch.cat([oracle.qk(q, k, kernel, dilation, causal, rpb), extra_scores], -1)
    near, far = expected_attn.softmax(-1).split([math.prod(kernel), 2], -1)
    expected = oracle.av(near, v, kernel, dilation, causal) + torch.einsum(
        "bh...m,bhmd->bh...d", far, extra_v
    )

    assert attn.is_contiguous() and output.is_contiguous()
    assert_close((attn, output), (expected_attn, expected))
    tensors = (q, k, v, extra_k, extra_v, rpb)
    assert_close(*(torch.autograd.grad(result.sin().sum(), tensors) for result in (output, expected)))


def test_causally_masked_slots_come_last_and_are_ignored(backend):
    x = random(1, 1, 4, 2)
    attn = functional.na1d_qk(x, x, 3, is_causal=True)
    assert attn[0, 0].isinf().tolist()[:3] == [[False, True, True], [False, False, True], [False] * 3]
    weights = attn.detach().masked_fill(attn.isinf(), math.nan).requires_grad_()
    output = functional.na1d_av(weights, x, 3, is_causal=True)
    grad_weights, grad_x = torch.autograd.grad(output.sum(), (weights, x))
    assert output.isfinite().all() and grad_x.isfinite().all()
    assert not grad_weights[attn.isinf()].any()


WINDOW = [2, 2], [1, 1], [True, False]
SHAPE, ATTN, EXTRA = (1, 2, 3, 3, 2), (1, 2, 3, 3, 4), (1, 2, 1, 2)
OPS = {
    "qk": (lambda *t: torch.ops.natten.na_qk_op(*t, *WINDOW).exp(), [SHAPE, SHAPE, (2, 3, 3), EXTRA]),
    "av": (lambda *t: torch.ops.natten.na_av_op(*t, *WINDOW, [1, 2]), [(1, 2, 3, 3, 5), SHAPE, EXTRA]),
    "av_transposed": (lambda *t: torch.ops.natten.na_av_transposed_op(*t, *WINDOW), [ATTN, SHAPE]),
    "bias_gradient": (lambda *t: torch.ops.natten.na_bias_gradient_op(*t, *WINDOW).square(), [ATTN]),
}


@pytest.mark.parametrize("name", OPS)
def test_first_and_second_derivatives_in_both_modes(name):
    op, shapes = OPS[name]
    tensors = [random(*shape) for shape in shapes]
    assert gradcheck(op, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(op, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", OPS)
def test_a_tangent_on_one_input_alone(name):
    op, shapes = OPS[name]
    tensors = [random(*shape).detach() for shape in shapes]
    for place, tensor in enumerate(tensors):

        def of_one(x, place=place):
            return op(*tensors[:place], x, *tensors[place + 1 :])

        assert_close(torch.func.jacfwd(of_one)(tensor), torch.func.jacrev(of_one)(tensor))


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_nested_transforms_give_the_hessian(outer, inner):
    x = random(1, 1, 4, 2).detach()

    def loss(qk, av):
        return lambda x: av(qk(x, x, 3).softmax(-1), x, 3).square().sum()

    expected = torch.autograd.functional.hessian(loss(oracle.qk, oracle.av), x)
    assert_close(outer(inner(loss(functional.na1d_qk, functional.na1d_av)))(x), expected)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_forward_mode_in_compiled_code(compiler, compile_fullgraph):
    def tangent(x):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, x)
            return forward_ad.unpack_dual(functional.na1d_qk(dual, dual, 3)).tangent

    x = torch.randn(1, 2, 6, 4)
    assert_close(compile_fullgraph(tangent, compiler)(x), 2 * oracle.qk(x, x, 3))


def test_mixed_dtypes_follow_the_key_and_the_value():
    x = torch.randn(1, 2, 6, 4, dtype=torch.bfloat16)
    rpb = torch.randn(2, 5, requires_grad=True)
    attn = functional.na1d_qk(x, x, 3, rpb=rpb)
    assert torch.equal(attn, functional.na1d_qk(x, x, 3, rpb=rpb.bfloat16()))
    output = functional.na1d_av(attn.float().softmax(-1), x, 3)
    output.sum().backward()
    assert (attn.dtype, output.dtype, rpb.grad.dtype) == (torch.bfloat16, torch.bfloat16, torch.float32)


def test_empty_batch():
    x, rpb = random(0, 2, 5, 4), random(2, 5)
    functional.na1d_av(functional.na1d_qk(x, x, 3, rpb=rpb), x, 3).sum().backward()
    assert x.grad.shape == x.shape and not rpb.grad.any()


def test_flops_count_two_products_forward_and_four_backward():
    q, k, v, rpb = random(2, 3, 5, 8, 4), random(2, 3, 5, 8, 4), random(2, 3, 5, 8, 6), random(3, 5, 9)
    with FlopCounterMode(display=False) as forward:
        output = functional.na2d_av(functional.na2d_qk(q, k, (3, 5), rpb=rpb), v, (3, 5))
    with FlopCounterMode(display=False) as backward:
        output.sum().backward()
    assert forward.get_total_flops() == 2 * (2 * 3 * 40 * 15) * (4 + 6)
    assert backward.get_total_flops() == 2 * forward.get_total_flops()


def test_nothing_large_is_allocated_but_the_result():
    if natten.describe_backend() == "portable":
        pytest.skip("the portable back end copies its arguments")
    x, extra = torch.randn(1, 2, 96, 96, 32), torch.randn(1, 2, 2, 32)
    with torch.profiler.profile(profile_memory=True) as profile:
        attn = functional.na2d_qk(x, x, 7, additional_keys=extra)
        output = functional.na2d_av(attn, x, 7, additional_values=extra)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert attn.nbytes + output.nbytes <= allocated + x.nbytes // 4
    assert allocated < 1.25 * (attn.nbytes + output.nbytes)
