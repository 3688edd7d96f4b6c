"""Subjects that are no registered op: `autograd.Function` classes, modules and launchers of kernels."""

import functools
import importlib
import inspect
import linecache
import sys
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pytest_natten._inputs import modules
from pytest_natten._model.spec import OpSpec
from pytest_natten._torch_private import ops

_Kind = inspect.Parameter


def function_class(value: Any) -> Any:
    """The `autograd.Function` that `value` is, or is the `apply` of. None for anything else."""
    owner = getattr(value, "__self__", None) if getattr(value, "__name__", "") == "apply" else value
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def takes_ctx(function: Any) -> bool:
    return function.setup_context is torch.autograd.Function.setup_context


@functools.cache
def _applying(function: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`function.apply`, with the names and defaults of its forward. `apply` itself takes no keywords.

    `forward` is part of the key, because recording replaces it for a while with one that does not pickle.
    """
    parameters = list(inspect.signature(forward).parameters.values())
    parameters = parameters[takes_ctx(function) and parameters[0].kind != _Kind.VAR_POSITIONAL :]
    names = tuple(
        p.name for p in parameters if p.kind in (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)
    )
    defaults = tuple((p.name, p.default) for p in parameters if p.default is not p.empty)

    def apply(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function.apply(*args)
        known = {**dict(defaults), **kwargs}
        end = max([names.index(name) for name in kwargs]) + 1
        return function.apply(*args, *[known[name] for name in names[len(args) : end]])

    apply.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    apply.__wrapped__ = forward  # type: ignore[attr-defined]
    return apply


def as_function(subject: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Tensor]]:
    """A function with a signature, and the keywords to add to each call: a module's state."""
    subject = ops.uncompiled(subject)
    if function := function_class(subject):
        return _applying(function, function.forward), {}
    return modules.with_keywords(subject) if isinstance(subject, nn.Module) else (subject, {})


def with_plain_reference(spec: OpSpec) -> OpSpec:
    """With a reference that takes what `as_function(spec.op)` takes."""
    spec, subject = replace(spec, reference=ops.uncompiled(spec.reference)), ops.uncompiled(spec.op)
    if function := function_class(spec.reference):
        return replace(spec, reference=_applying(function, function.forward))
    return modules.with_matching_reference(spec, subject) if isinstance(subject, nn.Module) else spec


def lookup(name: str) -> Any:
    """The op `namespace::name`, or the function `package.module:name`."""
    if "::" in name:
        return ops.lookup(name)
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)


def mentions_triton(function: Callable[..., Any], beside: types.ModuleType | None) -> bool:
    """The function's file or `beside` names Triton, or a module of the function's package has imported it."""
    operator = ops.as_operator(function)
    if operator is None:
        name = (
            getattr(function_class(function) or getattr(function, "func", function), "__module__", None) or ""
        )
        files = [getattr(sys.modules.get(name), "__file__", None)]
    else:
        overloads = [operator] if isinstance(operator, ops.OpOverload) else ops.overloads(operator)
        name = ops.name_of(operator).partition("::")[0]
        files = [place[0] for op in overloads if (place := ops.source_of(op, "kernel"))]
    files.append(getattr(beside, "__file__", None))
    if any("triton" in line.lower() for file in filter(None, files) for line in linecache.getlines(file)):
        return True
    package = name.partition(".")[0]
    return package != "torch" and any(
        key.partition(".")[0] == package and "triton" in getattr(module, "__dict__", ())
        for key, module in list(sys.modules.items())
    )
