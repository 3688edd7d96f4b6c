import json
import shlex
import sys
from xml.etree import ElementTree

import pytest

SUITE = """
import pytest, torch, mylib

def test_good():
    assert mylib.good(torch.ones(3, 4)).sum() == 24

def test_bad():
    assert mylib.bad(torch.ones(3, 4), 3.0).sum() == 36

def test_refusal():
    with pytest.raises(TypeError, match="no half"):
        mylib.good(torch.ones(2).half())
"""


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_checks_what_a_suite_calls(project, namespace, read_report, workers):
    project.makepyfile(SUITE)
    flags = (
        "--natten-checks=fake.strides,eager",
        "--natten-json=report.json",
        "--junitxml=junit.xml",
        "-Werror",
    )
    result = project.runpytest(f"--natten-ops={namespace}", workers, *flags)
    result.assert_outcomes(passed=3)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(
        [
            "*= 1 op check failed, gravest first =*",
            f"{namespace}::bad failed fake.strides: *",
            f"never called*{namespace}::unused",
            "*3 passed, 1 op checks failed*",
        ]
    )
    report = read_report()
    assert report["never_called"] == [f"{namespace}::unused"]
    assert [(r["op"].partition("::")[2], r["check"], r["status"]) for r in report["results"]] == [
        ("bad", "eager.runs", "passed"),
        ("bad", "fake.strides", "failed"),
        ("good", "eager.runs", "passed"),
        ("good", "fake.strides", "passed"),
    ]
    suite = ElementTree.parse("junit.xml").find("testsuite")
    assert f"check[{namespace}::bad-fake.strides-cpu]" in [case.get("name") for case in suite]
    assert (suite.get("tests"), suite.get("failures")) == ("7", "1")


def test_a_known_failure_keeps_the_run_green(project, namespace):
    project.makepyfile(SUITE)
    project.makepyprojecttoml(
        f"""
        [tool.pytest.ini_options]
        natten_ops = ["{namespace}"]
        natten_checks = "fake.strides"
        natten_expected_failures = ["{namespace}::bad fake.strides on the list"]
        """
    )
    result = project.runpytest()
    assert result.ret == 0
    result.stdout.fnmatch_lines(["xfail fake.strides on *bad: on the list"])


def test_an_unknown_namespace_lists_the_known_ones(project, namespace):
    project.makepyfile(SUITE)
    result = project.runpytest(f"--natten-ops={namespace}x")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(
        [f"*'{namespace}x'. Did you mean {namespace}? The known namespaces are: *{namespace}*"]
    )


def test_changes_no_result_of_the_suite(pytester, namespace, read_report):
    pytester.makepyfile(
        f"""
        import torch
        from torch._dynamo.testing import CompileCounter
        from torch.utils.flop_counter import FlopCounterMode

        library = torch.{namespace} = torch.library.Library("{namespace}", "FRAGMENT")
        ops = torch.ops.{namespace}

        def test_defined_inside_a_test():
            library.define("late(Tensor x) -> Tensor")
            library.impl("late", lambda x: x + 1, "CompositeExplicitAutograd")
            torch.library.register_fake("{namespace}::late", lambda x: torch.empty_like(x), lib=library)
            assert ops.late(torch.ones(2)).sum() == 4

        def test_compiled_stays_compiled():
            counter = CompileCounter()
            compiled = torch.compile(lambda x: ops.late(x) * 2, backend=counter, fullgraph=True)
            assert compiled(torch.ones(5)).sum() == 20
            assert counter.frame_count == 1

        def test_a_kernel_can_be_replaced():
            library.impl("late", lambda x: x + 2, "CPU")
            assert ops.late(torch.ones(2)).sum() == 6

        def test_a_composite_keeps_its_gradient():
            library.define("composite(Tensor x) -> Tensor")
            library.impl("composite", lambda x: x @ x, "CompositeImplicitAutograd")
            x = torch.eye(2, requires_grad=True)
            with FlopCounterMode(display=False) as counter:
                ops.composite(x).sum().backward()
            assert x.grad.sum() == 8 and counter.get_total_flops() == 48
            ops.composite(x)

        def test_in_place_is_recorded_as_it_was_before():
            library.define("root_(Tensor(a!) x) -> ()")

            def root_(x):
                assert not (x == -1).any()
                x.fill_(-1)

            library.impl("root_", root_, "CPU")
            with torch.inference_mode():
                ops.root_(torch.ones(3))

        def test_an_op_can_be_defined_again():
            for factor in (2, 3):
                with torch.library._scoped_library("{namespace}", "FRAGMENT") as scoped:
                    scoped.define("scoped(Tensor x) -> Tensor")
                    scoped.impl("scoped", lambda x: x * factor, "CPU")
                    assert ops.scoped(torch.ones(1)) == factor

        def test_random_numbers_are_untouched():
            torch.manual_seed(0)
            expected = torch.rand(2)
            torch.manual_seed(0)
            ops.late(torch.ones(7, 7))
            assert torch.equal(torch.rand(2), expected)
        """
    )
    result = pytester.runpytest(
        f"--natten-ops={namespace}", "--natten-checks=eager", "--natten-json=report.json"
    )
    result.assert_outcomes(passed=7)
    report = read_report()
    assert {r["op"].partition("::")[2]: r["status"] for r in report["results"]} == dict.fromkeys(
        ["late", "composite", "root_"], "passed"
    )
    assert list(report["unchecked"]) == [f"{namespace}::scoped"]


