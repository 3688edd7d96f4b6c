"""The op works in a long-running process: over many steps, beside other threads, and after a fork."""

import sys

from pytest_natten._checks import scripts as s
from pytest_natten._checks.registry import Mismatch, check
from pytest_natten._checks.scripts import programs
from pytest_natten._checks.uses import (
    Program,
    Use,
    held_to_plain,
    needs_results,
    plain_results,
)
from pytest_natten._harness.backward import working_labels
from pytest_natten._harness.case import Case
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._harness.interpreted import launches_of
from pytest_natten._planning import planner

_LEAKING_STEPS = 32  # what grows for this long is no workspace
_THREADS = Use(
    "threads",
    "while another thread calls the op",
    "The calls share a workspace, a cache entry that is filled in several steps, or a global setting.",
    "Allocate scratch memory in each call, keep it for each thread, or hold a lock while it is in use.",
    "kernel",
)
_FORK = Use(
    "fork",
    "in a forked DataLoader worker, after a first use in the parent",
    "The first use starts threads, or takes a lock or a handle, and a fork has none of the parent's threads.",
    "Create the pool or handle again when os.getpid() has changed, or in os.register_at_fork. With OpenMP, "
    "use as many threads as torch.get_num_threads() says.",
    "kernel",
)


def _needs_fixed_results(root: Case) -> None:
    needs_results(root)
    if root.eager.random:
        raise Skip("the op is random")


@check(
    "process.leaks",
    occasional=True,
    inputs=planner.other_arguments,
    needs=needs_results,
    severity="crash",
    uses=("backward",),
)
def leaks(case: Case) -> Mismatch | None:
    """No result, saved tensor or graph outlives its step. A workspace of bounded size may."""
    for labels in dict.fromkeys([working_labels(case), ()]):
        program = Program(programs.steps_that_leak, labels, _LEAKING_STEPS)
        try:
            if program.run(case, case.call) < _LEAKING_STEPS:
                continue
        except OpError:
            raise Skip("the op raises in the plain program") from None
        return Mismatch(
            f"tensors outlive each {'training step' if labels else 'call'}",
            {
                "compared": f"the number of live tensors grew throughout {_LEAKING_STEPS} steps, with the "
                "collector off"
            },
            code="leaks",
            effect="Memory grows with every step, until Python's collector happens to run, or for good.",
            cause="An output is kept as an attribute of ctx, which makes a cycle with its graph, or a cache "
            "or a list keeps a tensor of every call.",
            fix="Keep tensors for the backward with ctx.save_for_backward. Key caches by sizes, not by "
            "tensors.",
            part="backward" if labels else "kernel",
            script=s.within(program.in_script(), 0, _LEAKING_STEPS - 1),
        )
    return None


def _needs_fork(root: Case) -> None:
    _needs_fixed_results(root)
    if sys.platform != "linux" or root.session.device.type != "cpu":
        raise Skip("only CPU ops on Linux run in forked workers")


@check("process.fork", occasional=True, inputs=None, needs=_needs_fork, compares=True)
def fork(case: Case) -> Mismatch | None:
    """After its first use, the op still works in a forked DataLoader worker."""
    plain = Program(programs.alone, ())
    seconds = min(case.session.call_seconds, case.session.time_limit / 3)
    program, expected = Program(programs.in_loader_worker, seconds), plain_results(case, plain)
    # A fork also hangs by bad luck, if any other thread holds a lock just then. A fault shows every time.
    return held_to_plain(case, _FORK, program, plain, expected) and held_to_plain(
        case, _FORK, program, plain, expected
    )


@check(
    "process.threads",
    occasional=True,
    inputs=None,
    needs=_needs_fixed_results,
    uses=("backward",),
    compares=True,
)
def threads(case: Case) -> Mismatch | None:
    """Two threads that call the op at once each get their own results."""
    if any(launch.interpreted for launch in launches_of(case)):
        raise Skip("the Triton interpreter runs on one thread")
    if case.sample.keeps_form:
        raise Skip("each call puts its own parameters into the module, which threads cannot share")
    labels, other = working_labels(case), case.with_other_values()
    if other is None or not set(labels) <= set(working_labels(other)):
        raise Skip("the op takes no other values")
    plain = Program(programs.alone, labels)
    expected = plain_results(case, plain)
    both = programs.interrupted_by_another_call, programs.racing_another_thread
    found = (
        held_to_plain(case, _THREADS, Program(each, other.call, labels), plain, expected) for each in both
    )
    return next(filter(None, found), None)
