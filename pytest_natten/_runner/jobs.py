"""What a worker does with the jobs of one subject."""

from collections.abc import Callable
from typing import Any

from pytest_natten._harness import devices
from pytest_natten._harness.errors import DeviceFault, Fatal
from pytest_natten._harness.session import OpSession, Subject
from pytest_natten._harness.supervisor import Step
from pytest_natten._runner.check_run import CheckRun
from pytest_natten._runner.link import Handler, Link
from pytest_natten._runner.selection import Selection
from pytest_natten._torch_private import compiler

Job = str | Callable[[OpSession], Any]  # a check's name, or a function that pickles


def handler(
    subject: Subject, selection: Selection, journal: Callable[[OpSession, Step], None] | None = None
) -> Handler:
    checks = {check.name: check for check in selection.checks}
    session: OpSession | None = None

    def answer(session: OpSession, job: Job) -> Any:
        if isinstance(job, str):
            return CheckRun(session, checks[job], selection.active, job in selection.exhaustive).run()
        return job(session)

    def handle(link: Link, job: Job) -> None:
        nonlocal session
        session = session or OpSession(subject, link, journal)
        devices.make_current(subject.device)  # or a missing device guard would fail every check
        try:
            with compiler.without_inner_compiles():
                link.send(answer(session, job))
        except Fatal as fatal:
            link.send(fatal.death)
        except DeviceFault as fault:
            link.send(fault.death)
            session.recover(fault.death)

    return handle