def test_workers_pool_their_calls_and_check_each_op_once(project, namespace, read_report):
    """One worker calls every op and defines one; the other makes the only call that shows a fault."""
    helpers = f"""
        import torch

        def define(name, kernel):
            op = torch.library.custom_op("{namespace}::" + name, kernel, mutates_args=())
            op.register_fake(lambda x, flag: x.new_empty(x.shape))
            return op

        def kernel(x: torch.Tensor, flag: str) -> torch.Tensor:
            return x.new_zeros(7) if flag == "odd" else x.new_zeros(x.shape)

        ops = [define(f"op{{i}}", kernel) for i in range(8)]
    """
    project.makepyfile(
        helpers=helpers,
        test_a="""
        from helpers import *

        def test_a():
            ops.append(define("late", kernel))
            for op in ops:
                op(torch.ones(3), "plain")
        """,
        test_b="from helpers import *\ndef test_b(): ops[0](torch.ones(3), 'odd')",
    )
    flags = "--natten-checks=fake.shape", "--natten-json=report.json", "--dist=loadfile", "-v"
    result = project.runpytest(f"--natten-ops={namespace}", "-n2", *flags)
    result.assert_outcomes(passed=2)
    statuses = [(r["op"].partition("::")[2], r["status"]) for r in read_report()["results"]]
    assert statuses == [("late", "passed"), ("op0", "failed"), *((f"op{i}", "passed") for i in range(1, 8))]
    assert {line.split()[0] for line in result.outlines if "] PASSED natten-ops" in line} == {
        "[gw0]",
        "[gw1]",
    }


def test_a_worker_that_an_op_kills_makes_the_run_red(pytester, read_report):
    pytester.makepyfile(
        """
        import os, torch

        @torch.library.custom_op("lib::fragile", mutates_args=())
        def fragile(x: torch.Tensor) -> torch.Tensor:
            return x.clone() if x.is_contiguous() else os._exit(3)

        def test_fragile():
            fragile(torch.ones(3, 4))
        """
    )
    flags = (
        "--natten-ops=lib",
        "--natten-isolation=none",
        "--natten-checks=eager",
        "--natten-json=report.json",
    )
    result = pytester.runpytest("-n1", "--max-worker-restart=0", *flags)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["FAILED: worker gw0 died in *lib::fragile-eager.runs-cpu*"])
    assert read_report()["partial"] and read_report()["never_called"] == []


def test_the_printed_command_checks_the_calls_without_the_suite(project, namespace):
    suite = project.makepyfile(SUITE)
    result = project.runpytest(f"--natten-ops={namespace}", "--natten-checks=fake")
    (command,) = (line.split(None, 1)[1] for line in result.outlines if line.startswith("  re-run "))
    suite.unlink()
    result = project.runpytest_subprocess(*shlex.split(command)[1:])
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"{namespace}::bad failed fake.strides: *"])

    (calls,) = project.path.glob(".natten/repro/*.natten-calls")
    calls.write_text("damaged")
    project.runpytest(calls).stdout.fnmatch_lines(["*cannot be read as recorded calls*"])


