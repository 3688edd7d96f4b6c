import gzip
import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import natten


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def counted(profile):
    return {(row.op, row.phase, row.dtype): (row.calls, row.flops) for row in profile.rows if row.flops}


@torch.library.custom_op("meters_profile::product", mutates_args=())
def product(x: torch.Tensor, others: list[torch.Tensor], window: list[int], *, twice: bool) -> torch.Tensor:
    return x @ x


@torch.library.custom_op("meters_profile::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def mixed_step():
    q, x = leaf(1, 6, 9, 2, 8), leaf(2, 4, 7, 5)
    loss = natten.na2d(q, q, q, (3, 5)).sum() + F.conv2d(x, leaf(6, 2, 3, 2), stride=2, groups=2).sum()
    loss = loss + F.conv_transpose2d(x, leaf(4, 3, 2, 2)).sum() + F.linear(x, leaf(3, 5), leaf(3)).sum()
    return loss + F.scaled_dot_product_attention(x, x, x).sum() + (x.double() @ x.double().mT).sum()


def test_it_agrees_with_the_counter(op_profile, count_flops):
    profile, flops = op_profile(mixed_step, backward=True), count_flops(mixed_step, backward=True)
    for op, count in flops.by_op.items():
        assert (profile.flops(op, phase="forward"), profile.flops(op, phase="backward")) == (
            count.forward,
            count.backward,
        )
    assert profile.flops() == flops.total
    assert profile.flops(dtype=torch.float64) == flops.by_op["aten::bmm"]
    assert not profile.uncounted
    assert sum(row.seconds for row in profile.rows) <= profile.seconds
    assert all(row.rate == row.flops / row.seconds for row in profile.rows if row.flops)


def test_causal_attention_is_half(op_profile):
    q = leaf(4, 8, 128, 64)
    profile = op_profile(F.scaled_dot_product_attention, q, q, q, is_causal=True, backward=True, warmup=0)
    assert (profile.flops(phase="forward"), profile.flops(phase="backward")) == (67108864, 167772160)


def test_only_the_outermost_op_counts(op_profile):
    def formula(x, others, window, *, twice, out_shape):
        return x[0] * others[1][0] * window[1] * (1 + twice)

    x = torch.ones(3, 3)
    profile = op_profile(product, x, [x, torch.ones(5)], [2, 7], twice=True, formulas={product: formula})
    assert counted(profile) == {("meters_profile::product", "forward", "float32"): (1, 210)}


def test_autocast_counts_once_in_the_dtype_that_ran(op_profile):
    with torch.autocast("cpu", torch.bfloat16), op_profile() as profile:
        torch.mm(torch.ones(4, 5), torch.ones(5, 6))
    assert counted(profile) == {("aten::mm", "forward", "bfloat16"): (1, 240)}


def test_an_op_without_a_formula_is_named(op_profile):
    profile = op_profile(opaque, torch.ones(3))
    assert "not counted: meters_profile::opaque: it has no FLOP formula" in str(profile)


def test_an_op_that_is_defined_in_the_block_is_named(op_profile):
    with op_profile() as profile:
        schema = "(Tensor x) -> Tensor"
        torch.library.custom_op("meters_profile::late", torch.clone, mutates_args=(), schema=schema)(leaf(3))
    assert list(profile.uncounted) == ["meters_profile::late"]


def test_a_recorded_custom_op_is_counted_or_named(op_profile):
    with torch.profiler.profile(record_shapes=True) as profiler:
        opaque(torch.ones(3))
    profile = op_profile(profiler, formulas={opaque: lambda x, out_shape: 7})
    is_named = "meters_profile::opaque" in profile.uncounted
    assert (profile.flops(), is_named) == ((7, False) if torch.__version__ < "2.14" else (0, True))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.out((q @ k.mT).softmax(-1) @ v)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_hfu_includes_recomputation_and_mfu_does_not(op_profile, count_flops, reentrant, compiled):
    model, x = Attention(), leaf(2, 6, 8)

    def fn(x):
        return model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)

    fn = torch.compile(fn, backend="aot_eager") if compiled else fn
    needed, done = count_flops(model, x, backward=True).total, count_flops(fn, x, backward=True).total
    profile = op_profile(fn, x, backward=True, peak=1e9)
    assert (done > needed) == (reentrant is not None)
    assert profile.mfu == pytest.approx(needed / 1e9 / profile.seconds)
    assert profile.hfu == pytest.approx(done / 1e9 / profile.seconds)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("cached", "again"), [(["addmm"], 2304), (["bmm"], 4608), (["addmm", "bmm"], 0)])
def test_what_a_selective_checkpoint_caches_is_not_recomputed(
    op_profile, count_flops, cached, again, compiled
):
    torch.compiler.reset()
    model, x = Attention(), leaf(2, 6, 8)
    contexts = partial(
        create_selective_checkpoint_contexts, [getattr(torch.ops.aten, op).default for op in cached]
    )

    def fn(x):
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    fn = torch.compile(fn, backend="aot_eager") if compiled else fn
    profile = op_profile(fn, x, backward=True, peak=1e9)
    assert profile.flops(phase="recompute") == again
    assert profile.flops() == count_flops(fn, x, backward=True).total


