"""What only a real GPU can show: streams, graphs, and sizes that fill it."""

import warnings

import pytest
import torch

import natten
from natten._backends import cuda
from natten._backends.interface import Window
from natten._backends.portable import PortableBackend

from .harness import Harness, assert_close, fused_inputs, identical, problem

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CASE = problem((28, 28), 7, batch=4, heads=2, bias=True)


@pytest.fixture(autouse=True)
def _no_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="natten")
        yield


def step(leaves):
    output = natten.na2d(*leaves[:3], 7, rpb=leaves[3])
    return [output.detach(), *torch.autograd.grad(output, leaves, leaves[0].detach())]


def make_leaves(device="cuda", seed=0):
    return [tensor.requires_grad_() for tensor in CASE.tensors(torch.float16, device, seed)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        problem((56, 56), 7, batch=16, heads=2, bias=True),
        problem((64, 64), 33, 128, heads=4, kv_heads=2),
        problem((8192,), 511, 64, batch=2, heads=4, is_causal=True),
        problem((8, 24, 24), (3, 7, 7), 64, batch=2, heads=4, bias=True),
        problem((8,), 3, batch=70_000),
    ],
    ids=["image", "wide", "text", "video", "batch_past_65535"],
)
def test_large_problems_match_the_portable_back_end_and_repeat_bitwise(case, dtype):
    kernels, inputs = Harness(cuda.load(torch.device("cuda", 0)), "cuda:0"), fused_inputs(case, dtype)
    results = kernels.fused(case, inputs)
    precise = {name: x if x is None else x.double() for name, x in inputs.items()}
    truth = Harness(PortableBackend(), "cuda:0").fused(case, precise)
    assert_close(results, {name: x.cpu() for name, x in truth.items()}, dtype)
    assert all(identical(kernels.fused(case, inputs), results) for _ in range(3))


def test_a_side_stream_and_no_synchronisation():
    leaves, side = make_leaves(), torch.cuda.Stream()
    expected, busy = step(leaves), torch.zeros(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side):
            delay = (busy @ busy @ busy).sum()  # a kernel on any other stream would read its inputs too early
            results = step([(leaf.detach() + delay).requires_grad_() for leaf in leaves])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    side.synchronize()
    assert all(map(torch.equal, results, expected))


def test_a_graph_replays_on_new_inputs():
    leaves, graph, fresh = make_leaves(), torch.cuda.CUDAGraph(), make_leaves(seed=1)
    expected = step(fresh)
    with torch.cuda.graph(graph):
        results = step(leaves)
    for leaf, values in zip(leaves, fresh, strict=True):
        leaf.detach().copy_(values.detach())
    graph.replay()
    assert all(map(torch.equal, results, expected))


def test_first_use_inside_a_capture():
    kernels, graph = Harness(cuda.load(torch.device("cuda", 0)), "cuda:0"), torch.cuda.CUDAGraph()
    inputs = fused_inputs(CASE, torch.float32)
    expected = Harness(PortableBackend(), "cuda:0").fused(CASE, inputs, backward=False)  # and starts cuBLAS
    tensors = [inputs[name].cuda() for name in ("query", "key", "value", "bias")]
    results = {name: torch.empty_like(x) for name, x in expected.items()}
    with pytest.warns(UserWarning, match="graph capture"), torch.cuda.graph(graph):
        kernels.backend.forward(Window(**CASE.window), CASE.dim**-0.5, *tensors, *results.values())
    graph.replay()
    torch.testing.assert_close(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device_than_the_current_one():
    results = step(make_leaves("cuda:1"))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(results, step(make_leaves("cuda:0")), check_device=False, atol=1e-2, rtol=1e-2)
