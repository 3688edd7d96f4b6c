import contextlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, flop_registry, register_flop_formula

import natten
from pytest_natten._meters.flops import UncountedOpsWarning

pytestmark = pytest.mark.filterwarnings("error::pytest_natten.UncountedOpsWarning")
GRAD_MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
ATTENTION = 134217728


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def mlp():
    return nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Sequential(nn.Linear(6, 3)))


def torchs_count(fn, *args):
    with FlopCounterMode(display=False) as counter:
        output = fn(*args)
        forward = counter.get_total_flops()
        output.sum().backward()
    return forward, counter.get_total_flops() - forward


@torch.library.custom_op("meters_flops::mystery", mutates_args=())
def mystery(x: torch.Tensor, repeats: int = 2) -> torch.Tensor:
    return x @ x


@torch.library.custom_op("meters_flops::square_into", mutates_args=["target"])
def square_into(x: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(x @ x)


@pytest.mark.parametrize(
    ("fn", "shapes", "forward"),
    [
        (torch.mm, [(4, 5), (5, 6)], 240),
        (torch.mv, [(4, 5), (5,)], 40),
        (torch.addmv, [(4,), (4, 5), (5,)], 40),
        (torch.addmm, [(6,), (4, 5), (5, 6)], 240),
        (torch.bmm, [(3, 4, 5), (3, 5, 6)], 720),
        (torch.baddbmm, [(3, 4, 6), (3, 4, 5), (3, 5, 6)], 720),
        (torch.addbmm, [(4, 6), (3, 4, 5), (3, 5, 6)], 720),
        (torch.matmul, [(2, 3, 4, 5), (5, 6)], 1440),
        (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(3, 4, 5), (3, 6, 5)], 720),
    ],
)
def test_products_and_their_two_gradients(count_flops, fn, shapes, forward):
    args = [leaf(*shape) for shape in shapes]
    flops = count_flops(fn, *args, backward=True)
    assert (flops.forward, flops.backward, flops.total) == (forward, 2 * forward, 3 * forward)
    assert flops.macs.forward == forward // 2
    assert all(arg.grad is None for arg in args)


def test_only_wanted_gradients_count(count_flops):
    assert count_flops(torch.mm, torch.randn(4, 5), leaf(5, 6), backward=True).backward == 240
    assert count_flops(F.conv1d, torch.randn(1, 2, 9), leaf(3, 2, 4), backward=True).backward == 288


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(count_flops, rank, transposed, groups):
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")(4, 6, (3, 2, 1)[:rank], 2, groups=groups)
    x = leaf(2, 4, *(7, 6, 5)[:rank])
    flops = count_flops(layer, x, backward=True)
    forward, backward = torchs_count(layer, x)
    assert (flops.forward, flops.backward) == (forward, 2 * forward)
    assert backward == forward * (1 + groups), "torch overcounts the weight's gradient, as the docs say"


def test_a_grouped_convolution_costs_what_its_groups_do(count_flops):
    x, weight = leaf(1, 4, 5, 5), leaf(4, 1, 3, 3)
    whole = count_flops(F.conv2d, x, weight, groups=4, backward=True)
    apart = count_flops(lambda: [F.conv2d(x[:, [i]], weight[[i]]) for i in range(4)], backward=True)
    assert (whole.forward, whole.backward) == (apart.forward, apart.backward) == (648, 1296)


@pytest.mark.parametrize(("backend", "factor"), [(SDPBackend.FLASH_ATTENTION, 2.5), (SDPBackend.MATH, 2)])
def test_attention(count_flops, backend, factor):
    q, k, v = (leaf(4, 8, 128, 64) for _ in range(3))
    with sdpa_kernel(backend):
        flops = count_flops(F.scaled_dot_product_attention, q, k, v, backward=True)
    assert (flops.forward, flops.backward) == (ATTENTION, factor * ATTENTION)


def test_attention_with_shared_heads_and_other_lengths(count_flops):
    q, kv = leaf(2, 6, 5, 8), leaf(2, 2, 11, 8)
    assert (
        count_flops(F.scaled_dot_product_attention, q, kv, kv, enable_gqa=True).total
        == 4 * 2 * 6 * 5 * 11 * 8
    )


@pytest.mark.parametrize("mode", GRAD_MODES)
def test_grad_modes_agree(count_flops, mode):
    model, q, x = mlp(), leaf(2, 9, 12, 3, 8), leaf(4, 5)
    with mode():
        assert count_flops(model, x).by_module == {
            "Sequential": 384,
            "Sequential.0": 240,
            "Sequential.2": 144,
            "Sequential.2.0": 144,
        }
        assert count_flops(model, model[0].weight[:4]).total == 384
        flops = count_flops(natten.na2d, q, q, q, kernel_size=(3, 5))
    assert flops.by_op[torch.ops.natten.na2d_forward_op] == 2 * 2 * 3 * 108 * 15 * 16


