"""`na{1,2,3}d_forward_op` and `na{1,2,3}d_backward_op`, on `[batch, *space, heads, dim]` tensors."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from natten._backends import select
from natten._backends.interface import accumulation_dtype
from natten._ops import decompositions
from natten._ops.op import BIAS, HEADS_LAST, LOGSUMEXP, Op, Result
from natten._ops.validation import Shape, check_backward, check_example, check_forward, describe

_WINDOW = "SymInt[] kernel_size_, SymInt[] dilation_, bool[] is_causal_, float? scale"


def _pairs(query: Shape, kernel_size: Sequence[int]) -> int:
    return math.prod(query[:-1]) * math.prod(kernel_size)


def _as(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    """`Tensor.to` takes microseconds even when it has nothing to do."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


class _FusedOp(Op):
    has_forward_mode = False

    def __init__(self, rank: int, direction: str) -> None:
        self.rank = rank
        super().__init__(f"na{rank}d_{direction}_op")

    def _unsupported(self, what: str) -> NoReturn:
        raise NotImplementedError(
            f"fused neighborhood attention (natten::{self.name}) does not support {what}. "
            f"The unfused natten.functional.na{self.rank}d_qk and na{self.rank}d_av do."
        )

    def jvp(self, ctx: Any, *tangents: Any) -> NoReturn:
        self._unsupported("forward-mode AD (jvp)")


