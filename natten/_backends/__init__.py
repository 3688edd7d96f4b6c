"""Chooses the back end for a device, on first use."""

import functools
import os
import warnings

import torch

from natten._backends.interface import Backend
from natten._backends.portable import PortableBackend

# The variable is read on every call, and `os.environ.get` costs a microsecond when it is not set.
_read_environment = getattr(os.environ, "_data", os.environ).get
_VARIABLE = getattr(os.environ, "encodekey", str)("NATTEN_BACKEND")


def select(device: torch.device) -> Backend:
    """The native back end of `device`, or the portable one if it has none or `NATTEN_BACKEND` says so."""
    return _load(device, _read_environment(_VARIABLE))


def describe_backend(device: torch.device | str = "cpu") -> str:
    """Name the kernels that run on `device`, such as `cpu (avx2)` or `portable`."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return select(device).description


@functools.cache
def _load(device: torch.device, setting: bytes | str | None) -> Backend:
    choice = os.fsdecode(setting or "auto")
    if choice not in ("auto", "portable"):
        raise ValueError(f"NATTEN_BACKEND must be 'auto' or 'portable', got {choice!r}")
    if choice != "portable" and (native := _load_native(device)) is not None:
        return native
    return PortableBackend()


def _load_native(device: torch.device) -> Backend | None:
    if device.type == "cpu":
        return _load_cpu()
    if device.type == "cuda" and torch.cuda.is_available():
        from natten._backends import cuda

        return cuda.load(device)
    return None


def _load_cpu() -> Backend | None:
    from natten._backends import cpu

    backend = cpu.load()
    if backend is None:
        warnings.warn(
            "natten was installed without its CPU kernels, so it runs on the slower portable back end. "
            "Reinstall it with a C++ compiler present, or set NATTEN_BACKEND=portable to hide this notice.",
            stacklevel=1,
        )
    return backend
