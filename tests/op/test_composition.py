"""vmap, `torch.func`, autocast and checkpointing."""

import itertools

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import natten
from natten import functional

pytestmark = pytest.mark.filterwarnings("error:.*batching rule")


def fused(q, k, v, rpb):
    output, logsumexp = natten.na2d(
        q, k[..., :2, :], v[..., :2, :3], (3, 2), (2, 1), rpb=rpb, return_lse=True
    )
    return output * logsumexp[..., None]


def unfused(q, k, v, rpb):
    q, k, v = (tensor.movedim(3, 1) for tensor in (q, k, v))
    attn = functional.na2d_qk(q, k, (3, 2), additional_keys=k[:, :, 0], rpb=rpb)
    return functional.na2d_av(attn.softmax(-1), v, (3, 2), additional_values=v[:, :, 0])


SHAPES = [(2, 4, 3, 4, 5)] * 3 + [(4, 5, 3)]
both_paths = pytest.mark.parametrize("attend", [fused, unfused])


def arguments(in_dims=(None,) * 4, examples=3):
    shapes = [s if d is None else (*s[:d], examples, *s[d:]) for s, d in zip(SHAPES, in_dims, strict=True)]
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def example(tensors, in_dims, index):
    return [t if dim is None else t.select(dim, index) for t, dim in zip(tensors, in_dims, strict=True)]


def autograd_gradients(attend, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(attend(*leaves).sin().sum(), leaves)


@both_paths
def test_vmap_over_any_inputs(attend):
    for in_dims in list(itertools.product((None, 0), (None, 5), (None, 2), (None, 1)))[1:]:
        tensors = arguments(in_dims)
        expected = torch.stack([attend(*example(tensors, in_dims, index)) for index in range(3)])
        assert_close(torch.vmap(attend, in_dims)(*tensors), expected)


@both_paths
def test_nested_vmap_and_no_examples(attend):
    q, k, v, rpb = arguments((0, None, None, 0))
    table = torch.vmap(lambda b: torch.vmap(lambda x: attend(x, k, v, b))(q))(rpb)
    assert_close(table[2, 1], attend(q[1], k, v, rpb[2]))
    assert torch.vmap(attend, (0, None, None, 0))(q[:0], k, v, rpb[:0]).shape == (0, *table.shape[2:])


@both_paths
@pytest.mark.parametrize("argnums", [(0, 1, 2, 3), (1,)], ids=["all", "key"])
@pytest.mark.parametrize("in_dims", [(0, 0, 0, None), (None, 1, None, 2)], ids=["per-sample", "ensemble"])
def test_vmap_of_func_grad(attend, in_dims, argnums):
    tensors = arguments(in_dims)
    gradient = torch.func.grad(lambda *args: attend(*args).sin().sum(), argnums)
    batched = torch.vmap(gradient, in_dims)(*tensors)
    for index in range(3):
        one = example(tensors, in_dims, index)
        expected = [autograd_gradients(attend, one)[place] for place in argnums]
        assert_close(list(gradient(*one)), expected)
        assert_close([grad[index] for grad in batched], expected)


@both_paths
def test_autograd_through_vmap(attend):
    in_dims = (0, None, 0, None)
    tensors = arguments(in_dims)

    def looped(*args):
        return torch.stack([attend(*example(args, in_dims, index)) for index in range(3)])

    assert_close(
        autograd_gradients(torch.vmap(attend, in_dims), tensors), autograd_gradients(looped, tensors)
    )


def test_per_sample_gradients_compile(compile_fullgraph):
    in_dims = (0, 0, 0, None)
    tensors = arguments(in_dims)
    per_sample = torch.vmap(torch.func.grad(lambda *args: fused(*args).sin().sum(), (0, 3)), in_dims)
    assert_close(compile_fullgraph(per_sample)(*tensors), per_sample(*tensors))


@both_paths
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(attend, reentrant):
    leaves = [tensor.requires_grad_() for tensor in arguments()]
    checkpoint(attend, *leaves, use_reentrant=reentrant).sin().sum().backward()
    assert_close(tuple(leaf.grad for leaf in leaves), autograd_gradients(attend, leaves))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_mixed_inputs_but_not_float64(dtype, backend):
    q, k, v = torch.randn(3, 1, 8, 2, 4)
    extra = {"additional_keys": k[:, :2], "additional_values": v[:, :2]}
    low_extra = {name: tensor.to(dtype) for name, tensor in extra.items()}

    def results(q, k, v, extra):
        return (
            *natten.na1d(q, k, v, 3, return_lse=True),
            *natten.na1d(q, k, v, 3, **extra, return_lse=True),
            *natten.attention(q[:, :3], k, v, return_lse=True),
            functional.na1d_av(functional.na1d_qk(q, k, 2), v, 2),
        )

    expected = results(q.to(dtype), k.to(dtype), v.to(dtype), low_extra)
    with torch.autocast("cpu", dtype):
        assert_close(results(q, k, v.to(dtype), extra), expected, rtol=0, atol=0)
        assert natten.na1d(q.double(), k.double(), v.double(), 3).dtype == torch.float64


@pytest.mark.parametrize("attn_drop", [0.0, 1e-9], ids=["fused", "unfused"])
def test_grad_scaler_unscales_and_skips_an_overflow(attn_drop):
    module = natten.NeighborhoodAttention2D(16, 2, 3, rel_pos_bias=True, attn_drop=attn_drop)
    optimizer, x = torch.optim.SGD(module.parameters(), lr=1.0), torch.randn(2, 5, 6, 16)
    (expected,) = torch.autograd.grad(module(x).square().mean(), module.rpb)

    def step(scale):
        scaler, before = torch.amp.GradScaler("cpu", init_scale=scale), module.rpb.detach().clone()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = module(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return before - module.rpb.detach(), scaler.get_scale()

    assert_close(step(2.0**40), (torch.zeros_like(expected), 2.0**39))
    assert_close(step(2.0**12), (expected, 2.0**12), rtol=0.02, atol=0.01 * expected.abs().max().item())
