"""The emulator catches what it says it does, and the kernels need every barrier and wait that they have."""

import os
import re
import subprocess
import sys

import pytest
import torch

from . import emulator_build
from .harness import fused_inputs, identical, problem
from .scripts import ROOT

SYNCHRONISATION = [
    f"{path.name}:{number}"
    for path in sorted((ROOT / "csrc" / "cuda").glob("*/*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"\b(barrier|wait_for_copies)\(\);", line)
]
SEVERAL_STAGES = problem((200,), 150, bias=True)
MISTAKES = {
    "misaligned copy source": "misaligned global address",
    "misaligned copy target": "misaligned shared address",
    "misaligned vector": "misaligned global address",
    "misaligned matrix row": "misaligned shared address",
    "shared overflow": "past the block's allocation",
    "uninitialised read": "a word that nothing wrote",
    "abandoned copy": "a copy outlives its thread",
    "diverged shuffle": "the lanes of a warp diverged",
    "diverged barrier": "the warps of a block diverged",
    "colliding adds": "two lanes add to one address",
    "too many blocks": "invalid grid size",
    "no opt-in": "without opting in",
    "foreign stream": "belongs to another device",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_it_catches(emulator, mistake):
    memory = torch.zeros(64)
    assert MISTAKES[mistake] in emulator.make_mistake(mistake, memory)
    assert emulator.make_mistake("none", memory) is None


def test_every_synchronisation_is_listed():
    assert {site.split(":")[0] for site in SYNCHRONISATION} == {
        "forward.cu",
        "grad_query.cu",
        "grad_key_value.cu",
    }


@pytest.mark.parametrize("site", SYNCHRONISATION)
def test_a_removed_barrier_or_wait_is_a_race(emulated, site):
    emulated.emulator.settings.removed_site = site.encode()
    with pytest.raises(RuntimeError, match="shared memory race"):
        emulated.fused(SEVERAL_STAGES, fused_inputs(SEVERAL_STAGES, torch.float16))


@pytest.mark.parametrize("site", SYNCHRONISATION)
def test_a_removed_barrier_or_wait_spoils_the_results_without_the_race_detector(emulated, site):
    settings = emulated.emulator.settings
    settings.removed_site, settings.detect_races = site.encode(), False
    with pytest.raises(AssertionError):
        for settings.order in (0, 1):
            emulated.check_fused(SEVERAL_STAGES, torch.float16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_results_are_bitwise_the_same_in_any_order(emulated, dtype):
    case = problem((11, 12), (5, 6), 16, batch=2, heads=2, kv_heads=1, bias=True)
    inputs = fused_inputs(case, dtype)
    first = emulated.fused(case, inputs)
    for emulated.emulator.settings.order in (1, 2, 3):
        assert identical(emulated.fused(case, inputs), first)


def test_a_device_with_less_shared_memory_gives_an_error(emulated):
    emulated.emulator.settings.shared_limit = 64 * 1024
    with pytest.raises(RuntimeError, match="more shared memory than the device has"):
        emulated.check_fused(problem((9,), 3, 128), torch.float16)


def run_sanitized(*arguments):
    """Python is not instrumented, so the runtime is preloaded; it then puts red zones round each tensor."""
    runtimes = [
        subprocess.check_output([emulator_build.COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not all(map(os.path.isabs, runtimes)):
        pytest.skip("this compiler has no AddressSanitizer")
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "NATTEN_EMULATOR_LIBRARY": str(emulator_build.build(sanitized=True)),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


def test_under_sanitizers(emulator):
    """The last test reads past a tensor, to show that the sanitizer was watching the ones before it."""
    folder = ROOT / "tests" / "cuda"
    finished = run_sanitized(
        "-vv",
        f"{folder}/test_kernels.py::test_tensor_cores",
        f"{folder}/test_kernels.py::test_long_head_dims",
        f"{folder}/test_kernels.py::test_a_nan_stays_within_its_windows",
        f"{folder}/test_layouts.py::test_any_strides_of_inputs_and_results",
        f"{folder}/overflow.py",
    )
    report = finished.stdout + finished.stderr
    assert "FAILED" not in finished.stdout and finished.stdout.count("PASSED") > 30, report
    assert "test_reading_past_a_tensor" in finished.stdout.splitlines()[-1], report
    assert "heap-buffer-overflow" in finished.stderr, report


@pytest.mark.slow
def test_fuzz_under_sanitizers(emulator):
    finished = run_sanitized("-m", "not slow", "-k", "fuzz", ROOT / "tests/cuda/test_kernels.py")
    assert finished.returncode == 0, finished.stdout + finished.stderr
