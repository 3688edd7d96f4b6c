"""Finds the switches that the op reads, and that a test has set in this process alone.

A fixture may choose a back end by a module's variable, and a new process would check the default one.
The values are never sent: a part of a module's state, without the rest, would break a healthy op.
"""

import contextlib
import dis
import enum
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pytest_natten._inputs.call import is_plain
from pytest_natten._util.paths import is_users_file

Variable = tuple[str, ...]  # a module's name, one of its globals, and any attributes or keys of that
_Steps = list[dis.Instruction]

_SWITCHES = (str, float, type(None), enum.Enum, torch.dtype, torch.device)
_LARGEST_SETTING = 4096  # a larger int may be an address or a process id
_MAX_PATH = 5
_MAX_FUNCTIONS = 500
_COMPARED_ELEMENTS = 256
_USED_BY_TORCH = ("sympy", "mpmath", "numpy", "networkx", "jinja2", "typing_extensions")
# Globals that ops have assigned in this process, such as a flag for "already built". Those are no switches.
_assigned: set[Variable] = set()


def _is_table(value: Any) -> bool:
    return is_plain(value) or type(value).__name__ == "ndarray"


def _fingerprint(value: Any) -> str | None:
    """Comparable between processes. None for what is not a switch."""
    if isinstance(value, _SWITCHES) or (isinstance(value, int) and abs(value) <= _LARGEST_SETTING):
        return repr(value)
    if _is_table(value):
        return repr((tuple(value.shape), value.flatten()[:_COMPARED_ELEMENTS].tolist()))
    if isinstance(value, functools.partial):
        return _fingerprint(value.func)
    if type(value) is types.FunctionType:
        return f"{value.__code__.co_name} of {value.__globals__.get('__name__')}"
    return str(getattr(value, "__name__", type(value).__name__)) if callable(value) else None


def _is_users(owner: object) -> bool:
    module = inspect.getmodule(owner if isinstance(owner, types.ModuleType | type) else type(owner))
    if not module or module.__name__.partition(".")[0] in _USED_BY_TORCH:
        return False
    return type(owner) is types.SimpleNamespace or is_users_file(vars(module).get("__file__") or "<built in>")


def _members(owner: object) -> Mapping[Any, Any]:
    if isinstance(owner, torch.nn.Module):
        return {**vars(owner), **dict(owner.named_parameters()), **dict(owner.named_buffers())}
    return owner if type(owner) is dict else getattr(owner, "__dict__", {})


def _variables(owner: object, path: Variable, names: set[str]) -> Iterator[tuple[Variable, object]]:
    """What `names` reach from `owner`. Code need not name a key of a dict, or a parameter, to read it."""
    is_container = type(owner) is dict or isinstance(owner, torch.nn.Module)
    members = _members(owner) if (is_container or _is_users(owner)) and len(path) < _MAX_PATH else {}
    for name, member in list(members.items()):
        is_content = type(owner) is dict or (is_container and _is_table(member))
        if type(name) is str and (name in names or is_content):
            yield (*path, name), member
            yield from _variables(member, (*path, name), names)


def _names(code: types.CodeType) -> set[str]:
    return {*code.co_names, code.co_name, *(each for each in code.co_consts if type(each) is str)}


def _module_of(members: dict[str, Any]) -> types.ModuleType | None:
    """None for the globals of a function that came by value."""
    module = sys.modules.get(members.get("__name__", ""))
    is_its = module and vars(module) is members and module.__name__ != "__main__"
    return module if is_its and _is_users(module) else None


def _imported_by(steps: _Steps, module: types.ModuleType) -> Iterator[types.ModuleType]:
    for name in (step.argval for step in steps if step.opname == "IMPORT_NAME"):
        yield from filter(None, map(sys.modules.get, (name, f"{module.__package__}.{name}".rstrip("."))))


def _read_by(steps: _Steps, module: types.ModuleType, names: set[str]) -> dict[Variable, object]:
    owners = module, *_imported_by(steps, module)
    return {path: value for each in owners for path, value in _variables(each, (each.__name__,), names)}


def _assigned_by(steps: _Steps, module: str, read: Mapping[Variable, object]) -> Iterator[Variable]:
    """The globals that it assigns, and the dicts that it fills."""
    yield from ((module, step.argval) for step in steps if step.opname == "STORE_GLOBAL")
    stores = (place for place, step in enumerate(steps) if step.opname == "STORE_SUBSCR")
    filled = [step.argval for place in stores for step in steps[max(place - 3, 0) : place]]
    yield from (path for path, value in read.items() if type(value) is dict and path[-1] in filled)


def _reached(ran: dict[types.CodeType, dict[str, Any]], classes: set[type]) -> dict[Variable, object]:
    """The variables that this code names, or any function that it names, but does not itself assign."""
    found: dict[Variable, object] = {}
    attributes: set[str] = set()
    named: set[str] = set()
    queue = [(code, module) for code, members in ran.items() if (module := _module_of(members))]
    for code, module in queue:
        names, steps = _names(code), list(dis.get_instructions(code))
        read = _read_by(steps, module, names)
        found |= read
        named |= names
        _assigned.update(_assigned_by(steps, module.__name__, read))
        if "ctx" not in code.co_varnames:  # what a forward stores there is often a copy of the very switch
            attributes.update(step.argval for step in steps if step.opname == "STORE_ATTR")
        for function in filter(inspect.isfunction, read.values()):
            entry = function.__code__, _module_of(function.__globals__)
            if entry[1] and entry not in queue and len(queue) < _MAX_FUNCTIONS:
                queue.append((entry[0], entry[1]))
    for base in {base for each in classes for base in each.__mro__}:
        found.update(_variables(base, (base.__module__, *base.__qualname__.split(".")), named))
    return {
        path: value
        for path, value in found.items()
        if attributes.isdisjoint(path[2:])
        and not any(path[:end] in _assigned for end in range(_MAX_PATH + 1))
    }


@contextlib.contextmanager
def reading(tables: bool) -> Iterator[dict[Variable, str]]:
    """Fills a dict with the fingerprints of the switches that the user's code in the block refers to."""
    ran: dict[types.CodeType, dict[str, Any]] = {}
    classes: set[type] = set()
    read: dict[Variable, str] = {}

    def note(frame: types.FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code not in ran:
            ran[frame.f_code] = frame.f_globals
            if frame.f_code.co_varnames[:1] == ("self",):
                classes.add(type(frame.f_locals.get("self")))

    previous = sys.getprofile()
    sys.setprofile(note)
    try:
        yield read
    finally:
        sys.setprofile(previous)
    for variable, value in _reached(ran, classes).items():
        if (tables or not _is_table(value)) and (fingerprint := _fingerprint(value)):
            read[variable] = fingerprint


def first_difference(read: Mapping[Variable, str]) -> str | None:
    """The name of a variable that another process has read, and that has another value in this one."""
    for variable, fingerprint in sorted(read.items()):
        with contextlib.suppress(KeyError):  # only the other one has it
            value: Any = sys.modules[variable[0]]
            for name in variable[1:]:
                value = _members(value)[name]
            if _fingerprint(value) != fingerprint:
                return ".".join(variable)
    return None
