"""Shallow copies of a module. `copy.copy` would share its dicts, and a parametrized module refuses it."""

import torch
from torch import nn

from pytest_natten._torch_private.ops import uncompiled


def twin_of(module: nn.Module, twins: dict[nn.Module, nn.Module]) -> nn.Module:
    """A module with the same attributes and tensors. `twins` gets it, and that of each submodule."""
    if isinstance(module, torch.jit.ScriptModule) or uncompiled(module) is not module:
        return module
    if module not in twins:
        twins[module] = twin = object.__new__(type(module))
        vars(twin).update(vars(module), _parameters=dict(module._parameters), _buffers=dict(module._buffers))
        vars(twin)["_modules"] = {
            name: None if child is None else twin_of(child, twins) for name, child in module._modules.items()
        }
    return twins[module]


def has_same_buffers(module: nn.Module, twin: nn.Module) -> bool:
    return all(buffer is module._buffers.get(name) for name, buffer in twin._buffers.items())
