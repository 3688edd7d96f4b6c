"""No check ends without a verdict, and a failure is data."""

import collections
import dataclasses
import itertools
import os
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

from pytest_natten import ConformanceError, OpSpec, Result, Sample, check_op
from pytest_natten._checks import registry
from pytest_natten._checks.scripts import runs
from pytest_natten._harness import backward, compare
from pytest_natten._inputs.samples import BoundSample
from pytest_natten._model.findings import Verdict
from pytest_natten._model.settings import Settings
from pytest_natten._reports import ranking
from pytest_natten._runner.control import control_for
from pytest_natten._runner.runner import run_checks
from pytest_natten._runner.selection import Selection
from pytest_natten._runner.subjects import new_subject

X = torch.arange(12.0).view(3, 4).sin()


def subject_of(function, reference=None):
    spec = OpSpec(function, lambda make: [], reference)
    return new_subject(spec, [BoundSample(function, Sample(X))], Settings(examples=0))


def broken(*args, **kwargs):
    raise KeyError("not the op's doing")


@pytest.mark.parametrize("isolation", ["fork", "none"])
def test_an_exception_of_the_plugin_is_an_error(monkeypatch, isolation):
    monkeypatch.setattr(compare.Comparison, "first_difference", broken)
    monkeypatch.setattr("pytest_natten._runner.runner._unforked_control_faults", {})
    report = check_op(torch.sin, (X,), reference=torch.sin, checks=["reference"], isolation=isolation)
    (error,) = report.errors
    assert not report.ok and not report and not report.failures and error.status == "error"
    assert "report it as a bug" in error.message and "not the op's doing" in error.message
    with pytest.raises(ConformanceError):
        report.raise_for_failures()


@pytest.mark.parametrize("isolation", ["fork", "none"])
def test_a_check_that_fails_on_the_control_op_accuses_nobody(monkeypatch, isolation):
    monkeypatch.setattr(torch.autograd, "grad", broken)
    monkeypatch.setattr("pytest_natten._runner.runner._unforked_control_faults", {})
    (result,) = check_op(torch.sin, (X,), checks=["grad.values"], isolation=isolation).results
    assert (result.status, result.code) == ("error", "control_fails")


def test_the_control_op_passes_every_check():
    subject = subject_of(torch.sin)
    for default in (True, False):
        checks = [check for check in registry.all_checks() if check.controlled and check.default == default]
        checks = [check for check in checks if not check.accelerated]
        control = control_for(checks[0], subject, "auto")
        results = run_checks(control, Selection(control.spec, [check.name for check in checks]))
        assert not [result for result in results if result.status in ("failed", "error")]
        skipped = {result.check for result in results if result.status == "skipped"}
        assert skipped <= {check.name for check in checks if check.occasional}


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    hidden: torch.Tensor


class Registered:
    def __init__(self, hidden):
        self.get = lambda: hidden


pytree.register_pytree_node(
    Registered, lambda node: ([node.get()], None), lambda items, _: Registered(*items)
)


@pytest.mark.parametrize(
    "wrap",
    [
        Slotted,
        Registered,
        lambda t: types.SimpleNamespace(inner=[Slotted(t)], started=time.time()),
        lambda t: collections.deque([t]),
        lambda t: collections.UserDict(hidden=t),
        lambda t: t.detach().double().numpy(),
        lambda t: str(t.flatten()[:1].tolist()),
    ],
)
def test_a_result_is_judged_whatever_holds_it(wrap):
    def verdict(function):
        report = check_op(function, (X,), reference=lambda x: wrap(x + 1), checks=["reference"], examples=0)
        return report.results[0].status

    assert verdict(lambda x: wrap(x * 999)) == "failed"
    assert verdict(lambda x: wrap(x + 1)) == "passed"


@pytest.mark.parametrize(
    ("function", "reference"),
    [(lambda x: object(), lambda x: object()), (torch.sin, lambda x: x * torch.nan)],
    ids=["opaque", "all NaN"],
)
def test_comparing_nothing_is_no_pass(function, reference):
    (result,) = check_op(function, (X,), reference=reference, checks=["reference"], examples=0).results
    assert result.status == "skipped"


