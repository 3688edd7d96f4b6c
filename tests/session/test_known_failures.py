"""Known-failure lines and the baseline of op failures."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pytest_natten import Result
from pytest_natten._baseline import failures, lines
from pytest_natten._baseline.excuses import Excuses
from pytest_natten._baseline.file import FailureEntry
from pytest_natten._model.findings import Verdict

PASS = Result("lib::op", "fake.shape", "passed", "3 inputs", cases=3)
ON_LAYOUTS = replace(PASS, status="failed", code="differs", input_kinds=("layouts",))
ON_SIZES = replace(ON_LAYOUTS, input_kinds=("sizes",))
ON_SAMPLE = replace(ON_LAYOUTS, input_kinds=())
ERROR = replace(PASS, status="error", code="internal")
ENTRY = FailureEntry(
    "lib::op", "fake.shape", "cpu", "differs", ("layouts",), "ticket 7", ("test_a.py::test",)
)


def red(results, text="", entries=()):
    known = [each for line in text.splitlines() for each in lines.parse(line)]
    return [verdict.is_red for verdict in Excuses(known, entries, adopting=False).judge(results)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lib::op fake.shape why", [False, True]),
        ("lib::op fake.shape why\nlib::op fake.shape/differs@sizes why", [False, False]),
        ("lib::op fake.shape why\nlib::op fake.shape/differs@layouts why", [False, False]),
        ("lib::op fake.shape/differs@sizes why", [True, False]),
        ("lib::op fake.shape/raises why", [True, True]),
        ("lib::op fake.shape/* why", [False, False]),
        ("lib::op fake why", [False, False]),
        ("* fake.shape why", [False, False]),
        ("lib::* fake.shape[cpu] why", [False, False]),
        ("other::* fake why", [True, True]),
        ("lib::op fak why", [True, True]),
        ("lib::op fake.shape [cuda] why", [True, True]),
        ("lib::op fake.shape [ CUDA, cpu ]: why", [False, True]),
        ("lib::op fake.shape .contiguous() is missing; see test_x[cuda]", [False, True]),
        ("# lib::op fake why", [True, True]),
    ],
)
def test_what_a_line_excuses(text, expected):
    assert red([ON_LAYOUTS, ON_SIZES], text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "fake-shape why",
        "fake:shape why",
        "fake .shape why",
        "fake.shape-cuda why",
        "fake.shape cuda:0 why",
        "fake.shape (cuda) why",
        "fake.shape why [cuda]",
        "fake.shape why [cuda, xpu]",
        "fake.shape why [cuda]  # see 12",
        "fake.shape (cuda only) why",
        "fake.shape CUDA-only",
        "fake.shape/differs @sizes why",
        "fake.shape/differs@sizes +layouts why",
    ],
)
def test_a_slip_that_would_widen_a_line_is_refused(text):
    with pytest.raises(ValueError, match=r"cannot read|write the device as \[cuda"):
        lines.parse(f"lib::op {text}")


def test_the_printed_line_excuses_the_further_fault():
    first = "lib::op fake.shape why"
    _, further = Excuses(lines.parse(first), (), adopting=False).judge([ON_LAYOUTS, ON_SIZES])
    printed = further.result.message.rpartition("add the line: ")[2]
    assert red([ON_LAYOUTS, ON_SIZES], f"{first}\n{printed}") == [False, False]


def test_passes_and_errors():
    assert red([PASS], "lib::op fake.shape why") == [True]
    assert red([PASS], "lib::op fake why") == red([PASS], "* fake.shape why") == [False]
    assert red([replace(PASS, complete=False)], "lib::op fake.shape why") == [False]
    assert red([ERROR], "lib::op fake.shape why") == [False]
    assert Excuses([], (), adopting=True).judge([ERROR])[0].is_red


def test_an_entry_allows_its_fault_and_nothing_worse():
    reworded = replace(ON_LAYOUTS, message="new", summary="words", input_kinds=("layouts", "sizes"))
    others = [ON_SAMPLE, ON_SIZES, replace(ON_LAYOUTS, code="raises"), replace(ON_LAYOUTS, device="cuda:1")]
    assert red([reworded, *others], entries=[ENTRY]) == [False, True, True, True, True]


@pytest.mark.parametrize(
    ("known", "found", "is_red"),
    [
        ("dtypes.float16+layouts", "layouts", True),
        ("dtypes.float16+layouts", "dtypes.bfloat16+layouts", False),
        ("dtypes.float16", "dtypes.bfloat16", True),
        ("dtypes", "dtypes.bfloat16", False),
        ("arguments.causal", "arguments.scale", True),
    ],
)
def test_a_fault_that_spreads_is_red(known, found, is_red):
    result = replace(ON_LAYOUTS, input_kinds=tuple(found.split("+")))
    assert red([result], entries=[replace(ENTRY, input_kinds=tuple(known.split("+")))]) == [is_red]
    assert red([result], f"lib::op fake.shape/differs@{known} why") == [is_red]


@pytest.mark.parametrize(
    ("result", "ran", "kinds_after", "fixed"),
    [
        (PASS, True, [], True),
        (PASS, False, [("layouts",)], False),
        (replace(PASS, complete=False), True, [("layouts",)], False),
        (replace(PASS, status="skipped"), True, [("layouts",)], False),
        (ERROR, True, [("layouts",)], False),
        (replace(PASS, op="lib::other"), True, [("layouts",)], False),
        (replace(ON_LAYOUTS, input_kinds=("layouts", "sizes")), True, [("layouts", "sizes")], False),
        (ON_SAMPLE, True, [()], False),
    ],
)
def test_an_update(result, ran, kinds_after, fixed):
    verdict = Verdict(result, recorded=True, sources=ENTRY.tests)
    updated, gone = failures.ratchet({ENTRY.key: ENTRY}, [verdict], lambda _: ran, lambda _: False, Path())
    assert [(entry.input_kinds, entry.reason) for entry in updated.values()] == [
        (kinds, "ticket 7") for kinds in kinds_after
    ]
    assert bool(gone) == fixed


def test_assert_conforms_goes_on_after_a_known_failure(project, namespace):
    project.makepyfile(
        """
        import torch, mylib

        def test_known(assert_conforms):
            assert assert_conforms(mylib.bad, (torch.randn(3, 4),)).ok

        def test_hidden_behind_it(assert_conforms):
            assert_conforms(mylib.bad, (torch.randn(3, 4),))
            assert False, "reached"
        """
    )
    project.makeini(f"[pytest]\nnatten_expected_failures = '{namespace}::bad fake.strides see #7'")
    result = project.runpytest("--natten-checks=fake.strides", "--natten-expected-failures=a::b fake why")
    result.assert_outcomes(xfailed=1, failed=1)
    result.stdout.fnmatch_lines(["*AssertionError: reached", "xfail *: see #7", "*names a::b, which*"])


SUITES = {
    "recorded": "def test_bad(): mylib.bad(torch.ones(3, 4))",
    "declared": "@conformance(OpSpec(mylib.bad, lambda make: [(make(3, 4),)]))\ndef test_bad(check): check()",
}


@pytest.mark.parametrize("kind", SUITES)
def test_adopting_a_baseline(project, namespace, kind):
    header = "import torch, mylib\nfrom pytest_natten import *\ndef test_good(): mylib.good(torch.ones(3, 4))"
    project.makepyfile(test_ops=f"{header}\n{SUITES[kind]}")
    recording = f"natten_ops = {namespace}" if kind == "recorded" else ""
    project.makeini(f"[pytest]\nnatten_checks = fake.strides\n{recording}")
    path = project.path / "natten-baseline.json"
    check, update = f"--natten-baseline={path.name}", "--natten-update-baseline"

    first = project.runpytest()
    (command,) = (line.rpartition(": pytest ")[2] for line in first.outlines if line.startswith("To allow"))
    assert first.ret == 1 and project.runpytest(*shlex.split(command)).ret == 0
    document = json.loads(path.read_text())
    (entry,) = document["failures"]
    assert (entry["op"], entry["check"], entry["device"]) == (f"{namespace}::bad", "fake.strides", "cpu")
    entry["reason"] = "fixed in 2.1"
    path.write_text(json.dumps(document))
    result = project.runpytest(check, "--natten-seed=5")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["xfail fake.strides on *bad: fixed in 2.1"])
    for flags in (["--natten-seed=5"], ["-k", "test_good"], ["--natten-checks=eager"]):
        project.runpytest(check, update, *flags)
        assert json.loads(path.read_text()) == document

    bad = getattr(torch.ops, namespace).bad.default
    (definition,) = (op for op in torch.kept_ops if op._opoverload is bad)
    definition.register_fake(lambda x, factor=2.0: x.new_empty(x.shape[::-1]).t())
    result = project.runpytest(check)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["This is *@sample, which is worse than what the baseline allows: *@layouts"])

    definition.register_fake(lambda x, factor=2.0: x.new_empty(x.shape))
    result = project.runpytest(check)
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        ["fixed: *bad fake.strides[[]cpu[]]: *@layouts", "To lock in the fixes: pytest *"]
    )
    project.runpytest(check, update)
    assert json.loads(path.read_text())["failures"] == []
