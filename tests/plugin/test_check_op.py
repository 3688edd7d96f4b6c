import math
import re

import numpy
import pytest
import torch

from pytest_natten import ConformanceError, check_op, register_check


def verdict(check, *args, **options):
    (result,) = check_op(*args, checks=[check], **options).results
    return result


@pytest.mark.parametrize("isolation", ["fork", "none"])
def test_a_healthy_op_passes_every_check_that_applies(define, isolation):
    op = define("cube(Tensor x) -> Tensor", lambda x: (x**3).contiguous())
    torch.library.register_autograd(
        op.default,
        lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    report = check_op(
        op, (torch.randn(3, 4),), reference=lambda x: x**3, isolation=isolation, skip=["compile.inductor"]
    )
    others = {result.check for result in report.results if result.status != "passed"}
    nothing_to_judge = {
        "kernel.nan",
        "kernel.rows",
        "kernel.continuity",
        "train.second_order",
        "train.version",
        "compile.layouts",
        "compile.effects",
    }
    assert others == {"mode.vmap", "flops.formula", "flops.count", "compile.inductor", *nothing_to_judge}, (
        report
    )
    assert report.ok and report
    report.raise_for_failures()


def test_a_failing_report():
    report = check_op(torch.sin, (torch.randn(3),), reference=torch.cos, checks=["reference", "eager"])
    assert not report.ok and not report
    assert repr(report) == "<Report: 1 passed, 1 failed, 0 skipped; reference.values>"
    with pytest.raises(ConformanceError, match=r"sin failed reference\.values"):
        report.raise_for_failures()


def test_a_seed_replays_and_more_examples_go_deeper(define):
    def kernel(x, flag=False):  # wrong only where three changes meet
        wrong = flag and x.dtype == torch.bfloat16 and not x.is_contiguous()
        return (x + wrong).contiguous()

    op, x = define("op(Tensor x, bool flag=False) -> Tensor", kernel), torch.randn(4, 6)
    assert verdict("kernel.layout", op, (x,), examples=0).status == "passed"
    first, second = (verdict("kernel.layout", op, (x,), examples=300, seed=7) for _ in range(2))
    assert first.status == "failed" and first.message == second.message
    assert "flag: True" in first.message and "bfloat16" in first.message


@pytest.mark.parametrize(
    ("error", "status"),
    [(1e-6, "passed"), (1e-3, "failed")],
)
def test_tolerance_follows_the_dtype(error, status):
    x = torch.randn(4, 6)
    assert (
        verdict("reference.values", lambda x: x * (1 + error), (x,), reference=torch.clone).status == status
    )


def test_float64_is_held_to_its_own_precision_only_in_a_float64_sample():
    def in_float32(x):
        return x.float().sin().to(x.dtype)

    x = torch.randn(4, 6, dtype=torch.float64)
    assert verdict("reference.values", in_float32, (x.float(),), reference=torch.sin).status == "passed"
    assert verdict("reference.values", in_float32, (x,), reference=torch.sin).status == "failed"


def test_tolerance_follows_the_sensitivity():
    hilbert = 1 / (torch.arange(5.0)[:, None] + torch.arange(5.0) + 1)
    inverse = {"reference": lambda a: torch.linalg.inv(a.double()).to(a.dtype), "shapes": "5 5"}
    assert verdict("reference.values", torch.linalg.inv, (hilbert,), **inverse).status == "passed"
    assert (
        verdict("reference.values", torch.linalg.inv, (hilbert,), **inverse, rtol=1e-6, atol=0).status
        == "failed"
    )


@pytest.mark.parametrize("function", [torch.median, torch.nn.functional.normalize, torch.relu])
def test_ties_and_kinks_at_zero_are_not_wrong_gradients(function):
    assert verdict("grad.values", function, (torch.randn(3, 5),)).status == "passed"


def test_a_healthy_packet_passes_with_its_other_overloads(define):
    define("shift(Tensor x, Tensor by) -> Tensor", lambda x, by: (x + by.to(x.dtype)).contiguous())
    define("shift.number(Tensor x, float by) -> Tensor", lambda x, by: (x + by).contiguous())

    def into(x, by, out):
        out.copy_(x + by.to(x.dtype))

    packet = define("shift.out(Tensor x, Tensor by, *, Tensor(a!) out) -> ()", into, lambda x, by, out: None)
    report = check_op(
        packet,
        (torch.randn(3, 4), torch.randn(3, 4)),
        reference=lambda x, by: x + by,
        assume=lambda x, by: x.shape == torch.broadcast_shapes(x.shape, torch.as_tensor(by).shape),
        skip=["compile.inductor"],
    )
    assert report.ok, report


def test_reseeding_numpy_is_global_state():
    def kernel(x):
        numpy.random.seed(0)
        return x + float(numpy.random.rand())

    assert "reseeds a global" in verdict("state.global", kernel, (torch.ones(3),)).message


def test_hostile_text_stays_text_in_a_script():
    text = "'''\"\"\"\nimport os; os.abort()\n\u2028\x00"

    def kernel(x, mode, **more):
        return x + 1

    result = verdict(
        "reference.values",
        kernel,
        (torch.ones(2), text),
        {text: math.nan},
        lambda x, *_, **__: x,
        name=f"../{text}",
    )
    with open(result.repro) as script:
        lines = script.read().splitlines()
    compile("\n".join(lines), result.repro, "exec")
    assert not [line for line in lines if line.startswith("import os;")]
    assert re.search(r"/\.natten/repro/[\w.-]+\.py$", result.repro)


def test_a_folder_that_cannot_be_written_loses_only_the_script(tmp_path):
    (tmp_path / "file").touch()
    result = verdict(
        "reference.values", torch.sin, (torch.ones(2),), reference=torch.cos, repro_dir=tmp_path / "file"
    )
    assert result.status == "failed" and result.repro is None and "no script" in result.message


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: check_op("mylib::op", (X,)), TypeError, "must be an operator or a function"),
        (lambda: check_op(torch.sin, 3), TypeError, "must be a tuple of arguments"),
        (lambda: check_op(torch.add, X, X), TypeError, "kwargs must be a dict"),
        (lambda: check_op(torch.sin, (X,), reference=3), TypeError, "reference must be a function"),
        (lambda: check_op(torch.sum, (X,), dim=0), TypeError, "unknown option 'dim'.*go in kwargs"),
        (lambda: check_op(torch.sin, (X,), checks=["gradient"]), ValueError, "no check or family.*grad"),
        (lambda: check_op(torch.sin, (X,), rtol=-1), ValueError, "rtol must be"),
        (lambda: check_op(torch.sin, (X,), examples=10**6), ValueError, "from 0 to 10000"),
        (lambda: check_op(torch.sin, (X,), shapes="a b, c"), ValueError, "2 entries"),
        (lambda: check_op(torch.sin, (X,), shapes="a"), ValueError, "has 2 axes"),
        (lambda: check_op(torch.sin, (X,), shapes="a b/2"), ValueError, "cannot read 'b/2'"),
        (lambda: check_op(torch.sin, (X.to("meta"),)), ValueError, "meta tensor"),
        (lambda: check_op(torch.sin, (X[0, 0].expand(1 << 29),)), ValueError, "the limit is 1024 MiB"),
        (lambda: register_check("fake.shape")(print), ValueError, "built-in check"),
        (lambda: register_check(print), ValueError, "words joined by dots"),
    ],
)
def test_bad_input_names_its_cause(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_tensor_that_torch_cannot_fake_is_not_held_against_the_op():
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(3, 3)])
    assert verdict("fake.runs", lambda x: x.relu(), (nested,)).status == "skipped"
