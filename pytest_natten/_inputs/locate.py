"""Source that finds the op, or any other object of the user's, again in a new process."""

import ast
import functools
import inspect
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import torch

from pytest_natten._inputs.source import literal
from pytest_natten._model.spec import OpSpec
from pytest_natten._torch_private import ops
from pytest_natten._triton_private import switch
from pytest_natten._util.paths import is_users_file

_MAX_DEPTH = 4
_MAX_PICKLE = 1 << 20


def _module_in(file: str) -> types.ModuleType | None:
    return (
        next((m for m in list(sys.modules.values()) if vars(m).get("__file__") == file), None)
        if file
        else None
    )


def registering_modules(op: ops.OpOverload) -> list[types.ModuleType]:
    """Modules whose import may register the op, the likeliest first."""
    files = [place[0] for part in ("kernel", "fake", "backward") if (place := ops.source_of(op, part))]
    package = sys.modules.get(op.namespace)
    modules = [package] if package and vars(package).get("__file__") else []
    return [*modules, *filter(None, map(_module_in, files))]


class Locator:
    """Collects the statements that the returned expressions need."""

    def __init__(self) -> None:
        self.statements: list[str] = []

    def _need(self, statement: str) -> None:
        if statement not in self.statements:
            self.statements.append(statement)

    def _imported(self, module: types.ModuleType) -> str:
        file = vars(module).get("__file__")
        if file and is_users_file(file):
            return self._imported_from(file, module.__name__)
        return f"importlib.import_module({module.__name__!r})"

    def _imported_from(self, file: str, name: str) -> str:
        """Under the name that the module has now, if that leads to this file, and otherwise by its own."""
        path = Path(file).absolute()
        stem = path.parent if path.stem == "__init__" else path.with_name(path.name.partition(".")[0])
        parts = name.split(".")
        if list(stem.parts[-len(parts) :]) != parts:
            parts = [stem.name]
        self._need(f"sys.path.insert(0, {str(stem.parents[len(parts) - 1])!r})")
        return f"importlib.import_module({'.'.join(parts)!r})"

    def select_device(self, device: torch.device) -> None:
        if (
            device.type != "cpu"
            and (module := torch.get_device_module(device)).__name__ != f"torch.{device.type}"
        ):
            self._need(self._imported(module))  # a back end from outside torch
        if device.index:
            self._need(f"torch.accelerator.set_device_index({device.index})")

    def _registrations(self, op: ops.OpOverload) -> list[str]:
        """Statements that may register the op, the likeliest first."""
        libraries = (f"torch.ops.load_library({library!r})" for library in sorted(torch.ops.loaded_libraries))
        return list(dict.fromkeys([*map(self._imported, registering_modules(op)), *libraries]))

    def _operator(self, op: ops.OpOverload | ops.OpOverloadPacket) -> str:
        namespace, _, name = ops.name_of(op).partition("::")
        overload = op if isinstance(op, ops.OpOverload) else next(iter(ops.overloads(op)), None)
        if overload is not None and not ops.is_built_in(overload):
            registered = f"hasattr(torch.ops.{namespace}, {name.partition('.')[0]!r})"
            for load in self._registrations(overload):
                self._need(f"if not {registered}:\n    {load}")
            hint = f"{namespace}::{name} is registered inside a function: call that function above this line"
            self._need(f"if not {registered}:\n    sys.exit({hint!r})")
        suffix = ".default" if isinstance(op, ops.OpOverload) and "." not in name else ""
        return f"torch.ops.{namespace}.{name}{suffix}"

    def _by_name(self, value: Any) -> str | None:
        name = getattr(value, "__name__", "")
        for public in (torch, torch.nn.functional, torch.linalg, torch.special, torch.fft, torch.Tensor):
            for candidate in (name, name.partition("_")[2]):
                if candidate and getattr(public, candidate, None) is value:
                    return f"{'torch.Tensor' if public is torch.Tensor else public.__name__}.{candidate}"
        defined = switch.function_of(value) if switch.is_kernel(value) else value
        module = sys.modules.get(getattr(defined, "__module__", None) or "")
        for key, member in vars(module).items() if module else ():
            paths = [
                f".{field}"
                for field in ("op", "reference")
                if isinstance(member, OpSpec) and getattr(member, field) is value
            ]
            if member is value or paths:
                assert module
                return f"vars({self._imported(module)})[{key!r}]{''.join(paths[:1])}"
        return None

    def _by_source(self, function: types.FunctionType, depth: int) -> str | None:
        """A lambda or a nested function: its source again, with what it refers to."""
        code = function.__code__
        try:
            tree = ast.parse("".join(inspect.findsource(code)[0]))
        except (OSError, SyntaxError, TypeError):
            return None
        nodes = [
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.Lambda | ast.FunctionDef)
            and getattr(node, "name", "<lambda>") == code.co_name
            and code.co_firstlineno in [n.lineno for n in (node, *getattr(node, "decorator_list", ()))]
            and tuple(a.arg for a in (*node.args.posonlyargs, *node.args.args))
            == code.co_varnames[: code.co_argcount]
        ]
        if len(nodes) != 1:
            return None
        node, closure = nodes[0], inspect.getclosurevars(function)
        used = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
        used -= {argument.arg for argument in ast.walk(node) if isinstance(argument, ast.arg)} - set(
            code.co_freevars
        )
        used -= set(code.co_varnames)
        known = {**function.__globals__, **closure.nonlocals}
        bound = ", ".join(
            f"{key!r}: {self.expression(known[key], key, depth + 1)}" for key in sorted(used & set(known))
        )
        if isinstance(node, ast.Lambda):
            return f"eval({ast.unparse(node)!r}, {{{bound}}})"
        node.decorator_list = []
        scope = f"scope{len(self.statements)}"
        self.statements.append(f"{scope} = {{{bound}}}\nexec({ast.unparse(node)!r}, {scope})")
        return f"{scope}[{node.name!r}]"

    def _pickled(self, module: torch.nn.Module) -> str | None:
        try:
            data = pickle.dumps(module)
        except Exception:  # a module's own __getstate__ may raise anything
            return None
        for part in module.modules():
            self._imported(sys.modules[type(part).__module__])
        return f"importlib.import_module('pickle').loads({data!r})" if len(data) < _MAX_PICKLE else None

    def expression(self, value: Any, name: str, depth: int = 0) -> str:
        if (text := literal(value)) is not None:
            return text
        if operator := ops.as_operator(value):
            return self._operator(operator)
        if isinstance(value, types.ModuleType):
            return "torch" if value is torch else self._imported(value)
        if isinstance(value, torch.Generator):
            return f"torch.Generator({str(value.device)!r}).manual_seed({value.initial_seed()})"
        if isinstance(value, functools.partial):
            parts = [self.expression(part, name, depth) for part in (value.func, *value.args)]
            parts += [
                f"**{{{key!r}: {self.expression(v, name, depth)}}}" for key, v in value.keywords.items()
            ]
            return f"importlib.import_module('functools').partial({', '.join(parts)})"
        if type(value) in (list, tuple) and depth < _MAX_DEPTH:
            items = ", ".join(self.expression(item, name, depth + 1) for item in value)
            return f"{type(value).__name__}([{items}])"
        found = self._by_name(value)
        if found is None and isinstance(value, types.FunctionType) and depth < _MAX_DEPTH:
            found = self._by_source(value, depth)
        if found is None and isinstance(value, torch.nn.Module):
            found = self._pickled(value)
        return found or f"sys.exit({f'{name} cannot be imported: replace this call with it'!r})"
