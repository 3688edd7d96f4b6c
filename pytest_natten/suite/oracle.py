"""Neighborhood attention as dense, masked attention: slow, plain, and apart from every back end."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

PerAxis = int | Sequence[int]


def _per_axis(value: PerAxis, axes: int) -> tuple[int, ...]:
    return (value,) * axes if isinstance(value, int) else tuple(value)


def axis_window(query: int, size: int, kernel: int, stride: int, dilation: int, causal: bool) -> list[int]:
    """The keys of one query along one axis, ascending."""
    group = range(query % dilation, size, dilation)
    place = query // dilation
    leader = min(place // stride * stride + (stride - 1 if causal else stride // 2), len(group) - 1)
    if causal:
        return list(group[max(leader - kernel + 1, 0) : place + 1])
    start = min(max(leader - kernel // 2, 0), len(group) - kernel)
    return list(group[start : start + kernel])


def dense_tables(
    space: Sequence[int],
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    is_causal: PerAxis = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Three `[queries, keys]` tables: whether the key is attended, its window slot, its flat bias index."""
    mask = torch.ones(1, 1, dtype=torch.bool)
    slot, relative = torch.zeros(2, 1, 1, dtype=torch.long)
    settings = (_per_axis(value, len(space)) for value in (kernel_size, stride, dilation, is_causal))
    for size, kernel, step, gap, causal in zip(space, *settings, strict=True):
        axis_mask = torch.zeros(size, size, dtype=torch.bool)
        axis_slot, axis_relative = torch.zeros(2, size, size, dtype=torch.long)
        for query in range(size):
            keys = torch.tensor(axis_window(query, size, kernel, step, gap, bool(causal)))
            axis_mask[query, keys] = True
            axis_slot[query, keys] = torch.arange(len(keys))
            axis_relative[query, keys] = (keys - query) // gap + kernel - 1
        shape = (len(mask) * size,) * 2
        mask = (mask[:, None, :, None] & axis_mask[:, None]).reshape(shape)
        slot = (slot[:, None, :, None] * kernel + axis_slot[:, None]).reshape(shape)
        relative = (relative[:, None, :, None] * (2 * kernel - 1) + axis_relative[:, None]).reshape(shape)
    return mask, slot, relative


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    is_causal: PerAxis = False,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and logsumexp for `[batch, *space, heads, dim]` tensors, computed in float64."""
    *leading, heads, dim = query.shape
    mask, _, relative = dense_tables(leading[1:], kernel_size, stride, dilation, is_causal)
    mask, relative = mask.to(query.device), relative.to(query.device)
    q, k, v = (
        tensor.double().repeat_interleave(heads // tensor.shape[-2], -2).flatten(1, -3).transpose(1, 2)
        for tensor in (query, key, value)
    )
    q = q * (dim**-0.5 if scale is None else scale)
    dense_bias = q.new_zeros(heads, *mask.shape) if bias is None else bias.double().flatten(1)[:, relative]

    def attend(rows: slice, keys: slice | Tensor) -> tuple[Tensor, Tensor]:
        logits = q[:, :, rows] @ k[:, :, keys].mT + dense_bias[:, rows][:, :, keys]
        logits = logits.masked_fill(~mask[rows][:, keys], -math.inf)
        return logits.softmax(-1) @ v[:, :, keys], logits.logsumexp(-1)

    if all(tensor.isfinite().all() for tensor in (q, k, v, dense_bias)):
        output, logsumexp = attend(slice(None), slice(None))
    else:  # 0 * NaN would carry a value from outside the window, so take one query at a time
        parts = [attend(slice(row, row + 1), keys.nonzero()[:, 0]) for row, keys in enumerate(mask)]
        output, logsumexp = (torch.cat(part, 2) for part in zip(*parts, strict=True))
    return (
        output.transpose(1, 2).reshape(*leading, heads, value.shape[-1]).to(query.dtype),
        logsumexp.mT.reshape(*leading, heads).to(torch.promote_types(query.dtype, torch.float32)),
    )


def _slot_keys(like: Tensor, kernel_size: PerAxis, dilation: PerAxis, is_causal: PerAxis) -> list[Tensor]:
    """The query, key, slot and bias index of every attended pair, for a heads-first tensor."""
    mask, slot, relative = dense_tables(like.shape[2:-1], kernel_size, 1, dilation, is_causal)
    return [index.to(like.device) for index in (*mask.nonzero().T, slot[mask], relative[mask])]


def qk(
    query: Tensor,
    key: Tensor,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    is_causal: PerAxis = False,
    bias: Tensor | None = None,
) -> Tensor:
    """Unscaled scores `[batch, heads, *space, window]` of heads-first tensors; masked slots are -inf."""
    queries, keys, slots, relative = _slot_keys(query, kernel_size, dilation, is_causal)
    products = (query.double().flatten(2, -2) @ key.double().flatten(2, -2).mT)[:, :, queries, keys]
    if bias is not None:
        products = products + bias.double().flatten(1)[:, relative]
    window = math.prod(_per_axis(kernel_size, query.dim() - 3))
    scores = products.new_full((*query.shape[:2], math.prod(query.shape[2:-1]), window), -math.inf)
    scores[:, :, queries, slots] = products
    return scores.reshape(*query.shape[:-1], window).to(query.dtype)


def av(
    weights: Tensor, value: Tensor, kernel_size: PerAxis, dilation: PerAxis = 1, is_causal: PerAxis = False
) -> Tensor:
    """The weighted sum of each query's values, heads first; masked slots are ignored."""
    queries, keys, slots, _ = _slot_keys(value, kernel_size, dilation, is_causal)
    flat_value = value.double().flatten(2, -2)
    dense = flat_value.new_zeros(*flat_value.shape[:3], flat_value.shape[2])
    dense[:, :, queries, keys] = weights.double().flatten(2, -2)[:, :, queries, slots]
    return (dense @ flat_value).reshape(value.shape).to(value.dtype)
