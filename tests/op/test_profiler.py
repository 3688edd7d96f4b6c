import runpy
import sys

import pytest

from natten import profiler


def rows(text):
    cells = (line.split() for line in text.splitlines())
    return {
        row[0]: [float(cell) for cell in row[1:]] for row in cells if len(row) == 4 and row[1].isdecimal()
    }


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_it_times_a_problem_beside_dense_attention(monkeypatch, capsys):
    command = "profiler -i 8 12 -w 3 4 -s 2 -c 1 0 -n 4 --heads-kv 2 -d 8 --dtype bf16 --backprop --repeats 2"
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_module("natten.profiler", run_name="__main__")
    text = capsys.readouterr().out
    table = rows(text)
    assert {name: row[0] for name, row in table.items()} == {"neighborhood": 12, "dense": 96}
    assert all(row[1] > 0 for row in table.values())
    assert "is_causal (True, False)" in text and "by FLOPs: 8.00x" in text


def test_it_leaves_out_a_dense_run_that_would_take_minutes(capsys):
    profiler.main(["-i", "600000", "-w", "2", "-n", "1", "-d", "1", "--repeats", "1", "--device", "cpu"])
    text = capsys.readouterr().out
    assert list(rows(text)) == ["neighborhood"] and "dense attention was not run" in text


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("-i 4 4 -w 7", "kernel_size=(7, 7)"),
        ("-i 4 4 4 4", "1 to 3 sizes"),
        ("-w 3 3 3", "2 in all"),
        ("-n 0", "positive integer"),
        ("--device abacus", "abacus"),
    ],
)
def test_bad_options_get_a_message(command, text, capsys):
    with pytest.raises(SystemExit, match="2"):
        profiler.main(command.split())
    assert text in capsys.readouterr().err
