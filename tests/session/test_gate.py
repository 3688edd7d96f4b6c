"""The graph-break gate, its ratchet and the marker, through pytest."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

MODEL = """\
import torch


def scale(x):
    return x * x.sum().item()


def pick(x):
    return (x + 1).nonzero()


def clean(x):
    return x + 1


def run(fn, *args):
    return torch.compile(fn, backend="eager")(torch.ones(3), *args)
"""
TESTS = """\
import pytest
from model import *


@pytest.mark.parametrize("case", [1, 2])
def test_scale(case):
    run(scale)


class TestPick:
    def test_pick(self):
        run(pick)


def test_clean():
    run(clean)
"""
CHECK = "--natten-baseline=breaks.json"
UPDATE = CHECK, "--natten-update-baseline"


class Project:
    def __init__(self, pytester):
        self.pytester = pytester
        self.baseline = pytester.path / "breaks.json"
        pytester.makeini("[pytest]\npythonpath = .")
        pytester.makepyfile(model=MODEL, test_model=TESTS)

    def run(self, *args, status=0):
        result = self.pytester.runpytest("-q", *args)
        assert result.ret == status
        return result.stdout.str() + result.stderr.str()

    def edit(self, name, old, new):
        path = self.pytester.path / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def entries(self):
        return {
            entry["function"]: entry["tests"] for entry in json.loads(self.baseline.read_text())["breaks"]
        }


@pytest.fixture
def project(pytester):
    return Project(pytester)


@pytest.fixture
def recorded(project):
    project.run(*UPDATE)
    return project


def test_each_break_is_reported_once_and_fails_the_run(project, monkeypatch):
    assert "graph break" not in project.run()
    summary = project.pytester.path / "summary.md"
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.pytester.path.parent))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    output = project.run("--natten-graph-breaks", status=1)
    assert (
        output.count("model.py:5: graph break in scale")
        == output.count("model.py:9: graph break in pick")
        == 1
    )
    assert "test_model.py::test_scale[1] and 1 other test" in output
    assert "FAILED: 2 breaks, 0 recompiles" in output
    assert [line.partition(",title")[0] for line in output.splitlines() if line.startswith("::")] == [
        f"::error file={project.pytester.path.name}/model.py,line={line}" for line in (5, 9)
    ]
    assert r"| model\.py\:5 | graph break in scale |" in summary.read_text()
    assert "0 breaks" in project.run("--natten-graph-breaks", "-k", "clean")


def test_the_file(recorded):
    document = json.loads(recorded.baseline.read_text())
    assert document["version"] == 2
    assert [entry["function"] for entry in document["breaks"]] == ["pick", "scale"]
    assert document["breaks"][0] == {
        "file": "model.py",
        "function": "pick",
        "code": "return (x + 1).nonzero()",
        "kind": "graph break",
        "cause": "Dynamic shape operator",
        "tests": ["test_model.py::TestPick::test_pick"],
    }


def test_moving_and_reformatting_code_changes_nothing(recorded):
    before = recorded.baseline.read_bytes()
    recorded.edit(
        "model.py",
        "return x * x.sum().item()",
        "# Why.\n    return (\n        x\n        * x.sum().item()\n    )",
    )
    recorded.edit("model.py", "import torch", "import math\nimport torch")
    assert "0 new breaks, 2 known, 0 fixed" in recorded.run(CHECK)
    recorded.run(*UPDATE)
    assert recorded.baseline.read_bytes() == before


def test_a_new_break_fails_even_as_a_copy_of_a_known_one(project):
    line = "    x = x * x.sum().item()\n"
    project.edit("model.py", "    return x * x.sum().item()\n", line + "    return x\n")
    project.run(*UPDATE)
    before = project.baseline.read_bytes()
    project.edit("model.py", line, line * 2)
    output = project.run(CHECK, status=1)
    assert "\nmodel.py:6: graph break in scale" in output
    assert "known: model.py:5:" in output
    assert project.baseline.read_bytes() == before


def test_a_fix_is_reported_and_then_locked_in(recorded):
    recorded.edit("model.py", ".item()", "")
    assert "fixed: model.py: graph break in scale: return x * x.sum().item()" in recorded.run(CHECK)
    recorded.run(*UPDATE)
    assert list(recorded.entries()) == ["pick"]
    recorded.edit("model.py", "x.sum()", "x.sum().item()")
    recorded.run(CHECK, status=1)


def test_a_partial_run_drops_no_other_tests_entries(recorded):
    before = recorded.baseline.read_bytes()
    for selection in (
        ["-k", "clean"],
        ["test_model.py::test_scale[2]"],
        ["--collect-only"],
        ["--setup-only"],
    ):
        assert " 0 fixed" in recorded.run(*UPDATE, *selection)
        assert recorded.baseline.read_bytes() == before
    recorded.edit("test_model.py", "run(scale)", "run(scale if case == 1 else clean)")
    recorded.run(*UPDATE, "-k", "scale and 2")
    assert recorded.entries()["scale"] == ["test_model.py::test_scale[1]"]


def test_tests_that_did_not_finish_settle_nothing(recorded):
    before = recorded.baseline.read_bytes()
    recorded.edit("test_model.py", "run(scale)", "pytest.skip()")
    recorded.edit("test_model.py", "run(pick)", "assert False")
    recorded.run(*UPDATE, status=1)
    recorded.run(*UPDATE, "--last-failed", "test_model.py", status=1)
    recorded.run(*UPDATE, "--last-failed", status=1)
    recorded.edit("test_model.py", "import pytest", "import nosuch")
    recorded.run(*UPDATE, status=2)
    assert recorded.baseline.read_bytes() == before


def test_deleted_tests_take_their_entries_along(recorded):
    recorded.edit("test_model.py", "class TestPick", "class Unused")
    recorded.edit("test_model.py", "[1, 2]", "[1]")
    recorded.pytester.makepyfile(test_more="from model import *\ndef test_more(): run(scale)")
    recorded.run(*UPDATE)
    assert recorded.entries() == {"scale": ["test_model.py::test_scale[1]", "test_more.py::test_more"]}
    (recorded.pytester.path / "test_more.py").unlink()
    recorded.run(*UPDATE, "-k", "clean")
    assert recorded.entries() == {"scale": ["test_model.py::test_scale[1]"]}


def test_order_workers_and_the_working_directory_change_nothing(project, monkeypatch):
    project.pytester.makepyfile(
        test_shared="""
        import pytest
        from model import *

        def at_import(x):
            return x + x.min().item()

        def in_fixture(x):
            return x + x.max().item()

        def padded(x, word):
            return x + len(word)

        run(at_import)

        @pytest.fixture(scope="module")
        def warm():
            run(in_fixture)

        @pytest.mark.xdist_group("group")
        def test_first(warm): pass

        def test_second(warm): pass

        @pytest.mark.parametrize("length", range(10))
        def test_more_variants_than_the_recompile_limit(length):
            run(padded, "a" * length)
        """
    )
    assert "4 new breaks, 0 known, 0 fixed, 0 recompiles" in project.run(*UPDATE)
    expected = project.baseline.read_bytes()
    assert project.entries()["in_fixture"] == ["test_shared.py::test_first", "test_shared.py::test_second"]
    assert project.entries()["at_import"] == ["test_shared.py"]
    project.pytester.makeconftest("def pytest_collection_modifyitems(items): items.reverse()")
    monkeypatch.chdir(project.pytester.mkdir("elsewhere"))
    for options in (["--rootdir=."], ["-n2", "--dist=loadgroup"]):
        project.baseline.unlink()
        output = project.run("..", "--natten-baseline=../breaks.json", "--natten-update-baseline", *options)
        assert project.baseline.read_bytes() == expected
        assert output.count("graph break in scale") == 1


def test_recompiles(project):
    project.pytester.makepyfile(
        test_model="""
        from model import *

        def padded(x, word):
            return x + len(word)

        def test_words():
            compiled = torch.compile(padded, backend="eager")
            for length in range(3):
                compiled(torch.ones(3), "a" * length)
        """
    )
    output = project.run("--natten-graph-breaks")
    assert (
        "test_model.py:3: recompile in padded\n  reason     recompiled 2 times\n  guard      word == ''"
        in output
    )
    project.run("--natten-max-recompiles=2")
    assert "2 recompiles (too many in 1 place)" in project.run("--natten-max-recompiles=1", status=1)
    project.run("--natten-max-recompiles=1", *UPDATE)
    project.run("--natten-max-recompiles=1", CHECK)
    project.edit("test_model.py", "range(3)", "range(4)")
    project.run("--natten-max-recompiles=1", CHECK, status=1)
    project.edit("test_model.py", "range(4)", "range(10)")
    assert "recompile limit in padded" in project.run("--natten-graph-breaks", status=1)


def test_a_silent_fall_back_to_eager_fails(project):
    project.edit(
        "test_model.py",
        "    run(clean)",
        "    with torch.utils.flop_counter.FlopCounterMode(display=False):\n        run(clean)",
    )
    assert "model.py:12: eager fallback in clean" in project.run(
        "--natten-graph-breaks", "-k", "clean", status=1
    )


@pytest.mark.parametrize(
    "switch",
    [
        "patch.setenv('TORCHDYNAMO_DISABLE', '1'); yield",
        "with torch._dynamo.config.patch(disable=True): yield",
        "with torch.compiler.set_stance('force_eager'): yield",
        "patch.setattr(torch, 'compile', lambda fn, **_: fn); yield",
    ],
)
def test_compilation_switched_off_neither_passes_nor_empties_the_baseline(recorded, switch):
    recorded.pytester.makeconftest(
        f"""
        import pytest, torch

        @pytest.fixture(autouse=True)
        def eager(monkeypatch):
            patch = monkeypatch
            {switch}
        """
    )
    assert "FAILED: " in recorded.run(CHECK, status=1)
    recorded.run(*UPDATE, status=1)
    assert {"pick", "scale"} <= set(recorded.entries())


def test_one_test_may_be_eager_on_purpose(recorded):
    eager = "@pytest.fixture\ndef eager():\n    with torch.compiler.set_stance('force_eager'): yield\n"
    recorded.edit("test_model.py", "def test_clean():", f"{eager}def test_clean(eager):")
    recorded.run(CHECK)


def test_version_1_opens_and_no_wording_of_torchs_matters(recorded):
    current = json.loads(recorded.baseline.read_text())
    old = [
        {key: value for key, value in entry.items() if key != "cause"}
        | {"reason": "as an older torch put it"}
        for entry in current["breaks"]
    ]
    recorded.baseline.write_text(json.dumps({"version": 1, "breaks": old}))
    assert "0 new breaks, 2 known, 0 fixed" in recorded.run(CHECK)
    recorded.edit("model.py", ".item()", "")
    recorded.run(*UPDATE)
    kept = current["breaks"][0] | {"cause": "as an older torch put it"}
    assert json.loads(recorded.baseline.read_text()) == {"version": 2, "failures": [], "breaks": [kept]}


def test_an_update_keeps_what_another_run_has_written_meanwhile(recorded):
    other = recorded.baseline.read_text()
    recorded.baseline.unlink()
    recorded.pytester.makeconftest(f"def pytest_runtest_call(): open('breaks.json', 'w').write({other!r})")
    recorded.pytester.makepyfile(test_more="from model import *\ndef test_more(): run(lambda x: x.tolist())")
    recorded.run(*UPDATE, "test_more.py")
    assert len(recorded.entries()) == 3


def test_a_worker_that_dies_outside_a_test_fails_the_gate(project):
    project.pytester.makeconftest(
        """
        import os

        def pytest_sessionfinish(session):
            if hasattr(session.config, "workerinput"):
                os._exit(0)
        """
    )
    output = project.run("--natten-graph-breaks", "-k", "clean", "-n1", "--max-worker-restart=0", status=1)
    assert "FAILED: worker gw0 died" in output


def test_a_break_in_an_installed_package_points_at_the_call_too(project, monkeypatch):
    packages = project.pytester.mkdir("site-packages")
    (packages / "library.py").write_text("def scale(x):\n    return x * x.sum().item()\n")
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    project.edit("model.py", "return x * x.sum().item()", "return library.scale(x)")
    project.edit("model.py", "import torch", "import library, torch")
    output = project.run("--natten-graph-breaks", "-k", "scale", status=1)
    assert "site-packages/library.py:2: graph break in scale" in output
    assert "called at  model.py:5" in output
    assert "::error file=model.py,line=5," in output


def test_the_marker_and_the_fixture(project, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    project.pytester.makepyfile(
        test_model="""
        import pytest
        from model import *

        def test_unmarked_warms_the_cache(): run(scale)

        @pytest.mark.fullgraph
        class TestMarked:
            def test_passes(self): run(clean)
            def test_passes_by_fixture(self, assert_fullgraph):
                assert_fullgraph(clean, torch.ones(1), backend="eager")
            def test_fails(self): run(scale)
            def test_fails_again(self): run(scale)
            def test_fails_without_a_compile(self): pass

        def test_fails_by_fixture(assert_fullgraph):
            assert_fullgraph(pick, torch.ones(3), backend="eager")

        @pytest.mark.fullgraph(3)
        def test_fails_for_misuse(): pass

        def test_expects_a_break(assert_fullgraph):
            with pytest.raises(AssertionError):
                assert_fullgraph(lambda x: x.tolist(), torch.ones(3))
        """
    )
    for options in (["-pnatten"], ["--natten-graph-breaks"]):
        result = project.pytester.runpytest("--strict-markers", *options)
        result.assert_outcomes(passed=4, failed=5)
        output = result.stdout.str()
        assert all("fails" in line for line in result.outlines if line.startswith("FAILED test_"))
        assert [line.split(",")[1] for line in result.outlines if line.startswith("::error")] == [
            "line=5",
            "line=9",
        ]
        assert "nothing was compiled" in output
        assert "takes only the keyword max_recompiles" in output
        assert "torch.__trace" not in output


def test_breaks_reach_the_reports(recorded):
    recorded.edit("model.py", ".nonzero()", ".tolist()")
    recorded.run(CHECK, "--natten-json=report.json", status=1)
    sections = json.loads((recorded.pytester.path / "report.json").read_text())
    assert [(row["file"], row["line"], row["status"]) for row in sections["graph_breaks"]] == [
        ("model.py", 5, "known"),
        ("model.py", 9, "new"),
    ]
    assert [row["function"] for row in sections["fixed_graph_breaks"]] == ["pick"]


def document(**changes):
    entry = {
        "file": "a.py",
        "function": "f",
        "code": "x",
        "kind": "graph break",
        "reason": "why",
        "tests": [],
    }
    entry = {key: value for key, value in (entry | changes).items() if value is not None}
    return json.dumps({"version": 1, "breaks": [entry]}).encode()


DAMAGED = {
    "it is empty": b" \n",
    "not valid JSON: Expecting value: line 1": b'{"version": 1, "breaks": [',
    "not valid JSON: 'utf-8' codec": b'{"version": "\xff"}',
    "merge conflict at line 2": b"{\n<<<<<<< HEAD\n",
    "no 'version'": b"[]",
    "version 3, and this plugin reads versions up to 2": b'{"version": 3, "breaks": []}',
    "no list of 'breaks'": b'{"version": 1}',
    "the key 'breaks' twice": b'{"version": 1, "breaks": [], "breaks": []}',
    "entry 1 of 'breaks' is not an object": b'{"version": 1, "breaks": [3]}',
    "lacks the key 'code'": document(code=None),
    "needs text for 'file'": document(file=3),
    "whole number above 0 for 'count'": document(count=0),
    "list of text for 'tests'": document(tests="test_a"),
    "has the kind 'break'": document(kind="break"),
    "unknown key 'line'": document(line=3),
}


def test_a_damaged_file_is_named_and_left_alone(project):
    for cause, content in DAMAGED.items():
        project.baseline.write_bytes(content)
        output = project.run(*UPDATE, status=pytest.ExitCode.USAGE_ERROR)
        assert cause in output
        assert "breaks.json" in output
        assert project.baseline.read_bytes() == content


def test_a_file_saved_on_windows(recorded):
    text = recorded.baseline.read_text().replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        recorded.baseline.write_bytes(text.encode(encoding))
        assert "1 known" in recorded.run(CHECK, "-k", "pick")


def test_settings_that_cannot_work(project, monkeypatch):
    refused = pytest.ExitCode.USAGE_ERROR
    assert "does not exist: --natten-update-baseline creates it" in project.run(CHECK, status=refused)
    assert "needs --natten-baseline" in project.run("--natten-update-baseline", status=refused)
    assert "cannot be read" in project.run("--natten-baseline=.", status=refused)
    assert "whole number" in project.run("--natten-max-recompiles=-1", status=refused)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert "turns torch.compile off" in project.run("--natten-graph-breaks", status=refused)


def test_a_report_path_cannot_turn_the_gate_off(project, tmp_path):
    project.pytester.makeini("[pytest]\npythonpath = .\nnatten_graph_breaks = true")
    report = tmp_path / "report.html"
    project.run("--natten-html", report, status=1)
    assert f"write --natten-html={report}" in project.run("--natten-html", report, status=4)
    project.run(f"--natten-html={report}", status=1)


def test_a_failed_write_fails_the_run_and_keeps_the_old_file(recorded, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = recorded.baseline.read_bytes()
    recorded.edit("model.py", ".item()", "")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in recorded.run(*UPDATE, status=1)
    assert recorded.baseline.read_bytes() == before


def test_unused_it_loads_neither_torch_nor_a_meter(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_modules():
            heavy = {"torch", "expecttest", "pytest_natten._meters", "jinja2", "filelock"}
            assert not heavy & set(sys.modules)
        """
    )
    subprocess.run([sys.executable, "-m", "pytest", "-p", "natten", "-q"], check=True, timeout=120)


def test_a_failed_gate_is_in_junit(project):
    project.run("--natten-graph-breaks", "--junitxml=junit.xml", status=1)
    (failure,) = ElementTree.parse("junit.xml").iter("failure")
    assert failure.text.startswith("2 breaks")
