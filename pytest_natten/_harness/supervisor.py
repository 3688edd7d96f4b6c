"""What the harness needs from whoever runs it: to be watched, and to get a fresh process."""

from typing import Any, NamedTuple, Protocol

from pytest_natten._inputs.variations import Variation


class Step(NamedTuple):
    """What is running. `phase` is "eager", "backward", "reference", "probe" or a check's name."""

    phase: str
    variation: Variation | None


class Death(NamedTuple):
    """How a step ended its worker."""

    kind: str  # "crash", "hang", "memory", or "stray" for a write outside a tensor, which was stopped
    text: str
    step: Any  # the Step that the worker had last announced, or None
    frame: tuple[str, int] | None = None  # the user's innermost Python line
    device_error: str = ""  # of a crash that is an accelerator's: "fault", "assert" or "launch"

    @property
    def loses_device(self) -> bool:
        return self.device_error in ("fault", "assert")


class Supervisor(Protocol):
    def announce(self, pickled_step: bytes, deadline: float) -> None:
        """Say what is about to run, and by when, on `time.monotonic`'s clock, it must end."""

    def send(self, item: Any) -> None:
        """Hand over something that must outlive this worker."""

    def in_fresh_process(self, job: Any, may_be_warm: bool = True) -> Any:
        """`job(session)` in a process in which no check has run the op. None if there is none to be had.

        A warm one has answered such questions before.
        """