def test_a_compile_check_passes_only_if_something_was_compiled():
    with torch.compiler.set_stance("force_eager"):
        report = check_op(torch.sin, (X,), checks=["compile", "grad.traceable"], skip=["compile.inductor"])
    assert {result.status for result in report.results} == {"skipped"}


def test_a_pass_says_when_it_rests_on_little():
    def picky(x):
        if x.shape != X.shape or not x.is_contiguous() or not torch.equal(x, X):
            raise ValueError("only the sample")
        return x * 2

    def slow(x):
        time.sleep(0.05)
        return x * 2

    def caveat(function, **options):
        (result,) = check_op(function, (X,), checks=["eager"], **options).results
        assert result.status == "passed"
        return result.caveat

    assert caveat(torch.sin) is None
    assert "refused" in caveat(picky)
    assert "stopped early" in caveat(slow, timeout=2)


def two_faults(x):
    if x.dim() == 2 and len(x) > 32:
        return x * 3
    return x * 2 if x.is_contiguous() else x * 5


def test_a_pass_says_what_it_could_not_compare():
    def caveat(**options):
        report = check_op(
            torch.sin,
            (torch.ones(3, 4),),
            reference=lambda x: x.sin().view(3, 4),
            checks=["reference"],
            examples=0,
            **options,
        )
        return report.results[0].caveat

    assert caveat() == "no size could be varied"
    assert caveat(shapes="m n") == "the reference raises on most inputs that the op takes"
    (result,) = check_op(lambda x: None, (X,), checks=["kernel.layout"], examples=0).results
    assert "no values were compared" in result.caveat


def test_skips_alone_satisfy_no_assertion():
    report = check_op(torch.sin, (X,), checks=["reference"])
    assert report.ok and not report
    with pytest.raises(ConformanceError, match="no check reached a verdict"):
        report.raise_for_failures()


@pytest.mark.parametrize(
    ("function", "is_right"),
    [
        (lambda x: types.SimpleNamespace(count=len(x), cos=x.cos(), sin=x.sin()), True),
        (lambda x: types.SimpleNamespace(cos=x.sin(), sin=x.cos(), count=len(x)), False),
        (lambda x: types.SimpleNamespace(sin=x.sin(), cos=x.cos(), count=999), False),
    ],
)
def test_named_results_are_compared_by_name(function, is_right):
    def reference(x):
        return types.SimpleNamespace(sin=x.sin(), cos=x.cos(), count=len(x))

    report = check_op(function, (X,), reference=reference, checks=["reference"], examples=0)
    assert [result.status for result in report.results] == ["passed" if is_right else "failed"]


def _refuse(*_, **__):
    raise TypeError("training is not supported")


@pytest.mark.parametrize(
    ("setup_context", "backward", "failing"),
    [
        (lambda ctx, inputs, output: None, lambda ctx, grad: None * grad, ["grad.values"]),
        (lambda ctx, inputs, output: inputs[1], lambda ctx, grad: 2 * grad, ["mode.grad"]),
        (lambda ctx, inputs, output: output.view(-1, 101), lambda ctx, grad: 2 * grad, ["mode.grad"]),
        (lambda ctx, inputs, output: None, _refuse, []),
        (_refuse, _refuse, []),
    ],
    ids=["operand", "index", "view", "refusing_backward", "refusing_forward"],
)
def test_a_slip_in_autograd_code_is_not_taken_for_a_refusal(define, setup_context, backward, failing):
    op = define("op(Tensor x) -> Tensor", lambda x: 2 * x)
    torch.library.register_autograd(op.default, backward, setup_context=setup_context)
    report = check_op(op, (X,), checks=["mode.grad", "grad.values"], examples=0)
    assert [result.check for result in report.failures] == failing and not report.errors


def test_a_function_may_refuse_to_be_trained():
    class ForInference(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if x.requires_grad:
                raise ValueError("this kernel is for inference only")
            return 2 * x

    assert check_op(ForInference, (X,), checks=["mode.grad", "mode.no_grad", "mode.inference"], examples=0).ok


@pytest.mark.parametrize("function", [lambda x: 2 * x, torch.nn.PReLU()], ids=["function", "module"])
def test_compiled_code_is_not_accused_of_our_recompiles(function):
    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=False)
    checks = ["eager", "mode.no_grad", "reference", "grad.values"]
    report = check_op(compiled, (X,), reference=compiled, checks=checks, examples=0)
    assert {(result.status, result.caveat) for result in report.results} == {("passed", None)}, str(report)