LOOKALIKES = {  # a gradient of each has the shapes and strides of a forward product
    "experts": (lambda x, up, down: F.silu(x @ up.t()) @ down, [(4, 8), (16, 8), (16, 8)]),
    "tied": (lambda x, weight: F.linear(x, weight).relu() @ weight, [(4, 8), (8, 8)]),
    "attention": (lambda q, k, v: (q @ k.T).softmax(-1) @ v, [(6, 4)] * 3),
    "batched attention": (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [(2, 6, 4)] * 3),
}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LOOKALIKES)
def test_compiled_gradients_that_look_like_forward_products(op_profile, count_flops, name, backend):
    fn, shapes = LOOKALIKES[name]
    args = [torch.randn(shapes[0]), *(leaf(*shape) for shape in shapes[1:])]  # fewer than two gradients each
    needed = count_flops(fn, *args, backward=True).total
    torch.compiler.reset()
    compiled, saving = torch.compile(fn, backend=backend), partial(checkpoint, use_reentrant=False)
    for step in (
        compiled,
        torch.compile(lambda *a: saving(fn, *a), backend=backend),
        partial(saving, compiled),
    ):
        profile = op_profile(step, *args, backward=True)
        assert (profile.flops() - profile.flops(phase="recompute"), profile.uncounted) == (needed, {})
        assert (profile.mfu < profile.hfu) == (step is not compiled)


def test_a_recorded_profile_names_what_may_be_recomputation(op_profile):
    fn, shapes = LOOKALIKES["experts"]
    compiled, args = torch.compile(fn, backend="aot_eager"), [leaf(*shape) for shape in shapes]
    compiled(*args).sum().backward()
    with torch.profiler.profile(record_shapes=True) as profiler:
        compiled(*args).sum().backward()
    profile = op_profile(profiler)
    assert (profile.flops(phase="recompute"), list(profile.uncounted)) == (0, ["(recomputation)"])


def test_a_cached_custom_op_is_not_recomputed(op_profile):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.natten.na1d_forward_op.default])

    def fn(q):
        return natten.na1d(q.sin(), q, q, 3).sin()

    profile = op_profile(
        checkpoint, fn, leaf(1, 8, 2, 8), use_reentrant=False, context_fn=contexts, backward=True
    )
    assert (profile.flops(), profile.flops(phase="recompute")) == (3.5 * 4 * 2 * 8 * 3 * 8, 0)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_create_graph_is_not_recomputation(op_profile, count_flops, checkpointed):
    model, x = Attention(), leaf(2, 6, 8)

    def penalty(wrap):
        output = checkpoint(model, x, use_reentrant=False) if wrap else model(x)
        return torch.autograd.grad(output.square().sum(), x, create_graph=True)[0].square().sum()

    needed, done = (count_flops(penalty, wrap, backward=True).total for wrap in (False, checkpointed))
    with torch.profiler.profile(record_shapes=True) as profiler:
        torch.autograd.grad(penalty(checkpointed), [x, *model.parameters()])
    for profile in (op_profile(penalty, checkpointed, backward=True), op_profile(profiler)):
        assert (profile.flops(), profile.flops(phase="recompute")) == (done, done - needed)


def test_a_functional_gradient_is_not_recomputation(op_profile):
    weight = torch.randn(5, 6)
    profile = op_profile(torch.func.grad(lambda x: (x @ weight).sin().sum()), torch.randn(4, 5))
    assert [profile.flops(phase=phase) for phase in ("forward", "backward", "recompute")] == [240, 240, 0]


def test_a_profile_around_a_count(op_profile, count_flops):
    with op_profile() as profile, count_flops() as flops:
        mixed_step().backward()
    assert (profile.flops(), profile.uncounted) == (flops.total, {})


def test_compiling_inside_a_profile_adds_no_flops(op_profile):
    compiled = torch.compile(lambda a, b: a @ b, backend="aot_eager")
    assert op_profile(compiled, leaf(4, 5), leaf(5, 6), backward=True, warmup=0).flops() == 720


