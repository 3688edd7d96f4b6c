"""Which calls are kept, and that keeping them is not seen."""

import colorsys
import contextlib
import importlib
import logging
import os
import random
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import RotatingFileHandler
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension
from torch.utils.file_baton import FileBaton

from pytest_natten import activation_memory, count_flops, op_profile
from pytest_natten._inputs import effects, recording, stored_calls
from pytest_natten._torch_private import ops
from pytest_natten._torch_private.taps import Taps


@pytest.fixture
def define(namespace):
    library = torch.library.Library(namespace, "FRAGMENT")

    def define(schema, kernel, key="CPU"):
        name = schema.partition("(")[0]
        library.define(schema)
        library.impl(name, kernel, key)
        return getattr(getattr(torch.ops, namespace), name)

    yield define
    library._destroy()


@pytest.fixture
def taps(namespace):
    calls = recording.Recording()
    taps = Taps([namespace], calls.listen)
    taps.calls = calls
    taps.start()
    with effects.listening():
        yield taps
    taps.stop()


def test_the_kept_calls_are_varied_and_depend_on_neither_order_nor_workers(taps, define):
    op = define("shift(Tensor x, bool flag) -> Tensor", lambda x, flag: x + 1)
    calls = [(torch.ones(size), False) for size in range(2, 50)]
    calls += [(torch.ones(60), True), (torch.ones(70, dtype=torch.float64), False)]

    def kept(share):
        taps.calls.test += "+"
        for arguments in share:
            op(*arguments)
        return taps.calls.kept.popitem()[1]

    expected = kept(calls)
    assert [len(each.call.arguments["x"]) for each in expected] == [2, 60, 70, 3, 4, 5, 6, 7]
    for seed in range(5):
        random.Random(seed).shuffle(calls)
        pooled = recording.most_varied([*kept(calls[:20]), *kept(calls[20:])])
        assert [each.rank for each in pooled] == [each.rank for each in expected]


def test_a_call_that_is_too_large_is_named_and_not_kept(taps, define, namespace, monkeypatch):
    monkeypatch.setattr(recording, "MAX_CALL_BYTES", 100)
    define("shift(Tensor x) -> Tensor", lambda x: x + 1)(torch.ones(26))
    assert "too large" in taps.calls.not_kept[f"{namespace}::shift"] and not taps.calls.kept


def test_a_stored_call_keeps_strides_and_sharing(taps, define, tmp_path):
    packed = torch.arange(24.0).view(4, 6)
    define("pair(Tensor a, Tensor b) -> Tensor", lambda a, b: a + b.t())(packed[:, :3], packed[:, 3:].t())
    assert stored_calls.save(tmp_path / "calls", stored_calls.StoredCalls(*taps.calls.kept.popitem()))
    a, b = stored_calls.load(tmp_path / "calls").calls[0].call.arguments.values()
    assert (a.stride(), b.stride(), b.data_ptr() - a.data_ptr()) == ((6, 1), (1, 6), 12)
    assert torch.equal(b, packed[:, 3:].t())


def test_ops_are_listed_only_after_something_was_loaded(taps, define, monkeypatch):
    taps.refresh()
    monkeypatch.setattr(ops, "registered_names", lambda: pytest.fail("it takes milliseconds"))
    taps.refresh()
    op = define("shift(Tensor x) -> Tensor", lambda x: x + 1)
    op(torch.ones(2))
    assert taps.calls.kept