def test_an_op_that_acts_outside_its_tensors_is_replayed_only_on_request(pytester, namespace, read_report):
    pytester.makepyfile(
        f"""
        import torch

        def kernel(x: torch.Tensor, mode: str) -> torch.Tensor:
            with open("calls.log", "a") as log:
                log.write(".")
            return x.clone()

        if not hasattr(torch.ops.{namespace}, "logged"):
            torch.{namespace} = torch.library.custom_op("{namespace}::logged", kernel, mutates_args=())

        def test_logged():
            torch.ops.{namespace}.logged(torch.ones(3), "mean")
        """
    )
    flags = f"--natten-ops={namespace}", "--natten-checks=eager"
    result = pytester.runpytest(*flags, "--natten-html=report.html", "--junitxml=junit.xml")
    (skip,) = ElementTree.parse("junit.xml").iterfind(f".//*[@name='check[{namespace}::logged]']/skipped")
    assert "calls.log" in skip.get("message")
    assert result.ret == 1 and (pytester.path / "calls.log").read_text() == "."
    result.stdout.fnmatch_lines([f"not checked: *wrote to *calls.log*--natten-replay={namespace}::logged"])
    assert "calls.log" in (pytester.path / "report.html").read_text(encoding="utf-8")
    assert pytester.runpytest(*flags, f"--natten-replay={namespace}::*").ret == 0
    assert pytester.runpytest(*flags, "--natten-replay=*", "--natten-no-replay=*::logged").ret == 1


def test_the_runs_own_output_is_no_file_of_the_ops(pytester, namespace):
    """Under `pytest -n2 > log 2>&1` a worker holds the log open while the controller writes to it."""
    pytester.makepyfile(
        f"""
        import logging, os
        import torch

        @torch.library.custom_op("{namespace}::slow", mutates_args=())
        def slow(x: torch.Tensor, stream: str) -> torch.Tensor:
            for descriptor in os.listdir("/proc/self/fd") if os.path.isdir("/proc") else ():
                if os.path.realpath(f"/proc/self/fd/{{descriptor}}") == os.path.abspath("stderr"):
                    os.write(int(descriptor), b"progress")
            logging.warning("called")
            return x.clone()

        def test_slow():
            slow(torch.ones(3), "stderr")
        """
    )
    flags = f"--natten-ops={namespace}", "--natten-checks=eager", "--log-file=run.log"
    result = pytester.runpytest_subprocess(*flags)  # its stderr is a file of that name
    result.stdout.fnmatch_lines(["1 check on 1 op: passed 1"])
    assert "called" in (pytester.path / "run.log").read_text()
    assert "progress" in result.stderr.str() or sys.platform != "linux"


def test_no_replay_loses_a_file(pytester, namespace):
    pytester.makepyfile(
        f"""
        import os, sqlite3, subprocess, sys, tempfile
        import torch

        log = open("calls.log", "a", buffering=1)
        EFFECTS = dict(
            removes=lambda save: os.remove("old.pt"),
            connects=lambda save: sqlite3.connect("stats.db").execute("create table if not exists t(x)"),
            logs=lambda save: log.write(".\\n"),
            starts=lambda save: subprocess.run([sys.executable, "-c", ""]),
            scratch=lambda save: tempfile.TemporaryDirectory().cleanup(),
            on_a_flag=lambda save: save and torch.save(1, "weights.pt"),
        )

        def test_each():
            for name, effect in EFFECTS.items():
                kernel = lambda x, save, effect=effect: (effect(save), x.clone())[1]
                options = dict(mutates_args=(), schema="(Tensor x, bool save) -> Tensor")
                EFFECTS[name] = torch.library.custom_op(f"{namespace}::{{name}}", kernel, **options)
                EFFECTS[name](torch.ones(3), False)
        """
    )
    pytester.makefile(".pt", old="old", weights="precious")
    pytester.runpytest(f"--natten-ops={namespace}", "--natten-checks=eager", "--natten-json=report.json")
    report = json.loads((pytester.path / "report.json").read_text())
    assert sorted(op.partition("::")[2] for op in report["unchecked"]) == [
        "connects",
        "logs",
        "removes",
        "starts",
    ]
    assert (pytester.path / "weights.pt").read_text() == "precious"
    assert (pytester.path / "calls.log").read_text() == ".\n"


