"""Pins the words of each torch message that a verdict depends on. `make test-torch` tries other releases."""

import pytest
import torch
from torch.autograd import forward_ad

from pytest_natten._torch_private import fake, wording


def error_of(action):
    try:
        action()
    except Exception as error:
        return error
    pytest.fail("torch no longer raises here")


def leaf():
    return torch.ones(3, requires_grad=True)


def custom(namespace, kernel):
    return torch.library.custom_op(f"{namespace}::op", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * 2


def test_refusals_on_purpose(namespace):
    op = custom(namespace, lambda x: x * 2)
    (gradient,) = torch.autograd.grad(Doubles.apply(x := leaf()).square().sum(), x, create_graph=True)
    for action in (
        lambda: op(leaf()).sum().backward(),
        lambda: gradient.sum().backward(),
        lambda: torch.zeros(2, 2, dtype=torch.bool).softmax(0),
        lambda: torch.igamma(leaf(), leaf()).sum().backward(),
    ):
        assert wording.declines(error_of(action))
    assert not wording.declines(error_of(lambda: torch.ones(2) + torch.ones(3)))


def test_an_output_that_is_an_input(namespace):
    op = custom(namespace, lambda x: x)
    assert wording.is_aliasing_error(error_of(lambda: op(torch.ones(2))))


def test_no_autograd_kernel(define):
    op = define("op(Tensor x) -> Tensor", lambda x: x.detach() * 2)
    with pytest.warns(UserWarning) as caught:
        op(leaf()).sum().backward()
    assert any(wording.lacks_autograd_kernel(warning.message) for warning in caught)


def test_no_fake_kernel_and_no_memory(namespace):
    op, world = custom(namespace, lambda x: x * 2), fake.FakeWorld()
    x = world.fixed(torch.ones(2))
    with world.mode:
        assert fake.lacks_fake_kernel(error_of(lambda: op(x)))
        assert wording.reads_missing_memory(error_of(x.data_ptr))
        assert wording.reads_missing_memory(error_of(x.numpy))
        assert fake.reads_data(error_of(lambda: bool(x.sum() > 0)))


def test_no_jvp():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2))
        assert wording.lacks_jvp(error_of(lambda: Doubles.apply(dual)))


def test_inference_tensors():
    with torch.inference_mode():
        kept = torch.ones(3)
    for action in (lambda: kept * leaf(), lambda: kept.add_(1), lambda: kept._version):
        assert wording.misuses_inference_tensor(error_of(action))


def test_numpy_on_a_parameter():
    assert wording.needs_detach_for_numpy(error_of(leaf().numpy))
    assert not wording.objects_to_requires_grad(error_of(leaf().numpy))
    assert wording.objects_to_requires_grad(error_of(lambda: leaf().add_(1)))


@pytest.mark.parametrize("function", [lambda x: x.sum().item(), lambda x: x.nonzero(), Doubles.apply])
def test_limits_of_vmap(function):
    assert wording.is_limit_of_vmap(error_of(lambda: torch.vmap(function)(torch.ones(2, 3))))


def test_an_op_that_is_not_registered():
    assert wording.missing_op(str(error_of(lambda: torch.ops.aten.no_such_op))) == ("aten", "no_such_op")


def test_slips_in_a_fake_kernel():
    assert wording.lacks_argument(error_of(lambda: (lambda x, dim: x)(1)))
    assert wording.uses_none(error_of(lambda: torch.empty_like(None)))


def test_saved_tensor_hooks_under_a_functional_gradient():
    with torch.autograd.graph.save_on_cpu():
        error = error_of(lambda: torch.func.grad(torch.sum)(torch.ones(2)))
    assert wording.refuses_saved_tensor_hooks(error)


def test_slips_are_not_refusals():
    x = torch.ones(3)
    for slip in (
        lambda: None * x,
        lambda: max(None, 2),
        lambda: f"{None:d}",
        lambda: x[:1].expand(3).add_(x),
    ):
        assert not wording.declines(error_of(slip))


def test_cuda_errors():
    """As torch 2.9 and 2.11 word them. No CPU build can raise one."""
    advice = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
    asserted, illegal = (
        RuntimeError(f"CUDA error: {text}{advice}")
        for text in ("device-side assert triggered", "an illegal memory access was encountered")
    )
    assert wording.is_device_assert(asserted) and not wording.is_device_assert(illegal)
    assert wording.is_from_a_driver(illegal)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_no_gpu():
    for action in (torch.cuda.init, lambda: torch.cuda.device(torch.device("cpu"))):
        assert wording.lacks_gpu(error_of(action))


def test_a_builtin_of_triton_outside_its_compiler():
    """The interpreter takes this for a gap of its own."""
    language = pytest.importorskip("triton.language")
    assert "_semantic" in str(error_of(lambda: language.program_id(0)))
