"""Valid neighborhood attention problems, and a hypothesis strategy that draws them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

# Keeps the dense oracle's tokens-by-tokens tables small.
_LONGEST_AXIS = {1: 70, 2: 19, 3: 8}


@dataclass(frozen=True)
class NeighborhoodProblem:
    """The sizes and window of one call. The tuples have one entry per space axis."""

    batch: int
    space: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    is_causal: tuple[bool, ...]
    has_bias: bool = False

    @property
    def window(self) -> dict[str, Any]:
        """The keyword arguments that describe the window to `na1d`, `na2d` and `na3d`."""
        return {name: getattr(self, name) for name in ("kernel_size", "stride", "dilation", "is_causal")}

    def tensors(
        self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu", seed: int = 0
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """A random query, key, value and bias; the bias is None unless the problem has one."""
        generator = torch.Generator().manual_seed(seed)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device, dtype)

        return (
            random(self.batch, *self.space, self.heads, self.dim),
            random(self.batch, *self.space, self.kv_heads, self.dim),
            random(self.batch, *self.space, self.kv_heads, self.value_dim),
            random(self.heads, *(2 * k - 1 for k in self.kernel_size)) if self.has_bias else None,
        )


@st.composite
def neighborhood_problems(
    draw: st.DrawFn,
    axes: Sequence[int] = (1, 2, 3),
    dims: Sequence[int] = (1, 3, 8, 16, 17, 32, 40, 64),
    *,
    strides: bool = True,
    causal: bool = True,
    bias: bool = True,
    grouped_heads: bool = True,
    min_kernel: int = 2,
) -> NeighborhoodProblem:
    """Draw a valid problem with one of `axes` space axes. Each flag allows a feature."""
    rank = draw(st.sampled_from(axes))
    windows = []
    for _ in range(rank):
        size = draw(st.integers(min_kernel, _LONGEST_AXIS[rank]))
        kernel = draw(st.integers(min_kernel, size))
        stride = draw(st.just(1) | st.integers(1, kernel)) if strides else 1
        dilation = draw(st.integers(1, size // kernel))
        windows.append((size, kernel, stride, dilation, causal and draw(st.booleans())))
    space, kernel_size, stride_sizes, dilations, is_causal = zip(*windows, strict=True)
    kv_heads = draw(st.integers(1, 3))
    dim = draw(st.sampled_from(dims))
    return NeighborhoodProblem(
        batch=draw(st.integers(1, 2)),
        space=space,
        heads=kv_heads * (draw(st.integers(1, 3)) if grouped_heads else 1),
        kv_heads=kv_heads,
        dim=dim,
        value_dim=draw(st.just(dim) | st.sampled_from(dims)),
        kernel_size=kernel_size,
        stride=stride_sizes,
        dilation=dilations,
        is_causal=is_causal,
        has_bias=bias and draw(st.booleans()),
    )
