"""The portable back end against the dense oracle."""

import math

import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

import natten
from natten._backends import tiles
from pytest_natten.suite import oracle
from pytest_natten.suite.problems import NeighborhoodProblem, neighborhood_problems

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.fixture(autouse=True, scope="module")
def _portable_in_small_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NATTEN_BACKEND", "portable")
        patch.setattr(tiles, "_ELEMENTS_PER_BATCH", 1 << 15)
        yield


def with_gradients(fn, tensors):
    leaves = [None if t is None else t.detach().requires_grad_() for t in tensors]
    results = fn(*leaves)
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(r.shape, generator=generator).to(r.dtype) for r in results]
    return results, torch.autograd.grad(results, [t for t in leaves if t is not None], weights)


def both_ways(problem, tensors):
    fused = getattr(natten, f"na{len(problem.space)}d")
    return (
        with_gradients(lambda q, k, v, b: fused(q, k, v, **problem.window, rpb=b, return_lse=True), tensors),
        with_gradients(lambda q, k, v, b: oracle.attention(q, k, v, **problem.window, bias=b), tensors),
    )


@seeded
@given(neighborhood_problems(dims=(1, 3, 8), min_kernel=1))
def test_fused(problem):
    assert_close(*both_ways(problem, problem.tensors(torch.float64)))


@seeded
@given(neighborhood_problems(dims=(1, 3, 8), strides=False, grouped_heads=False, min_kernel=1))
def test_unfused(problem):
    *tokens, bias = problem.tensors(torch.float64)
    tensors = [*(t.movedim(-2, 1) for t in tokens), bias]
    window = problem.kernel_size, problem.dilation, problem.is_causal

    def ours(q, k, v, b):
        attn = torch.ops.natten.na_qk_op(q, k, b, None, *window)
        return attn.exp(), torch.ops.natten.na_av_op(attn, v, None, *window)

    def dense(q, k, v, b):
        attn = oracle.qk(q, k, *window, b)
        return attn.exp(), oracle.av(attn, v, *window)

    assert_close(with_gradients(ours, tensors), with_gradients(dense, tensors))


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("place", range(4), ids=["query", "key", "value", "bias"])
def test_a_non_finite_value_stays_within_its_windows(place, poison):
    problem = NeighborhoodProblem(1, (7, 9), 2, 1, 3, 2, (3, 2), (1, 2), (1, 2), (True, False), True)
    tensors = problem.tensors(torch.float64)
    tensors[place].view(-1)[7] = poison
    (results, grads), (expected, expected_grads) = both_ways(problem, tensors)
    assert_close(results, expected, equal_nan=True)
    for grad, due in zip(grads, expected_grads, strict=True):
        assert_close(grad[due.isfinite()], due[due.isfinite()])


def test_ambient_autocast_does_not_reach_the_backward():
    leaves = [torch.randn(1, 12, 2, 8, requires_grad=True) for _ in range(3)]
    loss = natten.na1d(*leaves, 5).square().sum()
    expected = torch.autograd.grad(loss, leaves, retain_graph=True)
    with torch.autocast("cpu"):
        assert_close(torch.autograd.grad(loss, leaves), expected, rtol=0, atol=0)
