"""The build's switches, without compiling anything."""

import os
import shutil
import subprocess

import pytest

from .scripts import ROOT

pytestmark = pytest.mark.skipif(shutil.which("cmake") is None, reason="needs cmake")


def cmake(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    finished = subprocess.run(
        ["cmake", *arguments], env=inherited | environment, capture_output=True, text=True
    )
    return finished.returncode, " ".join((finished.stdout + finished.stderr).split())


def gencode(tmp_path, arch_list):
    script = tmp_path / "flags.cmake"
    script.write_text(
        f'cmake_minimum_required(VERSION 3.20)\ninclude("{ROOT}/csrc/cuda/architectures.cmake")\n'
        'natten_gencode_flags(flags "$ENV{LIST}" "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120")\n'
        'message("flags: ${flags}.")\n'
    )
    return cmake("-P", script, LIST=arch_list)


@pytest.mark.parametrize(
    ("arch_list", "oldest", "codes"),
    [
        ("", 80, ["sm_80", "sm_90", "compute_80"]),
        ("8.6", 86, ["sm_86"]),
        ("12.0 9.0a;10.0f+PTX", 90, ["sm_90", "sm_100", "sm_120", "compute_90"]),
        (' "7.0;7.5;8.0;8.0" ', 80, ["sm_80"]),
        ("Turing;Ada,Hopper", 89, ["sm_89", "sm_90", "compute_89"]),
        ("7.5+PTX", 80, ["sm_80", "compute_80"]),
        ("9.0;13.0", 90, ["sm_90"]),
        ("7.5", None, []),
    ],
)
def test_torch_cuda_arch_list(tmp_path, arch_list, oldest, codes):
    flags = ";".join(f"-gencode=arch=compute_{oldest},code={code}" for code in codes)
    status, output = gencode(tmp_path, arch_list)
    assert status == 0 and output.endswith(f"flags: {flags}.")


def test_a_misspelt_architecture_is_an_error(tmp_path):
    status, output = gencode(tmp_path, "8.0 sm_90")
    assert status != 0 and "TORCH_CUDA_ARCH_LIST has 'sm_90'" in output


@pytest.mark.parametrize(
    ("option", "variable", "release", "succeeds", "message"),
    [
        ("", "", None, True, "does not run as nvcc"),
        ("", "auto", "11.8", True, "need nvcc 12.0 or later, and this is 11.8"),
        ("", "", "12.4", True, "cannot build a trial program"),
        ("", "1", None, False, "NATTEN_CUDA is on, but"),
        ("ON", "0", "11.8", False, "NATTEN_CUDA is on, but"),
        ("OFF", "1", None, True, None),
        ("", "0", None, True, None),
        ("", "maybe", None, False, "must be AUTO, ON or OFF"),
    ],
)
def test_the_switch_with_an_unusable_nvcc(tmp_path, option, variable, release, succeeds, message):
    nvcc = tmp_path / "nvcc"
    if release:
        nvcc.write_text(f'#!/bin/sh\necho "release {release}, sm_80 sm_90"\nexit 1\n')
        nvcc.chmod(0o755)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(trial LANGUAGES NONE)\ninclude(CheckLanguage)\n"
        f'add_subdirectory("{ROOT}/csrc/cuda" cuda)\n'
    )
    status, output = cmake(
        "-S",
        tmp_path,
        "-B",
        tmp_path / "build",
        f"-DNATTEN_CUDA={option}",
        NATTEN_CUDA=variable,
        CUDACXX=str(nvcc),
    )
    assert (status == 0) == succeeds, output
    assert message in output if message else "CUDA" not in output
