"""Signs that an op acts outside its tensors. To call such an op again could cost the user a file, or hang."""

import contextlib
import functools
import os
import re
import sys
import threading
import traceback
from collections.abc import Collection, Iterator
from typing import Any, Literal, TypeVar

import torch

from pytest_natten._inputs import caches, names, open_files
from pytest_natten._inputs.call import Call, leaves
from pytest_natten._torch_private import ops, taps

_LOOKS_LIKE_A_PATH = re.compile(r"^(~|\.{0,2})/\w|^[A-Za-z]:\\|^\w+://")
# These write what a kernel needs on first use, wherever they are told to.
_HOUSEKEEPERS = re.compile(
    r"^(importlib|triton|numba|cupy|torch\._inductor|torch\.utils\.(cpp_extension|file_baton))\b"
)
_BUILDERS = re.compile(
    r"^(torch|triton|numba|cupy|setuptools|distutils|ctypes|platform|cpuinfo)\b|jit|compil"
)
_COMPILERS = re.compile(r"(\b(n?v?cc|gcc|clang|hipcc|ptxas|ninja|c?make|ldconfig|nvidia-smi)\b|\b[cg]\+\+)")

_Action = Literal["write", "replace", "remove"]
_F = TypeVar("_F", bound="_Follower")


def in_arguments(op: Any, call: Call) -> str | None:
    """What the schema and the arguments of a finished call give away."""
    if isinstance(op, ops.OpOverload) and not (ops.returns(op) or any(p.written for p in ops.parameters(op))):
        return "it returns nothing and writes to no argument"
    for name, value in call.arguments.items():
        for _, leaf in leaves(value, name):
            if isinstance(leaf, torch.ScriptObject):
                return f"{name} is an object with a state of its own"
            if not (isinstance(leaf, str) and leaf):
                continue
            if name in names.PROCESS_GROUP:
                return f"{name} names a process group"
            is_file = os.path.isfile(leaf) and not open_files.is_output(leaf)  # kind="log", and `> log`
            is_in_a_folder = "/" in leaf and os.path.isdir(os.path.dirname(leaf))
            if is_file or is_in_a_folder or name in names.PLACE or _LOOKS_LIKE_A_PATH.search(leaf):
                return f"{name} is a path"
    return None


class _Follower:
    """Follows one call, and tells the files that it made for itself from those that were there."""

    def __init__(self) -> None:
        self._created: set[str] = set()

    def touches(self, path: str, action: _Action) -> None:
        if not os.path.lexists(path):
            self._created.add(path)

    def notes(self, sign: str) -> None:
        pass

    def _is_own(self, path: str) -> bool:
        return path in self._created or os.path.dirname(path) in self._created or caches.holds(path)


class _Guard(_Follower):
    def __init__(self, forbidden: Collection[_Action], message: str) -> None:
        super().__init__()
        self._forbidden, self._message = forbidden, message

    def touches(self, path: str, action: _Action) -> None:
        super().touches(path, action)
        is_at_stake = action in self._forbidden and (action == "remove" or os.path.isfile(path))
        if is_at_stake and not self._is_own(path):
            raise PermissionError(self._message.format(path))


class _Watch(_Follower):
    def __init__(self, with_open_files: bool) -> None:
        super().__init__()
        self._written: set[str] = set()
        self._sign: str | None = None
        self._collectives = taps.collectives_so_far()
        self._open_files = open_files.state() if with_open_files else {}

    def touches(self, path: str, action: _Action) -> None:
        super().touches(path, action)
        if action != "remove":
            self._written.add(path)
        elif not self._is_own(path):
            self.notes(f"it removed {path!r}")

    def notes(self, sign: str) -> None:
        self._sign = sign

    def effect(self) -> str | None:
        """It misses files that native code opens. A file that is gone by now was a scratch file."""
        if taps.collectives_so_far() != self._collectives:
            return "it ran a collective"
        for path in (*sorted(self._written), *open_files.written_since(self._open_files)):
            if os.path.isfile(path) and not caches.holds(path):
                return f"it wrote to {path!r}"
        return self._sign


_followers: dict[int, list[_Follower]] = {}  # by thread, one for each call in progress


def _is_housekeeping(action: _Action) -> bool:
    """Judged by the innermost caller that is no helper from the standard library."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] == "logging":  # no record is handled in a replay
            if action == "write" or frame.f_code.co_name == "handle":
                return True
        elif _HOUSEKEEPERS.match(module):
            return True
        if module != __name__ and module.partition(".")[0] not in sys.stdlib_module_names:
            break
    return False


def _touches(path: Any, action: _Action) -> None:
    followers = _followers.get(threading.get_ident())
    if followers and isinstance(path, str | bytes | os.PathLike) and not _is_housekeeping(action):
        path = os.path.abspath(os.fsdecode(path))
        for follower in followers:
            follower.touches(path, action)


def _notes(sign: str) -> None:
    for follower in _followers.get(threading.get_ident(), ()):
        follower.notes(sign)


def _is_building() -> bool:
    """A program is being started to compile a kernel, or to ask about the machine."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        if (module := frame.f_globals.get("__name__", "")) != "subprocess":
            return bool(_BUILDERS.search(module))
    return False


def _audit(event: str, details: tuple[Any, ...]) -> None:
    if not _followers:
        return
    if event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR):
        _touches(details[0], "replace" if details[2] & os.O_TRUNC else "write")
    elif event in ("os.truncate", "sqlite3.connect", "os.mkdir"):
        _touches(details[0], "replace" if event == "os.truncate" else "write")
    elif event == "os.rename":
        _touches(details[0], "remove")
        _touches(details[1], "replace")
    elif event in ("os.remove", "os.rmdir", "shutil.rmtree") and details[1:] in ((), (-1,), (None,)):
        _touches(details[0], "remove")  # a name within a folder's descriptor is a step of rmtree
    elif event in ("socket.connect", "socket.sendto"):
        _notes("it opened a connection")
    elif event in ("subprocess.Popen", "os.system") and not (
        _COMPILERS.search(str(details[:2])) or _is_building()
    ):
        _notes("it started a program")


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_audit)  # it cannot be removed


def listening() -> contextlib.AbstractContextManager[None]:
    """`watching` sees what torch.save writes only inside this block."""
    return taps.announcing_saves(functools.partial(_touches, action="replace"))


@contextlib.contextmanager
def _following(follower: _F) -> Iterator[_F]:
    _add_audit_hook()
    thread = threading.get_ident()
    _followers.setdefault(thread, []).append(follower)
    try:
        yield follower
    finally:
        _followers[thread].pop()
        if not _followers[thread]:
            del _followers[thread]


def watching(with_open_files: bool) -> contextlib.AbstractContextManager[_Watch]:
    return _following(_Watch(with_open_files))


@contextlib.contextmanager
def _forbidding(actions: Collection[_Action], message: str) -> Iterator[None]:
    with listening(), _following(_Guard(actions, message)):
        yield


def sparing_files() -> contextlib.AbstractContextManager[None]:
    """Python code that would change an existing file raises: a varied call may take a new branch."""
    message = "a replayed call may not change {}; --natten-replay allows it"
    return _forbidding(("write", "replace", "remove"), message)


def importing_again() -> contextlib.AbstractContextManager[None]:
    """A module that clears its output as it is imported raises: by now the tests have written there."""
    return _forbidding(("replace", "remove"), "a second import may not replace or remove {}")
