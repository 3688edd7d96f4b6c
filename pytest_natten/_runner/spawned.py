"""Workers in new processes, where a fork is not safe. Warming up takes seconds, so each serves many ops."""

import atexit
import contextlib
import functools
import gc
import os
import types
from typing import Any

import torch

from pytest_natten._checks.registry import all_checks
from pytest_natten._harness.session import Subject
from pytest_natten._inputs import effects
from pytest_natten._runner import control, hosts, jobs, nursery, parcel
from pytest_natten._runner.link import Handler, Link
from pytest_natten._runner.parcel import NotRebuilt, Parcel
from pytest_natten._runner.selection import Selection
from pytest_natten._runner.unforked import quiet
from pytest_natten._runner.worker import Worker, WorkerError
from pytest_natten._triton_private import switch

_LOAD_SECONDS = 600  # an import may build an extension
_UNLOAD = ()

_idle: dict[tuple[int, str], "Spawned"] = {}  # by the process that started it, and its role
_importing = False


def _environment(subject: Subject) -> object:
    return subject.settings.triton, nursery.environment()


class Spawned(Worker):
    def __init__(self, role: str, subject: Subject) -> None:
        super().__init__(functools.partial(hosts.NewProcess, __name__))
        self._role, self._environment = role, _environment(subject)
        self._modules: dict[str, types.ModuleType] = {}
        self.is_inherited = False  # it has served another op

    def fits(self, subject: Subject, modules: dict[str, types.ModuleType]) -> bool:
        is_current = all(modules.get(name) is module for name, module in self._modules.items())
        return is_current and self._environment == _environment(subject) and self.is_alive()

    def load(self, triton: str, packed: Parcel, modules: dict[str, types.ModuleType]) -> None:
        """Raises NotRebuilt."""
        self._modules, reasons = modules, list[str]()
        try:
            # A first message that is too large for the pipe would wait for good if the process did not start.
            death = self.do(_UNLOAD, reasons.append, seconds=_LOAD_SECONDS) or self.do(
                (triton, packed), reasons.append, seconds=_LOAD_SECONDS
            )
        except BaseException:
            self.close()
            raise
        if death or reasons:
            # A half-done import may have left anything behind.
            self.close()
            raise NotRebuilt(f"while it was loaded, {death.text}" if death else reasons[0])

    def release(self) -> None:
        """Keep it for the next op."""
        key, self.is_inherited = (os.getpid(), self._role), True
        with contextlib.suppress(WorkerError, OSError):
            if key not in _idle and self.do(_UNLOAD, print, seconds=_LOAD_SECONDS) is None:
                _idle[key] = self
                return
        self.close()


def worker_for(role: str, subject: Subject, selection: Selection) -> Spawned:
    """One that has had no other role. Raises NotRebuilt."""
    if _importing:
        raise NotRebuilt("it runs checks as it is imported")
    modules = parcel.project_modules()
    packed = parcel.pack(subject, selection, modules)
    if warm := _idle.pop((os.getpid(), role), None):
        if warm.fits(subject, modules):
            with contextlib.suppress(NotRebuilt):  # it may hold an older op of this name
                warm.load(subject.settings.triton, packed, modules)
                return warm
        warm.close()
    worker = Spawned(role, subject)
    worker.load(subject.settings.triton, packed, modules)
    return worker


@atexit.register
def close_idle() -> None:
    for key in [key for key in _idle if key[0] == os.getpid()]:
        _idle.pop(key).close()


class _Server:
    """In the new process. A tuple loads or unloads a subject, and any other job is that subject's."""

    def __init__(self) -> None:
        self._handle: Handler | None = None
        self._triton = contextlib.ExitStack()

    def __call__(self, link: Link, job: Any) -> None:
        with quiet():
            if not isinstance(job, tuple):
                assert self._handle
                self._handle(link, job)
            elif job == _UNLOAD:
                self._unload()
            else:
                try:
                    with effects.importing_again():
                        self._load(*job)
                except NotRebuilt as reason:
                    link.send(str(reason))

    def _unload(self) -> None:
        if self._handle:
            self._handle = None
            self._triton.close()
            gc.collect()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()

    def _load(self, triton: str, packed: Parcel) -> None:
        global _importing
        self._triton.enter_context(switch.interpreting(triton))
        control.custom_op()
        _importing = True
        try:
            parcel.import_modules(packed)
        finally:
            _importing = False
        gc.freeze()  # so that a collection looks at this subject's objects alone
        self._handle = jobs.handler(*parcel.unpack(packed))


def preload() -> None:
    """What every worker would import."""
    all_checks()


def main(*arguments: str) -> None:
    hosts.serve_parent(_Server, *arguments)
