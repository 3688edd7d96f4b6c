"""Turns a mismatch into a message that can be acted on without opening the plugin's source."""

import contextlib
import inspect
import linecache
import shlex
import sys
import textwrap
import traceback
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pytest_natten._checks.registry import Mismatch
from pytest_natten._diagnosis.repro import script_path, write_repro
from pytest_natten._harness.backward import Graph, differentiable
from pytest_natten._harness.case import Case
from pytest_natten._harness.errors import Fatal, OpError, summarize, users_frame
from pytest_natten._harness.tracing import forward_ops
from pytest_natten._inputs.describe import describe_call, describe_value
from pytest_natten._torch_private import ops
from pytest_natten._util.files import ignore_folder
from pytest_natten._util.paths import is_users_file, short_path

_LABEL_WIDTH = 16
_TEXT_WIDTH = 100
_MAX_DECORATOR_LINES = 40


def _only_passes_on(code: CodeType) -> bool:
    """The wrapper that a decorator puts around a function: it takes *args and has a function to call."""
    return bool(code.co_flags & inspect.CO_VARARGS and code.co_freevars and code.co_argcount <= 1)


def _is_decorator(frame: FrameType) -> bool:
    passes_all_on = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    return frame.f_code.co_flags & passes_all_on == passes_all_on and bool(frame.f_code.co_freevars)


def _first_users_function(case: Case, backward: bool) -> tuple[str, int] | None:
    """The first of the user's Python functions that the dispatcher, or the backward, calls."""
    found: list[tuple[str, int]] = []

    def on_event(frame: FrameType, event: str, arg: Any) -> None:
        if (
            event == "call"
            and is_users_file(frame.f_code.co_filename)
            and not found
            and not _is_decorator(frame)
        ):
            callers = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
            if (backward or ops.OpOverload.__module__ in callers) and not _only_passes_on(frame.f_code):
                found.append((frame.f_code.co_filename, frame.f_code.co_firstlineno))

    with contextlib.suppress(OpError, Fatal), case.session.step("probe", case.variation):
        graph = Graph(case, case.call.copy(), differentiable(case).labels) if backward else None
        previous = sys.getprofile()
        sys.setprofile(on_event)
        try:
            graph.gradients() if graph else case.run(case.call.copy())
        finally:
            sys.setprofile(previous)
    return found[0] if found else None


def _place_of(case: Case, mismatch: Mismatch, may_run: bool) -> tuple[str, int] | None:
    """Where the fix most likely goes."""
    if place := mismatch.place or (mismatch.error and users_frame(mismatch.error)):
        return place
    may_run = may_run and not case.refusal
    op = mismatch.inner or case.overload or (next(iter(forward_ops(case)), None) if may_run else None)
    # A registration through Library records only the line on which the Library was made.
    traceable = (
        may_run and mismatch.part in ("kernel", "backward") and op in (case.overload, *forward_ops(case)[:1])
    )
    if traceable and (place := _first_users_function(case, mismatch.part == "backward")):
        return place
    if op is not None:
        place = ops.source_of(op, mismatch.part)
        # A native library records the paths of the machine that built it.
        return place if place and Path(place[0]).is_file() else None
    code = getattr(inspect.unwrap(case.function), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else None


def _past_decorators(file: str, line: int) -> tuple[str, int]:
    """Python counts a decorated function from its first decorator."""
    if not linecache.getline(file, line).lstrip().startswith("@"):
        return file, line
    following = (
        n
        for n in range(line, line + _MAX_DECORATOR_LINES)
        if linecache.getline(file, n).split()[:1] == ["def"]
    )
    return file, next(following, line)


def _outside_domain(case: Case) -> dict[str, str]:
    """For an input that the sample does not evidently allow: the options that would declare it invalid."""
    lines = [line for change in case.variation.changes if (line := change.exclusion(case.sample))]
    if not lines:
        return {}
    where = "return it from pytest_natten_describe" if case.session.subject.recorded else "declare it invalid"
    return {
        "domain": "\n".join(
            [f"This input is outside what the sample shows. If callers never pass it, {where}:", *lines]
        )
    }


def _row(label: str, text: str, wrap: bool = False) -> str:
    lines = textwrap.wrap(text, _TEXT_WIDTH) if wrap else text.splitlines()
    return f"  {label:<{_LABEL_WIDTH - 1}} " + ("\n  " + " " * _LABEL_WIDTH).join(lines)


def _message(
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
        **_outside_domain(case),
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


class Explanation(NamedTuple):
    message: str
    file: str | None
    line: int | None
    repro: str | None


def explain(check: str, case: Case, mismatch: Mismatch, number: int, may_run: bool) -> Explanation:
    """Also writes the script. `number` counts the check's faults. A fatal input may not run again."""
    session, name = case.session, case.session.subject.name
    place, path = _place_of(case, mismatch, may_run), None
    place = place and _past_decorators(*place)
    if mismatch.script:
        written = case.eager.written if may_run and not case.refusal else case.declared_written
        path = script_path(
            session.settings.repro_dir, name, check + f"-{number}" * (number > 1), session.device
        )
        try:
            write_repro(path, f"{name} failed {check}: {mismatch.summary}", case, mismatch, sorted(written))
            ignore_folder(path.parent)
        except Exception as error:  # such as an argument that cannot be saved; the verdict stands
            path, mismatch.rows = None, {**mismatch.rows, "no script": str(error)}
    file, line = place or (None, None)
    return Explanation(
        _message(name, check, case, mismatch, place, path), file, line, str(path) if path else None
    )