@pytest.mark.parametrize("key", ["CPU", "CompositeImplicitAutograd", "CompositeExplicitAutograd"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_call_is_kept_in_every_grad_mode(taps, define, key, mode):
    op = define("shift(Tensor x) -> Tensor", lambda x: x + 1, key)
    with mode():
        assert op(torch.ones(2)).tolist() == [2, 2]
    assert [len(calls) for calls in taps.calls.kept.values()] == [1]


def test_no_meter_sees_the_recording(taps, define):
    op = define("product(Tensor x) -> Tensor", lambda x: x @ x, "CompositeImplicitAutograd")
    x = torch.ones(64, 64, requires_grad=True)

    def readings():
        memory = activation_memory(op, x)
        taps.calls.kept.clear()
        taps.calls.test += "+"
        with op_profile() as profile:
            op(x)
        rows = sorted((row.op, row.calls) for row in profile.rows)
        return memory.saved, memory.peak, rows, count_flops(op, x).total

    with_taps = readings()
    assert taps.calls.kept
    taps.stop()
    assert readings() == with_taps


def _append(x, word):
    with open("log", "a") as file:
        file.write(word)


def _scratch(x, word):
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"x")


def _log(x, word):
    with contextlib.closing(RotatingFileHandler("app.log", maxBytes=1, backupCount=1)) as handler:
        for _ in range(2):
            handler.handle(logging.makeLogRecord({"msg": word}))


def _build(x, word):
    cpp_extension._maybe_write("build.ninja", word)
    baton = FileBaton("lock")
    baton.try_acquire()
    baton.release()


def _import(x, word):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        patch.setattr(sys, "pycache_prefix", os.getcwd())
        importlib.reload(colorsys)
    assert list(Path().rglob("*.pyc"))


def _connect(x, word):
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind("socket")
        server.listen()
        client.connect("socket")


@pytest.mark.parametrize(
    ("name", "word", "action", "sign"),
    [
        ("mode", "mean", lambda x, word: None, None),
        ("equation", "ij,jk->ik", lambda x, word: print(word), None),
        ("mode", "a/b", _scratch, None),
        ("file_name", "x", lambda x, word: None, "file_name is a path"),
        ("where", "/no/such/folder", lambda x, word: None, "where is a path"),
        ("where", "out.bin", lambda x, word: x.numpy().tofile(word), "where is a path"),
        ("group_name", "0", lambda x, word: None, "group_name names a process group"),
        ("mode", "mean", _append, "it wrote to './log'"),
        ("mode", "mean", lambda x, word: torch.save(x, "dump.pt"), "it wrote to './dump.pt'"),
        ("mode", "mean", _log, None),
        ("mode", "mean", lambda x, word: logging.FileHandler("trace", "w").close(), "it wrote to './trace'"),
        ("mode", "mean", _build, None),
        ("mode", "mean", _import, None),
        ("mode", "mean", _connect, "it opened a connection"),
    ],
)
def test_signs_of_acting_outside(taps, define, namespace, tmp_path, monkeypatch, name, word, action, sign):
    monkeypatch.chdir(tmp_path)
    define(f"act(Tensor x, str {name}) -> Tensor", lambda x, w: action(x, w) or x + 1)(torch.ones(2), word)
    assert taps.calls.acting_outside.get(f"{namespace}::act") == (sign and sign.replace("./", f"{tmp_path}/"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's open files")
@pytest.mark.parametrize(
    ("mode", "action", "is_its_write"),
    [
        ("ab", lambda file, neighbour: file.write(b"new"), True),
        ("r+b", lambda file, neighbour: os.pwrite(file.fileno(), b"new", 9), True),
        ("ab", lambda file, neighbour: neighbour(), False),
        ("rb", lambda file, neighbour: (neighbour(), file.read()), False),
    ],
)
def test_another_process_may_write_to_an_open_file(taps, define, tmp_path, mode, action, is_its_write):
    path = tmp_path / "shared.log"
    path.write_text("old")
    command = [sys.executable, "-c", f"input(); open({str(path)!r}, 'a').write('theirs')"]
    with open(path, mode, buffering=0) as file, subprocess.Popen(command, stdin=subprocess.PIPE) as other:
        op = define(
            "act(Tensor x) -> Tensor", lambda x: (action(file, lambda: other.communicate(b"\n")), x + 1)[1]
        )
        op(torch.ones(2))
        other.kill()
    assert path.read_text() != "old"
    assert list(taps.calls.acting_outside.values()) == [f"it wrote to '{path}'"] * is_its_write


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's open files")
def test_a_helper_thread_writes_for_the_op_unless_it_logs(taps, define, namespace, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [handler := logging.FileHandler(tmp_path / "log")])
    with open(tmp_path / "rows", "ab", buffering=0) as file, ThreadPoolExecutor(1) as helper:
        for name, action in (("writes", file.write), ("logs", logging.error)):
            op = define(
                f"{name}(Tensor x) -> Tensor", lambda x, a=action: x + bool(helper.submit(a, b".").result())
            )
            op(torch.ones(2))
    handler.close()
    assert (tmp_path / "log").read_text() and list(taps.calls.acting_outside) == [f"{namespace}::writes"]


@pytest.mark.parametrize(
    ("cache", "file", "is_protected"),
    [("cache", "cache/kernel", False), ("cache", "cache2/stats", True), (".", "data/stats", True)],
)
def test_a_cache_is_a_folder_of_its_own(taps, define, tmp_path, monkeypatch, cache, file, is_protected):
    (work := tmp_path / ".cache" / "project").mkdir(parents=True)
    monkeypatch.chdir(work)
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath(cache))
    Path(file).parent.mkdir()
    define("act(Tensor x) -> Tensor", lambda x: x + Path(file).write_text("."))(torch.ones(2))
    assert bool(taps.calls.acting_outside) == is_protected


def test_a_collective_and_an_op_without_a_result_act_outside(taps, define):
    define("sink(Tensor x) -> ()", lambda x: None)(torch.ones(2))
    reduce = define("reduce(Tensor(a!) x) -> ()", lambda x: torch.distributed.all_reduce(x))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        reduce(torch.ones(2))
    finally:
        torch.distributed.destroy_process_group()
    signs = ["it returns nothing and writes to no argument", "it ran a collective"]
    assert list(taps.calls.acting_outside.values()) == signs
