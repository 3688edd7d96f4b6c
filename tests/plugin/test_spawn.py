"""Checks in a new process, as on a machine with an accelerator, on macOS and on Windows."""

import importlib
import os
import sys
import threading
import time

import pytest
import torch
from torch.utils.file_baton import FileBaton

from pytest_natten import check_op
from pytest_natten._runner import nursery, spawned

LIBRARY = """
import concurrent.futures, ctypes, os, time, types, torch

def define(function):
    op = torch.library.custom_op(f"{__name__}::{function.__name__}", function, mutates_args=())
    op.register_fake(lambda x: x.new_empty(x.shape))
    return op

@define
def healthy(x: torch.Tensor) -> torch.Tensor:
    return 2 * x.contiguous()

@define
def crashes(x: torch.Tensor) -> torch.Tensor:
    if len(x) > 8:
        ctypes.string_at(0)
    return 2 * x.contiguous()

@define
def hangs(x: torch.Tensor) -> torch.Tensor:
    time.sleep(1000 * (len(x) == 0))
    return 2 * x.contiguous()

ready = []

def needs_setting_up(x):
    assert ready
    return 2 * x

FAST, SECONDS, _built, _table = True, 0, False, None
config = types.SimpleNamespace(inner=types.SimpleNamespace(kernel=torch.positive))

def waits(x):
    time.sleep(SECONDS)
    return 2 * x

def switched(x):
    global _built, _table
    if not _built:
        _built, _table = True, torch.ones(())
    return _table * 2 * (config.inner.kernel(x) if FAST else x)

OPTIONS, _CACHE, SLOPE, LATE, TABLE = {"sign": 1}, {}, 2, 1, torch.ones(())

class Scale:
    factor = 2
    def __call__(self, x):
        return self.factor * x

class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: SLOPE * grad)

def _on_long_inputs(x):
    return LATE * x

def reads_much(x):
    _CACHE["calls"] = _CACHE.get("calls", 0) + 1
    x = _on_long_inputs(x) if len(x) > 8 else x
    return Doubled.apply(Scale()(x)) * OPTIONS["sign"] * TABLE / 2

_tables, DRAWN = {}, int.from_bytes(os.urandom(4), "big")

def stale_table(x, base=10.0):
    return x * _tables.setdefault(x.shape, base)

def keyed_table(x, base=10.0):
    return x * _tables.setdefault((x.shape, base), base)

def scaled_by_chance(x):
    return x * DRAWN

address = 0

def reads_a_workspace(x):
    ctypes.string_at(address, 1) if address else ctypes.string_at(0)
    return 2 * x

pool = concurrent.futures.ThreadPoolExecutor(1)

def pooled(x):
    return pool.submit(torch.mul, x, 2).result()
"""


@pytest.fixture(scope="module", autouse=True)
def _no_worker_is_left():
    yield
    spawned.close_idle()