def test_a_required_check_must_run_on_every_op_that_was_called(project, namespace, monkeypatch):
    monkeypatch.setattr("pytest_natten._inputs.recording.MAX_CALL_BYTES", 100)
    project.makepyfile(SUITE.replace("bad(torch.ones(3, 4), 3.0).sum() == 36", "bad(torch.ones(99)).any()"))
    flags = f"--natten-ops={namespace}", "--natten-checks=eager", "--natten-require=eager"
    project.runpytest(*flags).stdout.fnmatch_lines(["*too large*", "FAILED: *bad was called and got none"])
    assert project.runpytest(*flags, "--natten-no-replay=*bad").ret == 0


def test_the_projects_hooks_meet_only_its_own_tests(project, namespace):
    project.makeconftest("def pytest_runtest_setup(item):\n    assert item.function")
    project.makepyfile(SUITE)
    assert project.runpytest(f"--natten-ops={namespace}", "--natten-checks=eager").ret == 0


def test_ctrl_c_keeps_the_finished_verdicts(project, namespace, read_report):
    project.makeconftest(
        """
        def pytest_configure(config):
            class Interrupter:
                def pytest_runtest_call(self, item):
                    if "good-fake" in item.name:
                        raise KeyboardInterrupt

            config.pluginmanager.register(Interrupter())
        """
    )
    project.makepyfile(SUITE)
    flags = f"--natten-ops={namespace}", "--natten-checks=eager,fake.strides", "--natten-json=report.json"
    result = project.runpytest(*flags, no_reraise_ctrlc=True)
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(["*bad failed fake.strides*", "These results are partial*"])
    assert [r["status"] for r in read_report()["results"]] == ["passed", "failed", "passed"]
    assert read_report()["partial"] == "it was interrupted"


@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        ([], 1, "FAILED: no op was checked: no test called an op*"),
        (["-k", "nothing"], 0, "no op was checked"),
        (["test_idle.py"], 0, "no op was checked"),
        (["."], 1, "FAILED: no op was checked*"),
        (["-k", "nothing", "--natten-require=eager"], 1, "FAILED: no op was checked*"),
        (["--collect-only"], 0, "*1 test collected*"),
    ],
)
def test_a_run_that_judged_nothing(project, namespace, flags, status, text):
    project.makepyfile(test_idle="import mylib\ndef test_nothing(): pass")
    result = project.runpytest(f"--natten-ops={namespace}", *flags)
    assert result.ret == status
    result.stdout.fnmatch_lines([text])


def test_the_usual_command_of_a_project_does_not_narrow_its_run(project, namespace):
    project.makepyfile(**{"tests/test_idle": "import mylib\ndef test_nothing(): pass"})
    command = f"--natten-ops={namespace}", "-o", "pythonpath=.", "tests"
    project.makeini('[pytest]\naddopts = -m "not gpu" -k test')
    project.makefile("", **{"env/pyvenv.cfg": "", "env/lib/test_of_a_library.py": ""})
    assert project.runpytest(*command).ret == 1
    project.makepyfile(**{"more/test_more": "def test_more(): pass"})
    assert project.runpytest(*command).ret == 0


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--natten-checks=eager --natten-require=eager", 0),
        ("--natten-checks=eager --natten-require=eager --deselect=natten-ops", 1),
        ("--natten-checks=eager --natten-require=fake.shape", 1),
        ("--natten-checks=eager,fake.shape --natten-require=fake", 1),
        ("--natten-checks=eager,fake.shape --natten-require=fake.shape --natten-skip=fake", 1),
        ("--natten-checks=schema --natten-require=schema --natten-skip=schema.aliasing", 0),
        ("--natten-checks=mode.vmap", 1),
    ],
)
def test_a_required_check_must_run(project, namespace, flags, status):
    project.makepyfile(SUITE)
    assert project.runpytest(f"--natten-ops={namespace}", *flags.split()).ret == status


def test_pytest_cov_sees_the_lines_that_only_a_check_ran(project, namespace):
    project.makepyfile(test_good="import torch, mylib\ndef test_good(): mylib.good(torch.ones(3, 4))")
    flags = f"--natten-ops={namespace}", "--natten-checks=eager", "--cov=mylib", "--cov-report=json"
    assert project.runpytest_subprocess(*flags).ret == 0
    lines = (project.path / "mylib.py").read_text().splitlines()
    ran = json.loads((project.path / "coverage.json").read_text())["files"]["mylib.py"]["executed_lines"]
    assert any("no half precision" in lines[number - 1] for number in ran)
