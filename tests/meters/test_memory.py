from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import natten

ROWS, HIDDEN = 100, 256
LAYER = ROWS * HIDDEN * 4


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(64, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, 8))


@pytest.fixture
def x():
    return torch.randn(ROWS, 64, requires_grad=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_activations_parameters_and_inputs_apart(activation_memory, model, x, compiled):
    torch.compiler.reset()
    use = activation_memory(torch.compile(model, backend="aot_eager") if compiled else model, x)
    assert (use.saved, use.parameters, use.inputs) == (2 * LAYER, (64 + 8) * HIDDEN * 4, x.nbytes)
    assert 3 * LAYER <= use.peak < 4 * LAYER
    assert x.grad is None
    use.assert_expected("""
        kept for backward    bytes
        activations        204,800
        parameters          73,728
        inputs              25,600
    """)


def test_a_storage_counts_once_and_whole(activation_memory, x):
    def fn():
        y = x + 1
        return y[:1].sin() + y[1:2].cos() + (y * y)[:1]

    assert activation_memory(fn).saved == x.nbytes


def test_what_is_dropped_before_backward_is_not_kept(activation_memory, x):
    def fn():
        (x + 1).sin()
        return x.exp()

    assert activation_memory(fn).saved == x.nbytes


def test_a_frozen_parameter_in_a_closure_is_a_parameter(activation_memory, model, x):
    model.requires_grad_(False)
    use = activation_memory(lambda: model(x))
    assert (use.saved, use.parameters, use.inputs) == (LAYER, (64 + 8) * HIDDEN * 4, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_only_its_input(activation_memory, model, x, reentrant):
    use = activation_memory(lambda: checkpoint(model, x + 1, use_reentrant=reentrant))
    assert use.saved == x.nbytes
    assert use.peak > 2 * LAYER


@pytest.mark.parametrize("compiled", [False, True])
def test_what_a_selective_checkpoint_caches_is_held(activation_memory, model, x, compiled):
    torch.compiler.reset()
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def fn(x):
        return checkpoint(model[:2], x, use_reentrant=False, context_fn=contexts)

    assert activation_memory(torch.compile(fn, backend="aot_eager") if compiled else fn, x).saved == LAYER


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_holds_what_its_function_captured(activation_memory, x, reentrant):
    def fn(x):
        return checkpoint(partial(torch.mul, other=torch.ones(ROWS, 64)), x, use_reentrant=reentrant)

    assert activation_memory(fn, x).saved == x.nbytes


class Stashing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, stash):
        ctx.stash = stash(x.exp())
        ctx.input = x
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        del ctx.stash
        return grad, None


@pytest.mark.parametrize("form", ["call", "block", "dropped"])
@pytest.mark.parametrize(
    "stash",
    [lambda t: t, lambda t: {"parts": [t, t[:1]]}, lambda t: SimpleNamespace(t=t), lambda t: lambda: t],
    ids=["tensor", "containers", "object", "closure"],
)
def test_tensors_kept_as_attributes_of_ctx(activation_memory, x, stash, form):
    if form == "call":
        use = activation_memory(Stashing.apply, x, stash)
    else:
        with activation_memory() as use:
            Stashing.apply(x, stash).sum().backward() if form == "block" else Stashing.apply(x, stash)
    assert (use.saved, use.inputs, use.uncounted) == (x.nbytes, x.nbytes, {})


def test_what_the_users_own_hooks_pack(activation_memory, x):
    def fn(x):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: ("half", t.half()), lambda packed: packed[1].float()
        ):
            return (x + 1).sin()

    assert activation_memory(fn, x).saved == x.nbytes // 2


def test_the_graph_of_a_gradient_is_held_too(activation_memory, x):
    def penalty(x):
        return torch.autograd.grad(x.sin().sin().sum(), x, create_graph=True)[0]

    # The gradient is 1 * cos(sin(x)) * cos(x). It keeps the 1, sin(x) and both cosines.
    assert activation_memory(penalty, x).saved == 3 * x.nbytes + 4


