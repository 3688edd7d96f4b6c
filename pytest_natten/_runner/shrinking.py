"""Makes a failing input smaller, and finds out which of its changes the failure needs."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from pytest_natten._checks.registry import Mismatch
from pytest_natten._harness.case import Case
from pytest_natten._harness.errors import Fatal
from pytest_natten._harness.session import Subject
from pytest_natten._harness.strays import STRAY
from pytest_natten._harness.supervisor import Death
from pytest_natten._inputs.shapes import SizeGroup
from pytest_natten._inputs.variations import Cast, Resize, Variation
from pytest_natten._inputs.variations.sizes import size_in
from pytest_natten._planning import planner
from pytest_natten._planning.shrink import lower_sizes

_MAX_CRASHES = 20  # each takes a new process
# One fault often shows on both of these kinds of input, so a failure is filed under the second.
_FILED_UNDER = {"empty": "sizes", "views": "layouts", "mixed_dtypes": "dtypes"}


class Failure(NamedTuple):
    case: Case
    mismatch: Mismatch
    death: Death | None = None
    input_kinds: frozenset[str] = frozenset()

    @property
    def fault(self) -> object:
        """Shrinking keeps this, or it would slip to another fault."""
        mismatch, phase = self.mismatch, self.death and self.death.step.phase
        return mismatch.code, type(mismatch.error), mismatch.holds_stray_memory, phase


def kinds_of(variation: Variation, subject: Subject) -> frozenset[str]:
    kinds = {
        ".".join(filter(None, (_FILED_UNDER.get(kind, kind), change.detail)))
        for change in variation.changes
        for kind in change.kinds
    }
    # A spec's samples come in every dtype. Which recorded call is first depends on the tests that ran.
    dtype = subject.samples[variation.sample].dtype
    if not (subject.recorded or variation.of(Cast)) and dtype not in (None, subject.samples[0].dtype):
        kinds.add(f"dtypes.{str(dtype).removeprefix('torch.')}")
    return frozenset(kinds)


def shrink(failure: Failure, attempt: Callable[[Variation], Failure | None], budget: int) -> Failure:
    """`attempt` runs the check on another input, at most `budget` times."""
    session, crashes = failure.case.session, 0
    tried: dict[Variation, Failure | None] = {}
    kinds = failure.input_kinds

    def improves(candidate: Variation) -> bool:
        nonlocal failure, crashes
        is_spent = len(tried) >= budget or session.out_of_time or crashes >= _MAX_CRASHES
        if not (candidate in tried or is_spent):
            tried[candidate] = found = attempt(candidate)
            crashes += bool(found and found.death)
        if not (found := tried.get(candidate)) or found.fault != failure.fault:
            return False
        failure = found
        return True

    def descend(candidates: Callable[[Variation], Iterable[Variation]]) -> None:
        while any(map(improves, candidates(failure.case.variation))):
            pass

    def resize(groups: Sequence[SizeGroup]) -> Failure:
        start, failing = failure.case.variation, [failure]
        groups = [group for group in groups if size_in(start, group)]
        rest = start.minus(*(change for change in start.of(Resize) if change.size))

        def fails(sizes: tuple[int, ...]) -> bool:
            resizes = (Resize(g, size) for g, size in zip(groups, sizes, strict=True) if size != g.size)
            if is_failing := improves(rest.plus(*resizes)):
                failing.append(failure)
            return is_failing

        lower_sizes([size_in(start, group) for group in groups], fails)
        return min(reversed(failing), key=lambda each: each.case.call.elements)

    # Each further hang would cost as long. If the sample is fatal, nothing is known of how it can vary.
    if not failure.death or failure.death.kind in ("crash", STRAY):
        session.shrinking = True
        with contextlib.suppress(Fatal), contextlib.ExitStack() as stack:
            stack.callback(setattr, session, "shrinking", False)
            if not failure.case.root.refusal:
                plan = planner.plan_of(failure.case)
                descend(lambda each: (each.minus(c) for c in each.changes if c not in plan.base.changes))
                needed = failure.case.variation
                own = needed.minus(*plan.base.changes)
                kinds = kinds_of(own if own.changes else needed, session.subject)
                descend(lambda each: (each.minus(c).plus(s) for c in each.changes for s in c.simpler()))
                failure = resize(plan.groups)
    return failure._replace(input_kinds=kinds)
