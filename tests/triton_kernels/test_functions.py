"""`autograd.Function`s and modules as subjects, declared and recorded."""

import json

import pytest
import torch
from torch import nn

from fixtures.zoo import assert_reproduces
from pytest_natten import check_op
from pytest_natten._runner import spawned


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, wrong=False):
        ctx.save_for_backward(x, weight)
        ctx.wrong = wrong
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad if ctx.wrong else grad * x).sum_to_size(weight.shape), None


class Layer(nn.Module):
    def __init__(self, wrong):
        super().__init__()
        self.weight, self.norm, self.wrong = nn.Parameter(torch.randn(3)), nn.BatchNorm1d(3), wrong

    def forward(self, x):
        return Scale.apply(self.norm(x), self.weight, self.wrong)


class PlainLayer(Layer):
    def forward(self, x):
        return self.norm(x) * self.weight


def check(subject, *args, checks=("grad.values",), **options):
    return check_op(subject, args, checks=checks, examples=0, dtypes=[torch.float32], **options)


@pytest.mark.parametrize("subject", [Scale, Scale.apply])
def test_a_function_class_has_the_names_and_defaults_of_its_forward(subject):
    x, weight = torch.randn(4, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    (failure,) = check(subject, x, weight).failures
    assert failure.op == "Scale" and "wrong: True" in failure.message and "weight" in failure.message
    assert_reproduces(failure.repro, failure.message)


@pytest.mark.parametrize("reference", [None, "module", "function"])
def test_the_parameters_of_a_module_are_inputs(reference):
    torch.manual_seed(0)
    x = torch.randn(6, 3)
    for wrong in (False, True):
        layer = Layer(wrong).eval()
        references = {"module": PlainLayer(False).eval(), "function": lambda x, m=layer: m.norm(x) * m.weight}
        before = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        report = check(layer, x, reference=references.get(reference), checks=["grad.values", "reference"])
        assert [failure.check for failure in report.failures] == ["grad.values"] * wrong, report.results
        assert not report.errors and layer.weight.grad is None
        torch.testing.assert_close(layer.state_dict(), before)
    assert "weight" in report.failures[0].message
    assert_reproduces(report.failures[0].repro, report.failures[0].message)


def test_a_reference_with_another_state_is_refused():
    with pytest.raises(ValueError, match="the reference has the state"):
        check(nn.Linear(3, 4), torch.randn(2, 3), reference=nn.Linear(3, 5))


KERNELS = """
import torch, triton, triton.language as tl

PROCESSORS = torch.cuda.get_device_properties(0).multi_processor_count

@triton.jit
def _double(x, out, n):
    at = tl.program_id(0) * 8 + tl.arange(0, 8)
    tl.store(out + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)

def _launch(x):
    out = x.new_empty(x.shape)
    _double[(triton.cdiv(x.numel(), 8),)](x, out, x.numel())
    return out

def double(x):
    return _launch(x.contiguous())

def unused(x):
    return double(x)

def plain(x):
    return x + 1

class Careless(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return _launch(x)

    @staticmethod
    def backward(ctx, grad):
        return _launch(grad.contiguous())

class Guarded(Careless):
    pass

careless = Careless.apply

def guarded(x):
    return Guarded.apply(x.contiguous())
"""


@pytest.fixture
def run(pytester, namespace):
    if torch.accelerator.is_available():
        pytest.skip("the package asks for a GPU's properties, and then launches on the CPU")
    pytester.makepyfile(
        **{f"{namespace}/__init__": "", f"{namespace}/kernels": KERNELS},
        conftest=f"from {namespace}.kernels import double",
        test_kernels=f"""
        import torch
        from {namespace}.kernels import careless, double, guarded, plain

        def test_all():
            x = torch.randn(3, 4, requires_grad=True)
            (careless(x) + guarded(x) + double(x) + plain(x)).sum().backward()
            assert x.grad.unique().tolist() == [5]
        """,
    )
    pytester.syspathinsert()
    return lambda *flags: pytester.runpytest(
        "-p", "natten", "--natten-examples=0", "--natten-json=r.json", *flags
    )


def test_a_package_is_checked_at_its_outermost_calls(run, pytester, namespace):
    outcome = run(f"--natten-functions={namespace}", "--natten-checks=kernel.layout")
    results = json.loads((pytester.path / "r.json").read_text())["results"]
    assert {r["op"].removeprefix(f"{namespace}.kernels:"): r["status"] for r in results} == {
        "Careless": "failed",
        "double": "passed",
        "guarded": "passed",
    }
    outcome.stdout.fnmatch_lines([f"never called, so not checked: {namespace}.kernels:unused"])
    (failure,) = (result for result in results if result["status"] == "failed")
    assert_reproduces(failure["repro"], failure["message"])
    assert "is_cuda" not in vars(torch.Tensor)


def test_one_function_can_be_picked(run, pytester, namespace):
    assert run(f"--natten-functions={namespace}.kernels:plain", "--natten-checks=eager").ret == 0
    assert [r["op"] for r in json.loads((pytester.path / "r.json").read_text())["results"]] == [
        f"{namespace}.kernels:plain"
    ]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--natten-functions=no_such_package", "*no_such_package cannot be imported*"),
        ("--natten-functions=liger-kernel", "*by its import name*"),
        ("--natten-triton=gpu", "*must be one of auto, interpret, native*"),
        ("--natten-triton-targets=sm_60", "*must be among sm_80*"),
    ],
)
def test_bad_options_are_refused(pytester, flag, message):
    pytester.makepyfile("def test_nothing(): pass")
    outcome = pytester.runpytest("-p", "natten", flag)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    outcome.stderr.fnmatch_lines([message])


def test_a_recorded_function_is_rebuilt_in_a_new_process(pytester, namespace):
    forward = "staticmethod(lambda ctx, x: 2 * x)"
    pytester.makepyfile(
        **{namespace: f"import torch\nclass Double(torch.autograd.Function):\n    forward = {forward}"},
        test_double=f"import torch, {namespace}\ndef test_double(): {namespace}.Double.apply(torch.ones(3))",
    )
    pytester.syspathinsert()
    flags = f"--natten-functions={namespace}", "--natten-checks=eager", "--natten-isolation=spawn"
    pytester.runpytest(*flags).stdout.fnmatch_lines(["1 check on 1 op: passed 1"])
    spawned.close_idle()
