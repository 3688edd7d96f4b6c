"""Another implementation's functions against the default checks: layouts, modes, compilation and the rest."""

from collections.abc import Callable

import pytest
import torch

from pytest_natten.suite._implementation import FUNCTIONS, Subject


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_conforms(subject: Subject, assert_conforms: Callable[..., object]) -> None:
    trial = subject.showcase()
    differentiable = not subject.refusal(trial, backward=True)
    tensors = {
        n: t.requires_grad_(differentiable) for n, t in trial.tensors(torch.float32, subject.device).items()
    }
    assert_conforms(subject.function, trial.positional(tensors), trial.settings)
