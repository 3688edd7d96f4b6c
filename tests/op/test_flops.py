"""`natten.flops`: counts from shapes, and MACs through fvcore."""

import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import natten
from natten import flops

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

PAIRS = 2 * 3 * (6 * 9) * (3 * 5)  # batch, heads, queries, window
PROJECTIONS = 2 * (6 * 9) * 4 * 12 * 12


def test_counts_from_shapes():
    window = (3, 5), (2, 1), (True, False)
    q, v = (2, 6, 9, 3, 4), (2, 6, 9, 3, 7)
    with FlopCounterMode(display=False) as counter:
        natten.experimental.na2d(torch.zeros(q), torch.zeros(q), torch.zeros(v), *window)
    assert flops.fna_flop_count(q, q, v, *window, True) == counter.get_total_flops() == 2 * PAIRS * 11
    assert flops.fna_flop_count(q, q, v, *window, is_heads_last=True, return_macs=True) == PAIRS * 11
    q, attn, v = ((2, 3, 6, 9, last) for last in (4, 15, 7))
    assert flops.na_qk_flop_count(q, q, *window, False) == 2 * PAIRS * 4
    assert flops.na_av_flop_count(attn, v, *window, False, True) == PAIRS * 7
    with pytest.raises(ValueError, match="kernel_size"):
        flops.na_qk_flop_count(q, q, (3,), 1, False, False)


@pytest.mark.parametrize("attn_drop", [0.0, 0.1], ids=["fused", "unfused"])
@pytest.mark.parametrize(("generation", "bias_macs"), [("", 0), ("0.14", PAIRS)])
def test_fvcore_counts_macs(generation, bias_macs, attn_drop, monkeypatch):
    monkeypatch.setenv("NATTEN_API", generation)
    module = natten.NeighborhoodAttention2D(12, 3, (3, 5), bias=True, attn_drop=attn_drop)
    macs = flops.get_flops(module, torch.randn(2, 6, 9, 12), disable_warnings=True)
    assert macs == PROJECTIONS + 2 * PAIRS * 4 + bias_macs


def test_a_missing_fvcore_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fvcore.nn", None)
    with pytest.raises(ImportError, match="pip install fvcore"):
        flops.get_flops(torch.nn.Identity(), torch.zeros(1))
