"""Calls the kernels of a native library through the C interface of `csrc/params.h`."""

import ctypes
import functools
import itertools
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import natten
from natten._backends.interface import Window

_DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
_KERNELS = ("forward", "backward", "scores", "gather", "scatter", "bias_gradient")

_pack_launch = struct.Struct("QqQ").pack
_pack_view = struct.Struct("Q48s").pack
_pack_forward = struct.Struct("168sd" + "Q48s" * 6).pack
_pack_unfused = struct.Struct("168sd").pack
_ABSENT = _pack_view(0, b"")


def find_library(name: str) -> Path | None:
    """The installed library `name`, such as `natten_cuda`, or None if it was not built."""
    suffixes = {"win32": [".dll"], "darwin": [".dylib", ".so"]}.get(sys.platform, [".so"])
    candidates = (
        Path(folder, "_lib", prefix + name + suffix)
        for folder in natten.__path__  # an editable install has two
        for prefix in ("lib", "")
        for suffix in suffixes
    )
    return next((path for path in candidates if path.is_file()), None)


def open_library(path: Path | str) -> ctypes.CDLL:
    """Load a library. torch is already imported, so the two share one OpenMP runtime."""
    return ctypes.CDLL(str(path))


# What follows from sizes and strides is cached: packing it would take longer than a small kernel runs.
@functools.lru_cache(maxsize=1024)
def _problem(
    window: Window, dtype: torch.dtype, shape: tuple[int, ...], kv_heads: int, dim: int, value_dim: int
) -> bytes:
    axes = [(1, 1, 1, 1, 0)] * (6 - len(shape)) + list(zip(shape[1:-2], *window, strict=True))
    sizes = (_DTYPES[dtype], shape[0], shape[-2], kv_heads, dim, value_dim)
    return struct.pack("21q", *sizes, *itertools.chain(*axes))


@functools.lru_cache(maxsize=1024)
def _strides(batch: int, *others: int) -> bytes:
    """Those of a `[batch, *space, heads, last]` tensor."""
    return struct.pack("6q", batch, *[0] * (5 - len(others)), *others)


def _bias_strides(bias: Tensor) -> bytes:
    head, *space = bias.stride()
    return _strides(0, *space, head, 0)


def _view(tensor: Tensor | None) -> bytes:
    return _ABSENT if tensor is None else _pack_view(tensor.data_ptr(), _strides(*tensor.stride()))


def _logsumexp_view(tensor: Tensor | None) -> bytes:
    return _ABSENT if tensor is None else _pack_view(tensor.data_ptr(), _strides(*tensor.stride(), 0))


def _bias_view(bias: Tensor | None) -> bytes:
    return _ABSENT if bias is None else _pack_view(bias.data_ptr(), _bias_strides(bias))


def _forward_arguments(
    window: Window,
    scale: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    logsumexp: Tensor,
) -> bytes:
    shape, value_shape = query.shape, value.shape
    return _pack_forward(
        _problem(window, query.dtype, shape, value_shape[-2], shape[-1], value_shape[-1]),
        scale,
        query.data_ptr(),
        _strides(*query.stride()),
        key.data_ptr(),
        _strides(*key.stride()),
        value.data_ptr(),
        _strides(*value.stride()),
        0 if bias is None else bias.data_ptr(),
        b"" if bias is None else _bias_strides(bias),
        output.data_ptr(),
        _strides(*output.stride()),
        logsumexp.data_ptr(),
        _strides(*logsumexp.stride(), 0),
    )


def _unfused_arguments(
    window: Window,
    per_query: Tensor | None,
    per_key: Tensor | None,
    weights: Tensor,
    bias: Tensor | None = None,
    masked_value: float = 0.0,
) -> bytes:
    shape, dim = weights.shape, 1 if per_query is None else per_query.shape[-1]
    header = _pack_unfused(_problem(window, weights.dtype, shape, shape[-2], dim, dim), masked_value)
    return b"".join((header, _view(per_query), _view(per_key), _view(weights), _bias_view(bias)))


class _Kernel(NamedTuple):
    workspace_bytes: Callable[[bytes], int]
    run: Callable[[bytes], bytes | None]


def _bind(library: ctypes.CDLL, name: str) -> _Kernel:
    workspace_bytes, run = library[f"natten_{name}_workspace"], library[f"natten_{name}"]
    workspace_bytes.argtypes = run.argtypes = [ctypes.c_char_p]
    workspace_bytes.restype, run.restype = ctypes.c_int64, ctypes.c_char_p
    return _Kernel(workspace_bytes, run)


class NativeBackend:
    """The `Backend` protocol over one library.

    A subclass for another device overrides `threads_and_stream`, and `launch` to add a device guard.
    """

    def __init__(self, library: ctypes.CDLL, description: str) -> None:
        self._kernels = {name: _bind(library, name) for name in _KERNELS}
        self._description = description

    @property
    def description(self) -> str:
        return self._description

    def threads_and_stream(self, like: Tensor) -> tuple[int, int]:
        """Those two fields of `Launch`, for a call on the device of `like`."""
        return torch.get_num_threads(), 0

    def launch(self, name: str, like: Tensor, arguments: bytes) -> None:
        """Run a kernel on the device of `like`. `arguments` are its params, less the leading `Launch`."""
        workspace_bytes, run = self._kernels[name]
        threads, stream = self.threads_and_stream(like)
        params = _pack_launch(0, threads, stream) + arguments
        size = workspace_bytes(params)
        if size > 0:
            workspace = like.new_empty(size, dtype=torch.uint8)
            params = _pack_launch(workspace.data_ptr(), threads, stream) + arguments
        reason = run(params)
        if reason is not None:
            raise RuntimeError(f"natten: the {name} kernel of {self._description} failed: {reason.decode()}")

    def forward(
        self,
        window: Window,
        scale: float,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        output: Tensor,
        logsumexp: Tensor,
    ) -> None:
        self.launch(
            "forward", query, _forward_arguments(window, scale, query, key, value, bias, output, logsumexp)
        )

    def backward(
        self,
        window: Window,
        scale: float,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        output: Tensor,
        logsumexp: Tensor,
        grad_output: Tensor,
        grad_logsumexp: Tensor | None,
        grad_query: Tensor,
        grad_key: Tensor,
        grad_value: Tensor,
        grad_bias: Tensor | None,
    ) -> None:
        arguments = (
            _forward_arguments(window, scale, query, key, value, bias, output, logsumexp),
            _view(grad_output),
            _logsumexp_view(grad_logsumexp),
            _view(grad_query),
            _view(grad_key),
            _view(grad_value),
            _bias_view(grad_bias),
        )
        self.launch("backward", query, b"".join(arguments))

    def scores(
        self,
        window: Window,
        per_query: Tensor,
        per_key: Tensor,
        bias: Tensor | None,
        masked_value: float,
        weights: Tensor,
    ) -> None:
        self.launch(
            "scores", weights, _unfused_arguments(window, per_query, per_key, weights, bias, masked_value)
        )

    def gather(self, window: Window, weights: Tensor, per_key: Tensor, per_query: Tensor) -> None:
        self.launch("gather", weights, _unfused_arguments(window, per_query, per_key, weights))

    def scatter(self, window: Window, weights: Tensor, per_query: Tensor, per_key: Tensor) -> None:
        self.launch("scatter", weights, _unfused_arguments(window, per_query, per_key, weights))

    def bias_gradient(self, window: Window, weights: Tensor, grad_bias: Tensor) -> None:
        self.launch("bias_gradient", weights, _unfused_arguments(window, None, None, weights, grad_bias))
