"""The op under test, and one worker's session with it."""

import contextlib
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from pytest_natten._harness import devices, state
from pytest_natten._harness.errors import DeviceFault, Fatal, OpError, summarize, users_frame
from pytest_natten._harness.supervisor import Death, Step, Supervisor
from pytest_natten._inputs import effects
from pytest_natten._inputs.samples import BoundSample
from pytest_natten._inputs.variations import Variation
from pytest_natten._model.settings import Settings
from pytest_natten._model.spec import OpSpec
from pytest_natten._torch_private import wording
from pytest_natten._triton_private import switch
from pytest_natten._triton_private.launches import Budget, CannotInterpret, Launch, interpreter_limit

T = TypeVar("T")
HUGE_PROBE = "probe of a huge axis"  # a step in which a crash is the op's fault, unlike in other probes
INTERPRETS = "interprets"  # a key of `Subject.learned`: some call had its Triton launches interpreted

# One call on a varied input may always take this long, within the check's own limit.
_LEAST_CALL_SECONDS = 10
# Steps of the Triton interpreter for one call: on a sample, and on a varied input.
_SAMPLE_STEPS = 2_000_000
_VARIED_STEPS = (5_000, 150_000)
_VARIED_STEPS_FACTOR = 12  # within that range: times the steps of the sample's forward


@dataclass
class Subject:
    """An op with its samples, and what workers have learned of it. It lives in the parent process."""

    name: str
    spec: OpSpec
    samples: list[BoundSample]
    device: torch.device
    settings: Settings
    recorded: bool = False  # the samples were observed, so they say nothing of what the author intends
    spares_files: bool = False  # nobody has said that it is safe to call, so it may not change a file
    has_default_device: bool = False  # the caller has made an accelerator torch's default device
    is_control: bool = False  # a healthy op that shows that a check works, for which one input is enough
    # Large samples that have a small stand-in, by index, and whether the cheap checks still meet them.
    stood_in_for: dict[int, bool] = field(default_factory=dict)
    # The check that reports its write outside a tensor, once one is found. Inputs then meet guards first.
    stray_reporter: str | None = None
    # Its checks share the user's process and device, which one device-side assert would lose for good.
    spares_device: bool = False
    learned: dict[object, Any] = field(default_factory=dict)
    deaths: dict[Step, Death] = field(default_factory=dict)
    # Inputs that a device-side assert has turned down, with its text. Calls on them raise, and do not run.
    asserted: dict[Variation | None, str] = field(default_factory=dict)

    def note(self, death: Death) -> None:
        """So that no worker takes that step again."""
        if self.is_refusal(death):
            self.asserted[death.step.variation] = death.text
        else:
            self.deaths[death.step] = death

    def is_refusal(self, death: Death) -> bool:
        """An assert is a kernel's only way to refuse values, and varied values and indices are our guess."""
        phase, variation = death.step
        if death.device_error != "assert" or not (variation and variation.changes):
            return False
        is_guess = self.samples[variation.sample].has_indices or bool(variation.pattern)
        if phase in ("eager", HUGE_PROBE):
            return is_guess
        return "probe" in phase or phase == "reference"


class Learned(NamedTuple):
    """A worker's message: store `value` under `key` in `Subject.learned`."""

    key: object
    value: Any


