"""Takes a subject to a new process. Ops and importable code go by name, lambdas and closures by value."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import io
import marshal
import os
import pickle
import pkgutil
import sys
import traceback
import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pytest_natten._checks import registry
from pytest_natten._harness import state
from pytest_natten._harness.errors import summarize
from pytest_natten._harness.session import Subject
from pytest_natten._inputs.locate import registering_modules
from pytest_natten._runner.selection import Selection
from pytest_natten._torch_private import ops
from pytest_natten._triton_private import switch
from pytest_natten._util.paths import is_users_file


class NotRebuilt(Exception):
    """The op cannot be had in a new process. The argument is the reason."""


class Parcel(NamedTuple):
    folder: str
    path: list[str]
    files: dict[str, str]  # of the project's modules, which pytest may have loaded under any name
    unfinished: list[str]  # modules that are still being imported, and so would come here again
    imports: list[str]
    libraries: list[str]
    registrations: dict[str, str]  # what must then be registered for each op
    settings: dict[str, Any]
    content: bytes


def _file_of(module: object) -> str:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else ""


def project_modules() -> dict[str, types.ModuleType]:
    """The user's modules that are not installed."""
    files = ((name, module, _file_of(module)) for name, module in list(sys.modules.items()))
    return {
        name: module
        for name, module, file in files
        if os.path.isabs(file) and "-packages" not in file and is_users_file(file) and name != "__main__"
    }


def _operator(name: str, kind: str) -> Any:
    return {"definition": ops.definition, "packet": ops.packet, "overload": ops.lookup}[kind](name)


