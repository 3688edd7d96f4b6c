"""The ways in which published projects call natten, each checked against the dense oracle."""

import importlib
import importlib.metadata
import re

import pytest
import torch
from torch.testing import assert_close

import natten
from pytest_natten.suite import oracle


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch):
    monkeypatch.delenv("NATTEN_API", raising=False)
    monkeypatch.setattr(natten.context, "_switches", natten.context._Switches())
    torch.manual_seed(0)


def heads_first(tensor):
    return tensor.movedim(-2, 1)


def assert_same_with_gradients(result, expected, leaves):
    assert_close(result, expected)
    assert_close(
        *(torch.autograd.grad(y.sin().sum(), leaves) for y in (result, expected)), rtol=1e-4, atol=1e-4
    )


def attend_with_module(module, x, kernel_size, dilation):
    q, k, v = module.qkv(x).unflatten(-1, (3, module.num_heads, -1)).unbind(-3)
    return oracle.attention(q, k, v, kernel_size, dilation=dilation, bias=module.rpb)[0].flatten(-2)


@pytest.mark.parametrize("space", [(12,), (6, 7)], ids=["1d", "2d"])
def test_transformers_dinat_and_allin1(space):
    """The positional functions of 0.14.6 on permuted views, with a query that the caller has scaled."""
    assert importlib.metadata.version("natten")
    qkrpb, av = (getattr(natten.functional, f"natten{len(space)}d{part}") for part in ("qkrpb", "av"))
    qkv = torch.randn(3, 2, *space, 2, 4, requires_grad=True)
    rpb = torch.randn(2, *(5,) * len(space), requires_grad=True)
    q, k, v = map(heads_first, qkv)
    result = av(qkrpb(q / 2, k, rpb, 3, 2).softmax(-1), v, 3, 2)
    assert_same_with_gradients(
        result, heads_first(oracle.attention(*qkv, 3, dilation=2, bias=rpb)[0]), (qkv, rpb)
    )


@pytest.mark.parametrize("fused", [True, False])
def test_k_diffusion(fused):
    """`natten.functional` after a plain import, and a capability query inside a compiled forward pass."""

    def forward(qkv):
        q, k, v = qkv.unbind(3)
        if natten.has_fused_na() and fused:
            return natten.functional.na2d(q, k, v, 5, scale=1.0)
        attn = natten.functional.na2d_qk(heads_first(q), heads_first(k), 5)
        return natten.functional.na2d_av(attn.softmax(-1), heads_first(v), 5).movedim(1, -2)

    qkv = torch.randn(2, 6, 7, 3, 2, 4, requires_grad=True)
    torch.compiler.reset()
    result = torch.compile(forward, backend="eager", fullgraph=True)(qkv)
    assert_same_with_gradients(result, oracle.attention(*qkv.unbind(3), 5, scale=1.0)[0], qkv)


