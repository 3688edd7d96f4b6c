"""Values and gradients against the dense oracle: each feature alone, and then all together."""

from collections.abc import Callable

import hypothesis
import pytest
import torch

from pytest_natten.suite._implementation import FUNCTIONS, Subject
from pytest_natten.suite._trials import FEATURES, Trial, trials

ForAll = Callable[..., None]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_plain_call(subject: Subject, for_all: ForAll) -> None:
    """The one thing that no implementation may refuse: an odd kernel in float32."""
    for_all(subject.compare, subject.showcase(), trials(subject.form, subject.rank, ()))


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        (name, feature)
        for name in FUNCTIONS
        for feature in FEATURES[name[4:]]
        if not (name.startswith("na1d") and feature == "per_axis_kernel")
    ],
)
def test_feature(subject: Subject, feature: str, for_all: ForAll) -> None:
    first = subject.showcase([feature])
    subject.skip_if_refused(feature, first)
    gradients = not subject.refusal(first, backward=True)
    drawn = trials(subject.form, subject.rank, [feature]).filter(lambda trial: trial != trial.limited_to(()))
    for_all(lambda trial: subject.compare(trial, gradients=gradients), first, drawn)
    subject.skip_if_refused(f"gradients with {feature}; its values are right", first, backward=True)


@pytest.mark.parametrize("aspect", ["values", "gradients"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_features_together(subject: Subject, aspect: str, op_dtype: torch.dtype, for_all: ForAll) -> None:
    gradients = aspect == "gradients"
    subject.skip_if_refused(f"{aspect} in {op_dtype}", subject.showcase(), dtype=op_dtype, backward=gradients)
    features = [
        feature
        for feature in FEATURES[subject.form]
        if not subject.refusal(subject.showcase([feature]), op_dtype, gradients)
    ]

    def compare(trial: Trial) -> None:
        try:
            subject.compare(trial, op_dtype, gradients)
        except NotImplementedError:  # two features that do not go together
            hypothesis.assume(not subject.may_refuse)
            raise

    for_all(compare, subject.showcase(features), trials(subject.form, subject.rank, features))
