"""How a run of the op can end without a result, and how to read the exception."""

import re
import traceback

from pytest_natten._harness.supervisor import Death
from pytest_natten._util.paths import is_users_file

_LONGEST_LINE = 400
_LONG_PATH = re.compile(r"(?:/[\w.+@-]+){2,}/([\w.+-]+\.(?:cpp|cc|cuh?|c|h|hpp|hip|mm))\b")
_PLACE_ALONE = re.compile(r".*\.(?:cpp|cc|cuh?|c|h|hpp|hip|mm)\W*\d+\W*")


class OpError(Exception):
    """The user's code raised `error`."""

    def __init__(self, error: Exception, where: str = "the op") -> None:
        super().__init__(error)
        self.error, self.where = error, where


class Fatal(Exception):
    """This step is known to kill the process, so it was not run again."""

    def __init__(self, death: Death) -> None:
        super().__init__(death.text)
        self.death = death


class DeviceFault(BaseException):
    """The accelerator has reported an error. That ends the job, as a crash would, past every `except`."""

    def __init__(self, death: Death) -> None:
        super().__init__(death.text)
        self.death = death


class Skip(Exception):
    """Raised by a check that does not apply to this input. The argument is the reason."""


class ReferenceRefuses(Skip):
    """The op takes the input, and there is nothing to compare its result with."""


def _shortened(line: str) -> str:
    """A C++ error may start with the path of its source file on the machine that built it."""
    line = _LONG_PATH.sub(r"\1", line.strip())
    return (
        line
        if len(line) <= _LONGEST_LINE
        else f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    )


def summarize(error: BaseException, lines: int = 4) -> str:
    text = [_shortened(line) for line in str(error).splitlines() if line.strip()]
    if len(text) > 1 and _PLACE_ALONE.fullmatch(text[0]):
        text[:2] = [" ".join(text[:2])]
    return "\n".join([f"{type(error).__name__}: {text[0] if text else ''}".rstrip(": "), *text[1:lines]])


def users_frame(error: BaseException) -> tuple[str, int] | None:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    places = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next((place for place in places if is_users_file(place[0])), None)


def raising_statement(error: BaseException) -> str | None:
    """The keyword `raise` or `assert`, if such a statement of the user's is where the error comes from."""
    last = traceback.extract_tb(error.__traceback__)[-1:]
    found = last and is_users_file(last[0].filename) and re.search(r"\b(raise|assert)\b", last[0].line or "")
    return found[1] if found else None
