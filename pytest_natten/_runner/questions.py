"""Jobs other than checks: what the runner asks a worker about the samples."""

from pytest_natten._harness.case import Case
from pytest_natten._harness.errors import summarize
from pytest_natten._harness.session import OpSession
from pytest_natten._inputs.variations import Variation
from pytest_natten._planning import planner
from pytest_natten._runner import module_state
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
    with module_state.reading() as read:
        refusal = refusal_of_sample(session)
    return refusal, read


def working_samples(session: OpSession) -> list[bool]:
    roots = (Case.of(session, Variation(index)) for index in range(len(session.subject.samples)))
    return [bool(planner.works(root, root.variation)) for root in roots]
