"""`state.global` on the switches of torch's GPU back ends, which a CPU build has too."""

import subprocess
import sys

import pytest
import torch

from fixtures.zoo import isolated
from pytest_natten import check_op
from pytest_natten._harness import state


def verdict(change, **options):
    def kernel(x):
        change()
        return 2 * x

    (result,) = check_op(kernel, (torch.ones(2),), checks=["state.global"], examples=0, **options).results
    return result


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda: setattr(torch.backends.cudnn, "enabled", False), "cudnn.enabled"),
        (lambda: setattr(torch.backends.cudnn, "deterministic", True), "cudnn.deterministic"),
        (lambda: setattr(torch.backends.cudnn, "allow_tf32", False), "cudnn.allow_tf32"),
        (lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"), "fp32_precision"),
        (lambda: torch.backends.cuda.enable_flash_sdp(False), "flash_sdp_enabled"),
        (lambda: torch.backends.cuda.enable_cudnn_sdp(False), "cudnn_sdp_enabled"),
    ],
)
def test_a_changed_switch_is_named(change, name):
    assert name in verdict(change).summary


def test_warn_only_is_kept():
    def run():
        torch.use_deterministic_algorithms(True, warn_only=True)
        result = verdict(lambda: torch.use_deterministic_algorithms(False), isolation="none")
        return result.code, torch.is_deterministic_algorithms_warn_only_enabled()

    assert isolated(run) == ("changes_setting", True)


def test_frozen_flags_are_no_obstacle():
    def run():
        torch.backends.disable_global_flags()
        before = state.snapshot()
        status = verdict(lambda: None, isolation="none").status
        return status, state.snapshot() == before, torch.backends.flags_frozen()

    assert isolated(run) == ("passed", True, True)


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.set_default_dtype(torch.float64),
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_flush_denormal(True),
        lambda: setattr(torch.backends.cudnn, "benchmark", True),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: torch.backends.cuda.enable_flash_sdp(False),
    ],
)
def test_a_change_is_found_after_an_earlier_test_has_made_it(change):
    def run():
        change()
        return verdict(change).code, verdict(lambda: None).status

    assert isolated(run) == ("changes_setting", "passed")


def test_saving_and_restoring_is_right_where_the_suite_allows_tf32():
    def at_full_precision():
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        torch.set_float32_matmul_precision(before)

    def run():
        torch.set_float32_matmul_precision("high")
        return verdict(at_full_precision).status

    assert isolated(run) == "passed"


def test_the_defaults_are_torchs():
    script = "from pytest_natten._harness import state as s\n"
    script += "for name, value in s.read({**s.SETTINGS, **s.GPU_PRECISIONS}).items():\n"
    script += "    assert s.DEFAULTS.get(name, value) == value, name"
    subprocess.run([sys.executable, "-c", script], check=True)
