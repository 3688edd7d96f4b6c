"""Waits for an accelerator, and finds out what state a call has left it in."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_natten._harness.poison import InsideKernels
from pytest_natten._torch_private import taps, wording


def make_current(device: torch.device) -> None:
    """For this thread."""
    if device.type != "cpu" and device.index is not None:
        torch.accelerator.set_device_index(device.index)


def current() -> torch.device | None:
    kind = torch.accelerator.current_accelerator(check_available=True)
    return kind and torch.device(kind.type, torch.accelerator.current_device_index())


@functools.cache
def _scratch(device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)


def _error_of_trivial_work(device: torch.device) -> RuntimeError | None:
    # A rejected launch shows only to the next launch of its thread, and a backward has a thread of its own.
    try:
        with taps.unobserved(), torch.inference_mode(False), torch.enable_grad():
            scratch = _scratch(device)
            torch.autograd.grad(scratch.neg(), scratch)
        torch.accelerator.synchronize(device)
    except torch.OutOfMemoryError:
        return None
    except RuntimeError as error:
        return error
    return None


def pending_error(device: torch.device) -> tuple[str, RuntimeError] | None:
    """Once all work on the device has ended: the kind of error that it has left, and the error.

    After "assert" and "fault" the device refuses all work for the life of the process. "launch" passes.
    """
    first = _error_of_trivial_work(device)
    if first is None:
        return None
    # The second try may meet a launch that autograd's thread has had rejected.
    lasting = _error_of_trivial_work(device) and _error_of_trivial_work(device)
    if lasting is None:
        return "launch", first
    return "assert" if wording.is_device_assert(lasting) else "fault", lasting


class _LaunchWatch(InsideKernels):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._scratch, self.has_found = _scratch(device).detach(), False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            self._scratch.neg()
        except RuntimeError:
            self.has_found = True
            raise
        return super().__torch_dispatch__(op, types, args, kwargs)


def raises_for_an_earlier_launch(run: Callable[[], object], device: torch.device) -> bool:
    """The call's error is that of a launch which nobody checked, and which the next op happened to meet."""
    with contextlib.suppress(Exception), (watch := _LaunchWatch(device)):
        run()
    return watch.has_found
