import itertools
import os
import sys

import pytest
from _pytest.pytester import SysModulesSnapshot

from pytest_natten._inputs import open_files

_serial = itertools.count()


def pytest_sessionstart():
    open_files.ignore_output()  # an inner run sees only our capture, not the log that we write to


@pytest.fixture(autouse=True)
def _quiet_environment(tmp_path_factory):
    """Inner runs share this process, since a new one spends seconds importing torch."""
    scratch = str(tmp_path_factory.getbasetemp())

    # pytester would forget every module that an inner run imported, and torch cannot be imported twice.
    def forget_test_modules(_):
        for name, module in list(sys.modules.items()):
            if str(getattr(module, "__dict__", {}).get("__file__")).startswith(scratch + os.sep):
                del sys.modules[name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SysModulesSnapshot, "restore", forget_test_modules)
        patch.setattr(sys, "dont_write_bytecode", True)
        for variable in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE", "EXPECTTEST_ACCEPT"):
            patch.delenv(variable, raising=False)
        yield


@pytest.fixture
def namespace():
    """A new name for ops, since a process cannot define one twice."""
    return f"lib{next(_serial)}"
