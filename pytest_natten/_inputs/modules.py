"""An `nn.Module` as a function that takes its parameters and buffers by keyword."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pytest_natten._inputs.domains.fixed import Fixed
from pytest_natten._model.spec import OpSpec
from pytest_natten._torch_private import ops
from pytest_natten._torch_private.twins import has_same_buffers, twin_of

_Kind = inspect.Parameter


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


class _Twinned(nn.Module):
    """Calls a twin, which keeps this call's state for a checkpoint that runs it again in the backward."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        # A new buffer, such as a longer rotary table, ends with its call. So must what is set along with it.
        self.set_with_buffers: list[tuple[nn.Module, str, Any]] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            output = self.module(*args, **kwargs)
            for module, name, value in self.set_with_buffers:
                setattr(module, name, value)
            return output
        twins: dict[nn.Module, nn.Module] = {}
        called = twin_of(self.module, twins)
        before = {module: dict(vars(twin)) for module, twin in twins.items()}
        output = called(*args, **kwargs)
        for module, twin in twins.items():
            changed = {name: v for name, v in vars(twin).items() if v is not before[module].get(name)}
            if has_same_buffers(module, twin):
                vars(module).update(changed)
            else:
                known = [name for owner, name, _ in self.set_with_buffers if owner is module]
                self.set_with_buffers += [
                    (module, k, getattr(module, k, None)) for k in changed if k not in known
                ]
        return output


def _with_state(module: nn.Module, keywords: tuple[tuple[str, str], ...]) -> Callable[..., Any]:
    twinned = _Twinned(module)
    # The module itself gets the state too, for any bound method of it that the twin holds.
    names = tuple((f"module.{name}", keyword) for name, keyword in keywords)

    def forward(*args: Any, **kwargs: Any) -> Any:
        state = {name: kwargs.pop(keyword) for name, keyword in names}
        return torch.func.functional_call(twinned, state, args, kwargs)

    own = [p for p in inspect.signature(module.forward).parameters.values() if p.kind != _Kind.VAR_KEYWORD]
    added = [_Kind(keyword, _Kind.KEYWORD_ONLY, annotation=Tensor) for _, keyword in keywords]
    forward.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    forward.__wrapped__ = module.forward  # type: ignore[attr-defined]
    return forward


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


def with_keywords(module: nn.Module) -> tuple[Callable[..., Any], dict[str, Tensor]]:
    if not (state := _state(module)):
        return module, {}
    keywords = _keywords(module)
    return _with_state(module, tuple(keywords.items())), {keywords[name]: t for name, t in state.items()}


def padding_rows(subject: object) -> dict[str, int]:
    """By keyword: the row of an embedding that gets no gradient, on purpose."""
    if not isinstance(module := ops.uncompiled(subject), nn.Module):
        return {}
    keywords, names = _keywords(module), {id(tensor): name for name, tensor in _state(module).items()}
    return {
        keywords[names[id(part.weight)]]: part.padding_idx
        for part in module.modules()
        if isinstance(part, nn.Embedding | nn.EmbeddingBag)
        if part.padding_idx is not None and id(part.weight) in names
    }


def with_matching_reference(spec: OpSpec, module: nn.Module) -> OpSpec:
    """The reference takes the module's keywords too. A module may update its buffers."""
    if not (state := with_keywords(module)[1]):
        return spec
    reference = spec.reference
    keywords, domains = _keywords(module), dict(spec.domains)
    if isinstance(reference, nn.Module):
        reference = _module_reference(module, reference)
    elif reference and not state.keys() <= inspect.signature(reference).parameters.keys():
        reference = _at_own_state(reference, tuple(state.items()))
        domains = {**{keyword: Fixed() for keyword in state}, **domains}
    buffers = (keywords[name] for name, _ in module.named_buffers())
    return replace(spec, reference=reference, domains=domains, mutates=(*spec.mutates, *buffers))
