"""Recorded calls in a file, with the statements that register their op in another process."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from pytest_natten._inputs.call import Call, as_bytes
from pytest_natten._inputs.recording import Rank, RecordedCall, Target
from pytest_natten._util.files import write_atomically

SUFFIX = ".natten-calls"
VERSION = 1


class StoredCalls(NamedTuple):
    target: Target
    calls: list[RecordedCall]
    statements: Sequence[str] = ()

    def register_op(self) -> None:
        exec("\n".join(self.statements), {"importlib": importlib, "sys": sys, "torch": torch})


def save(path: Path, stored: StoredCalls) -> bool:
    """Returns whether it could: some arguments cannot be saved, and a disk can be full."""
    calls = [
        {**kept._asdict(), "rank": tuple(kept.rank), "call": (kept.call.arguments, kept.call.positional)}
        for kept in stored.calls
    ]
    content = {"version": VERSION, **stored._asdict(), "calls": calls}
    try:
        write_atomically(path, as_bytes(content), durable=False)
    except Exception:
        return False
    return True


def load(path: Path) -> StoredCalls:
    """The file is code, as a repro script is."""
    try:
        content = torch.load(path, weights_only=False)
        if content["version"] != VERSION:
            raise ValueError(
                f"it has version {content['version']!r}, and this plugin reads version {VERSION}"
            )
        calls = [
            RecordedCall(**{**kept, "rank": Rank(*kept["rank"]), "call": Call(*kept["call"])})
            for kept in content["calls"]
        ]
        return StoredCalls(content["target"], calls, content["statements"])
    except Exception as error:
        raise ValueError(f"{path} cannot be read as recorded calls: {error}") from error
