"""Runs a task where a crash, a hang or runaway memory cannot take the test session down."""

import contextlib
import math
import multiprocessing
import pickle
import struct
import time
from collections.abc import Callable
from typing import Any

from pytest_natten._harness.supervisor import Death
from pytest_natten._runner import stacks
from pytest_natten._runner.hosts import Host
from pytest_natten._runner.link import HEADER, Link

_GRACE_SECONDS = 10  # for a step to end, once its compiler has
_WATCH_SECONDS = 1


class WorkerError(Exception):
    """The plugin's own code raised in a worker. The argument is the traceback."""


class Worker:
    """A process or thread that does jobs one by one, and keeps what it has computed between them."""

    def __init__(self, start: Callable[[Any], Host]) -> None:
        """`start` gets the worker's end of the connection."""
        with contextlib.ExitStack() as stack:
            self._connection, theirs = (stack.enter_context(end) for end in multiprocessing.Pipe())
            self._host = start(theirs)
            stack.callback(self._host.stop)
            stack.callback(self._send, None)
            self._resources = stack.pop_all()
        self._board = self._host.board
        self._late = self._next_look = self._excused_until = 0.0

    def close(self) -> None:
        self._resources.close()

    def is_alive(self) -> bool:
        return self._host.ending() is None

    def _send(self, content: Any) -> None:
        self._connection.send_bytes(pickle.dumps(content))

    def _death(self, kind: str, text: str) -> Death:
        step = pickle.loads(self._board[HEADER.size : HEADER.size + HEADER.unpack_from(self._board)[1]])
        frames = self._host.frames(alive=kind != "crash")
        if stacks.waits_for_build_lock(frames):
            text += (
                ": it waits for another build. If none runs, delete `lock` in the extension's build folder"
            )
        return Death(kind, text, step, stacks.users_place(frames))

    def _hangs(self, compile_seconds: float) -> bool:
        """The step is past its deadline, and not because a kernel is being compiled."""
        deadline, now = HEADER.unpack_from(self._board)[0], time.monotonic()
        if now <= deadline or (deadline == self._late and now < self._next_look):
            return False
        if deadline != self._late:
            self._late, self._excused_until = deadline, 0.0
        if now < deadline + compile_seconds and stacks.is_compiling(self._host.frames(alive=True)):
            self._excused_until = now + min(_GRACE_SECONDS, compile_seconds)
        self._next_look = now + _WATCH_SECONDS
        return now > self._excused_until and deadline == HEADER.unpack_from(self._board)[0]

    def do(
        self,
        job: Any,
        receive: Callable[[Any], None],
        answer: Callable[..., Any] = lambda *question: None,
        memory_limit: float = math.inf,
        compile_seconds: float = 0,
        seconds: float = math.inf,
    ) -> Death | None:
        """Pass what the job sends to `receive`. Returns how the worker died, or None if it finished.

        `seconds` is the time until its first step. A step that compiles gets `compile_seconds` more.
        """
        Link(None, self._board).announce(pickle.dumps(None), time.monotonic() + seconds)
        resident_limit = self._host.resident_mebibytes() + memory_limit
        self._send(job)
        while True:
            if self._host.wait(self._connection):
                kind, content = pickle.loads(self._connection.recv_bytes())
                if kind == "done":
                    return None
                if kind == "error":
                    raise WorkerError(content)
                if kind == "item":
                    receive(content)
                else:
                    reply = answer(*content)
                    self._board[:8] = struct.pack("d", math.inf)  # the wait for us was not the step's time
                    self._send(reply)
            elif ending := self._host.ending():
                if not self._connection.poll():
                    return self._death("crash", f"the process ended with {ending}")
            elif self._hangs(compile_seconds):
                return self._death("hang", "the call did not return in time")
            elif self._host.resident_mebibytes() > resident_limit:
                return self._death(
                    "memory", f"the call took more than the memory limit of {memory_limit:g} MiB"
                )
