"""Jobs other than checks: what the runner asks a worker about the samples."""

import contextlib

import torch

from pytest_natten._harness.backward import working_labels
from pytest_natten._harness.case import Case
from pytest_natten._harness.errors import Fatal, OpError, Skip, summarize
from pytest_natten._harness.reference import reference_values
from pytest_natten._harness.session import OpSession
from pytest_natten._inputs.variations import Variation
from pytest_natten._planning import planner
from pytest_natten._runner import module_state
from pytest_natten._runner.large_samples import LARGE_ELEMENTS
from pytest_natten._runner.module_state import Variable


def refusal_of_sample(session: OpSession) -> str | None:
    """What the first sample raises, if it does so in every dtype."""
    errors = []
    for index, sample in enumerate(session.subject.samples):
        if sample.family == session.subject.samples[0].family:
            if (error := Case.of(session, Variation(index)).refusal) is None:
                return None
            errors.append(error)
    return summarize(errors[0], 1)


def first_contact(session: OpSession) -> tuple[str | None, dict[Variable, str]]:
    """The sample's refusal, and the switches that its forward, its backward and its reference read."""
    root, has_reference = Case.of(session, Variation(0)), session.spec.reference is not None
    # Only a reference can disagree with the op over a table, so only then is one worth a lost isolation.
    with module_state.reading(tables=has_reference) as read, torch.autograd.set_multithreading_enabled(False):
        refusal = refusal_of_sample(session)
        with contextlib.suppress(Fatal, OpError, Skip):
            if not root.refusal and root.call.elements <= LARGE_ELEMENTS:
                working_labels(root)
                if has_reference:
                    reference_values(root)
    return refusal, read


def working_samples(session: OpSession) -> list[bool]:
    roots = (Case.of(session, Variation(index)) for index in range(len(session.subject.samples)))
    return [bool(planner.works(root, root.variation)) for root in roots]
