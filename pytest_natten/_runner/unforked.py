"""Protects the pytest process from checks that have to run inside it."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from pytest_natten._checks.registry import Check
from pytest_natten._diagnosis.deaths import code_of
from pytest_natten._graph_breaks.record import pause_gate
from pytest_natten._harness import state
from pytest_natten._harness.case import Case
from pytest_natten._harness.session import OpSession, Subject
from pytest_natten._harness.supervisor import Death, Step
from pytest_natten._inputs.call import as_bytes
from pytest_natten._model.results import Result
from pytest_natten._torch_private import compiler, taps
from pytest_natten._util.files import ignore_folder, write_atomically


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Varied inputs provoke warnings and logged errors that the user's suite must not see, or fail on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), pause_gate(), taps.paused():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


class Journal:
    """In the pytest process, a crash ends the session. This leaves the input that caused it on disk."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._path = subject.settings.repro_dir / f"last-input-{os.getpid()}.pt"
        self._written: object = None

    def keep(self) -> Path | None:
        """The last input, under a name that later checks leave alone."""
        with contextlib.suppress(OSError):
            return self._path.replace(self._path.with_name(f"fatal-input-{os.getpid()}.pt"))
        return None

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def __call__(self, session: OpSession, step: Step) -> None:
        if step.variation is None or step.variation == self._written:
            return
        self._written = step.variation
        with contextlib.suppress(Exception):  # a read-only folder, or an argument that cannot be saved
            args, kwargs = Case.of(session, step.variation).call.split()
            content = {
                "version": 1,
                "op": session.subject.name,
                "step": step.phase,
                "args": args,
                "kwargs": kwargs,
            }
            write_atomically(self._path, as_bytes(content), durable=False)
            ignore_folder(self._path.parent)

    @contextlib.contextmanager
    def protecting(self) -> Iterator[None]:
        """Around a check that runs in this process."""
        self._written = None
        with (
            quiet(),
            open(os.devnull, "w") as nowhere,
            contextlib.redirect_stderr(nowhere),
            state.generators_preserved(self._subject.device),
            compiler.without_inner_compiles(),  # a thread that hangs would not undo it
        ):
            yield


class LostDevice:
    """A fatal error of an accelerator in this very process, which nothing can undo."""

    def __init__(self, subject: Subject | None, death: Death, saved_input: Path | None) -> None:
        """Without a subject, the error is older than the checks."""
        self.death, self._cause = death, f"a call of {subject.name}" if subject else "earlier code"
        phase, variation = death.step or ("", None)
        # An input that we only guessed to be valid accuses nobody.
        is_valid = subject and variation and "probe" not in phase and not subject.is_refusal(death)
        self._accused = subject if is_valid else None
        facts = {"outcome": death.text, "varied": variation and str(variation), "input": saved_input}
        self._facts = "".join(f"\n  {name:16}{fact}" for name, fact in facts.items() if fact)
        self._fix = (
            "Let checks run in a process of their own: use isolation 'auto', and register ops on import."
            if subject
            else "Find the test that causes it, with CUDA_LAUNCH_BLOCKING=1, and fix or deselect it."
        )

    def result(self, subject: Subject, check: Check) -> Result:
        """A failure for the check that caused it. No later one can reach a verdict."""
        name, device = subject.name, str(subject.device)
        if subject is self._accused:
            self._accused, summary = None, "the op causes a fatal error on the device"
            message = f"{name} failed {check.name}: {summary}{self._facts}"
            message += f"\n  {'fix':16}Run the op on that input under compute-sanitizer. {self._fix}"
            code = code_of(self.death)
            return Result(
                name, check.name, "failed", message, device, summary=summary, code=code, severity="crash"
            )
        summary = f"{self._cause} has made the device unusable in this process"
        message = f"no verdict on {check.name} for {name}: {summary}{self._facts}\n  {'fix':16}{self._fix}"
        return Result(name, check.name, "error", message, device, summary=summary, code="device_lost")