@pytest.mark.parametrize("mode", GRAD_MODES)
def test_fused_inference_paths_count_as_the_plain_ones(count_flops, mode):
    layer, x = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval(), torch.randn(3, 7, 16)
    attention = 8 * 21 * 16 * 16 + 4 * 21 * 7 * 16
    with mode():
        assert count_flops(layer.self_attn, x, x, x).total == attention
        assert count_flops(layer, x).total == attention + 4 * 21 * 16 * 24
        assert count_flops(nn.LSTM(16, 10), x).total == 2 * 21 * 40 * 26


@pytest.mark.parametrize("tensors", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_model_too_large_for_memory(count_flops, tensors):
    with tensors():
        model = nn.Sequential(nn.Linear(2**20, 2**20), nn.GELU(), nn.LayerNorm(2**20))
        flops = count_flops(model, leaf(8, 2**20), backward=True)
    assert (flops.forward, flops.backward) == (2**44, 2**45)


def test_table(count_flops):
    flops = count_flops(mlp(), leaf(4, 5), backward=True)
    flops.assert_expected("""
        FLOPs        forward  backward  total
        aten::addmm      384         0    384
        aten::mm           0       768    768
        total            384       768  1,152

        Sequential       384       768  1,152
          0              240       480    720
          2              144       288    432
            0            144       288    432
    """)
    assert flops.table("macs", depth=0).splitlines()[-1].split() == ["total", "192", "384", "576"]
    assert pickle.loads(pickle.dumps(flops.total)).backward == 768
    with pytest.raises(AssertionError, match=r"(?s)\+total +384.*--natten-accept"):
        flops.assert_expected("total 1")


def test_a_block_with_autograd_grad_on_a_leaf(count_flops):
    model, x = mlp(), leaf(4, 5)
    with count_flops(model) as flops:
        torch.autograd.grad(model[0](x).sum(), x)
    assert flops.by_module["Sequential.0"].backward == 240


def test_two_models_of_one_class_stay_apart(count_flops):
    first, second = nn.Linear(5, 6), nn.Linear(6, 3)
    with count_flops() as flops:
        second(first(leaf(4, 5))).sum().backward()
    assert flops.by_module == {"Linear": 720, "Linear#2": 432}


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_backward_work_of_its_module(count_flops, reentrant):
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh())
    flops = count_flops(checkpoint, model, leaf(4, 5), use_reentrant=reentrant, backward=True)
    assert (flops.forward, flops.backward, flops.by_module["Sequential.0"].backward) == (240, 720, 720)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_outputs_inside_a_dataclass(count_flops):
    @dataclass
    class Output:
        parts: dict

    assert (
        count_flops(lambda a, b: Output({"y": a @ b}), leaf(4, 5), leaf(5, 6), backward=True).backward == 480
    )


def test_counting_leaves_a_compiled_function_compiled(count_flops):
    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh())
    compiled = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), backend=backend, fullgraph=True
    )
    # In torch 2.9, every dispatch mode fails the guards of compiled code.
    for compiles in (1, 2 if torch.__version__ < "2.10" else 1):
        flops = count_flops(compiled, leaf(4, 5), backward=True)
        assert (flops.forward, flops.backward, backend.frame_count) == (240, 720, compiles)
    assert compiled(leaf(4, 5)).grad_fn.name() == "CompiledFunctionBackward"


def test_the_compiled_graph_is_what_counts(count_flops):
    def wasteful(a, b):
        a @ b
        return a @ b

    args = leaf(4, 5), leaf(5, 6)
    assert count_flops(wasteful, *args).total == 480
    assert count_flops(torch.compile(wasteful, backend="aot_eager"), *args).total == 240


@pytest.mark.parametrize("mode", GRAD_MODES)
def test_a_count_and_a_compile_check_nest_either_way(count_flops, assert_fullgraph, mode):
    model, x = mlp(), torch.randn(4, 5)
    with mode():
        with count_flops() as outer:
            assert_fullgraph(model, x)
        with assert_fullgraph():
            inner = count_flops(torch.compile(model, backend="aot_eager"), x)
        with count_flops(), pytest.raises(AssertionError, match="item"):
            assert_fullgraph(lambda x: x * x.sum().item(), x)
    assert outer.total == inner.total == inner.by_module["Sequential"] == 384


