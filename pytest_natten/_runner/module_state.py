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

from pytest_natten._util.paths import is_users_file

Variable = tuple[str, ...]  # a module's name, one of its globals, and any attributes of that

_SWITCHES = (str, float, type(None), enum.Enum, torch.dtype, torch.device)
_LARGEST_SETTING = 4096  # a larger int may be an address or a process id
_MAX_PATH = 5
_USED_BY_TORCH = ("sympy", "mpmath", "numpy", "networkx", "jinja2", "typing_extensions")
# Globals that ops have assigned in this process, such as a flag for "already built". Those are no switches.
_assigned: set[Variable] = set()


def _fingerprint(value: Any) -> str | None:
    """Comparable between processes. None for what is not a switch."""
    if isinstance(value, _SWITCHES) or (isinstance(value, int) and abs(value) <= _LARGEST_SETTING):
        return repr(value)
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


def _variables(owner: object, path: Variable, names: tuple[str, ...]) -> Iterator[tuple[Variable, object]]:
    members = getattr(owner, "__dict__", {}) if _is_users(owner) and len(path) < _MAX_PATH else {}
    for name in members.keys() & names:
        yield (*path, name), members[name]
        yield from _variables(members[name], (*path, name), names)


@contextlib.contextmanager
def reading() -> Iterator[dict[Variable, str]]:
    """Fills a dict with the fingerprints of the switches that the user's code in the block refers to."""
    ran: dict[types.CodeType, dict[str, Any]] = {}
    read: dict[Variable, str] = {}
    previous = sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and ran.setdefault(frame.f_code, frame.f_globals))
    try:
        yield read
    finally:
        sys.setprofile(previous)
    found: dict[Variable, object] = {}
    attributes: set[str] = set()
    for code, members in ran.items():
        module = sys.modules.get(members.get("__name__", ""))
        if module and vars(module) is members and module.__name__ != "__main__" and _is_users(module):
            found.update(_variables(module, (module.__name__,), code.co_names))
            steps = list(dis.get_instructions(code))
            _assigned.update((module.__name__, s.argval) for s in steps if s.opname == "STORE_GLOBAL")
            # What a forward stores on its `ctx` is often a copy of the very switch.
            attributes.update(
                s.argval for s in steps if s.opname == "STORE_ATTR" and "ctx" not in code.co_varnames
            )
    for variable, value in found.items():
        is_assigned = variable[:2] in _assigned or not attributes.isdisjoint(variable[2:])
        if not is_assigned and (fingerprint := _fingerprint(value)):
            read[variable] = fingerprint


def first_difference(read: Mapping[Variable, str]) -> str | None:
    """The name of a variable that another process has read, and that has another value in this one."""
    for variable, fingerprint in sorted(read.items()):
        with contextlib.suppress(KeyError):  # only the other one has it
            value: Any = sys.modules[variable[0]]
            for name in variable[1:]:
                value = getattr(value, "__dict__", {})[name]
            if _fingerprint(value) != fingerprint:
                return ".".join(variable)
    return None
