"""A worker's end of the connection to its supervisor."""

import contextlib
import mmap
import pickle
import struct
import traceback
from collections.abc import Callable
from typing import Any

HEADER = struct.Struct("dq")  # the step's deadline, and the length of its pickle
BOARD_BYTES = 1 << 20

Handler = Callable[["Link", Any], None]


class Abandoned(BaseException):
    """Ends a thread whose supervisor has given up on it."""


class Link:
    def __init__(self, connection: Any, board: mmap.mmap) -> None:
        self._connection, self._board = connection, board
        self.abandoned = False

    def announce(self, pickled_step: bytes, deadline: float) -> None:
        if self.abandoned:
            raise Abandoned
        # Shared memory: it outlives a crash, and wakes nobody thousands of times a second.
        size = len(pickled_step)
        self._board[: HEADER.size + size] = HEADER.pack(deadline, size) + pickled_step

    def _post(self, kind: str, content: Any) -> None:
        if self.abandoned:
            raise Abandoned
        self._connection.send_bytes(pickle.dumps((kind, content)))

    def send(self, item: Any) -> None:
        self._post("item", item)

    def in_fresh_process(self, job: Any, may_be_warm: bool = True) -> Any:
        self._post("question", (job, may_be_warm))
        return pickle.loads(self._connection.recv_bytes())

    def serve(self, handle: Handler) -> None:
        with contextlib.suppress(Abandoned, EOFError, OSError):
            while (job := pickle.loads(self._connection.recv_bytes())) is not None:
                try:
                    handle(self, job)
                except Exception:
                    self._post("error", traceback.format_exc())
                else:
                    self._post("done", None)