def test_a_mutating_op_in_a_compiled_graph(count_flops):
    def fn(x):
        target = torch.empty_like(x)
        square_into(x, target)
        return target

    # For this test alone: on torch 2.14, every recorded profile names a custom_op that has a formula.
    with mock.patch.dict(flop_registry):
        register_flop_formula(torch.ops.meters_flops.square_into)(lambda x, target, out_shape: 2 * x[0] ** 3)
        assert count_flops(torch.compile(fn, backend="aot_eager"), torch.randn(3, 3)).by_op[square_into] == 54


@pytest.mark.parametrize("taken", [1, 2])
def test_cond_counts_the_branch_taken(count_flops, taken):
    def fn(x):
        return torch.cond(torch.tensor(taken == 1), lambda x: x @ x, lambda x: x @ x @ x, (x,))

    assert count_flops(fn, torch.randn(4, 4)).total == 128 * taken


def test_products_inside_inductors_kernels(count_flops, op_profile):
    compiled = torch.compile(lambda a, b, v: ((a.sin() @ b) @ v, F.linear(a[:1], b.T, v), (a * a).sum(1)))
    args = torch.randn(4, 5), torch.randn(5, 6), torch.randn(6)
    compiled(*args)
    assert count_flops(compiled, *args).by_op == {"aten::mm": 240, "aten::mv": 48, "aten::addmm": 60}
    profile = op_profile(compiled, *args)
    assert (profile.flops(), profile.uncounted) == (348, {})


def small_products(a, b, v):
    rows = a[:, None, :]
    return (
        a @ b @ v,
        v @ v.cos(),
        a[:1] @ b[:, :1],
        a[:, :1] @ b[:1],
        rows @ rows.mT.sin(),
        rows.mT @ rows.cos(),
        F.layer_norm(a, [5]) * torch.outer(a[:, 0], b[:, 0]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_agrees_with_eager_on_products_of_size_one(count_flops, op_profile, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(small_products, dynamic=dynamic)
    for rows in (4, 9)[: 1 + dynamic]:
        args = leaf(rows, 5), leaf(5, 6), leaf(6)
        assert count_flops(compiled, *args).total == count_flops(small_products, *args).total
        assert op_profile(compiled, *args).flops() == count_flops(small_products, *args).total


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"max_autotune": True, "max_autotune_gemm_backends": "CPP", "freezing": True},
        {"freezing": True},
        {"cpp_wrapper": True},
    ],
    ids=["template", "frozen", "cpp_wrapper"],
)
def test_inductor_with_few_calls_through_the_dispatcher(count_flops, op_profile, options):
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)).eval(), torch.randn(16, 32)
    with torch.no_grad(), torch._inductor.config.patch(options):
        compiled = torch.compile(model)
        compiled(x)
        assert count_flops(compiled, x).total == op_profile(compiled, x).flops() == 4 * 16 * 32 * 64


@pytest.mark.slow
def test_inductor_agrees_with_eager_on_a_transformer_layer(count_flops):
    layer, x = nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True), leaf(3, 7, 16)
    assert (
        count_flops(torch.compile(layer), x, backward=True).total
        == count_flops(layer, x, backward=True).total
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, torch.fx.symbolic_trace])
def test_converted_modules(count_flops, convert):
    assert count_flops(convert(mlp()), leaf(4, 5), backward=True).total == 3 * 384


def test_a_zero_is_never_silent(count_flops):
    x = torch.eye(3)
    with pytest.warns(UncountedOpsWarning, match="meters_flops::mystery") as caught:
        flops = count_flops(lambda: torch.linalg.inv(mystery(x).relu()))
    assert caught[0].filename == __file__
    assert flops.total == 0
    assert flops.uncounted == {"meters_flops::mystery": 1, "aten::linalg_inv_ex": 1}
    assert "not counted: aten::linalg_inv_ex, meters_flops::mystery" in str(flops)
    with pytest.raises(AssertionError, match="mystery"):
        count_flops(mystery, x, on_uncounted="raise")
    assert count_flops(torch.mm, x.to_sparse(), x, on_uncounted="ignore").uncounted == {"aten::mm": 1}


@pytest.mark.parametrize(
    ("fn", "summed"),
    [(lambda a, b: (a[:, :, None] * b).sum(1), 240), (lambda a, _: torch.linalg.vecdot(a, a), 40)],
)
def test_multiply_then_sum_is_named(count_flops, op_profile, fn, summed):
    with pytest.warns(UncountedOpsWarning, match="with matmul or einsum"):
        flops = count_flops(fn, leaf(4, 5), leaf(5, 6))
    assert (flops.total, flops.summed_products, flops.uncounted) == (0, summed, {"(multiply-then-sum)": 1})
    assert f"multiply-then-sum: {summed}" in str(flops)
    assert op_profile(fn, leaf(4, 5), leaf(5, 6)).uncounted["(multiply-then-sum)"].startswith(f"{summed} ")