def _member(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _built_in_check(name: str) -> registry.Check:
    return registry.named([name])[0]


def _no_samples(make: object) -> list[Any]:
    return []


class _Needs:
    """What has to be imported and registered before the pickle loads."""

    def __init__(self, unfinished: list[str]) -> None:
        self.not_imported = {"__main__", *unfinished}
        self.modules: dict[str, None] = {}
        self.registrations: dict[str, str] = {}

    def module(self, name: str | None) -> None:
        module = sys.modules.get(name or "")
        if name == "__main__":  # a script is not run again, but what it imports may register ops
            members = vars(module).values()
            for each in (m.__name__ for m in members if isinstance(m, types.ModuleType) and m is not module):
                self.module(each)
        elif name and (file := _file_of(module)) and is_users_file(file):
            self.modules[name] = None

    def op(self, op: ops.OpOverload) -> None:
        if not ops.is_built_in(op) and op.name() not in self.registrations:
            self.registrations[op.name()] = ops.registrations(op)
            for module in registering_modules(op):
                self.module(module.__name__)

    def reduced(self, value: Any) -> Any:
        """How to pickle what cloudpickle does not know. None for anything else."""
        if issubclass(type(value), types.FunctionType | type):
            self.module(value.__module__)
        elif type(value) is types.CodeType:  # cloudpickle may drop the file's name, and with it the source
            return marshal.loads, (marshal.dumps(value),)
        elif issubclass(type(value), types.ModuleType) and type(value) is not types.ModuleType:
            return pkgutil.resolve_name, (value.__name__,)  # such as torch.backends.cudnn or torch.ops.mylib
        elif operator := ops.as_operator(value):
            is_packet = isinstance(operator, ops.OpOverloadPacket)
            for op in ops.overloads(operator) if isinstance(operator, ops.OpOverloadPacket) else [operator]:
                self.op(op)
            kind = "packet" if is_packet else "overload" if operator is value else "definition"
            return _operator, (ops.name_of(operator), kind)
        elif type(value) is registry.Check and value.is_built_in:
            return _built_in_check, (value.name,)
        elif switch.is_kernel(value):
            module = switch.function_of(value).__module__
            for name in (name for name, member in vars(sys.modules[module]).items() if member is value):
                return _member, (module, name)
        return None


def _pickled(content: object, needs: _Needs) -> bytes:
    # A tree that is run without being installed may lack it. Then only what has a name can travel.
    library = importlib.import_module("cloudpickle" if importlib.util.find_spec("cloudpickle") else "pickle")

    class Pickler(library.Pickler):  # type: ignore[name-defined]
        def reducer_override(self, value: Any) -> Any:
            if library is pickle:
                return needs.reduced(value) or NotImplemented
            if type(value) is types.FunctionType and value.__globals__.get("__name__") in needs.not_imported:
                # Dynamo looks a function's globals up in the module that they name, if they name one.
                self.globals_ref.setdefault(id(value.__globals__), {"__doc__": None})
            return needs.reduced(value) or super().reducer_override(value)

    # Only torch.save keeps the tensors that share a storage together.
    data, pickle_module = io.BytesIO(), types.SimpleNamespace(__name__=library.__name__, Pickler=Pickler)
    torch.save(content, data, pickle_module, pickle.HIGHEST_PROTOCOL)
    return data.getvalue()


def _settings() -> dict[str, Any]:
    """As a new thread has them, like any other worker: free of the caller's grad mode and autocast."""
    with ThreadPoolExecutor(1) as elsewhere:
        settings = elsewhere.submit(state.snapshot).result()
    return settings | state.read(["torch.get_num_threads()", *state.GPU_PRECISIONS])


def pack(subject: Subject, selection: Selection, modules: dict[str, types.ModuleType]) -> Parcel:
    """Raises NotRebuilt. `modules` are the `project_modules`."""
    callers = [(f.f_globals.get("__name__", ""), f.f_code.co_name) for f, _ in traceback.walk_stack(None)]
    unfinished = [name for name, function in callers if function == "<module>" and name in modules]
    needs = _Needs(unfinished)
    if subject.device.type != "cpu":
        needs.module(torch.get_device_module(subject.device).__name__)
    for name, module in modules.items():
        if Path(_file_of(module)).name == "conftest.py":
            needs.module(name)
    try:
        content = _pickled(
            (replace(subject, spec=replace(subject.spec, samples=_no_samples)), selection), needs
        )
    except Exception as error:
        hint = "" if importlib.util.find_spec("cloudpickle") else " without cloudpickle"
        raise NotRebuilt(f"it cannot be pickled{hint}: {summarize(error, 1)}") from error
    for name in (name for name, _ in callers if name in modules or name == "__main__"):
        needs.module(name)
    return Parcel(
        os.getcwd(),
        list(sys.path),
        {name: _file_of(module) for name, module in modules.items()},
        unfinished,
        [name for name in needs.modules if name not in unfinished],
        sorted(torch.ops.loaded_libraries),
        needs.registrations,
        _settings(),
        content,
    )


class _Finder:
    """Finds the parent's modules under the names that they have there."""

    def __init__(self, parcel: Parcel) -> None:
        self._files, self._unfinished = parcel.files, parcel.unfinished

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self._unfinished:
            raise ImportError(f"the checks were started while {name} was being imported")
        # The usual way goes first: the finder of an editable install may add to a package's path.
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        if name not in self._files and not any(each.startswith(f"{name}.") for each in self._files):
            return None
        usual = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if name not in self._files:
            return usual or importlib.machinery.ModuleSpec(name, None, is_package=True)
        is_same = usual and usual.origin == self._files[name]
        return usual if is_same else importlib.util.spec_from_file_location(name, self._files[name])


def _unregistered(parcel: Parcel) -> Iterator[str]:
    for name, expected in parcel.registrations.items():
        try:
            if ops.registrations(ops.lookup(name)) != expected:
                yield f"a part of {name} is registered inside a function or a script"
        except AttributeError:
            yield f"{name} is registered inside a function or a script"


def import_modules(parcel: Parcel) -> None:
    """In the new process. Raises NotRebuilt."""
    os.chdir(parcel.folder)
    sys.path[:] = parcel.path
    sys.meta_path[:] = [_Finder(parcel), *(each for each in sys.meta_path if not isinstance(each, _Finder))]
    importlib.invalidate_caches()
    failures = []
    for name in parcel.imports:
        try:
            importlib.import_module(name)
        except BaseException as error:  # it may not be needed
            failures.append(f"importing {name} raises {summarize(error, 1)}")
    for library in set(parcel.libraries) - torch.ops.loaded_libraries:
        with contextlib.suppress(OSError):
            torch.ops.load_library(library)
    if missing := next(_unregistered(parcel), None):
        raise NotRebuilt(next(iter(failures), missing))


def unpack(parcel: Parcel) -> tuple[Subject, Selection]:
    """After `import_modules`. Raises NotRebuilt."""
    state.restore(parcel.settings)
    try:
        return torch.load(io.BytesIO(parcel.content), weights_only=False)
    except Exception as error:
        raise NotRebuilt(f"it cannot be unpickled: {summarize(error, 1)}") from error
