"""The problems that the CPU and GPU benchmarks time."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Problem:
    """One call. The window's settings hold for every axis, except the kernel, which has one per axis."""

    name: str
    batch: int
    space: tuple[int, ...]
    heads: int
    dim: int
    kernel_size: tuple[int, ...]
    stride: int = 1
    dilation: int = 1
    is_causal: bool = False
    has_bias: bool = False

    @property
    def window(self) -> dict[str, Any]:
        """The keyword arguments that describe the window to `na1d`, `na2d` and `na3d`."""
        shared = {
            name: (getattr(self, name),) * len(self.space) for name in ("stride", "dilation", "is_causal")
        }
        return {"kernel_size": self.kernel_size, **shared}

    @property
    def attended_pairs(self) -> int:
        """Pairs of a query and a key, per batch entry and head. Causally masked ones are left out."""
        if not self.is_causal:
            return math.prod(self.space) * math.prod(self.kernel_size)
        if self.stride != 1:
            raise ValueError(f"{self.name}: causal windows are counted only at stride 1, not {self.stride}")
        return math.prod(
            sum(min(place // self.dilation + 1, kernel) for place in range(size))
            for size, kernel in zip(self.space, self.kernel_size, strict=True)
        )

    def flops(self, backward: bool = False) -> int:
        """Useful FLOPs of the forward's two products, plus the backward's five if asked."""
        return (7 if backward else 2) * 2 * self.batch * self.heads * self.attended_pairs * self.dim

    def tensors(
        self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """A seeded random query, key, value and bias; the bias is None unless the problem has one."""
        generator = torch.Generator().manual_seed(0)
        shapes = [(self.batch, *self.space, self.heads, self.dim)] * 3
        shapes.append((self.heads, *(2 * kernel - 1 for kernel in self.kernel_size)))
        query, key, value, bias = (
            torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes
        )
        return query, key, value, bias if self.has_bias else None


PROBLEMS = (
    Problem("NAT stage 1", 8, (56, 56), 2, 32, (7, 7), has_bias=True),
    Problem("DiNAT stage 1", 8, (56, 56), 2, 32, (7, 7), dilation=8),
    Problem("NAT stage 3", 8, (14, 14), 8, 32, (7, 7)),
    Problem("Diffusion", 2, (32, 32), 8, 64, (7, 7)),
    Problem("Large window", 1, (64, 64), 4, 64, (13, 13)),
    Problem("Strided", 1, (64, 64), 4, 64, (16, 16), stride=8),
    Problem("Audio", 1, (8192,), 4, 64, (255,)),
    Problem("Causal text", 1, (8192,), 4, 64, (511,), is_causal=True),
    Problem("Video", 1, (8, 24, 24), 4, 64, (3, 7, 7)),
)
