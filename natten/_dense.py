"""Attention over all keys, and the merging of attentions over disjoint sets of keys."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from natten._arguments import require_tensor, shown
from natten._backends.interface import accumulation_dtype
from natten._ops import FORWARD
from natten._ops.op import autocast
from natten._ops.validation import DTYPES


def _is_autocasting(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _require(name: str, tensor: Tensor, sizes: Sequence[int | str], like: Tensor, layout: str) -> None:
    """A string in `sizes` names a size that is free."""
    if tensor.dim() != len(sizes) or any(
        size != due for size, due in zip(tensor.shape, sizes, strict=False) if not isinstance(due, str)
    ):
        wanted = ", ".join([str(size) for size in shown(sizes)])
        raise ValueError(f"{name} must be {layout} with shape ({wanted}), got {shown(tensor.shape)}")
    if tensor.dtype != like.dtype:
        raise ValueError(f"{name} must have dtype {like.dtype}, got {tensor.dtype}")
    if tensor.device != like.device:
        raise ValueError(f"{name} must be on device {like.device}, got {tensor.device}")


def _prepared(**tensors: Any) -> list[Tensor]:
    for name, tensor in tensors.items():
        require_tensor(name, tensor)
    return [autocast(t, t.device.type) if _is_autocasting(t) else t for t in tensors.values()]


def checked_operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `[batch, length, heads, dim]` arguments of dense attention, in the dtype that it runs in."""
    query, key, value = _prepared(query=query, key=key, value=value)
    layout = "[batch, length, heads, dim]"
    if query.dim() != 4 or query.shape[-1] == 0:
        raise ValueError(f"query must be {layout} with dim at least 1, got shape {shown(query.shape)}")
    if query.dtype not in DTYPES:
        raise ValueError(f"query must have dtype float32, float64, float16 or bfloat16, got {query.dtype}")
    batch, _, heads, dim = query.shape
    _require("key", key, (batch, "length", "kv_heads", dim), query, layout)
    _require("value", value, (*key.shape[:3], "value_dim"), query, layout)
    if key.shape[2] == 0 or heads % key.shape[2] != 0:
        raise ValueError(
            f"the {shown(key.shape[2])} heads of key must divide the {shown(heads)} heads of query"
        )
    return query, key, value


def explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, masked: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and logsumexp in the accumulation dtype, through a `[queries, keys]` matrix per head.

    A query with no key gets zeros and -inf.
    """
    precise, kv_heads = accumulation_dtype(query.dtype), key.shape[2]
    with torch.autocast(query.device.type, enabled=False) if _is_autocasting(query) else nullcontext():
        q, k, v = (tensor.to(precise).transpose(1, 2) for tensor in (query, key, value))
        if kv_heads != q.shape[1]:
            k, v = (tensor.repeat_interleave(q.shape[1] // kv_heads, 1) for tensor in (k, v))
        logits = q @ (k * (q.shape[-1] ** -0.5 if scale is None else scale)).transpose(2, 3)
        if masked is None:
            output, logsumexp = logits.softmax(-1) @ v, logits.logsumexp(-1)
        else:
            blind = masked.all(-1, keepdim=True)
            logits = logits.masked_fill(masked & ~blind, -math.inf)
            output = (logits.softmax(-1) @ v).masked_fill(blind, 0)
            logsumexp = logits.logsumexp(-1).masked_fill(blind[:, 0], -math.inf)
    return output.transpose(1, 2), logsumexp.transpose(1, 2)


def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None, return_lse: bool
) -> tuple[Tensor, ...]:
    """The output, and the logsumexp if it is asked for."""
    length, key_length = query.shape[1], key.shape[1]
    if not return_lse and length != 0 and key_length != 0:
        q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
        if k.shape[1] != q.shape[1]:
            k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
        output = scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale)
        return (output.transpose(1, 2).contiguous(),)
    if length == key_length and length != 0:  # a window over everything needs no attention matrix
        return tuple(FORWARD[1](query, key, value, None, (length,), (1,), (is_causal,), scale, (), ()))
    masked = query.new_ones(length, key_length, dtype=torch.bool).triu(1) if is_causal else None
    output, logsumexp = explicit_attention(query, key, value, scale, masked)
    return (output.to(query.dtype).contiguous(), logsumexp.contiguous())[: 1 + return_lse]


def _merge(outputs: Sequence[Tensor], logsumexps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    dtype = outputs[0].dtype
    parts = torch.stack([logsumexp.to(accumulation_dtype(dtype)) for logsumexp in logsumexps])
    # A part without keys has a logsumexp of -inf, and whatever its output holds must not get through.
    absent = parts == -math.inf
    all_absent = absent.all(0)
    parts = parts.masked_fill(all_absent, 0)
    shares = parts.softmax(0)[..., None]
    first, *others = (
        output.masked_fill(absent[place][..., None], 0) * shares[place]
        for place, output in enumerate(outputs)
    )
    total = parts.logsumexp(0).masked_fill(all_absent, -math.inf)
    return sum(others, first).to(dtype).contiguous(), total.contiguous()


def merge_attentions(
    outputs: Sequence[Tensor],
    lse_tensors: Sequence[Tensor],
    torch_compile: bool = True,
    use_autograd_fix: bool = True,
) -> tuple[Tensor, Tensor]:
    """Combine attentions of the same queries over disjoint sets of keys into the one over all of them.

    Args:
        outputs: Two or more `[batch, *tokens, heads, dim]` tensors.
        lse_tensors: The `[batch, *tokens, heads]` logsumexp of each.
        torch_compile: Ignored.
        use_autograd_fix: Ignored: gradients are always exact, and flow through `lse_tensors` too.

    Returns:
        The output and its logsumexp.
    """
    for name, parts in (("outputs", outputs), ("lse_tensors", lse_tensors)):
        if not isinstance(parts, list | tuple):
            raise TypeError(f"{name} must be a list of tensors, got {type(parts).__name__}")
        for place, part in enumerate(parts):
            require_tensor(f"{name}[{place}]", part)
            if part.dtype not in DTYPES:
                raise ValueError(f"{name}[{place}] must have a floating-point dtype, got {part.dtype}")
    if len(outputs) < 2 or len(outputs) != len(lse_tensors):
        raise ValueError(
            "outputs and lse_tensors must have the same length, two or more, "
            f"got {len(outputs)} and {len(lse_tensors)}"
        )
    first = outputs[0]
    for place, (output, lse) in enumerate(zip(outputs, lse_tensors, strict=True)):
        _require(f"outputs[{place}]", output, first.shape, first, "[batch, length, heads, dim]")
        _require(f"lse_tensors[{place}]", lse, first.shape[:-1], lse, "[batch, length, heads]")
        if lse.device != first.device:
            raise ValueError(f"lse_tensors[{place}] must be on device {first.device}, got {lse.device}")
    return _merge(outputs, lse_tensors)


def with_additional_tokens(
    output: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    additional_keys: Tensor | None,
    additional_values: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Extend the softmax behind a neighborhood attention over tokens that every query sees."""
    if additional_keys is None or additional_values is None:
        missing = "additional_keys" if additional_keys is None else "additional_values"
        raise ValueError(f"additional_keys and additional_values come together, got {missing}=None")
    query, keys, values = _prepared(
        query=query, additional_keys=additional_keys, additional_values=additional_values
    )
    layout = "[batch, tokens, kv_heads, dim]"
    _require("additional_keys", keys, (key.shape[0], "tokens", *key.shape[-2:]), output, layout)
    _require("additional_values", values, (*keys.shape[:3], output.shape[-1]), output, layout)
    extra, extra_logsumexp = explicit_attention(query.flatten(1, -3), keys, values, scale)
    return _merge(
        [output, extra.reshape(output.shape)], [logsumexp, extra_logsumexp.reshape(logsumexp.shape)]
    )
