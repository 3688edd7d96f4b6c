"""Makes what a `Runner` checks out of a spec and its samples."""

import os
import sys

import torch

from pytest_natten._harness.session import Subject
from pytest_natten._inputs.functions import function_class, with_plain_reference
from pytest_natten._inputs.samples import BoundSample
from pytest_natten._inputs.variations import KINDS
from pytest_natten._model.settings import Settings
from pytest_natten._model.spec import OpSpec
from pytest_natten._planning import fuzz
from pytest_natten._torch_private import ops


def name_of(spec: OpSpec) -> str:
    if spec.name:
        return spec.name
    if operator := ops.as_operator(spec.op):
        return ops.name_of(operator)
    function = function_class(spec.op) or getattr(spec.op, "func", spec.op)  # a functools.partial
    return getattr(function, "__name__", type(function).__name__)


def new_subject(
    spec: OpSpec, samples: list[BoundSample], settings: Settings, recorded: bool = False
) -> Subject:
    if unknown := [kind for kind in spec.valid if kind not in KINDS]:
        raise ValueError(f"valid={unknown[0]!r} is not a kind of variation; the kinds are {', '.join(KINDS)}")
    device = next((sample.device for sample in samples if sample.device.type != "cpu"), torch.device("cpu"))
    if settings.isolation == "fork" and not (hasattr(os, "fork") and device.type == "cpu"):
        raise ValueError(
            f"isolation='fork' needs CPU tensors and os.fork; this is {device} on {sys.platform}"
        )
    spec = with_plain_reference(spec)
    for sample in samples:
        sample.declare(spec)
    fuzz.draws(settings.seed, settings.examples)  # cached here, so that every worker inherits them
    has_default = torch.get_default_device().type == device.type != "cpu"
    return Subject(name_of(spec), spec, samples, device, settings, recorded, has_default_device=has_default)