@pytest.fixture
def library(tmp_path, namespace, monkeypatch):
    (tmp_path / f"{namespace}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(namespace)
    del sys.modules[namespace]


def spawn(op, checks=("eager",), **options):
    return check_op(op, (torch.randn(4),), checks=checks, isolation="spawn", examples=0, **options).results


def worker_id(folder):
    def note(x):
        (folder / "pid").write_text(str(os.getpid()))
        return 2 * x

    (result,) = spawn(note)
    assert result.status == "passed" and not result.caveat
    return int((folder / "pid").read_text())


def test_a_worker_serves_op_after_op_until_one_kills_it(library, tmp_path):
    first = worker_id(tmp_path)
    assert os.getpid() != first == worker_id(tmp_path)
    runs, mutation = spawn(library.crashes, ["eager", "schema.mutation"])
    assert "SIGSEGV" in runs.message and "x: float32[9]" in runs.message and runs.file == library.__file__
    assert mutation.status == "passed"
    assert worker_id(tmp_path) != first


def test_a_hang_is_a_result(library):
    (result,) = spawn(library.hangs, timeout=2)
    assert result.code == "hang" and "float32[0]" in result.message


def test_an_op_that_no_import_registers_says_so_and_is_checked(define):
    runs, shape = spawn(define("op(Tensor x) -> Tensor", lambda x: x[1:].clone()), ["eager", "fake.shape"])
    assert "cannot be rebuilt in a new process" in runs.caveat and "inside a function" in runs.caveat
    assert shape.status == "failed"


def test_a_function_that_needs_this_process_says_so(library):
    lock = threading.Lock()
    assert "cannot be pickled" in spawn(lambda x: lock and 2 * x)[0].caveat
    library.ready.append(True)
    (result,) = spawn(library.needs_setting_up)
    assert result.status == "passed" and "there the sample raises AssertionError" in result.caveat


def test_an_op_is_checked_on_the_path_that_a_test_has_chosen(library):
    def verdict():
        (result,) = spawn(library.switched, ["reference"], reference=lambda x: 2 * x)
        return result.status, result.caveat or ""

    library.switched(torch.ones(1))
    assert verdict() == ("passed", "")
    library.config.inner.kernel = torch.neg
    assert verdict()[0] == "failed"
    library.FAST = False
    assert f"there {library.__name__}.FAST has another value" in verdict()[1]


def test_a_switch_is_found_wherever_it_is_kept(library):
    def caveat():
        return spawn(library.reads_much, ["schema.mutation"], reference=lambda x: 2 * x)[0].caveat or ""

    library.reads_much(torch.ones(1))
    assert caveat() == ""
    # The first in the alphabet is named.
    for name, change in {
        "TABLE": lambda: library.TABLE.fill_(3),
        "Scale.factor": lambda: setattr(library.Scale, "factor", 3),
        "SLOPE": lambda: setattr(library, "SLOPE", 3),
        "OPTIONS.sign": lambda: library.OPTIONS.update(sign=-1),
        "LATE": lambda: setattr(library, "LATE", 3),
    }.items():
        change()
        assert f".{name} has another value" in caveat()


def test_native_state_that_a_test_has_set_up_is_no_crash(library):
    workspace = torch.ones(1)
    library.address = workspace.data_ptr()
    (result,) = spawn(library.reads_a_workspace)
    assert result.status == "passed" and "there the sample crashes" in result.caveat


def test_a_hang_that_a_test_has_set_up_is_not_laid_to_the_fork(library):
    library.SECONDS = 1000
    assert check_op(library.waits, (torch.ones(4),), checks=["eager"], timeout=1).results[0].code == "hang"


def test_an_op_with_a_thread_pool_is_not_taken_for_a_hang(library):
    library.pooled(torch.ones(1))
    report = check_op(
        library.pooled, (torch.ones(4),), checks=["eager", "mode.no_grad"], examples=0, timeout=2
    )
    library.pool.shutdown()
    assert [result.status for result in report.results] == ["passed", "passed"]
    assert "hangs in a fork" in report.results[0].caveat


def test_a_worker_has_the_callers_precision_on_gpus():
    def expecting(x):
        assert not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
        return 2 * x

    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    try:
        (result,) = spawn(expecting)
    finally:
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    assert (result.status, result.caveat) == ("passed", None)


def test_a_worker_has_the_callers_settings_but_not_its_grad_mode():
    aten = torch.ops.aten

    def asks(x):
        assert torch.backends.cudnn.benchmark and torch.is_grad_enabled()
        return aten.mul(x, 2)

    with torch.backends.cudnn.flags(benchmark=True), torch.no_grad():
        (result,) = spawn(asks)
    assert result.status == "passed" and not result.caveat


def test_an_open_device_file_rules_out_forks_of_the_nursery(monkeypatch):
    links = {"0": "/dev/null", "1": "/tmp/log"}
    monkeypatch.setattr(nursery, "_open_files", links.values)
    assert not nursery.holds_a_driver()
    links["2"] = "/dev/nvidiactl"
    assert nursery.holds_a_driver()


@pytest.mark.slow
def test_without_a_nursery_each_worker_is_a_new_interpreter(library, monkeypatch):
    monkeypatch.setattr(nursery._Nursery, "ask", lambda *_: 0)
    spawned.close_idle()
    (result,) = spawn(library.crashes)
    assert "SIGSEGV" in result.message and "x: float32[9]" in result.message


@pytest.mark.parametrize("isolation", ["fork", pytest.param("none", marks=pytest.mark.slow)])
def test_a_kernel_that_compiles_is_not_taken_for_a_hang(isolation):
    built = set()

    def compile_kernel():
        time.sleep(2)
        built.add(0)

    def kernel(x):
        if not len(x) and not built:
            compile_kernel()
        return 2 * x

    (result,) = check_op(kernel, (torch.ones(4),), checks=["eager"], timeout=1, isolation=isolation).results
    assert result.status == "passed"


@pytest.mark.slow
def test_a_compile_that_never_ends_is_a_hang():
    def compile_kernel(x):
        time.sleep(1000 * (len(x) == 0))
        return 2 * x

    (result,) = check_op(compile_kernel, (torch.ones(4),), checks=["eager"], timeout=0.5).results
    assert result.code == "hang"


@pytest.mark.slow
def test_a_stale_build_lock_is_named(tmp_path):
    (tmp_path / "lock").touch()

    def builds_for_empty_inputs(x):
        if not len(x):
            FileBaton(str(tmp_path / "lock")).wait()
        return 2 * x

    (result,) = check_op(builds_for_empty_inputs, (torch.ones(4),), checks=["eager"], timeout=0.5).results
    assert result.code == "hang" and "delete `lock` in the extension's build folder" in result.message


@pytest.mark.parametrize(("name", "code"), [("stale_table", "depends_on_order"), ("keyed_table", None)])
def test_a_cache_that_an_earlier_test_has_filled_is_still_judged(library, name, code):
    op, x = getattr(library, name), torch.randn(4)
    op(x)
    (result,) = check_op(op, (x, 10.0), checks=["state.calls"]).results
    assert (result.code, result.is_judged, result.caveat) == (code, True, None)


def test_a_constant_that_is_drawn_on_import_is_no_stale_cache(library):
    assert [result.status for result in spawn(library.scaled_by_chance, ["state.calls"])] == ["passed"]


@pytest.mark.parametrize(
    "clearing", ["shutil.rmtree('out', True)", "logging.FileHandler('out/log', 'w').close()"]
)
def test_a_second_import_clears_no_output(tmp_path, namespace, monkeypatch, clearing):
    source = f"import logging, os, shutil\nos.makedirs('out', exist_ok=True)\n{clearing}\n"
    (tmp_path / f"{namespace}.py").write_text(f"{source}def double(x): return 2 * x")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    double = importlib.import_module(namespace).double
    (tmp_path / "out").mkdir(exist_ok=True)
    (tmp_path / "out" / "log").write_text("precious")
    (result,) = spawn(double)
    assert (tmp_path / "out" / "log").read_text() == "precious"
    assert result.status == "passed" and "a second import may not replace or remove" in result.caveat


def test_a_second_import_may_take_a_lock_and_add_to_a_log(tmp_path, namespace, monkeypatch):
    source = "open('build.lock', 'w').close()\nopen('build.log', 'a').close()\ndef double(x): return 2 * x"
    (tmp_path / f"{namespace}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    (result,) = spawn(importlib.import_module(namespace).double)
    assert result.status == "passed" and not result.caveat
