"""Which of the files that this process holds open it has written to. Linux alone lists them."""

import contextlib
import logging
import os
import stat

_DESCRIPTORS = "/proc/self/fd"

State = dict[tuple[int, str], tuple[int, ...]]  # by descriptor and path

_output: set[tuple[int, int]] = set()


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _identities(*files: int | str) -> set[tuple[int, int]]:
    found = set()
    for file in files:
        with contextlib.suppress(OSError):
            found.add(_identity(os.stat(file)))
    return found


def ignore_output() -> None:
    """Call it while nothing is captured: the run's other processes write to these files at any time."""
    _output.update(_identities(1, 2))


def is_output(path: str) -> bool:
    return not _output.isdisjoint(_identities(path))


def _progress(descriptor: int, status: os.stat_result) -> tuple[int, ...]:
    """What a write through this descriptor changes, leaving out what it can of other processes' writes."""
    import fcntl  # Windows has none

    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return ()
    if flags & os.O_APPEND:
        return (os.lseek(descriptor, 0, os.SEEK_CUR),)
    return status.st_size, status.st_mtime_ns


def state() -> State:
    found: State = {}
    output = _output | _identities(1, 2)
    for descriptor in map(int, os.listdir(_DESCRIPTORS)) if os.path.isdir(_DESCRIPTORS) else ():
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and status.st_nlink and _identity(status) not in output:
                found[descriptor, os.readlink(f"{_DESCRIPTORS}/{descriptor}")] = _progress(descriptor, status)
    return found


def _logs() -> set[tuple[int, int]]:
    loggers = logging.root, *logging.root.manager.loggerDict.values()
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    return _identities(*(each.baseFilename for each in handlers if isinstance(each, logging.FileHandler)))


def written_since(before: State) -> list[str]:
    """Logs are left out, because logging is off in a replay. Any thread may be the op's helper."""
    now = state() if before else {}
    changed = (file[1] for file, progress in before.items() if now.get(file, progress) != progress)
    return [path for path in changed if _logs().isdisjoint(_identities(path))]
