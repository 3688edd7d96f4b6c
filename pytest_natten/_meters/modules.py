"""Tells which module an op belongs to, forward and backward."""

import threading
from collections import Counter

import torch

from pytest_natten._torch_private import meters_dispatch as dispatch
from pytest_natten._torch_private.ops import uncompiled

ModulePath = tuple[str, ...]


class ModuleTracker:
    """A backward op belongs to the module that was running when its autograd node was made."""

    def __init__(self) -> None:
        # Holding each module keeps its id from being reused.
        self._paths: dict[int, tuple[ModulePath, torch.nn.Module]] = {}
        self._roots: Counter[str] = Counter()
        self._owners: dict[tuple[int, int], ModulePath] = {}  # by thread and node number
        self._thread = threading.get_ident()
        self._owners[self._thread, dispatch.last_node_number()] = ()

    def name(self, module: torch.nn.Module, parent: ModulePath = ()) -> None:
        """Names a module after its class, and all below it after their attributes."""
        module = uncompiled(module)
        label = type(module).__name__
        if not parent:
            self._roots[label] += 1
            label += f"#{self._roots[label]}" if self._roots[label] > 1 else ""
        for attributes, child in module.named_modules():
            parts = (part for part in attributes.split(".") if part not in ("", "_orig_mod"))
            self._paths.setdefault(id(child), ((*parent, label, *parts), child))

    def current(self) -> ModulePath:
        path: ModulePath = ()
        if node := dispatch.running_node():
            made_here = self._owners.get((threading.get_ident(), node[0]))
            path = made_here or self._owners.get((self._thread, node[0]), ())
        for module in reversed(list(dispatch.running_modules())):
            if id(module) not in self._paths:
                if isinstance(module, torch.fx.GraphModule):
                    continue  # the compiler's, not the user's
                self.name(module, path)
            path = self._paths[id(module)][0]
        return path

    def note_op(self) -> None:
        """Call at every op: the first one after a node is made is the op that the node differentiates."""
        node = threading.get_ident(), dispatch.last_node_number()
        if node not in self._owners:
            self._owners[node] = self.current()