def test_what_cannot_be_measured_is_named(activation_memory, x):
    with torch.profiler.profile():
        use = activation_memory(lambda: x.to_mkldnn().relu().to_dense())
    assert set(use.uncounted) == {"torch._mkldnn tensors", "the peak"}
    assert "not counted: the peak: another profiler is running" in str(use)


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_block_with_or_without_backward(activation_memory, model, x, steps):
    with activation_memory() as use:
        kept = model(x) if not steps else [model(x).sum().backward() for _ in range(steps)]
        with pytest.raises(RuntimeError, match="once the"):
            _ = use.saved
    assert len(kept)
    assert use.saved == 2 * LAYER


def test_a_block_whose_output_is_dropped(activation_memory, model, x):
    with activation_memory() as use:
        model(x)
    assert use.saved == 2 * LAYER


def test_the_peak_sees_a_temporary(activation_memory):
    use = activation_memory(lambda: torch.ones(1 << 20).sum())
    assert use.saved == 0
    assert 4 << 20 <= use.peak < 5 << 20


def test_meta_tensors_have_a_size_but_no_peak(activation_memory):
    with torch.device("meta"):
        use = activation_memory(nn.Sequential(nn.Linear(4, 2**20), nn.GELU()), torch.ones(2**20, 4))
    assert (use.saved, use.peak) == (2**42, None)
    assert "not measured" in str(use)


def test_across_a_graph_break(activation_memory, assert_fullgraph, x):
    def fn(x):
        y = (x + 1).exp()
        torch._dynamo.graph_break()
        return y.exp()

    assert 0 < activation_memory(torch.compile(fn, backend="aot_eager"), x).saved <= 2 * x.nbytes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda(activation_memory, model, x):
    use = activation_memory(model.cuda(), x.detach().cuda().requires_grad_())
    assert use.saved == 2 * LAYER
    assert use.peak >= 3 * LAYER


def test_sweep(activation_memory, model, x):
    sweep = activation_memory.sweep(model, x, budgets=[0, 1, 0.6])
    sweep.assert_expected("""
        budget  saved bytes  backward FLOPs  recomputed
        1           204,800       7,372,800
        0.6         102,400       7,372,800
        0                 0      10,649,600  addmm
    """)
    assert sweep[-1].recomputed == {"aten::addmm": 2 * ROWS * 64 * HIDDEN}


def first_recomputed(activation_memory, window, **options):
    """Attention and a linear layer with outputs of one size, of which the budget lets one be kept."""
    x = torch.randn(1, 16, 16, 1, 64, requires_grad=True)
    linear = nn.Linear(64, 64, bias=False)

    def both(x):
        return natten.na2d(x, x, x, window).sin() + linear(x).sin()

    sweep = activation_memory.sweep(both, x, budgets=[1, 0.7], **options)
    assert sweep[1].saved < sweep[0].saved
    return list(sweep[1].recomputed)


def test_the_partitioner_recomputes_the_cheaper_op_first(activation_memory):
    # Per token, the linear layer costs 2 * 64 * 64 FLOPs, and attention 4 * 64 for each key in its window.
    assert first_recomputed(activation_memory, window=3) == ["natten::na2d_forward_op"]
    # The partitioner of torch 2.9 cannot be made to price a custom op.
    cheaper = "natten::na2d_forward_op" if torch.__version__ < "2.10" else "aten::mm"
    assert first_recomputed(activation_memory, window=13) == [cheaper]


def test_by_default_torch_takes_a_custom_op_to_be_free(activation_memory):
    assert first_recomputed(activation_memory, 13, use_custom_formulas=False) == ["natten::na2d_forward_op"]


def test_a_sweep_that_could_show_nothing_is_refused(activation_memory, model, x):
    for budgets in ([], [1.5], 0.5, ["1"], [float("nan")]):
        with pytest.raises(ValueError, match="budgets must be"):
            activation_memory.sweep(model, x, budgets=budgets)
    with pytest.raises(ValueError, match="no partitioner"):
        activation_memory.sweep(model, x, backend="eager")
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="ran eagerly"):
        activation_memory.sweep(model, x)


def test_a_functional_gradient_is_refused_with_the_way_out(activation_memory, x):
    with pytest.raises(RuntimeError, match="Measure the function that they differentiate"):
        activation_memory(torch.func.grad(lambda x: x.sin().sum()), x)