NAT_KEYWORDS = {
    "kernel_size": 3,
    "num_heads": 2,
    "qkv_bias": True,
    "qk_scale": None,
    "attn_drop": 0.0,
    "proj_drop": 0.0,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dilation", [None, 2])
def test_nat_and_dinat(dilation):
    """A bias keyword chosen by `hasattr`, and MACs through fvcore."""
    from fvcore.nn import FlopCountAnalysis

    from natten.flops import add_natten_handle

    bias = {"rel_pos_bias": True} if hasattr(natten, "context") else {"bias": True}
    module, x = (
        natten.NeighborhoodAttention2D(8, dilation=dilation, **NAT_KEYWORDS, **bias),
        torch.randn(1, 6, 7, 8),
    )
    assert module.rpb.shape == (2, 5, 5)
    assert_close(module(x), module.proj(attend_with_module(module, x, 3, dilation or 1)))
    counter = add_natten_handle(FlopCountAnalysis(torch.nn.Sequential(module), x))
    assert counter.by_module()["0"] == 42 * (4 * 8 * 8 + 2 * 9 * 8)
    assert not counter.unsupported_ops()


def test_oneformer(monkeypatch):
    """No bias keyword: the defaults of 0.14, a bias and padding, need NATTEN_API, and the error says so."""
    checkpoint = natten.NeighborhoodAttention2D(8, **NAT_KEYWORDS, bias=True).state_dict()
    with pytest.raises(RuntimeError, match=r"NATTEN_API=0\.14"):
        natten.NeighborhoodAttention2D(8, dilation=2, **NAT_KEYWORDS).load_state_dict(
            checkpoint, strict=False
        )

    monkeypatch.setenv("NATTEN_API", "0.14")
    module, x = natten.NeighborhoodAttention2D(8, dilation=2, **NAT_KEYWORDS), torch.randn(1, 4, 5, 8)
    module.load_state_dict(checkpoint)
    padded = torch.nn.functional.pad(x, (0, 0, 0, 1, 0, 2))
    assert_close(module(x), module.proj(attend_with_module(module, padded, 3, 2)[:, :4, :5]))


def test_copies_of_the_early_nat_module_and_agileformer():
    """The autograd classes of 0.14, and the names of 0.15."""
    from natten.functional import NATTEN2DAVFunction, NATTEN2DQKRPBFunction, na2d_av, na2d_qk_with_bias

    qkv, rpb = torch.randn(3, 1, 6, 7, 2, 4, requires_grad=True), torch.randn(2, 5, 5, requires_grad=True)
    for qk, av in ((NATTEN2DQKRPBFunction.apply, NATTEN2DAVFunction.apply), (na2d_qk_with_bias, na2d_av)):
        q, k, v = map(heads_first, qkv)
        expected = heads_first(oracle.attention(*qkv, 3, dilation=2, scale=1.0, bias=rpb)[0])
        assert_same_with_gradients(av(qk(q, k, rpb, 3, 2).softmax(-1), v, 3, 2), expected, (qkv, rpb))


def test_naf():
    """Tuples by keyword and a value dim of its own, unfused or fused."""
    from natten.functional import na2d_av, na2d_qk

    assert natten.HAS_LIBNATTEN
    (q, k), v = torch.randn(2, 1, 18, 27, 2, 4), torch.randn(1, 18, 27, 2, 12)
    window = {"kernel_size": (9, 9), "dilation": (2, 3)}
    expected = oracle.attention(q, k, v, **window)[0]
    attn = na2d_qk(heads_first(q), heads_first(k), **window)
    assert_close(na2d_av((attn / 2).softmax(-1), heads_first(v), **window), heads_first(expected))
    assert_close(natten.na2d(q, k, v, **window, stride=1, backend="cutlass-fna"), expected)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_physicsnemo(rank):
    """A lazy import, and `dilation` by keyword."""
    attend = getattr(importlib.import_module("natten").functional, f"na{rank}d")
    qkv = torch.randn(3, 1, *(6,) * rank, 2, 4)
    assert_close(attend(*qkv, 3, dilation=2, is_causal=True), oracle.attention(*qkv, 3, 1, 2, True)[0])


def test_cosmos_predict2():
    """Switches at import, then the generic function with every hint, and `.view` on the result."""
    natten.use_kv_parallelism_in_fused_na(True)
    natten.set_memory_usage_preference("unrestricted")
    q, k, v = torch.randn(3, 1, 2, 4, 6, 8, 8, dtype=torch.bfloat16).movedim(2, -2)
    window = {"kernel_size": (4, 4, 6), "stride": (1, 2, 4), "dilation": (1, 1, 1), "is_causal": (False,) * 3}
    result = natten.functional.neighborhood_attention_generic(
        query=q,
        key=k,
        value=v,
        **window,
        backend="hopper-fna",
        q_tile_shape=(4, 4, 8),
        kv_tile_shape=(4, 4, 8),
        backward_q_tile_shape=(4, 4, 4),
        backward_kv_tile_shape=(4, 4, 8),
        backward_use_pt_reduction=False,
        run_persistent_kernel=True,
    )
    assert_close(
        result.view(1, -1, 16),
        oracle.attention(q, k, v, **window)[0].reshape(1, -1, 16),
        rtol=0.02,
        atol=0.01,
    )


def test_later_cosmos():
    """A version of three integers, and dense attention from `natten.functional`."""
    version = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)(?:\.dev\d+)?", natten.__version__)
    assert tuple(map(int, version.groups())) >= (0, 21, 6)
    qkv = torch.randn(3, 1, 6, 2, 4)
    result = natten.functional.attention(*qkv, is_causal=True, return_lse=True)
    assert_close(result, oracle.attention(*qkv, 6, is_causal=True))


@pytest.mark.parametrize("backend", [None, "cutlass-fna"])
def test_ltx_2(backend):
    """Top-level `na3d`, and an exact version."""
    assert natten.__version__ == "0.21.7"
    natten.use_kv_parallelism_in_fused_na(False)
    qkv = torch.randn(3, 1, 3, 5, 6, 2, 4)
    result = natten.na3d(*qkv, kernel_size=(3, 5, 5), scale=1.0, backend=backend)
    assert_close(result, oracle.attention(*qkv, (3, 5, 5), scale=1.0)[0])


def test_small_projects(monkeypatch):
    """Type aliases, the switches of 0.17, and modules built from three or four positional arguments."""
    from natten.types import CausalArg1DTypeOrDed, Dimension1DTypeOrDed

    assert Dimension1DTypeOrDed == int | tuple[int] and CausalArg1DTypeOrDed == bool | tuple[bool]
    natten.use_fused_na()
    natten.use_autotuner(True, True)
    assert natten.is_fna_enabled()
    x = torch.randn(1, 9, 8)
    for module in (natten.NeighborhoodAttention1D(8, 2, 3), natten.NeighborhoodAttention1D(8, 2, 3, 1)):
        assert_close(module(x), module.proj(attend_with_module(module, x, 3, 1)))
    with pytest.raises(TypeError, match="dilation=2"):
        natten.NeighborhoodAttention1D(8, 2, 3, 2)
    monkeypatch.setenv("NATTEN_API", "0.17")
    module = natten.NeighborhoodAttention1D(8, 2, 3, 2)
    assert_close(module(x), module.proj(attend_with_module(module, x, 3, 2)))
