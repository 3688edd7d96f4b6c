"""The modules: every release's constructor, state and treatment of small inputs."""

import copy
import pickle

import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close

from natten import NeighborhoodAttention1D, NeighborhoodAttention2D, NeighborhoodAttention3D
from natten.modules import NeighborhoodAttentionGeneric
from pytest_natten.suite import oracle


def reference(module, x, **window):
    q, k, v = module.qkv(x).unflatten(-1, (3, module.num_heads, -1)).unbind(-3)
    return oracle.attention(q, k, v, **window, scale=module.scale, bias=module.rpb)[0].flatten(-2)


def settings(module):
    """What differs from a plain module with kernel 3."""

    def compact(value):
        return value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value

    found = {
        name: compact(getattr(module, name)) for name in ("kernel_size", "stride", "dilation", "is_causal")
    }
    found |= {"rpb": module.rpb is not None, "qkv_bias": module.qkv.bias is not None, "scale": module.scale}
    found |= {"attn_drop": module.attn_drop.p, "proj_drop": module.proj_drop.p}
    plain = {"kernel_size": 3, "stride": 1, "dilation": 1, "qkv_bias": True, "scale": 0.5}
    return {name: value for name, value in found.items() if value != plain.get(name, 0)}


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_forward_matches_the_oracle(rank):
    window = {
        "kernel_size": 3,
        "stride": 2,
        "dilation": (2, 1, 1)[:rank],
        "is_causal": (True, False, True)[:rank],
    }
    module = NeighborhoodAttentionGeneric(rank, dim=8, num_heads=2, **window, qk_scale=0.3, rel_pos_bias=True)
    x = torch.randn(2, *(7, 4, 5)[:rank], 8)
    assert_close(module(x), module.proj(reference(module, x, **window)))


LAYERS = {"qkv_bias": False, "scale": 0.3, "attn_drop": 0.1, "proj_drop": 0.2}


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        ((), {}, {}),
        ((1,), {}, {}),
        ((None,), {}, {}),
        ((1, False), {}, {}),
        ((), {"qk_scale": 0, "dilation": None}, {}),
        ((2,), {"dilation": 1}, {"stride": 2}),
        ((2,), {"stride": 3}, {"dilation": 2, "stride": 3}),
        ((2,), {"rel_pos_bias": False}, {"dilation": 2}),
        ((2,), {"bias": True}, {"dilation": 2, "rpb": True}),
        ((2,), {"attn_drop": 0.0}, {"dilation": 2}),
        ((2,), {"bias": False, "is_causal": True}, {"dilation": 2, "is_causal": True}),
        ((2,), {"use_experimental_ops": True}, {"dilation": 2}),
        ((), {"bias": True, "rel_pos_bias": True}, {"rpb": True}),
        ((2, 1), {}, {"stride": 2}),
        ((2, False), {}, {"dilation": 2}),
        ((2, True), {"rel_pos_bias": False}, {"dilation": 2, "is_causal": True}),
        ((2, True, False, 0.3, 0.1, 0.2), {}, {"dilation": 2, "rpb": True, **LAYERS}),
        (
            (2, True, True, False, 0.3, 0.1, 0.2, False),
            {},
            {"dilation": 2, "is_causal": True, "rpb": True, **LAYERS},
        ),
        (
            (2, 1, True, False, 0.3, 0.2),
            {},
            {"stride": 2, "is_causal": True, "qkv_bias": False, "scale": 0.3, "proj_drop": 0.2},
        ),
    ],
)
@pytest.mark.parametrize("cls", [NeighborhoodAttention1D, NeighborhoodAttention2D])
def test_evidence_decides_the_constructor(cls, args, kwargs, expected):
    assert settings(cls(8, 2, 3, *args, **kwargs)) == expected


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        (
            (),
            {"kernel_size_d": 5, "dilation": 2, "dilation_d": 1},
            {"kernel_size": (5, 3, 3), "dilation": (1, 2, 2)},
        ),
        ((), {"kernel_size_d": None, "dilation": 2, "dilation_d": None}, {"dilation": 2}),
        ((5, 2, 1, True), {}, {"kernel_size": (5, 3, 3), "dilation": (1, 2, 2), "rpb": True}),
        ((5,), {"dilation_d": 2}, {"kernel_size": (5, 3, 3), "dilation": (2, 1, 1)}),
        ((2,), {"bias": True}, {"dilation": 2, "rpb": True}),
        ((3,), {"dilation": 2}, {"stride": 3, "dilation": 2}),
        ((3,), {"attn_drop": 0.0}, {"dilation": 3}),
        ((2, True), {}, {"dilation": 2, "is_causal": True}),
        (((1, 2, 3), 2), {}, {"stride": (1, 2, 3), "dilation": 2}),
    ],
)
def test_the_3d_constructor(args, kwargs, expected):
    assert settings(NeighborhoodAttention3D(8, 2, 3, *args, **kwargs)) == expected


