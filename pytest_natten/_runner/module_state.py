"""Gives a new process the switches that the op reads, where a test has set them in this one.

A fixture may choose a back end by a module's variable. The new process would check the default one instead.
"""

import contextlib
import dis
import enum
import functools
import inspect
import itertools
import pkgutil
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch

from pytest_natten._util.paths import is_users_file

Variable = tuple[str, ...]  # a module's name, one of its globals, and perhaps an attribute of that

# Not numbers: one may be a descriptor, an address or an id that holds in its own process alone.
_SWITCHES = (bool, str, type(None), enum.Enum, torch.dtype, torch.device)
# The names that ops have assigned in this process, such as a flag for "already built". Those are no switches.
_assigned: set[str] = set()


def _fingerprint(value: object) -> str | None:
    """Comparable between processes. None for what is not a switch."""
    if isinstance(value, _SWITCHES):
        return repr(value)
    if type(value) is types.FunctionType:
        return (
            f"{value.__code__.co_name} in {value.__globals__.get('__name__')}:{value.__code__.co_firstlineno}"
        )
    return "a mock" if isinstance(value, mock.NonCallableMock) else None


def _is_users(owner: object) -> bool:
    module = inspect.getmodule(owner if isinstance(owner, types.ModuleType | type) else type(owner))
    return type(owner) is types.SimpleNamespace or is_users_file(getattr(module, "__file__", None) or "<>")


def _variables(code: types.CodeType, module: str) -> Iterator[tuple[Variable, object]]:
    members = vars(sys.modules[module])
    for name in members.keys() & code.co_names:
        yield (module, name), members[name]
        if _is_users(members[name]):
            own = getattr(members[name], "__dict__", {})
            yield from (((module, name, each), own[each]) for each in own.keys() & code.co_names)


def _assignments(code: types.CodeType) -> Iterator[str]:
    for owner, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_ATTR" and "ctx" not in str(owner.argval)):
            yield step.argval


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
    for code, members in ran.items():
        module = members.get("__name__", "")
        if is_users_file(code.co_filename) and getattr(sys.modules.get(module), "__dict__", None) is members:
            _assigned.update(_assignments(code))
            found.update(_variables(code, module))
    for variable, value in found.items():
        if variable[-1] not in _assigned and (fingerprint := _fingerprint(value)):
            read[variable] = fingerprint


def differing(read: Mapping[Variable, str]) -> dict[Variable, object]:
    """This process's values of those that another has read differently."""
    found: dict[Variable, object] = {}
    for variable, fingerprint in read.items():
        with contextlib.suppress(KeyError, AttributeError):  # only the other one has it
            value = functools.reduce(getattr, variable[1:], sys.modules[variable[0]])
            if _fingerprint(value) not in (None, fingerprint):
                found[variable] = value
    return found


@contextlib.contextmanager
def applied(values: Mapping[Variable, object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (module, *path, name), value in values.items():
            owner = pkgutil.resolve_name(f"{module}:{'.'.join(path)}")
            stack.enter_context(mock.patch.object(owner, name, value))
        yield
