"""Subjects that are no registered op: `autograd.Function` classes, modules and launchers of kernels."""

import functools
import importlib
import inspect
import linecache
import re
import sys
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pytest_natten._inputs.domains.fixed import Fixed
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
def _applying(function: Any) -> Callable[..., Any]:
    """`function.apply`, with the names and defaults of its forward. `apply` itself takes no keywords."""
    parameters = list(inspect.signature(function.forward).parameters.values())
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
    apply.__wrapped__ = function.forward  # type: ignore[attr-defined]
    return apply


def _state(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _keywords(module: nn.Module) -> dict[str, str]:
    """The keyword under which each parameter and buffer is passed: `proj.weight` is `proj_weight`."""
    taken, found = set(inspect.signature(module.forward).parameters), {}
    for name in _state(module):
        keyword = re.sub(r"^(?=\d)|\W", "_", name)
        while keyword in taken:
            keyword += "_"
        taken.add(keyword)
        found[name] = keyword
    return found


def _with_state(module: nn.Module, keywords: tuple[tuple[str, str], ...]) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        state = {name: kwargs.pop(keyword) for name, keyword in keywords}
        return torch.func.functional_call(module, state, args, kwargs)

    own = [p for p in inspect.signature(module.forward).parameters.values() if p.kind != _Kind.VAR_KEYWORD]
    added = [_Kind(keyword, _Kind.KEYWORD_ONLY, annotation=Tensor) for _, keyword in keywords]
    forward.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    forward.__wrapped__ = module.forward  # type: ignore[attr-defined]
    return forward


def as_function(subject: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Tensor]]:
    """A function with a signature, and the keywords to add to each call: a module's state."""
    subject = ops.uncompiled(subject)  # or varied inputs would use up its recompiles
    if function := function_class(subject):
        return _applying(function), {}
    if not (isinstance(subject, nn.Module) and (state := _state(subject))):
        return subject, {}
    keywords = _keywords(subject)
    return _with_state(subject, tuple(keywords.items())), {keywords[name]: t for name, t in state.items()}


def _module_reference(module: nn.Module, reference: nn.Module) -> Callable[..., Any]:
    """Its state is matched with the module's by name, or else in order."""
    ours, theirs, keywords = _state(module), _state(reference), _keywords(module)
    names = list(ours if ours.keys() == theirs.keys() else theirs)
    if [theirs[name].shape for name in names] != [tensor.shape for tensor in ours.values()]:
        shapes = ({name: list(t.shape) for name, t in state.items()} for state in (theirs, ours))
        raise ValueError("the reference has the state {}, and the module has {}".format(*shapes))
    return _with_state(reference, tuple(zip(names, keywords.values(), strict=True)))


def _at_own_state(reference: Callable[..., Any], state: tuple[tuple[str, Tensor], ...]) -> Callable[..., Any]:
    def at_own_state(*args: Any, **kwargs: Any) -> Any:
        for keyword, own in state:
            given = kwargs.pop(keyword)
            if given.requires_grad or not torch.equal(given.cpu().double(), own.cpu().double()):
                raise NotImplementedError(f"the reference does not take {keyword}")
        return reference(*args, **kwargs)

    return at_own_state


def with_plain_reference(spec: OpSpec) -> OpSpec:
    """With a reference that takes what `as_function(spec.op)` takes. A module may update its buffers."""
    spec = replace(spec, reference=ops.uncompiled(spec.reference))
    module, reference = ops.uncompiled(spec.op), spec.reference
    if function := function_class(reference):
        return replace(spec, reference=_applying(function))
    if not (isinstance(module, nn.Module) and (state := as_function(module)[1])):
        return spec
    keywords, domains = _keywords(module), dict(spec.domains)
    if isinstance(reference, nn.Module):
        reference = _module_reference(module, reference)
    elif reference and not state.keys() <= inspect.signature(reference).parameters.keys():
        reference = _at_own_state(reference, tuple(state.items()))
        domains = {**{keyword: Fixed() for keyword in state}, **domains}
    buffers = (keywords[name] for name, _ in module.named_buffers())
    return replace(spec, reference=reference, domains=domains, mutates=(*spec.mutates, *buffers))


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