@pytest.mark.parametrize(
    ("cls", "args", "kwargs", "spellings"),
    [
        (NeighborhoodAttention2D, (2,), {}, ["stride=2", "dilation=2"]),
        (NeighborhoodAttention2D, ((2, 1),), {"is_causal": True}, ["stride=(2, 1)", "dilation=(2, 1)"]),
        (NeighborhoodAttention2D, (1, True), {}, ["is_causal=True", "bias=True"]),
        (NeighborhoodAttention3D, (3, 1), {}, ["stride=3", "kernel_size_d=3"]),
        (NeighborhoodAttention3D, (5,), {"bias": True}, ["dilation=5", "kernel_size_d=5"]),
    ],
)
def test_without_evidence_the_error_spells_each_reading(cls, args, kwargs, spellings):
    with pytest.raises(TypeError, match="NATTEN_API") as error:
        cls(8, 2, 3, *args, **kwargs)
    assert all(spelling in str(error.value) for spelling in spellings)


@pytest.mark.parametrize(
    ("generation", "args", "kwargs", "expected"),
    [
        ("0.14", (2,), {}, {"dilation": 2, "rpb": True}),
        ("0.14", (), {"bias": False}, {}),
        ("0.14", (), {"rel_pos_bias": False}, {}),
        ("0.14", (1, True, False), {}, {"rpb": True, "qkv_bias": False}),
        ("0.17", (2,), {}, {"dilation": 2}),
        ("0.17", (1, True), {}, {"is_causal": True}),
        ("0.17", (2,), {"dilation": 1}, {"stride": 2}),
        ("0.21", (2,), {}, {"stride": 2}),
        ("0.21", (2,), {"attn_drop": 0.0}, {"dilation": 2}),
    ],
)
def test_the_environment_settles_calls_and_defaults(generation, args, kwargs, expected, monkeypatch):
    monkeypatch.setenv("NATTEN_API", generation)
    assert settings(NeighborhoodAttention2D(8, 2, 3, *args, **kwargs)) == expected


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "text"),
    [
        ((), {"dim": 8, "embed_dim": 8, "num_heads": 2, "kernel_size": 3}, TypeError, "dim and embed_dim"),
        ((8, 2, 3), {"bias": True, "rel_pos_bias": False}, TypeError, "contradicts"),
        ((8, 2, 3), {"dim": 8}, TypeError, "multiple values"),
        ((8, 2), {}, TypeError, "kernel_size"),
        ((8, 2, 3, 2), {"stride": 1, "dilation": 1}, TypeError, "no NATTEN release"),
        ((8, 2, 3), {"dilation": "even"}, TypeError, "read a string"),
        ((8, 2, 3), {"kernel_size_d": 3}, TypeError, "kernel_size_d"),
        ((8, 3), {"num_heads": 2}, TypeError, r"0\.14\.4"),
        ((12, 3, 2, True), {}, TypeError, r"0\.14\.4"),
        ((64, 7, 4), {}, ValueError, r"embed_dim=64 and num_heads=7.*0\.14\.4"),
        ((8, 0, 3), {}, ValueError, "num_heads=0"),
        ((8, 2, 3), {"stride": 4}, ValueError, "stride"),
        ((8, 2, (3, 3, 3)), {}, ValueError, "kernel_size"),
    ],
)
def test_bad_constructor_calls(args, kwargs, error, text):
    with pytest.raises(error, match=text):
        NeighborhoodAttention2D(*args, **kwargs)


def test_an_even_kernel_under_0_14_reveals_the_early_order(monkeypatch):
    monkeypatch.setenv("NATTEN_API", "0.14")
    with pytest.raises(TypeError, match=r"0\.14\.4"):
        NeighborhoodAttention2D(12, 3, 2)


def test_attributes_have_their_generations_types():
    new = NeighborhoodAttention2D(embed_dim=8, num_heads=2, kernel_size=3, dilation=2, attn_drop=0.1)
    assert (new.kernel_size, new.dilation, new.stride, new.is_causal) == (
        (3, 3),
        (2, 2),
        (1, 1),
        (False, False),
    )
    assert (new.na_dim, new.embed_dim, new.num_heads, new.head_dim, new.attn_drop_rate) == (2, 8, 2, 4, 0.1)
    old = NeighborhoodAttention2D(dim=8, num_heads=2, kernel_size=3, dilation=2, bias=True)
    assert (old.kernel_size, old.dilation, old.window_size) == (3, 2, 6)
    assert "kernel_size=3" in repr(old)


