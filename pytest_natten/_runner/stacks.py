"""What the Python stacks of a worker say: where the user's code is, and whether it waits for a compiler."""

import itertools
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from pytest_natten._util.paths import is_users_file

_COMPILER_FILE = re.compile(
    r"/(triton/(compiler|backends)/|triton/runtime/(autotuner|build)\.py|torch/utils/(cpp_extension|file_baton)\.py"
    r"|torch/cuda/_utils\.py|cupy/cuda/compiler\.py|numba/core/compiler\.py|flashinfer/jit/|tilelang/|cutlass/)"
)
_COMPILER_FUNCTION = re.compile(r"(^|_)(compile|autotune|jit|nvrtc|nvcc)(_|$)", re.IGNORECASE)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def _called_by_us(frames: Iterable[Frame]) -> list[Frame]:
    """Further out is the test that called us."""
    return list(
        itertools.takewhile(lambda f: Path(f.file).parent.name not in ("_harness", "_runner"), frames)
    )


def dumped_frames(dump: str) -> list[Frame]:
    """From faulthandler's output: innermost first, thread by thread."""
    threads = (re.findall(r'File "(.*)", line (\d+) in (.*)', thread) for thread in dump.split("\n\n"))
    stacks = ((Frame(file, int(line), name) for file, line, name in thread) for thread in threads)
    return [frame for stack in stacks for frame in _called_by_us(stack)]


def live_frames(innermost: FrameType | None) -> list[Frame]:
    stack = traceback.walk_stack(innermost) if innermost else ()
    return _called_by_us(Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in stack)


def users_place(frames: Iterable[Frame]) -> tuple[str, int] | None:
    return next(((frame.file, frame.line) for frame in frames if is_users_file(frame.file)), None)


def waits_for_build_lock(frames: Iterable[Frame]) -> bool:
    return any(Path(frame.file).name == "file_baton.py" for frame in frames)


def is_compiling(frames: Iterable[Frame]) -> bool:
    """A kernel is being built or tuned, by a library that is known to, or by a function that says so."""
    return any(
        _COMPILER_FILE.search(Path(frame.file).as_posix())
        or (is_users_file(frame.file) and _COMPILER_FUNCTION.search(frame.function))
        for frame in frames
    )
