"""The library that nvcc built, read without a GPU."""

import os
import re
import shutil

import pytest
import torch

from natten._backends import cuda, native

from .harness import problem
from .scripts import ROOT, import_benchmark

resources = import_benchmark("gpu_resources")


@pytest.fixture(scope="module")
def library():
    path = native.find_library("natten_cuda")
    if path is None:
        expected = shutil.which("nvcc") and not os.environ.get("NATTEN_CUDA")
        (pytest.fail if expected else pytest.skip)("natten was installed without its CUDA kernels")
    return path


def test_the_report(library, emulated):
    """One test, because the disassembly is what takes the time."""
    if resources.find_tool("cuobjdump") is None:
        pytest.skip("needs requirements/cuda.txt")
    kernels = resources.read_kernels(library)
    archs = {kernel.arch for kernel in kernels}
    if not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        assert archs == {"sm_80", "sm_90"}
        assert "sm_80.ptx" in resources.cuobjdump(library, "-lptx")
    for arch in archs:
        assert {kernel.name for kernel in kernels if kernel.arch == arch} == set(
            emulated.emulator.kernels.values()
        )

    on_tensor_cores = [kernel for kernel in kernels if kernel.name.startswith("tensor_")]
    for kernel in on_tensor_cores:
        assert all(kernel.instructions[opcode] for opcode in ("HMMA", "LDSM", "LDGSTS")), kernel
        assert not any(kernel.instructions[opcode] for opcode in ("ATOM", "ATOMG", "ATOMS", "RED", "REDG")), (
            kernel
        )
        assert 0 < kernel.shared_bytes <= 99 * 1024
        if kernel.arch in ("sm_80", "sm_90"):
            assert kernel.stack_bytes == kernel.instructions["STL"] == 0, (
                f"{kernel.name} spills on {kernel.arch}"
            )
    assert len(resources.table(on_tensor_cores).splitlines()) == 2 + 22 * len(archs)

    emulated.check_fused(problem((250,), 200, 128), torch.float16)
    reported = {(kernel.name, kernel.shared_bytes) for kernel in kernels}
    assert {(launch.kernel, launch.shared_bytes) for launch in emulated.emulator.launches} <= reported


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a driver")
def test_without_a_driver_it_loads_and_says_so(library, torch_cuda, monkeypatch):
    monkeypatch.setattr(native, "find_library", lambda name: library)
    with pytest.warns(UserWarning, match="cannot run here.*driver"):
        assert cuda.load(torch.device("cpu", 0)) is None


def test_the_operands_of_the_inline_ptx_are_in_the_manuals_order():
    """The emulator replaces these statements, so it cannot notice two operands that changed places."""
    source = (ROOT / "csrc" / "cuda" / "hardware.h").read_text()
    statements = set()
    for template, bindings in re.findall(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);', source, re.DOTALL):
        operands = re.findall(r'"[=+]?[a-z]"\((sizeof\(T\)|[^()]*)\)', bindings)
        text = "".join(re.findall(r'"([^"]*)"', template))
        statements.add(re.sub(r"(?<!%)%(\d)", lambda found, operands=operands: operands[int(found[1])], text))
    a, c, m = ("{x[0], x[1], x[2], x[3]}".replace("x", name) for name in "acm")
    assert statements == {
        # d, a, b, c
        *(
            f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {c}, {a}, {{b0, b1}}, {c};"
            for kind in ("f16", "bf16")
        ),
        *(f"ldmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 {m}, [row];" for trans in ("", ".trans")),
        # [dst], [src], cp-size, src-size; .cg allows only a size of 16
        "cp.async.cg.shared.global [target], [from], 16, source_bytes;",
        "cp.async.ca.shared.global [target], [from], 8, source_bytes;",
        "cp.async.wait_all;",
        # the first source goes to the upper half
        *(f"cvt.rn.{kind}x2.f32 pair, high, low;" for kind in ("f16", "bf16")),
        "cvt.f32.f16 wide, x.bits;",
        "ex2.approx.ftz.f32 power, x;",
        *(f"mad.wide.{kind} moved, count, sizeof(T), pointer;" for kind in ("s32", "u32")),
        "shl.b64 shifted, bits, count;",
        "mov.u32 index, %%ctaid.x;",
    }