def test_state():
    module = NeighborhoodAttention2D(64, 16, (7, 5), rel_pos_bias=True)
    assert {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()} == {
        "rpb": (16, 13, 9),
        "qkv.weight": (192, 64),
        "qkv.bias": (192,),
        "proj.weight": (64, 64),
        "proj.bias": (64,),
    }
    assert module.rpb.std().item() == pytest.approx(0.02, rel=0.1)
    bare = NeighborhoodAttention2D(64, 16, 7, qkv_bias=False)
    assert bare.rpb is None and list(bare.state_dict()) == ["qkv.weight", "proj.weight", "proj.bias"]


@pytest.mark.parametrize("strict", [True, False])
def test_a_pretrained_bias_is_never_dropped(strict):
    state = torch.nn.Sequential(NeighborhoodAttention1D(8, 2, 3, bias=True)).state_dict()
    torch.nn.Sequential(NeighborhoodAttention1D(8, 2, 3, rel_pos_bias=True)).load_state_dict(state, strict)
    with pytest.raises(RuntimeError, match=r"0\.rpb is a .*rel_pos_bias=True.*NATTEN_API=0\.14"):
        torch.nn.Sequential(NeighborhoodAttention1D(8, 2, 3)).load_state_dict(state, strict)


@pytest.mark.parametrize(
    ("generation", "kwargs"),
    [
        ("", {"bias": False}),
        ("", {"rel_pos_bias": True}),
        ("0.14", {"rel_pos_bias": False}),
        ("", {"pad_small_inputs": True}),
    ],
)
def test_small_inputs_are_padded_before_qkv(generation, kwargs, monkeypatch):
    monkeypatch.setenv("NATTEN_API", generation)
    module, x = NeighborhoodAttention2D(8, 2, 3, dilation=2, **kwargs), torch.randn(2, 4, 7, 8)
    expected = reference(module, pad(x, (0, 0, 0, 0, 0, 2)), kernel_size=3, dilation=2)
    assert_close(module(x), module.proj(expected[:, :4]))


def test_other_modules_refuse_small_inputs_and_all_a_wrong_rank():
    with pytest.raises(ValueError, match=r"map of size \(4, 7\)"):
        NeighborhoodAttention2D(8, 2, 5, rel_pos_bias=False)(torch.randn(2, 4, 7, 8))
    with pytest.raises(ValueError, match=r"\*space, 8\], got shape \(2, 8, 7, 7\)"):
        NeighborhoodAttention2D(8, 2, 3)(torch.randn(2, 8, 7, 7))
    with pytest.raises(ValueError, match="4 dimensions"):
        NeighborhoodAttention2D(8, 2, 3, bias=True)(torch.randn(2, 7, 8))


@pytest.mark.parametrize("stride", [1, 2])
def test_attention_dropout_acts_on_the_weights_in_training_only(stride, backend):
    window = {"kernel_size": 3, "stride": stride, "dilation": 2, "is_causal": (True, False)}
    module = NeighborhoodAttention2D(8, 2, **window, attn_drop=0.5, rel_pos_bias=True).double()
    x = torch.randn(2, 6, 9, 8, dtype=torch.float64)
    expected = module.proj(reference(module, x, **window))
    assert_close(module.eval()(x), expected)
    assert not torch.allclose(module.train()(x), expected)

    module.attn_drop.register_forward_hook(lambda _, args, dropped: args[0])
    undropped = module(x)
    assert_close(undropped, expected)
    assert_close(
        *(torch.autograd.grad(y.square().sum(), list(module.parameters())) for y in (undropped, expected))
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_compute_the_same(duplicate):
    module, x = NeighborhoodAttention2D(8, 2, 3, dilation=2, bias=True), torch.randn(1, 4, 7, 8)
    twin = duplicate(module)
    assert twin.rpb is not module.rpb and torch.equal(twin(x), module(x))


def test_the_meta_device():
    with torch.device("meta"):
        module = NeighborhoodAttention3D(64, 2, 7, rel_pos_bias=True)
        output = module(torch.empty(4096, 100, 200, 300, 64))
    output.sum().backward()
    assert output.shape == (4096, 100, 200, 300, 64) and module.rpb.grad.is_meta
    module.to_empty(device="cpu").reset_parameters()
    assert module.rpb.std().item() == pytest.approx(0.02, rel=0.1)
