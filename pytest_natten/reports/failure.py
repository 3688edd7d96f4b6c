"""Turns a mismatch into a message that can be acted on without opening the plugin's source."""

import shlex
import textwrap
from pathlib import Path
from typing import Any

from .._engine.case import Case
from .._engine.errors import summarize, users_frame
from .._engine.tracing import forward_ops
from .._torch_private import ops
from ..checks.registry import Mismatch
from ..meters.breaks import short_path
from .describe import describe_call, describe_value

_LABEL_WIDTH = 16
_TEXT_WIDTH = 100


def place_of(case: Case, mismatch: Mismatch, may_run: bool) -> tuple[str, int] | None:
    """Where the fix most likely goes."""
    if place := mismatch.place or (mismatch.error and users_frame(mismatch.error)):
        return place
    op = mismatch.inner or case.overload
    if op is None and may_run and not case.root.refusal:
        op = next(iter(forward_ops(case)), None)
    if op is not None:
        return ops.source_of(op, mismatch.part)
    code = getattr(case.function, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else None


def _row(label: str, text: str, wrap: bool = False) -> str:
    lines = textwrap.wrap(text, _TEXT_WIDTH) if wrap else text.splitlines()
    return f"  {label:<{_LABEL_WIDTH - 1}} " + ("\n  " + " " * _LABEL_WIDTH).join(lines)


def failure_message(
    name: str, check: str, case: Case, mismatch: Mismatch, place: tuple[str, int] | None, repro: Path | None
) -> str:
    inside = mismatch.inner is not None and mismatch.inner != case.overload
    facts: dict[str, Any] = {
        "in a call of": mismatch.inner.name() if inside and mismatch.inner else "",
        "smallest input": describe_call(mismatch.shown or case.call),
        "varied": str(case.variation) if case.variation.changes else "",
        **{label: describe_value(value) for label, value in mismatch.rows.items()},
        "error": summarize(mismatch.error) if mismatch.error else "",
    }
    advice = {"effect": mismatch.effect, "likely cause": mismatch.cause, "fix": mismatch.fix}
    pointers = {
        "where": f"{short_path(place[0])}:{place[1]}" if place else "",
        "reproduce": f"python {shlex.quote(short_path(str(repro)))}" if repro else "",
    }
    return "\n".join(
        [
            f"{name} failed {check}: {mismatch.summary}",
            *(_row(label, text) for label, text in facts.items() if text),
            *(_row(label, text, wrap=True) for label, text in advice.items() if text),
            *(_row(label, text) for label, text in pointers.items() if text),
        ]
    )