class OpSession:
    """Calls user code for one worker, says what is running, and keeps what has been computed."""

    def __init__(
        self,
        subject: Subject,
        supervisor: Supervisor,
        journal: Callable[["OpSession", Step], None] | None = None,
    ) -> None:
        self.subject, self.supervisor = subject, supervisor
        self.spec, self.settings, self.device = subject.spec, subject.settings, subject.device
        self.leaked: dict[str, tuple[Any, Any]] = {}  # the settings that the last call changed
        self.slowest_call = 0.0
        self.found_graph_break = False  # Dynamo then holds code that would hide the same break
        self.shrinking = False  # a failure is being made smaller, so checks take no short cuts
        self.settled_codes: set[str] = set()  # faults that the running check need not report again
        self.time_limit = subject.settings.timeout  # of the running check
        self.started = time.monotonic()
        self.launches: list[Launch] = []  # the Triton launches of the last call
        self.sample_steps: dict[int, int] = {}  # the interpreter's, for the forward of each sample
        self.gave_up: CannotInterpret | None = (
            None  # the interpreter did, in some call since this was cleared
        )
        self.devices = [self.device] if self.device.type != "cpu" else []  # on which a call may leave work
        self._fault: DeviceFault | None = None
        self._journal = journal
        self._steps: list[tuple[Step, bytes, float]] = []
        self._cache: dict[object, Any] = {}

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """Compute something once per worker."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def learn(self, key: object, compute: Callable[[], T]) -> T:
        """Compute something once for all workers."""
        known = self.subject.learned
        if key not in known:
            known[key] = compute()
            self.supervisor.send(Learned(key, known[key]))
        return known[key]

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() - self.started > self.time_limit

    @property
    def call_seconds(self) -> float:
        if self.devices:  # native code may compile for each new size, which no Python stack shows
            return self.time_limit
        return max(_LEAST_CALL_SECONDS, self.settings.timeout / 6, 50 * self.slowest_call)

    @contextlib.contextmanager
    def step(self, phase: str, variation: Variation | None, seconds: float | None = None) -> Iterator[None]:
        """Say what is about to run. If it kills this worker, the next one raises Fatal here instead."""
        step = Step(phase, variation)
        if self.subject.deaths and (death := self.subject.deaths.get(step)):
            raise Fatal(death)
        if seconds is None:  # the first call on a sample may have a kernel to build
            seconds = self.call_seconds if variation and variation.changes else float("inf")
        self._steps.append((step, pickle.dumps(step), seconds))
        try:
            self._announce()
            yield
        finally:
            try:
                self._wait_for_devices()
            finally:
                self._steps.pop()
            if self._steps and not isinstance(sys.exc_info()[1], SystemExit):  # which ends the worker here
                self._announce()

    def watch(self, device: torch.device) -> None:
        """The op has turned out to use this device, perhaps with no input on it."""
        if device.type not in ("cpu", "meta") and device not in self.devices:
            self.devices.append(device)

    def _wait_for_devices(self, raised: Exception | None = None) -> None:
        """An asynchronous error belongs to the step that caused it. Raises DeviceFault."""
        for device in self.devices if self._fault is None else ():
            kind, error = devices.pending_error(device) or ("", None)
            if error and not (raised and kind == "launch"):
                step = self._steps[-1][0] if self._steps else None
                place = users_frame(raised) if raised else None
                self._fault = DeviceFault(Death("crash", summarize(error, 1), step, place, kind))
                break
        if self._fault:
            raise self._fault

    def rule_out_unchecked_launch(self, error: Exception, run: Callable[[], object]) -> None:
        """`run` has raised `error`. Raises DeviceFault unless that was the op's own doing."""
        suspect = self.devices and wording.is_from_a_driver(error) and not wording.is_device_assert(error)
        if suspect and devices.raises_for_an_earlier_launch(run, self.devices[0]):
            self._fault = DeviceFault(Death("crash", summarize(error, 1), self._steps[-1][0], None, "launch"))
            raise self._fault

    def recover(self, death: Death) -> None:
        """After a rejected launch the process is still sound, and this session goes on."""
        if not death.loses_device:
            self._fault = None
            if death.step:
                self.subject.note(death)

    def _raise_if_asserted(self) -> None:
        if (
            self._steps
            and self.subject.asserted
            and (text := self.subject.asserted.get(self._steps[-1][0].variation))
        ):
            raise RuntimeError(text.partition(": ")[2])

    def _announce(self) -> None:
        step, pickled, seconds = self._steps[-1]
        self.supervisor.announce(pickled, time.monotonic() + min(seconds, self.time_limit))
        if self._journal:
            self._journal(self, step)

    def allow_seconds(self, seconds: float = _LEAST_CALL_SECONDS) -> None:
        """Work that is known to end is under way, so the step is no hang yet."""
        if self._steps:
            self.supervisor.announce(
                self._steps[-1][1], time.monotonic() + max(seconds, min(self._steps[-1][2], self.time_limit))
            )

    def _budget(self) -> Budget:
        variation = self._steps[-1][0].variation if self._steps else None
        if not (variation and variation.changes):
            return Budget(_SAMPLE_STEPS, self.allow_seconds)
        least, most = _VARIED_STEPS
        steps = _VARIED_STEPS_FACTOR * self.sample_steps.get(variation.sample, 0)
        return Budget(min(max(steps, least), most), self.allow_seconds)

    def invoke(self, function: Callable[[], T], where: str = "the op", seed: int = 0) -> T:
        """Run the user's code from a known random state, and undo what it does to global settings."""
        state.seed_everything(self.settings.seed ^ seed, self.device)
        before = state.snapshot(self.device)
        self.launches = []
        try:
            self._raise_if_asserted()
            guard = effects.sparing_files() if self.subject.spares_files else contextlib.nullcontext()
            with switch.limited_to(self._budget()), switch.listening(self.launches.append), guard:
                result = function()
            self._wait_for_devices()
            return result
        except Exception as error:
            if not self.devices and wording.is_from_a_driver(error) and (device := devices.current()):
                self.watch(device)
            self._wait_for_devices(error)
            self.gave_up = interpreter_limit(error) or self.gave_up
            raise OpError(error, where) from error
        finally:
            self.leaked = state.restore(before)
            if any(launch.interpreted for launch in self.launches):
                self.learn(INTERPRETS, lambda: True)