class Forward(_FusedOp):
    schema = (
        f"(Tensor query, Tensor key, Tensor value, Tensor? bias, {_WINDOW}, "
        "SymInt[] q_tiler_, SymInt[] kv_tiler_, SymInt[]? stride_=None) -> (Tensor output, Tensor logsumexp)"
    )
    layouts = (HEADS_LAST, HEADS_LAST, HEADS_LAST, BIAS)
    decompose = staticmethod(decompositions.attention)

    def kernel(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        kernel_size: list[int],
        dilation: list[int],
        is_causal: list[bool],
        scale: float | None,
        q_tiler: list[int],
        kv_tiler: list[int],
        stride: list[int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        # `describe`, unrolled: this is the path that tiny calls are timed on.
        window, scale, output_shape, logsumexp_shape, precise, is_empty = check_forward(
            self.rank,
            None if query is None else (query.shape, query.dtype, query.device),
            None if key is None else (key.shape, key.dtype, key.device),
            None if value is None else (value.shape, value.dtype, value.device),
            None if bias is None else (bias.shape, bias.dtype, bias.device),
            tuple(kernel_size),
            tuple(dilation),
            tuple(is_causal),
            scale,
            None if stride is None else tuple(stride),
        )
        output, logsumexp = query.new_empty(*output_shape), query.new_empty(*logsumexp_shape, dtype=precise)
        if not is_empty:
            bias = _as(bias, precise)
            select(query.device).forward(window, scale, query, key, value, bias, output, logsumexp)
        return output, logsumexp

    def fake(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        check_example(check_forward, self.rank, query, key, value, *rest[:5], _stride(rest[7:]))
        rows = query.shape[:-1]
        logsumexp = query.new_empty(rows, dtype=accumulation_dtype(query.dtype))
        return query.new_empty((*rows, value.shape[-1])), logsumexp

    def flops(
        self, query: Shape, key: Shape, value: Shape, bias: Any, kernel_size_: Shape, *_: Any, **__: Any
    ) -> int:
        return 2 * _pairs(query, kernel_size_) * (query[-1] + value[-1])

    def results(self, args: Sequence[Any]) -> tuple[Result, Result]:
        return Result(HEADS_LAST, 0), Result(LOGSUMEXP, 0)

    def save(self, ctx: Any, result: tuple[Tensor, Tensor], *args: Any) -> None:
        ctx.save_for_backward(*args[:4], *result)
        ctx.settings = (*args[4:8], _stride(args[10:]))

    def backward(
        self, ctx: Any, grad_output: Tensor | None, grad_logsumexp: Tensor | None
    ) -> list[Tensor | None]:
        saved = ctx.saved_tensors
        if grad_output is None:
            grad_output = torch.zeros_like(saved[4])
        wanted = ctx.needs_input_grad[:4]
        grads = BACKWARD[self.rank](grad_output, grad_logsumexp, *saved, *ctx.settings, wanted[3])
        return [grad if needed else None for grad, needed in zip(grads, wanted, strict=True)]


def _stride(trailing: Sequence[Any]) -> Sequence[int] | None:
    """The dispatcher drops a trailing argument that equals its default."""
    return trailing[0] if trailing else None


class Backward(_FusedOp):
    """`grad_bias` is empty unless there is a bias and `bias_needs_grad` is set."""

    schema = (
        "(Tensor grad_output, Tensor? grad_logsumexp, Tensor query, Tensor key, Tensor value, Tensor? bias, "
        f"Tensor output, Tensor logsumexp, {_WINDOW}, SymInt[]? stride_, bool bias_needs_grad) "
        "-> (Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_bias)"
    )
    layouts = (HEADS_LAST, LOGSUMEXP, HEADS_LAST, HEADS_LAST, HEADS_LAST, BIAS, HEADS_LAST, LOGSUMEXP)
    follows_autocast = False  # it runs in the precision that the forward op ran in

    def _checked(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments in the order of `check_backward`."""
        return (self.rank, *args[:2], *args[6:8], *args[2:6], *args[8:13])

    @staticmethod
    def _differentiated_bias(args: Sequence[Any]) -> Tensor | None:
        return args[5] if args[13] else None

    def kernel(self, *args: Any) -> tuple[Tensor, ...]:
        grad_output, grad_logsumexp, query, key, value, bias, output, logsumexp = args[:8]
        window, scale, _, _, precise, is_empty = check_backward(*describe(*self._checked(args)))
        grads = (query.new_empty(*query.shape), key.new_empty(*key.shape), value.new_empty(*value.shape))
        wanted = self._differentiated_bias(args)
        grad_bias = None if wanted is None else wanted.new_empty(*wanted.shape, dtype=precise)
        if is_empty:
            for grad in grads if grad_bias is None else (*grads, grad_bias):
                grad.zero_()
        else:
            forward = (query, key, value, _as(bias, precise), output, logsumexp)
            backward = (grad_output, grad_logsumexp, *grads, grad_bias)
            select(query.device).backward(window, scale, *forward, *backward)
        return (*grads, query.new_empty(0) if grad_bias is None else _as(grad_bias, bias.dtype))

    def fake(self, *args: Any) -> tuple[Tensor, ...]:
        check_example(check_backward, *self._checked(args))
        bias = self._differentiated_bias(args)
        grads = [tensor.new_empty(tensor.shape) for tensor in args[2:5]]
        return (*grads, args[2].new_empty(0) if bias is None else bias.new_empty(bias.shape))

    def flops(self, *args: Any, **_: Any) -> int:
        query, value, kernel_size = args[2], args[4], args[8]
        return 2 * _pairs(query, kernel_size) * (3 * query[-1] + 2 * value[-1])

    def results(self, args: Sequence[Any]) -> tuple[Result | None, ...]:
        grad_bias = None if self._differentiated_bias(args) is None else Result(BIAS, 5)
        return Result(HEADS_LAST, 2), Result(HEADS_LAST, 3), Result(HEADS_LAST, 4), grad_bias

    def save(self, ctx: Any, result: Any, *args: Any) -> None:
        """Nothing: this op has no derivative."""

    def backward(self, ctx: Any, *grads: Any) -> NoReturn:
        self._unsupported("double backward (second derivatives)")


FORWARD = {rank: Forward(rank, "forward") for rank in (1, 2, 3)}
BACKWARD = {rank: Backward(rank, "backward") for rank in (1, 2, 3)}