def test_a_kernel_may_call_compiled_code(define):
    helper = torch.compile(lambda x: 2 * x, backend="eager", fullgraph=True, dynamic=False)
    op = define("op(Tensor x) -> Tensor", lambda x: helper(x).contiguous())
    checks = ["eager", "state.calls", "fake.shape", "kernel.bounds", "mode.inference", "compile.fullgraph"]
    report = check_op(op, (X,), checks=checks, examples=0)
    assert {(result.status, result.refused) for result in report.results} == {("passed", 0)}, str(report)


def test_torch_cond_keeps_its_closures_and_survives_our_dispatch_modes():
    def branch(x, weight):
        return torch.cond(x.sum() > 0, lambda: x.sin() * weight, lambda: x.cos() * weight)

    sample = X.clone().requires_grad_(), torch.tensor(2.0, requires_grad=True)
    report = check_op(branch, sample, checks=["fake.device", "train.accumulate"], examples=0, timeout=2)
    assert {(result.status, result.refused) for result in report.results} == {("passed", 0)}, str(report)


def shifted_softmax(x, shift):
    return (x + shift[:, None]).softmax(-1)


@pytest.mark.parametrize("reference", [None, shifted_softmax])
def test_a_gradient_that_cancels_exactly_is_not_imprecise(reference):
    assert check_op(shifted_softmax, (X, X[:, 0].clone()), reference=reference, checks=["grad.values"])


def test_a_gradient_that_should_cancel_is_still_judged():
    def leaking(x, shift):
        leak = 0.01 * (shift - shift.detach())[:, None] if x.dtype == torch.float32 else 0
        return shifted_softmax(x, shift) + leak

    assert check_op(leaking, (X, X[:, 0].clone()), checks=["grad.values"]).failures


def test_a_detach_is_named_where_no_backward_is_written():
    (failure,) = check_op(lambda x: x + x.detach().sin(), (X,), checks=["grad.values"]).failures
    assert "the forward stops a gradient" in failure.message


def test_a_slow_reference_accuses_no_op():
    def slow_when_empty(x):
        time.sleep(1000 * (x.shape == (0, 4)))
        return 2 * x

    assert check_op(lambda x: 2 * x, (X,), reference=slow_when_empty, checks=["reference"], timeout=1)


@pytest.mark.parametrize("combine", [torch.add, torch.mul])
def test_a_counter_is_not_taken_for_sensitivity(combine):
    calls = itertools.count(1)
    (result,) = check_op(lambda x: combine(x, next(calls)), (X,), checks=["state.calls"]).results
    assert result.code == "does_not_repeat"


def test_a_generator_argument_is_no_stale_cache():
    def noisy(x, generator):
        return x + torch.rand(x.shape, generator=generator)

    assert check_op(noisy, (X, torch.Generator()), checks=["state.calls"])


@pytest.mark.slow
def test_an_op_is_not_accused_of_dynamos_limit_on_out(define):
    def kernel(x, *, out):
        out.copy_(2 * x)

    op = define("op(Tensor x, *, Tensor(a!) out) -> ()", kernel, lambda x, *, out: None)
    report = check_op(op, (X,), {"out": torch.empty_like(X)}, checks=["compile"])
    assert report, str(report)


def test_a_crash_is_shrunk_to_the_first_size_that_shows_it():
    report = check_op(lambda x: os.abort() if len(x) >= 37 else 2 * x, (torch.ones(4),), checks=["eager"])
    assert "x: float32[37]" in report.failures[0].message


def test_an_input_that_needs_a_storage_offset_is_shrunk():
    def from_the_start_of_storage(x):
        return x.as_strided(x.shape, x.stride(), 0).clone()

    (failure,) = check_op(from_the_start_of_storage, (torch.randn(3, 4),), checks=["kernel.layout"]).failures
    assert "x: float32[1, 2]" in failure.message


@pytest.mark.parametrize("forced_seed", [None, 3])
def test_sizes_are_shrunk_to_the_first_that_fails(monkeypatch, forced_seed):
    def drops_the_tail(x):
        return x.where(torch.arange(x.shape[1]) < 22, 0)

    monkeypatch.setattr("hypothesis.core.global_force_seed", forced_seed)  # as --hypothesis-seed does
    report = check_op(drops_the_tail, (torch.ones(5, 5),), reference=lambda x: x, checks=["reference"])
    assert "x: float32[1, 23]" in report.failures[0].message


