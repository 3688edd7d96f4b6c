"""Runs a task where a crash, a hang or runaway memory cannot take the test session down."""

import contextlib
import ctypes
import faulthandler
import gc
import mmap
import multiprocessing
import os
import pickle
import re
import signal
import struct
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

_HEADER = struct.Struct("dq")  # the step's deadline, and the length of its pickle
_BOARD_BYTES = 1 << 20
_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


class Death(NamedTuple):
    kind: str  # "crash", "hang" or "memory"
    text: str
    step: Any  # what the task had last announced
    frame: tuple[str, int] | None = None  # the user's innermost Python line


class Abandoned(BaseException):
    """Ends a thread whose supervisor has given up on it."""


def can_fork(device: torch.device) -> bool:
    # Drivers of accelerators do not survive a fork, and autograd and Dynamo start them when they exist.
    return sys.platform == "linux" and device.type == "cpu" and not torch.accelerator.is_available()


class Link:
    """The task's end of the connection to its supervisor."""

    def __init__(self, connection: Any, board: mmap.mmap) -> None:
        self._connection, self._board = connection, board
        self.abandoned = False

    def announce(self, step: Any, deadline: float) -> None:
        if self.abandoned:
            raise Abandoned
        # Shared memory: it outlives a crash, and wakes nobody thousands of times a second.
        data = pickle.dumps(step)
        self._board[: _HEADER.size + len(data)] = _HEADER.pack(deadline, len(data)) + data

    def _post(self, kind: str, content: Any) -> None:
        if self.abandoned:
            raise Abandoned
        self._connection.send_bytes(pickle.dumps((kind, content)))

    def send(self, item: Any) -> None:
        self._post("item", item)

    def ask(self, question: Any) -> Any:
        self._post("question", question)
        return pickle.loads(self._connection.recv_bytes())

    def run(self, task: Callable[["Link"], None]) -> None:
        with contextlib.suppress(Abandoned):
            try:
                task(self)
            except Exception:
                self._post("error", traceback.format_exc())
            else:
                self._post("done", None)


class _Thread:
    """No protection from a crash. A thread that hangs is left behind."""

    def __init__(self, link: Link, task: Callable[[Link], None]) -> None:
        self._link = link
        self._thread = threading.Thread(target=link.run, args=(task,), daemon=True)
        self._thread.start()

    def ending(self) -> str | None:
        return None if self._thread.is_alive() else "a call of sys.exit"

    def added_mebibytes(self) -> float:
        return 0

    def frame(self, alive: bool) -> tuple[str, int] | None:
        return None

    def stop(self) -> None:
        self._link.abandoned = True
        self._thread.join(0.2)


def _resident_mebibytes(pid: int) -> float:
    try:
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20
    except (OSError, IndexError):
        return 0


class _Fork:
    def __init__(self, link: Link, task: Callable[[Link], None], dump: IO[bytes]) -> None:
        self._dump = dump
        self._status: int | None = None
        self._resident_at_start = _resident_mebibytes(os.getpid())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads; see _child
            self._pid = os.fork()
        if self._pid == 0:
            try:
                self._child(link, task)
            finally:
                os._exit(0)

    def _child(self, link: Link, task: Callable[[Link], None]) -> None:
        import resource

        os.setpgid(0, 0)  # so that compilers it starts end with it
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable(self._dump, all_threads=False)
        faulthandler.register(signal.SIGUSR1, self._dump, all_threads=True)
        gc.freeze()  # a collection would copy every page of the parent's heap
        # OpenMP's pool belongs to the thread that made it, and would hang here. A new thread gets a new one.
        threads = torch.get_num_threads()

        def work() -> None:
            torch.set_num_threads(threads)
            link.run(task)

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    def ending(self) -> str | None:
        if self._status is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid == 0:
                return None
            self._status = os.waitstatus_to_exitcode(status)
        if self._status >= 0:
            return f"exit status {self._status}"
        return f"{signal.Signals(-self._status).name} ({signal.strsignal(-self._status)})"

    def added_mebibytes(self) -> float:
        return _resident_mebibytes(self._pid) - self._resident_at_start

    def frame(self, alive: bool) -> tuple[str, int] | None:
        if alive:
            os.kill(self._pid, signal.SIGUSR1)
            time.sleep(0.1)
        self._dump.seek(0)
        frames = re.findall(r'File "(.*)", line (\d+)', self._dump.read().decode(errors="replace"))
        for file, line in frames:
            if file.startswith(str(Path(__file__).parent)):
                break
            if is_users_file(file):
                return file, int(line)
        return None

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def is_users_file(file: str) -> bool:
    ours = (torch.__path__[0] + os.sep, str(Path(__file__).parent.parent) + os.sep, "<")
    standard = file.startswith(str(Path(os.__file__).parent)) and "-packages" not in file
    return not (file.startswith(ours) or standard)


@contextlib.contextmanager
def _started(task: Callable[[Link], None], fork: bool) -> Iterator[tuple[_Fork | _Thread, Any, mmap.mmap]]:
    ours, theirs = multiprocessing.Pipe()
    board = mmap.mmap(-1, _BOARD_BYTES)
    with ours, theirs, tempfile.TemporaryFile() as dump:
        link = Link(theirs, board)
        link.announce(None, float("inf"))
        worker = _Fork(link, task, dump) if fork else _Thread(link, task)
        try:
            yield worker, ours, board
        finally:
            worker.stop()


def supervise(
    task: Callable[[Link], None],
    receive: Callable[[Any], None],
    *,
    fork: bool,
    memory_limit: float,
    answer: Callable[[Any], Any] = lambda question: None,
) -> Death | None:
    """Run `task`, passing what it sends to `receive`. Returns how it died, or None if it finished."""
    with _started(task, fork) as (worker, connection, board):

        def death(kind: str, text: str) -> Death:
            step = pickle.loads(board[_HEADER.size : _HEADER.size + _HEADER.unpack_from(board)[1]])
            return Death(kind, text, step, worker.frame(alive=kind != "crash"))

        while True:
            if connection.poll(_POLL_SECONDS):
                kind, content = pickle.loads(connection.recv_bytes())
                if kind == "done":
                    return None
                if kind == "error":
                    raise RuntimeError(f"pytest_natten failed while running the checks:\n{content}")
                if kind == "item":
                    receive(content)
                else:
                    connection.send_bytes(pickle.dumps(answer(content)))
            elif ending := worker.ending():
                if not connection.poll():
                    return death("crash", f"the process ended with {ending}")
            elif time.monotonic() > _HEADER.unpack_from(board)[0]:
                return death("hang", "the call did not return in time")
            elif worker.added_mebibytes() > memory_limit:
                return death("memory", f"the call took more than the memory limit of {memory_limit:g} MiB")
