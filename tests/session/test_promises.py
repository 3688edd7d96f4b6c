"""A run is held to what it was asked to check, whatever its tests do."""

import json
from xml.etree import ElementTree

import pytest

IMPORTS = "import pytest, torch, mylib\nfrom pytest_natten import OpSpec, conformance\n"
CALLS = "def test_calls():\n    mylib.good(torch.ones(3, 4)), mylib.bad(torch.ones(3, 4))\n"
UNRELATED = "def test_sin(assert_conforms):\n    assert_conforms(torch.sin, (torch.ones(3),))\n"


def declared(op, marker="", test="test_declared"):
    spec = f"OpSpec(mylib.{op}, lambda make: [(make(3, 4),)])"
    return f"{marker}\n@conformance({spec})\ndef {test}(check):\n    check()\n"


@pytest.fixture
def run(project):
    def run(source, *flags, checks="fake.shape"):
        project.makepyfile(test_x=IMPORTS + source)
        return project.runpytest("-o", f"natten_checks={checks}", "--natten-json=report.json", *flags)

    return run


def assert_red(result, why):
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines([f"FAILED: {why}"])


def test_another_ops_verdict_does_not_stand_for_the_namespace(run, namespace):
    assert_red(run(UNRELATED, f"--natten-ops={namespace}"), "no op was checked: no test called an op*")
    assert run(declared("good"), f"--natten-ops={namespace}").ret == 0


def test_a_skipped_test_is_reported_and_does_not_meet_a_requirement(project, run, read_report):
    skipped = declared("bad", "@pytest.mark.skip('no GPU')", "test_on_a_gpu")
    assert_red(run(skipped), "no op was checked*its test was skipped: no GPU*")
    assert project.runpytest().ret == 0  # a suite that names no option of the plugin
    assert run(skipped + declared("good")).ret == 0
    assert [result["status"] for result in read_report()["results"]] == ["skipped", "passed"]
    result = run(skipped + declared("good"), "--natten-require=fake.shape")
    assert_red(result, "*asks for fake.shape, but on *::bad its test was skipped: no GPU")


def test_xfail_excuses_a_fault_but_no_missing_verdict(run, read_report):
    source = declared("bad", "@pytest.mark.xfail")
    assert run(source, checks="fake.strides").ret == 0
    assert [result["expected"] for result in read_report()["results"]] == ["its test allows it"]
    result = run(source + UNRELATED, "--natten-require=grad.values", checks="grad.values")
    assert_red(result, "*did not fail, but grad.values has no verdict*")


def test_the_baseline_does_not_adopt_a_required_check_that_did_not_run(project, run):
    flags = "--natten-require=grad.values", "--natten-baseline=b.json", "--natten-update-baseline"
    assert run(declared("good") + UNRELATED, *flags, checks="grad.values").ret == 1
    assert json.loads((project.path / "b.json").read_text())["failures"] == []


def test_a_baseline_of_failures_needs_checks(run, namespace):
    baseline = "--natten-baseline=b.json"
    flags = baseline, "--natten-update-baseline", f"--natten-ops={namespace}"
    assert run(CALLS, *flags, checks="fake.strides").ret == 0
    assert_red(run(CALLS, baseline), "the baseline holds failures of ops, but no op was checked*")
    assert run(CALLS, baseline, "--setup-plan").ret == run(CALLS, baseline, "-k", "calls").ret == 0


def test_an_early_exit_does_not_drop_the_recorded_ops(run, namespace, read_report):
    source = declared("good") + CALLS + "def test_leaves():\n    pytest.exit('enough', returncode=0)"
    assert_red(run(source, f"--natten-ops={namespace}"), "the run ended before the recorded ops*")
    assert read_report()["partial"]


@pytest.mark.parametrize("addopts", ["test_x.py", "--lf"])
def test_addopts_does_not_narrow_a_run(project, run, namespace, addopts):
    project.makeini(f"[pytest]\naddopts = {addopts}")
    assert_red(run("def test_nothing(): pass", f"--natten-ops={namespace}"), "no op was checked*")


def test_a_line_is_stale_only_if_no_test_shows_its_fault(run):
    source = """
@pytest.mark.parametrize("factor", {})
def test_each(assert_conforms, factor):
    assert_conforms(lambda x: factor * x, (torch.ones(3),), reference=torch.clone, name="scaled")
"""
    line = "--natten-expected-failures=scaled reference.values the factor is ignored"
    assert run(source.format([1, 2]), line, checks="reference").ret == 0
    assert_red(
        run(source.format([1]), line, checks="reference"), "*did not fail in this run: remove the line"
    )


@pytest.mark.parametrize(
    "flags",
    [
        ["--natten-no-replay=torch.ops.{}.bad"],
        ["--natten-no-replay=bad"],
        ["--natten-no-replay={}::badd"],
        ["-o", "natten_no_replay={}::bad", "--natten-no-replay={}::unused"],
    ],
)
def test_no_slip_replays_an_op(run, namespace, read_report, flags):
    assert run(CALLS, f"--natten-ops={namespace}", *(flag.format(namespace) for flag in flags)).ret == 0
    assert list(read_report()["unchecked"]) == [f"{namespace}::bad"]
    assert [result["op"] for result in read_report()["results"]] == [f"{namespace}::good"]


def test_a_description_that_skips_is_a_slip(project, run, namespace):
    project.makeconftest("import pytest\ndef pytest_natten_describe(op):\n    pytest.importorskip('absent')")
    assert_red(run(CALLS, f"--natten-ops={namespace}"), "pytest_natten_describe*absent*")


def test_an_earlier_report_is_kept_by_a_dry_run_and_not_by_a_failed_one(run, namespace, read_report):
    run(CALLS, f"--natten-ops={namespace}")
    run(CALLS, f"--natten-ops={namespace}", "--setup-plan")
    assert len(read_report()["results"]) == 2
    run(CALLS, f"--natten-ops={namespace}x")
    assert read_report()["exit_status"] == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize("workers", ["-n0", pytest.param("-n1", marks=pytest.mark.slow)])
def test_junit_is_red_when_the_run_is(run, namespace, workers):
    def failures(source):
        run(source, f"--natten-ops={namespace}", "--junitxml=junit.xml", workers)
        suite = ElementTree.parse("junit.xml").find("testsuite")
        found = {case.get("name"): failure.text for case in suite for failure in case.iter("failure")}
        assert (int(suite.get("tests")), int(suite.get("failures"))) == (len(suite), len(found))
        return found

    assert failures(CALLS) == {}
    assert failures("def test_nothing(): pass") == {
        "run": "no op was checked: no test called an op of the namespace in this process"
    }


def test_the_last_try_of_a_rerun_test_counts(project, run, read_report):
    project.makeconftest(  # as pytest-rerunfailures reports
        """
        from _pytest.runner import runtestprotocol

        def pytest_runtest_protocol(item, nextitem):
            for report in runtestprotocol(item, log=False):
                report.outcome = "rerun" if report.failed else report.outcome
                item.ihook.pytest_runtest_logreport(report=report)
            item._initrequest()
        """
    )
    source = "ops = [mylib.good, mylib.bad]\ndef test_flaky(assert_conforms):\n"
    source += "    assert_conforms(ops.pop(), (torch.ones(3, 4),))"
    assert run(source, checks="fake.strides").ret == 0
    assert [result["status"] for result in read_report()["results"]] == ["passed"]
