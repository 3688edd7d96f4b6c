"""Hand-written known failures: `OP CHECK[/FAULT][,CHECK...][[DEVICE]] REASON`."""

import re
from dataclasses import dataclass

from pytest_natten._baseline.faults import Fault

EVERY_FAULT = Fault("*")
_CHECK = r"[A-Za-z_][\w.]*(?:/(?:\*|[\w.-]*\w(?:@[\w.+]+)?))?"
_LINE = re.compile(
    rf"(?P<op>\S+)\s+(?P<checks>(?:{_CHECK}\s*,\s*)*{_CHECK})(?:\s*\[(?P<devices>[^\]]*)\])?"
    r"[:=#-]*\s[\s:=#-]*(?!\.\w+\s)(?P<reason>[^\s:=#\[,/@+-].*)"
)
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|hpu|mtia|npu|xla|privateuseone)(:\d+)?")
# Taken for a part of the reason, it would widen the excuse to every device.
_DEVICES = rf"\s*{_DEVICE.pattern}([\s,]+{_DEVICE.pattern})*\s*"
_LATE_DEVICE = re.compile(
    rf"^\({_DEVICES}\)|\s\[{_DEVICES}\]|^(?=\w+:\d){_DEVICE.pattern}|^\(?{_DEVICE.pattern}(?=[ -]only\b)",
    re.IGNORECASE,
)


def matches(pattern: str, op: str) -> bool:
    """`*` in the pattern stands for any text."""
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), op, re.DOTALL))


@dataclass(frozen=True)
class KnownFailure:
    op: str
    check: str  # or a family
    fault: Fault | None  # None for the first that the check finds
    device: str | None
    reason: str

    def names_check(self, check: str) -> bool:
        return check == self.check or check.startswith(f"{self.check}.")

    def applies_to(self, op: str, check: str, device: str) -> bool:
        here = self.device in (None, device, device.partition(":")[0])
        return here and self.names_check(check) and matches(self.op, op)

    def is_wide(self, check: str) -> bool:
        """It names many ops or checks, so some of them may pass."""
        return "*" in self.op or check != self.check


def _devices(text: str | None) -> list[str | None]:
    if text is None:
        return [None]
    names: list[str | None] = [*text.lower().replace(",", " ").split()]
    if not names or not all(_DEVICE.fullmatch(name or "") for name in names):
        raise ValueError(f"[{text}] is not a device, such as [cuda]. A reason cannot start with a bracket")
    return names


def parse(line: str) -> list[KnownFailure]:
    if line.startswith(("#", ";")):
        return []
    match = _LINE.fullmatch(line)
    if not match:
        raise ValueError(
            f"cannot read {line!r}. Write the op, the check and a reason, "
            "as in: mylib::rms_norm fake.strides the fake kernel is fixed in 2.1"
        )
    if not match["devices"] and (late := _LATE_DEVICE.search(match["reason"])):
        devices = late[0].strip("()[] ").lower()
        raise ValueError(f"in {line!r}, write the device as [{devices}], right after the check")
    op = match["op"].rstrip(":").removesuffix(".default")
    return [
        KnownFailure(op, check, Fault.parse(fault) if fault else None, device, match["reason"])
        for check, _, fault in (text.strip().partition("/") for text in match["checks"].split(","))
        for device in _devices(match["devices"])
    ]
