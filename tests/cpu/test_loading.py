"""Which build of the kernels is chosen."""

import platform
from pathlib import Path

import pytest

from natten._backends import cpu, native


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in ("NATTEN_CPU_ISA", "NATTEN_CPU_LIBRARY"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_the_default_is_the_fastest_set_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx512 = {"avx512f", "avx512dq", "avx512bw", "avx512vl"}
    needs = {
        "generic": set(),
        "neon": {"asimd"},
        "avx2": {"avx2", "fma", "f16c"},
        "avx512": avx512,
        "avx512bf16": {*avx512, "avx512_bf16"},
    }
    expected = [name for name, needed in needs.items() if needed <= flags]
    assert cpu.usable_instruction_sets() == expected
    assert cpu.load().description == f"cpu ({'avx512' if 'amx_tile' in flags else expected[-1]})"


@pytest.mark.parametrize(("features", "expected"), [([], "avx512bf16"), (["amx"], "avx512")])
def test_the_bfloat16_dot_product_is_left_out_where_it_is_slow(monkeypatch, features, expected):
    monkeypatch.setattr(
        cpu, "_cpu_supports", ["generic", "avx2", "avx512", "avx512bf16", *features].__contains__
    )
    monkeypatch.setattr(cpu, "_library_path", lambda name: name)
    monkeypatch.setattr(cpu, "from_library", lambda path: path)
    assert cpu.load() == expected


@pytest.mark.parametrize("name", cpu.usable_instruction_sets())
def test_each_set_can_be_forced(monkeypatch, name):
    monkeypatch.setenv("NATTEN_CPU_ISA", name.upper())
    assert cpu.load().description == f"cpu ({name})"


def test_an_unknown_set_is_an_error(monkeypatch):
    monkeypatch.setenv("NATTEN_CPU_ISA", "sse9")
    with pytest.raises(ValueError, match=r"NATTEN_CPU_ISA='sse9' is unknown: use one of generic, neon, avx2"):
        cpu.load()


def test_a_set_that_the_cpu_lacks_is_an_error(monkeypatch):
    lacking = "avx2" if "neon" in cpu.usable_instruction_sets() else "neon"
    monkeypatch.setenv("NATTEN_CPU_ISA", lacking)
    with pytest.raises(ValueError, match=rf"'{lacking}' cannot run on this CPU.*use one of generic"):
        cpu.load()


def test_a_library_can_be_named(monkeypatch, tmp_path):
    monkeypatch.setenv("NATTEN_CPU_LIBRARY", str(native.find_library("natten_cpu_generic")))
    assert cpu.load().description == "cpu (generic)"
    monkeypatch.setenv("NATTEN_CPU_LIBRARY", str(tmp_path / "missing.so"))
    with pytest.raises(ValueError, match=r"NATTEN_CPU_LIBRARY=.*missing\.so' is not a build of the kernels"):
        cpu.load()


def test_without_a_build_there_is_no_back_end(monkeypatch, tmp_path):
    monkeypatch.setattr("natten.__path__", [str(tmp_path)])
    assert cpu.load() is None
    with pytest.raises(ValueError, match="were not built"):
        cpu.load("generic")
