"""The ways to compute neighborhood attention on a CPU that `cpu.py` compares.

Each builder takes a problem and returns a function of the query, key, value and bias, heads last.
Masks and index tables are built once, outside the timed call.
"""

import math
from collections.abc import Callable

import torch
from problems import Problem
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import natten
from pytest_natten.suite.oracle import axis_window

Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.flatten(1, -3).transpose(1, 2)


def _window_tables(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """Three `[queries, slots]` tables: the key, its flat bias index, and whether it is attended."""
    keys, relative = torch.zeros(2, 1, 1, dtype=torch.long)
    attended = torch.ones(1, 1, dtype=torch.bool)

    def outer(table: Tensor, along_axis: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return combine(table[:, None, :, None], along_axis[:, None]).flatten(2).flatten(0, 1)

    for size, kernel in zip(problem.space, problem.kernel_size, strict=True):
        settings = (size, kernel, problem.stride, problem.dilation, problem.is_causal)
        windows = [axis_window(query, *settings) for query in range(size)]
        padded = torch.tensor([window + window[-1:] * (kernel - len(window)) for window in windows])
        offsets = (padded - torch.arange(size)[:, None]) // problem.dilation + kernel - 1
        lengths = torch.tensor([len(window) for window in windows])
        keys = outer(keys * size, padded, torch.add)
        relative = outer(relative * (2 * kernel - 1), offsets, torch.add)
        attended = outer(attended, torch.arange(kernel) < lengths[:, None], torch.logical_and)
    return keys, relative, attended


def _dense_mask(keys: Tensor) -> Tensor:
    return torch.zeros(len(keys), len(keys), dtype=torch.bool).scatter_(1, keys, True)


def _dense_bias(problem: Problem, keys: Tensor, relative: Tensor) -> Tensor:
    """`[heads, queries, keys]`, -inf outside the windows. Without a bias, one head stands for all."""
    bias = problem.tensors()[3]
    entries = torch.zeros(1, *keys.shape) if bias is None else bias.flatten(1)[:, relative]
    dense = torch.full((len(entries), len(keys), len(keys)), -math.inf)
    return dense.scatter_(2, keys.expand_as(entries), entries)


def fused(problem: Problem) -> Attention:
    function, window = getattr(natten, f"na{len(problem.space)}d"), problem.window
    return lambda query, key, value, bias: function(query, key, value, rpb=bias, **window)


def unfused(problem: Problem) -> Attention:
    """Our qk, softmax and av. They have no stride."""
    qk, av = (getattr(natten.functional, f"na{len(problem.space)}d_{name}") for name in ("qk", "av"))
    window = {name: value for name, value in problem.window.items() if name != "stride"}

    def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        query, key, value = (tensor.movedim(-2, 1) for tensor in (query * problem.dim**-0.5, key, value))
        return av(qk(query, key, rpb=bias, **window).softmax(-1), value, **window).movedim(1, -2)

    return attend


def masked_sdpa(problem: Problem) -> Attention:
    """The bias is part of the prebuilt mask, so it gets no gradient."""
    keys, relative, _ = _window_tables(problem)
    mask = _dense_bias(problem, keys, relative)[None]

    def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        output = scaled_dot_product_attention(*map(_heads_first, (query, key, value)), attn_mask=mask)
        return output.transpose(1, 2).unflatten(1, problem.space)

    return attend


def flex(problem: Problem) -> Attention:
    """Compiled FlexAttention, which has no backward on the CPU."""
    keys, relative, _ = _window_tables(problem)
    mask, tokens = _dense_mask(keys), len(keys)
    block_mask = create_block_mask(lambda b, h, q, k: mask[q, k], None, None, tokens, tokens, device="cpu")
    dense_bias = _dense_bias(problem, keys, relative) if problem.has_bias else None
    add_bias = None if dense_bias is None else lambda score, b, h, q, k: score + dense_bias[h, q, k]
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)

    def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        output = compiled(*map(_heads_first, (query, key, value)), score_mod=add_bias, block_mask=block_mask)
        return output.transpose(1, 2).unflatten(1, problem.space)

    return attend


def unfolded_bytes(problem: Problem) -> int:
    """What `unfold` keeps for its backward."""
    return 8 * problem.batch * problem.heads * problem.dim * math.prod(problem.space + problem.kernel_size)


def unfold(problem: Problem) -> Attention:
    """Copies each query's keys and values out, 128 MiB at a time, and multiplies."""
    keys, relative, attended = _window_tables(problem)
    parts = math.ceil(unfolded_bytes(problem) / 2**27)

    def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        query, key, value = map(_heads_first, (query * problem.dim**-0.5, key, value))
        outputs = []
        for rows in torch.arange(len(keys)).chunk(parts):
            near_keys, near_values = (
                tensor.index_select(2, keys[rows].flatten()).unflatten(2, (len(rows), -1))
                for tensor in (key, value)
            )
            logits = query[:, :, rows, None] @ near_keys.mT
            if bias is not None:
                logits = logits + bias.flatten(1)[:, relative[rows], None].mT
            outputs.append(logits.masked_fill(~attended[rows, None], -math.inf).softmax(-1) @ near_values)
        return torch.cat(outputs, 2).squeeze(3).transpose(1, 2).unflatten(1, problem.space)

    return attend
