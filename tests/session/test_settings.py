"""Settings as people write them, the files that options name, and suites that never asked for the plugin."""

import json
import os
import threading

import pytest

from pytest_natten._pytest import configuration, options

USAGE_ERROR = pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\nnatten_ops = a b\nnatten_seed = 3\nnatten_graph_breaks = true"),
        (
            "pytest.ini",
            "[pytest]\nnatten_ops = \"a\", 'b'\nnatten_seed = \"3\"\nnatten_graph_breaks = 'True'",
        ),
        (
            "tox.ini",
            "[pytest]\nnatten_ops =\n  a  # x\n  b ; y\nnatten_seed = 3 # z\nnatten_graph_breaks = 1 ;",
        ),
        ("pytest.ini", '[pytest]\nnatten_ops = ["a", "b"]\nnatten_seed = "3"  # z\nnatten_graph_breaks: on'),
        ("pyproject.toml", '[tool.pytest]\nnatten_ops = "a,b"\nnatten_seed = 3\nnatten_graph_breaks = true'),
        (
            "pyproject.toml",
            '[tool.pytest.ini_options]\nnatten_ops = ["a", "b"]\nnatten_seed = 3\nnatten_graph_breaks = true',
        ),
    ],
)
def test_every_spelling_gives_the_same_settings(pytester, name, text):
    (pytester.path / name).write_text(text)
    config = pytester.parseconfigure("--natten-seed=")
    assert options.names(config, "ops") == ["a", "b"]
    assert configuration.settings(config).seed == 3 and options.switch(config, "graph-breaks")


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("pytest.ini", "[pytest]\nnatten_op = a", "*no setting 'natten_op'. Did you mean natten_ops?"),
        ("pytest.ini", "[pytest]\nnatten-ops = a", "*Did you mean natten_ops?"),
        ("pytest.ini", "[pytest]\nnaten_baseline = a", "*Did you mean natten_baseline?"),
        (
            "pytest.ini",
            "[pytest]\nmarkers = slow\n  natten_ops = a",
            "*did not read natten_ops*start its line*",
        ),
        ("pytest.ini", "[pytest]\nnatten_ops =", "*natten_ops is empty in*"),
        ("pytest.ini", '[pytest]\nnatten_ops = ""', "*natten_ops is empty in*"),
        ("pytest.ini", "[pytest]\nnatten_ops =  # a", "*natten_ops is empty in*"),
        ("pyproject.toml", '[tool.pytest]\nnatten_ops = [""]', "*natten_ops is empty in*"),
        ("pytest.ini", "[pytest]\nmarkers = slow\n  natten-op = a", "*did not read natten-op*"),
        ("pyproject.toml", "[tool.natten]\nops = ['a']", "*nothing reads [[]tool.natten[]]*"),
        ("pytest.ini", "[tool:pytest]\nnatten_ops = a", "*did not read natten_ops*"),
        (
            "pyproject.toml",
            "[tool.pytest]\nminversion = '8'\n[tool.x]\nnatten_ops = 'a'",
            "*not read natten_ops*",
        ),
        ("pytest.ini", "[pytest]\nnatten_graph_breaks = ture", "*natten_graph_breaks) cannot be 'ture'*"),
    ],
)
def test_a_setting_that_would_be_lost_stops_the_run(pytester, name, text, complaint):
    (pytester.path / name).write_text(text)
    result = pytester.runpytest()
    assert result.ret == USAGE_ERROR
    result.stderr.fnmatch_lines([complaint])


def test_settings_that_a_file_beside_the_tests_displaces_stop_the_run(pytester):
    pytester.makepyprojecttoml("[tool.pytest.ini_options]\nnatten_ops = 'a'")
    (pytester.mkdir("tests") / "pytest.ini").write_text("[pytest]")
    pytester.runpytest("tests").stderr.fnmatch_lines(["*did not read natten_ops*it read*pytest.ini instead"])


def test_junit_does_not_replace_the_baseline(pytester):
    result = pytester.runpytest("--natten-baseline=b.json", "--natten-update-baseline", "--junitxml=b.json")
    result.stderr.fnmatch_lines(["*name the same file*"])


def test_a_misspelt_check_is_refused_under_xdist(pytester):
    pytester.makepyfile("def test_nothing(): open('ran', 'w')")
    result = pytester.runpytest("-n1", "--natten-checks=fak.shape")
    assert result.ret == USAGE_ERROR and not (pytester.path / "ran").exists()
    result.stderr.fnmatch_lines(["*Did you mean fake.shape*"])


