"""Chooses the process that an op is checked in: one where it behaves as it does in this one."""

import contextlib

import torch

from pytest_natten._harness.supervisor import Death
from pytest_natten._model.results import Result
from pytest_natten._runner import module_state, questions
from pytest_natten._runner.hosts import can_fork
from pytest_natten._runner.lifecycle import Workers
from pytest_natten._runner.parcel import NotRebuilt
from pytest_natten._torch_private import wording


def _lost_op(results: list[Result]) -> str | None:
    """An op that this process has, and the worker did not find."""
    missing = filter(None, (wording.missing_op(result.message) for result in results))
    return next(
        (f"{space}::{name}" for space, name in missing if hasattr(getattr(torch.ops, space), name)), None
    )


def _crashes_on_a_sample(death: Death) -> bool:
    phase, variation = death.step
    is_on_a_sample = phase == "eager" and variation is not None and not variation.changes
    return is_on_a_sample and death.kind == "crash" and death.device_error in ("", "fault")


def _refusal_in_new_process(workers: Workers) -> str | None:
    """What the sample raises there. Raises NotRebuilt, also if the op would take another path."""
    answer = workers.answer(questions.first_contact)
    if type(answer) is not tuple:  # the checks will meet this Death too
        return None
    refusal, read = answer
    if variable := module_state.first_difference(read):
        if not workers.is_inherited:
            raise NotRebuilt(f"there {variable} has another value")
        workers.discard()  # an earlier op may have changed it
        return _refusal_in_new_process(workers)
    return refusal


class ProcessChoice:
    """Changes the isolation of `workers` where the op needs it, and says why."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._subject = workers, workers.subject
        self._is_rebuilt = False
        self._has_tried_spawning = workers.isolation != "fork" or self._subject.settings.isolation != "auto"
        self.notice = ""  # for the next pass
        self.not_checked = ""  # why no check can run

    def _stop_spawning(self, reason: object) -> None:
        self._workers.close()
        self._workers.isolation = "fork" if can_fork(self._subject.device) else "none"
        where = "a fork" if self._workers.isolation == "fork" else "this process, which a crash would end"
        self.notice = f"the op cannot be rebuilt in a new process ({reason}), so its checks ran in {where}"
        self._subject.learned.clear()
        self._subject.spares_device = self._subject.device.type != "cpu"
        if self._subject.spares_device and any(sample.has_indices for sample in self._subject.samples):
            self.notice += ", and only with the sample's sizes, arguments and indices"

    def settle(self) -> None:
        """Finds out, once, whether a new process has the op that this one has."""
        if self._workers.isolation != "spawn" or self._is_rebuilt:
            return
        self._is_rebuilt = True
        try:
            refusal = _refusal_in_new_process(self._workers)
        except NotRebuilt as reason:
            return self._stop_spawning(reason)
        if refusal:  # it may need something that the test has set up
            with self._workers.afresh("fork" if can_fork(self._subject.device) else "none") as here:
                if here.do(questions.refusal_of_sample) is None:
                    self._stop_spawning(f"there the sample raises {refusal}")
        elif any(_crashes_on_a_sample(death) for death in self._subject.deaths.values()):
            self._rule_out_native_state()

    def _rule_out_native_state(self) -> None:
        """A test may have made a workspace or a handle in native code, which a new process lacks."""
        if can_fork(self._subject.device):
            with self._workers.afresh("fork") as here:
                if not isinstance(here.answer(questions.refusal_of_sample), str) and not here.subject.deaths:
                    self._stop_spawning("there the sample crashes")
                    self._subject.deaths = {}
        elif self._subject.recorded:  # to try it here, after its test has ended, could end the whole run
            self.not_checked = "the recorded call crashes in a new process, which lacks what its test set up"
        else:
            hint = "\nIf the op needs native state that a fixture sets up, this new process lacked it."
            self._subject.deaths = {
                step: death._replace(text=death.text + hint) if _crashes_on_a_sample(death) else death
                for step, death in self._subject.deaths.items()
            }
            self._workers.discard()

    def leaves_fork(self) -> bool:
        """A fork lacks the threads that the op has started, such as a pool's. Then it spawns from now on."""
        subject = self._subject
        hung = (step.variation for step, death in subject.deaths.items() if death.kind == "hang")
        if self._has_tried_spawning or not any(each and not each.changes for each in hung):
            return False
        self._has_tried_spawning = True
        with contextlib.suppress(NotRebuilt), self._workers.afresh("spawn") as other:
            if _refusal_in_new_process(other) is None and not other.subject.deaths:
                self._workers.discard()
                self._workers.isolation, self._is_rebuilt = "spawn", True
                subject.deaths, subject.learned = {}, {}
                self.notice = "the op hangs in a fork of this process, so its checks ran in a new one"
                return True
        return False

    def leaves_new_process(self, results: list[Result]) -> bool:
        """A check may be the first to need an op that only a test has registered."""
        if self._workers.isolation != "spawn" or not (name := _lost_op(results)):
            return False
        self._stop_spawning(f"importing its modules does not register {name}")
        return True