def test_norms_and_losses_are_no_products(count_flops, op_profile):
    def step(x, weight):
        x = x * (x * x).mean(-1, keepdim=True).rsqrt() * weight[0]
        x = x / (x * x).sum(-1, keepdim=True).sqrt()
        return (x @ weight * x).sum()

    for meter in (count_flops, op_profile):
        assert not meter(step, leaf(4, 32), leaf(32, 32), backward=True).uncounted


@pytest.mark.skipif(torch.__version__ < "2.13", reason="other threads are followed from torch 2.13")
def test_a_product_in_another_thread_is_named(count_flops, op_profile, activation_memory):
    def started(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    x = leaf(4, 4)
    with ThreadPoolExecutor(1) as pool:
        for run in (started, lambda work: pool.submit(work).result()):
            for meter in (partial(count_flops, on_uncounted="ignore"), op_profile, activation_memory):
                assert list(meter(run, lambda: x @ x is None).uncounted) == ["aten::mm (in another thread)"]
                assert not meter(lambda r: (r(x.sin), x + 1), run).uncounted


def test_both_meters_count_the_gradient_of_a_vector_product(count_flops, op_profile):
    for fn in (torch.mv, lambda a, b: torch.addmv(a[:, 0], a, b)):
        assert count_flops(fn, leaf(4, 5), leaf(5), backward=True).backward == 80
        assert op_profile(fn, leaf(4, 5), leaf(5), backward=True).flops(phase="backward") == 80


def test_an_ordinary_training_step_raises_no_alarm(count_flops):
    layers = [nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)]
    layers += [nn.SiLU(), nn.Mish(), nn.PReLU(), nn.Hardswish(), nn.LeakyReLU(inplace=True), nn.Softplus()]
    layers += [
        nn.Dropout(),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.PixelShuffle(2),
    ]
    layers += [nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.RMSNorm(16), nn.GLU(), nn.Linear(8, 5)]
    model = nn.Sequential(*layers)
    optimiser = torch.optim.AdamW(model.parameters(), foreach=True)
    with count_flops() as flops:
        loss = F.cross_entropy(model(torch.randn(2, 3, 8, 8)), torch.randint(5, (2,)), label_smoothing=0.1)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        loss.item()
    assert not flops.uncounted


@pytest.mark.parametrize(
    "key",
    [
        mystery,
        torch.ops.meters_flops.mystery,
        torch.ops.meters_flops.mystery.default,
        "meters_flops::mystery",
    ],
    ids=["custom_op", "packet", "overload", "name"],
)
def test_custom_formulas(count_flops, key):
    formulas = {
        key: lambda x, repeats=2, out_shape=None: repeats * x[0] * out_shape[1],
        "aten::mm": lambda *_, **__: 1,
    }
    x = torch.ones(3, 3)
    assert count_flops(lambda: mystery(x, 5) @ x, formulas=formulas).by_op == {
        "aten::mm": 1,
        "meters_flops::mystery": 45,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formulas": {"nosuch::op": max}}, "no such op"),
        ({"formulas": {torch.ops.aten.linear: max}}, "made of other ops"),
        ({"formulas": {torch.mm: max}}, "expected an op"),
        ({"formulas": {"aten::mm": 5}}, "must be a function"),
        ({"formulas": {"aten::mm": lambda a: 0}}, "formula of aten::mm failed with TypeError"),
        ({"formulas": {"aten::mm": lambda *_, **__: None}}, "must return a number"),
        ({"formulas": {"aten::mm": lambda *_, **__: -1}}, "returned -1"),
        ({"on_uncounted": "loud"}, "on_uncounted must be"),
        ({"backward": True}, "no output requires grad"),
    ],
)
def test_misuse(count_flops, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        count_flops(torch.mm, torch.ones(2, 2), torch.ones(2, 2), **options)


def test_a_count_that_never_ran_is_not_zero(count_flops):
    with pytest.raises(RuntimeError, match="nothing was counted"):
        _ = count_flops(mlp()).total
    with pytest.raises(TypeError, match="not a Tensor"):
        count_flops(torch.ones(2))


def test_an_error_in_the_block_ends_the_count(count_flops):
    with contextlib.suppress(ZeroDivisionError), count_flops() as flops:
        _ = 1 / 0
    torch.ones(2, 2) @ torch.ones(2, 2)
    assert flops.total == 0