@pytest.mark.parametrize("kind", ["json", "html"])
def test_a_report_replaces_only_an_earlier_one(pytester, kind):
    test = pytester.makepyfile(test_x="def test_nothing(): pass")
    for _ in range(2):
        assert pytester.runpytest("--natten-json=r.json", "--natten-html=r.html").ret == 0
    (pytester.path / "package.json").write_text('{"version": 1, "results": []}')
    (pytester.path / "index.html").write_text("<!doctype html>")
    for name in (test.name, "package.json", "index.html", "r.html" if kind == "json" else "r.json"):
        before = (pytester.path / name).read_bytes()
        assert pytester.runpytest(f"--natten-{kind}", name).ret == USAGE_ERROR
        assert (pytester.path / name).read_bytes() == before
    assert pytester.runpytest(f"--natten-{kind}=same", "--junitxml=same").ret == USAGE_ERROR


def test_a_report_that_cannot_be_written_fails_the_run(pytester):
    pytester.makepyfile("def test_takes_the_name(): open('out', 'w').write('mine')")
    result = pytester.runpytest("--natten-json=out", "--natten-html=report.html")
    assert result.ret == 1 and (pytester.path / "out").read_text() == "mine"
    assert "out was not written" in (pytester.path / "report.html").read_text(encoding="utf-8")


def test_a_pipe_is_written_to(pytester):
    pytester.makepyfile("def test_nothing(): pass")
    os.mkfifo(pipe := pytester.path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    assert pytester.runpytest("--natten-json=pipe").ret == 0
    reader.join(10)
    assert pipe.is_fifo() and json.loads(received[0])["results"] == []


@pytest.mark.parametrize("flags", [[], ["-pnatten"]])
def test_accept_mode_set_to_0_rewrites_nothing(pytester, monkeypatch, flags):
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "0")
    test = pytester.makepyfile(
        'import expecttest\ndef test_x(): expecttest.assert_expected_inline("a", """b""")'
    )
    before = test.read_text()
    pytester.runpytest(*flags).assert_outcomes(failed=1)
    assert test.read_text() == before


BREAKS = "import torch; torch.compile(lambda x: x.tolist(), backend='eager')(torch.ones(1))"


@pytest.mark.parametrize("flags", [[], ["-pnatten"]])
def test_a_projects_own_marker_and_fixtures_are_left_alone(pytester, flags):
    pytester.makeini("[pytest]\npythonpath = .\naddopts = -p theirs\nmarkers = fullgraph: the big model")
    pytester.makepyfile(
        theirs="""
        import pytest

        @pytest.fixture(name="count_flops")
        def counter():
            return "theirs"
        """,
        conftest="""
        def pytest_generate_tests(metafunc):
            for name in {"grad_mode", "op_dtype"} & set(metafunc.fixturenames):
                metafunc.parametrize(name, ["theirs"])
        """,
        test_x=f"""
        import pytest

        @pytest.mark.fullgraph("large")
        def test_theirs(count_flops, grad_mode, op_dtype):
            assert count_flops == grad_mode == op_dtype == "theirs"
            {BREAKS}

        @pytest.mark.natten_fullgraph
        def test_ours():
            {BREAKS}
        """,
    )
    result = pytester.runpytest(*flags)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["FAILED test_x.py::test_ours*"])


def test_without_the_plugins_name_the_marker_fails_only_on_a_break(pytester):
    pytester.makepyfile(
        f"""
        import pytest, torch

        @pytest.mark.fullgraph
        def test_compiles_nothing(): pass

        @pytest.mark.fullgraph("large")
        def test_means_something_else(): {BREAKS}

        @pytest.mark.fullgraph
        def test_breaks(): {BREAKS}
        """
    )
    pytester.runpytest().assert_outcomes(passed=2, failed=1)
    pytester.runpytest("-pnatten").assert_outcomes(failed=3)


def test_on_an_old_pytest_the_plugin_stays_out_of_the_way(pytester, monkeypatch):
    monkeypatch.setattr(pytest, "__version__", "7.4.4")
    pytester.makepyfile(
        "def test_x(pytestconfig): assert not pytestconfig.pluginmanager.has_plugin('natten-items')"
    )
    assert pytester.runpytest().ret == 0
    pytester.runpytest("--natten-ops=lib").stderr.fnmatch_lines(["*needs pytest 8 or later*"])
