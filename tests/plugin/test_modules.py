"""Ordinary modules are not accused of how the plugin gives them their parameters."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_natten import check_op

X = torch.arange(12.0).view(3, 4).sin()


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


class GrowingTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", None)
        self.grow(2)

    def grow(self, length):
        self.length, self.table = length, torch.arange(length).cos()[:, None]

    def forward(self, x):
        if len(x) > self.length:
            self.grow(len(x))
        return x * self.table[: len(x)]


class Dispatching(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.chosen = super().forward

    def forward(self, x):
        return self.chosen(x)


@pytest.mark.parametrize(
    ("module", "args", "checks"),
    [
        (Checkpointed, (X,), ["grad.partial"]),
        (GrowingTable, (X,), ["state.calls", "compile.fullgraph", "compile.export"]),
        (Dispatching, (X,), ["grad.values"]),
        (lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), (X,), ["state.calls", "mode.grad"]),
        (lambda: nn.Embedding(5, 2, padding_idx=0), (torch.tensor([3, 0, 4]),), ["grad.values"]),
        (
            lambda: nn.EmbeddingBag(9, 2),
            (torch.tensor([1, 2, 4, 5, 8]), torch.tensor([0, 2, 4])),
            ["kernel.precision", "mode.vmap"],
        ),
        (
            lambda: nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)),
            (X,),
            ["schema.mutation", "grad.values", "train.version"],
        ),
        (lambda: nn.LSTMCell(4, 6), (X,), ["eager", "kernel.offsets"]),
    ],
    ids=["checkpoint", "table", "bound", "in place", "padding", "offsets", "batch norm", "products"],
)
def test_a_healthy_module_passes(module, args, checks):
    check_op(module(), args, checks=checks, examples=2).raise_for_failures()


def test_a_module_keeps_its_attributes_from_call_to_call():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    assert check_op(Counting(4, 2), (X,), checks=["state.calls"]).failures


def test_a_module_that_does_not_pickle_still_gets_its_verdict():
    module = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    (result,) = check_op(module, (X,), reference=lambda x: x, checks=["reference"]).results
    assert result.status == "failed"
