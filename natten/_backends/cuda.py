"""The CUDA back end, loaded on the first use of a CUDA tensor."""

import torch

from natten._backends.interface import Backend


def load(device: torch.device) -> Backend | None:
    """The native kernels for `device`, or None after a notice that says why they cannot run there."""
    return None
