"""The implementations that benchmarks/gpu.py times. Each takes and returns `[batch, *space, heads, dim]`."""

import math
from collections.abc import Callable, Iterator

import torch
from problems import Problem
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def natten_attention(problem: Problem) -> Attention:
    """Whichever `natten` this interpreter has. The bias is passed only if there is one."""
    import natten

    attend = getattr(natten, f"na{len(problem.space)}d")
    window = {name: value[0] if len(value) == 1 else value for name, value in problem.window.items()}
    return lambda query, key, value, bias: attend(
        query, key, value, **window, **({} if bias is None else {"rpb": bias})
    )


def dense_attention(problem: Problem) -> Attention:
    """Every query attends to every key: the cost that a neighborhood avoids, and another function."""
    attend = torch.nn.functional.scaled_dot_product_attention
    return lambda query, key, value, bias: _on_sequences(attend, query, key, value)


def flex(problem: Problem, device: torch.device, compiled: bool) -> Attention:
    """With a block mask made in advance, over the tokens in row-major order."""

    def in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        inside = query >= 0
        for size, kernel, q, k in _per_axis(problem, query, key):
            group, place, key_place = q % problem.dilation, q // problem.dilation, k // problem.dilation
            length = (size - 1 - group) // problem.dilation + 1
            first_of_stride = place // problem.stride * problem.stride
            behind = kernel - problem.stride if problem.is_causal else kernel // 2 - problem.stride // 2
            start = torch.minimum(first_of_stride - behind, length - kernel).clamp(min=0)
            end = place + 1 if problem.is_causal else start + kernel
            inside = inside & (k % problem.dilation == group) & (key_place >= start) & (key_place < end)
        return inside

    torch.compiler.reset()  # or a later problem would pass the limit of recompiles and run eagerly
    prepare = (
        (lambda function: torch.compile(function, dynamic=False)) if compiled else (lambda function: function)
    )
    tokens, attend = math.prod(problem.space), prepare(flex_attention)
    mask = prepare(create_block_mask)(in_window, None, None, tokens, tokens, device=device)

    def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        table = None if bias is None else bias.flatten(1)

        def add_bias(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            entry = 0
            for _, kernel, q, k in _per_axis(problem, query, key):
                relative = k // problem.dilation - q // problem.dilation + kernel - 1
                entry = entry * (2 * kernel - 1) + relative.clamp(0, 2 * kernel - 2)
            return score + table[head, entry]

        return _on_sequences(
            attend, query, key, value, score_mod=None if bias is None else add_bias, block_mask=mask
        )

    return attention


def _per_axis(problem: Problem, query: Tensor, key: Tensor) -> Iterator[tuple[int, int, Tensor, Tensor]]:
    """The size, the kernel and the two coordinates."""
    step = math.prod(problem.space)
    for axis, (size, kernel) in enumerate(zip(problem.space, problem.kernel_size, strict=True)):
        step //= size
        q, k = query // step, key // step
        yield (size, kernel, q % size, k % size) if axis else (size, kernel, q, k)


def _on_sequences(attend: Callable[..., Tensor], *tensors: Tensor, **options: object) -> Tensor:
    output = attend(*(tensor.flatten(1, -3).transpose(1, 2) for tensor in tensors), **options)
    return output.transpose(1, 2).unflatten(1, tensors[0].shape[1:-2])
