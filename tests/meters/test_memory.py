import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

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
    assert first_recomputed(activation_memory, window=13) == ["aten::mm"]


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
