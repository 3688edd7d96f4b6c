"""What callers rely on beyond the values: argument forms, layouts, extremes and errors."""

from dataclasses import replace
from typing import Any

import pytest
import torch

from pytest_natten.suite._implementation import FUNCTIONS, Subject
from pytest_natten.suite._trials import assert_matches_oracle, assert_near

every_function = pytest.mark.parametrize("name", FUNCTIONS)
fused = pytest.mark.parametrize("name", ["na1d", "na2d", "na3d"])


def _has_backward(subject: Subject) -> bool:
    return not subject.refusal(subject.showcase(), backward=True)


def _called_with(subject: Subject, **overrides: Any) -> Subject:
    return replace(subject, function=lambda *args, **kwargs: subject.function(*args, **kwargs | overrides))


@every_function
def test_one_integer_stands_for_every_axis(subject: Subject) -> None:
    _called_with(subject, kernel_size=3).compare(subject.showcase())


@every_function
def test_kernel_as_large_as_the_map(subject: Subject) -> None:
    trial, size = subject.showcase(), (5,) * subject.rank
    whole = replace(trial, problem=replace(trial.problem, space=size, kernel_size=size))
    subject.compare(whole, gradients=_has_backward(subject))


@every_function
def test_map_of_several_tiles(subject: Subject) -> None:
    trial, space = subject.showcase(), {1: (523,), 2: (35, 18), 3: (5, 9, 17)}[subject.rank]
    large = replace(trial.problem, batch=1, space=space, kernel_size=(5,) * subject.rank)
    subject.compare(replace(trial, problem=large), gradients=_has_backward(subject))


@every_function
def test_empty_batch(subject: Subject) -> None:
    trial = subject.showcase()
    empty = replace(trial, problem=replace(trial.problem, batch=0))
    subject.skip_if_refused("empty batches", empty)
    subject.compare(empty, gradients=not subject.refusal(empty, backward=True))


@every_function
@pytest.mark.parametrize("layout", ["reversed_axes", "slice_of_wider", "expanded_batch"])
def test_strided_inputs(subject: Subject, layout: str) -> None:
    def restride(tensor: torch.Tensor) -> torch.Tensor:
        if layout == "reversed_axes":
            backwards = list(reversed(range(tensor.dim())))
            return tensor.permute(backwards).contiguous().permute(backwards)
        if layout == "slice_of_wider":
            return torch.cat([-tensor, tensor, -tensor], -1).chunk(3, -1)[1]
        return tensor[:1].expand_as(tensor)

    trial = subject.showcase()
    tensors = {
        name: restride(tensor) for name, tensor in trial.tensors(torch.float32, subject.device).items()
    }
    assert_matches_oracle(subject.function, trial, tensors, _has_backward(subject))


@fused
def test_one_tensor_as_query_key_and_value(subject: Subject) -> None:
    trial = subject.showcase()
    subject.skip_if_refused("a backward", trial, backward=True)
    x = trial.tensors(torch.float32, subject.device)["query"].requires_grad_()
    exact = x.detach().cpu().double().requires_grad_()
    names = "query", "key", "value"
    trial.call(subject.function, dict.fromkeys(names, x))[0].square().sum().backward()
    trial.expected(dict.fromkeys(names, exact))[0].square().sum().backward()
    assert x.grad is not None and exact.grad is not None
    assert_near("the gradient", x.grad, exact.grad, torch.float32)


@fused
@pytest.mark.parametrize("sign", [1, -1], ids=["overflow", "underflow"])
def test_logits_beyond_the_range_of_exp(subject: Subject, sign: int) -> None:
    trial = subject.showcase()
    tensors = trial.tensors(torch.float32, subject.device)
    tensors["query"][..., 0], tensors["key"][..., 0] = 32, 32 * sign
    # Every logit is near 256 in magnitude, and carries that much more rounding error.
    assert_matches_oracle(subject.function, trial, tensors, _has_backward(subject), slack=8)


@every_function
@pytest.mark.parametrize(
    "arguments",
    [{"kernel_size": 15}, {"dilation": 5}, {"dilation": 0}, {"kernel_size": (3, 3, 3, 3)}],
    ids=["kernel_past_map", "dilated_past_map", "zero_dilation", "too_many_axes"],
)
def test_invalid_window_raises(subject: Subject, arguments: dict[str, Any]) -> None:
    trial, invalid = subject.showcase(), _called_with(subject, **arguments)
    if subject.may_refuse:
        try:
            trial.call(invalid.function, trial.tensors(torch.float32, subject.device))
        except Exception:
            return
        pytest.skip(f"{trial.function} lacks an error for {arguments}, which has no defined result")
    with pytest.raises(ValueError, match=next(iter(arguments))):
        invalid.compare(trial)
