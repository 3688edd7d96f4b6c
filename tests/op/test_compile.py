"""`torch.compile` with no graph break."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import natten
from natten import functional


class ProjectAndAttend(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(320, 3 * 320)

    def forward(self, x):
        q, k, v = self.qkv(x).view(*x.shape[:3], 3, 5, 64).unbind(3)
        return natten.na2d(q, k, v, 7)


def test_packed_projection_on_inductor_in_inference_mode(compile_fullgraph):
    module, x = ProjectAndAttend(), torch.randn(2, 32, 32, 320)
    with torch.inference_mode():
        assert_close(compile_fullgraph(module, backend="inductor")(x), module(x))


def test_a_whole_map_window_with_dynamic_shapes(compile_fullgraph):
    x = torch.randn(1, 8, 8, 1, 64, dtype=torch.bfloat16)
    assert_close(compile_fullgraph(natten.na2d, dynamic=True)(x, x, x, 8), natten.na2d(x, x, x, 8))


def fused(q, k, v, rpb):
    output, logsumexp = natten.na2d(q, k, v, (3, 2), (1, 2), (2, 1), (True, False), rpb=rpb, return_lse=True)
    return output * logsumexp[..., None]


def unfused(q, k, v, rpb):
    q, k, v = (tensor.movedim(3, 1) for tensor in (q, k, v))
    attn = functional.na2d_qk(q, k, (3, 2), (2, 1), None, (True, False), rpb)
    return functional.na2d_av(attn.softmax(-1), v, (3, 2), (2, 1), is_causal=(True, False))


def with_gradients(fn, *args):
    output = fn(*args)
    leaves = [arg for arg in args if isinstance(arg, torch.Tensor)]
    return output, torch.autograd.grad(output.sin().sum(), leaves) if output.requires_grad else ()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("attend", [fused, unfused])
def test_one_graph_serves_all_sizes(attend, mode, compile_fullgraph):
    def arguments(batch, height, width, heads, dim):
        shapes = [(batch, height, width, heads, dim)] * 3 + [(heads, 5, 3)]
        return [torch.randn(shape, requires_grad=True) for shape in shapes]

    compiled = compile_fullgraph(attend, dynamic=True)
    first, second = arguments(2, 7, 9, 4, 8), arguments(3, 6, 2, 2, 5)
    with mode():
        assert_close(with_gradients(compiled, *first), with_gradients(attend, *first))
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(with_gradients(compiled, *second), with_gradients(attend, *second))


def test_settings_can_be_dynamic_too(compile_fullgraph):
    def attend(x, kernel_size, scale):
        return natten.na2d(x, x, x, kernel_size, dilation=x.shape[1] // 4, scale=scale)

    compiled = compile_fullgraph(attend, dynamic=True)
    for args in ((torch.randn(2, 9, 10, 3, 4), 3, 0.3), (torch.randn(2, 13, 12, 3, 4), 4, 0.0)):
        assert_close(compiled(*args), attend(*args))


def test_a_batch_size_that_depends_on_data(compile_fullgraph):
    def attend(x, keep):
        return natten.na1d(*[x[keep]] * 3, 3)

    args = torch.randn(3, 6, 2, 4), torch.tensor([True, False, True])
    assert_close(compile_fullgraph(attend)(*args), attend(*args))


def every_spelling(x, rpb):
    first, extra, flat = x.movedim(3, 1), x[:, 0], x.flatten(1, 2)
    cube = first[:, :, None].expand(-1, -1, 3, -1, -1, -1)
    assert natten.has_fused_na() and not natten.has_gemm("cpu") and isinstance(natten.is_fna_enabled(), bool)
    attn = functional.natten2dqkrpb(first, first, rpb, 1)
    halves = [natten.attention(flat, part, part, return_lse=True) for part in (flat, extra)]
    results = (
        functional.na2d(x, x, x, 3, 2, False, rpb),
        functional.na2d(x, x, x, 3, 2, backend="cutlass-fna", kernel_schedule="pp"),
        functional.neighborhood_attention_generic(
            x, x, x, [3, 2], additional_keys=extra, additional_values=extra
        ),
        natten.experimental.na2d(x, x, x, 3, 2),
        natten.flex.flex_na2d(x, x, x, 3),
        functional.natten2dav(attn, first, 1),
        functional.NATTEN2DAVFunction.apply(attn, first, 3, 1),
        functional.na2d_qk_with_bias(first, first, rpb, 3, 1, extra.transpose(1, 2)),
        functional.natten3dav(functional.na3d_qk(cube, cube, 3, 3, 1, 2).softmax(-1), cube, 3, 3, 1, 2),
        natten.attention(flat, flat, flat, 0.3),
        natten.merge_attentions(*zip(*halves, strict=True))[0],
    )
    return torch.cat([result.flatten() for result in results])


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", False), ("eager", True)])
def test_every_spelling_compiles(backend, dynamic, compile_fullgraph):
    args = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 6, 7, 4, 8), (4, 5, 5))
    ]
    compiled = compile_fullgraph(every_spelling, backend=backend, dynamic=dynamic)
    assert_close(with_gradients(compiled, *args), with_gradients(every_spelling, *args))


@pytest.mark.parametrize("training", [False, True])
def test_a_module_compiles_with_padding_and_dropout(training, compile_fullgraph):
    module = natten.NeighborhoodAttention2D(8, 2, 3, dilation=2, bias=True, attn_drop=0.5).train(training)
    compiled = compile_fullgraph(module, backend="eager", dynamic=True)
    for x in (torch.randn(2, 4, 7, 8), torch.randn(2, 9, 7, 8)):
        torch.manual_seed(1)
        expected = module(x)
        torch.manual_seed(1)
        assert_close(compiled(x), expected)


def test_dynamo_stays_out_of_the_kernels(backend):
    graphs = []

    @torch.compiler.disable(recursive=False)
    def fallen_back_to_eager(x):
        return torch.ops.natten.na1d_forward_op(x, x, x, None, [3], [1], [False], None, [], [])[0]

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    x = torch.randn(1, 6, 2, 4)
    assert_close(torch.compile(lambda x: fallen_back_to_eager(x), backend=record)(x), natten.na1d(x, x, x, 3))
    assert not graphs


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_spelling_trains_on_inductor(dynamic, compile_fullgraph):
    args = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 6, 7, 4, 8), (4, 5, 5))
    ]
    compiled = compile_fullgraph(every_spelling, backend="inductor", dynamic=dynamic)
    assert_close(with_gradients(compiled, *args), with_gradients(every_spelling, *args))


@pytest.mark.slow
def test_many_additional_tokens_train_on_inductor(compile_fullgraph):
    def attend(x, tokens):
        return natten.na2d(x, x, x, 3, additional_keys=tokens, additional_values=tokens)

    compiled = compile_fullgraph(attend, backend="inductor", dynamic=True)
    for space in ((12, 13), (15, 14)):
        args = [torch.randn(2, *s, 4, 8, dtype=torch.float64, requires_grad=True) for s in (space, (70,))]
        assert_close(with_gradients(compiled, *args), with_gradients(attend, *args))
