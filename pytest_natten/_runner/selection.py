"""Which checks run on an op."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from pytest_natten._checks import registry
from pytest_natten._checks.registry import Check
from pytest_natten._model.families import DEVICE_FAMILY
from pytest_natten._model.results import REQUIRED, Result
from pytest_natten._model.spec import OpSpec


class Selection:
    """Which checks run on an op, which of them may not skip, and which are left out, with a reason.

    A check stops at its first failure unless it is named in `exhaustive`. Then it goes on, and gives one
    result for each distinct fault.
    """

    def __init__(
        self,
        spec: OpSpec,
        checks: Sequence[str] = (),
        require: Sequence[str] = (),
        skip: Sequence[str] = (),
        exhaustive: Sequence[str] = (),
    ) -> None:
        self.required = {check.name for check in registry.required([*spec.require, *require])}
        self.exhaustive = {check.name for check in registry.named(exhaustive)}
        wanted = {check.name for check in registry.named(checks or ["default"])}
        # A narrowed run stays narrow: only checks that run on request are added by being required.
        self.checks = [
            c
            for c in registry.all_checks()
            if c.name in wanted or (c.name in self.required and not c.default)
        ]
        reasons = {
            **dict.fromkeys(skip, ""),
            **(spec.skip if isinstance(spec.skip, Mapping) else dict.fromkeys(spec.skip, "")),
        }
        self.left_out = {
            check.name: reason or "left out on request"
            for name, reason in reasons.items()
            for check in registry.named([name])
        }
        self.asked_for = {
            check.name for check in registry.named(() if {"default", "all"} & set(checks) else checks)
        } | self.required
        self._named = {*checks, *spec.require, *require}
        self.active = [check for check in self.checks if check.name not in self.left_out]

    def on(self, device: torch.device, beside_accelerator: bool = False) -> list[Check]:
        """The checks that give a result on this device, in a run that may have an accelerator too."""
        named = set() if beside_accelerator else self._named
        return [
            check
            for check in self.checks
            if device.type != "cpu" or not check.accelerated or {check.name, DEVICE_FAMILY} & named
        ]

    def finish(self, result: Result) -> Result:
        """A required check fails where it would skip."""
        if result.status != "skipped" or result.check not in self.required or result.check in self.left_out:
            return result
        summary = f"the check is required, and was skipped because {result.message}"
        message = f"{result.op} failed {result.check}: {summary}"
        return replace(
            result, status="failed", message=message, summary=summary, code=REQUIRED, severity="minor"
        )