def test_a_failure_is_data():
    (failure,) = check_op(torch.cos, (X,), reference=torch.sin, checks=["reference"]).failures
    assert (failure.code, failure.severity, failure.input_kinds) == ("differs", "wrong", ())
    assert failure.summary == "the op and its reference disagree"


def test_an_exhaustive_check_reports_each_fault_once():
    subject = subject_of(two_faults, lambda x: x * 2)
    results = run_checks(subject, Selection(subject.spec, ["reference"], exhaustive=["all"]))
    assert sorted(result.input_kinds for result in results) == [("layouts",), ("sizes",)]
    assert len({result.repro for result in results}) == 2


def exhaustively(function, check, reference=None, args=(X,), **settings):
    spec = OpSpec(function, lambda make: [], reference)
    subject = new_subject(spec, [BoundSample(function, Sample(*args))], Settings(examples=0, **settings))
    return run_checks(subject, Selection(spec, [check], exhaustive=["all"]))


def test_faults_in_other_dtypes_and_options_are_told_apart():
    def scaled(x, first=False, second=False):
        return x * (3 if first or second or x.itemsize == 2 else 2)

    results = exhaustively(scaled, "reference", lambda x, first=False, second=False: x * 2)
    assert {result.input_kinds for result in results} == {
        *[("dtypes.float16",), ("dtypes.bfloat16",), ("arguments.first",), ("arguments.second",)]
    }
    assert all(result.complete for result in results)


def test_a_failed_check_that_stopped_early_is_not_complete(monkeypatch):
    monkeypatch.setattr("pytest_natten._runner.check_run.MAX_FAULTS", 1)
    (result,) = exhaustively(two_faults, "reference", lambda x: x * 2)
    assert result.status == "failed" and not result.complete


def test_one_wrong_gradient_does_not_hide_another():
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, w: (ctx.save_for_backward(x, w), x * w)[1])
        backward = staticmethod(lambda ctx, g: (2 * g * ctx.saved_tensors[1], 5 * g * ctx.saved_tensors[0]))

    results = exhaustively(lambda x, w: Product.apply(x, w), "grad.values", args=(X, X.cos()))
    assert [(r.code, r.input_kinds) for r in results] == [("wrong_gradient.x", ()), ("wrong_gradient.w", ())]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
@pytest.mark.parametrize("factor", [1, 0, -1, 0.5])
def test_a_narrow_result_is_still_compared(dtype, factor):
    def quantised(x):
        return (x.float() * 8).clamp(-448, 448).to(dtype)

    def rounded_twice(x):
        return quantised((x * factor).half())

    report = check_op(
        rounded_twice, (X,), reference=quantised, checks=["reference"], dtypes=[X.dtype], examples=0
    )
    assert report.ok == (factor == 1), report


def test_a_main_result_that_is_cut_off_from_the_graph_fails():
    def check(function):
        args = (X.clone().requires_grad_(),)
        return check_op(
            function, args, reference=lambda x: (x.sin(), x.cos()), checks=["grad.values"], examples=0
        )

    (failure,) = check(lambda x: (x.detach().sin(), x.cos())).failures
    assert failure.code == "no_gradient.x"
    assert check(lambda x: (x.sin(), x.detach().cos())).ok  # a statistic, as a logsumexp is


def test_scripts_send_the_same_grad_output_as_the_checks():
    for like in (X, X.to(torch.complex64), X.log()):
        assert torch.equal(runs.weights("output", like), backward.cotangent("output", like))


def test_a_script_fails_without_asserts():
    (failure,) = check_op(torch.cos, (X,), reference=torch.sin, checks=["reference"]).failures
    done = subprocess.run([sys.executable, "-O", failure.repro], capture_output=True, text=True)
    assert done.returncode == 1 and "reproduced: output differs" in done.stderr


def test_what_a_kernel_prints_takes_no_room():
    def chatty(x):
        os.write(1, b"." * (1 << 18))
        assert os.fstat(1).st_size < 1 << 20
        return x * 2

    (result,) = check_op(chatty, (X,), checks=["eager"]).results
    assert result.status == "passed" and not result.refused