def test_peaks(op_profile):
    x = torch.ones(8, 8)
    assert op_profile(torch.mm, x, x, peak={torch.float32: 5.0}).peak("float32") == 5
    assert op_profile(torch.mm, x, x).peak(torch.float32) > 0
    for name, tflops in [
        ("A100", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA H100 PCIe", 756),
        ("H100 80GB HBM3", 989),
        ("NVIDIA A10G", 70),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA GB200", 2500),
        ("NVIDIA GeForce RTX 5090", 209.5),
    ]:
        assert op_profile(peak=name).peak(torch.bfloat16) == tflops * 1e12
    assert [op_profile(peak="NVIDIA B200").peak(dtype) for dtype in ("float32", "float64")] == [75e12, 37e12]
    for bad in (0, -1.0, float("nan"), {"float32": "fast"}, [1e12], "A1000", "RTX 4090 Laptop GPU"):
        with pytest.raises(ValueError, match="peak"):
            op_profile(peak=bad)
    assert "no MFU, since peak has no figure for float32" in str(
        op_profile(torch.mm, x, x, peak={"float16": 1})
    )


def test_a_profiler_its_events_and_its_trace_read_alike(op_profile, tmp_path):
    with torch.profiler.profile(record_shapes=True) as profiler:
        mixed_step().backward()
    path = tmp_path / "trace.json"
    live = op_profile(profiler)
    profiler.export_chrome_trace(str(path))
    (tmp_path / "trace.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert len(counted(live)) == 10
    events = [profiler.events()] if torch.__version__ >= "2.12" else []
    for source in (*events, path, str(tmp_path / "trace.gz")):
        assert counted(op_profile(source)) == counted(live)
    assert op_profile(path).seconds == pytest.approx(live.seconds, rel=1e-3)
    with pytest.raises(ValueError, match="what hardware"):
        _ = op_profile(path).mfu


def span(category, name, start, duration, identity, **args):
    args = {key.replace("_", " "): value for key, value in args.items()} | {"External id": identity}
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 1,
        "tid": 1,
        "ts": start,
        "dur": duration,
        "args": args,
    }


def test_a_gpu_trace_is_timed_by_its_kernels(op_profile, tmp_path):
    """The trace is made up, in the format that the profiler writes."""
    half = {"Input_type": ["c10::Half"] * 2, "Input_Dims": [[4096, 4096]] * 2, "Concrete_Inputs": ["", ""]}
    events = [
        span("cpu_op", "aten::matmul", 0, 20, 1, **half),
        span("cpu_op", "aten::mm", 1, 18, 2, **half),
        span("cpu_op", "aten::mm", 30, 10, 3, **half | {"Input_type": ["float"] * 2}),
        span("cpu_op", "elsewhere::op", 50, 10, 4, **half),
        span("kernel", "ampere_fp16_s16816gemm", 100, 500, 2, device=1),
        span("kernel", "sm80_xmma_gemm_f32f32_tf32f32", 600, 1000, 3, device=1),
        span("kernel", "elsewhere", 1600, 400, 4, device=1),
    ]
    devices = [{"id": 0, "name": "Tesla T4"}, {"id": 1, "name": "NVIDIA A100-SXM4-80GB"}]
    path = tmp_path / "trace.json"
    path.write_text(json.dumps({"deviceProperties": devices, "traceEvents": events}))
    profile = op_profile(path)
    assert [(row.dtype, row.seconds) for row in profile.rows] == [
        ("tf32", 1e-3),
        ("float16", 5e-4),
        ("float16", 4e-4),
    ]
    assert profile.mfu == pytest.approx(2 * 4096**3 * (1 / 312e12 + 1 / 156e12) / 2e-3)
    assert list(profile.uncounted) == ["elsewhere::op"]
    assert op_profile(path, formulas={"elsewhere::op": lambda a, b, **_: a[0]}).flops("elsewhere::op") == 4096


@pytest.mark.parametrize(
    ("launch", "name"),
    [([span("cuda_runtime", "cudaGraphLaunch", 30, 5, 2)], "cuda::graph_replay"), ([], "my_kernel")],
)
def test_a_gpu_trace_names_kernels_that_no_op_launched(op_profile, tmp_path, launch, name):
    events = [span("cpu_op", "aten::empty", 0, 20, 1), *launch, span("kernel", "my_kernel", 100, 500, 2)]
    (tmp_path / "trace.json").write_text(json.dumps(events))
    assert list(op_profile(tmp_path / "trace.json").uncounted) == [name]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Expecting value"),
        (b'{"traceEvents": [', "Expecting value"),
        (b'{"version": 1}', "no list of traceEvents"),
        (b'{"traceEvents": []}', "no PyTorch ops"),
        (b'{"traceEvents": [{"ph": "X", "cat": "cpu_op"}]}', "malformed"),
        (b"[1]", "malformed"),
        (gzip.compress(b"[]" * 99)[:-9], "ended before"),
    ],
    ids=range(7),
)
def test_a_damaged_trace(op_profile, tmp_path, content, cause):
    (tmp_path / "trace.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"trace.json cannot be read.*{cause}"):
        op_profile(tmp_path / "trace.json")


def test_a_profile_without_shapes_is_refused(op_profile):
    with torch.profiler.profile() as profiler:
        torch.ones(2, 2) @ torch.ones(2, 2)
        with pytest.raises(RuntimeError, match="already running"):
            op_profile(torch.ones, 2)
    with pytest.raises(ValueError, match="record_shapes=True"):
        op_profile(profiler)