def test_no_process_outlives_a_killed_run(tmp_path):
    script = """if True:
        import os, pathlib, subprocess, time, torch, pytest_natten

        def kernel(x):
            helper = subprocess.Popen(["sleep", "120"])
            pathlib.Path("partial").write_text(f"{os.getpid()} {helper.pid}")
            os.rename("partial", "pids")
            time.sleep(120)

        pytest_natten.check_op(kernel, (torch.ones(2),), checks=["eager"], examples=0)
        """

    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def has_ended(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
        except (FileNotFoundError, ProcessLookupError):
            return True

    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as run:
        try:
            wait_until((tmp_path / "pids").exists)
        finally:
            run.kill()
    wait_until(lambda: all(map(has_ended, (tmp_path / "pids").read_text().split())))


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "torch.compile(torch.sin, backend='aot_eager')(x).sum().backward()"])
def test_a_backward_runs_whatever_the_process_did_first(first):
    """On a CUDA build of torch, a backward after a compile starts threads that forbid a fork."""
    script = (
        f"import torch\nx = torch.randn(4, 8, requires_grad=True)\n{first}\n"
        "from pytest_natten import check_op\n"
        "report = check_op(torch.sin, (x,), checks=['grad.values', 'compile.fullgraph'])\n"
        "assert {result.status for result in report.results} == {'passed'}, report"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_one_fault_is_one_finding(define):
    def doubles_as_if_contiguous(x):
        return x.as_strided(x.shape, torch.empty(x.shape).stride()) * 2

    op = define("op(Tensor x) -> Tensor", doubles_as_if_contiguous)
    report = check_op(
        op, (X,), reference=lambda x: x * 2, checks=["kernel.layout", "kernel.precision", "reference"]
    )
    assert {failure.check: failure.caused_by for failure in report.failures} == {
        "kernel.layout": None,
        "reference.values": "kernel.layout",
    }
    assert str(report).count("smallest input") == 1 and "also fails      reference.values" in str(report)


def test_a_backward_ops_fault_is_listed_under_that_op():
    outer = Result("lib::fwd", "fake.shape", "failed", "", code="differs", summary="a", in_op="lib::bwd")
    inner = Result(
        "lib::bwd", "fake.shape", "failed", "", code="differs", summary="b", input_kinds=("sizes",)
    )
    (cause,) = ranking.causes([Verdict(outer), Verdict(inner)])
    assert cause.first is inner and cause.ops == ["lib::bwd", "lib::fwd"]


def test_a_large_sample_has_a_small_stand_in(define, monkeypatch):
    monkeypatch.setattr("pytest_natten._runner.large_samples.LARGE_ELEMENTS", 150_000)
    op = define("op(Tensor x) -> Tensor", lambda x: (x * (3 if len(x) == 50000 else 2)).contiguous())
    report = check_op(
        op, (torch.randn(50000, 4),), reference=lambda x: x * 2, checks=["reference", "mode.grad"]
    )
    assert [(result.check, result.status) for result in report.results] == [
        ("reference.values", "failed"),
        ("mode.grad", "passed"),
    ]
    assert "float32[50000, 4]" in report.failures[0].message


@pytest.mark.slow
def test_a_healthy_op_with_a_sample_of_500_megabytes_passes(define):
    op = define("op(Tensor x) -> Tensor", lambda x: (x * 2).contiguous())
    torch.library.register_autograd(op.default, lambda ctx, grad: grad * 2)
    report = check_op(op, (torch.randn(32_000, 4096),), reference=lambda x: x * 2, skip=["compile.inductor"])
    assert report.ok, report
    assert {"eager.runs", "grad.values", "kernel.bounds"} <= {
        r.check for r in report.results if r.status == "passed"
    }


@pytest.mark.parametrize(
    ("required", "failing"),
    [("train", []), ("train.version", ["train.version"]), ("kernel", []), ("triton", ["triton.bounds"])],
)
def test_a_family_requires_only_what_every_complete_op_has(required, failing):
    checks = ["train.checkpoint", "train.version", "kernel.rows", "triton.bounds"]
    report = check_op(torch.sin, (torch.randn(3, 4),), reference=torch.sin, checks=checks, require=[required])
    assert [failure.check for failure in report.failures] == failing
