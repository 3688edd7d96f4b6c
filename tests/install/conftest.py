import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
GENERATED = shutil.ignore_patterns(
    ".git", ".venv", ".natten", ".*_cache", "__pycache__", "build", "dist", "*.so"
)


class Machine:
    """An environment with our packages except natten, and a folder outside the checkout."""

    def __init__(self, root):
        self.home = root / "home"
        self.home.mkdir()
        venv.create(root / "venv", symlinks=True)
        self.executable = root / "venv" / "bin" / "python"
        (self.packages,) = (root / "venv").glob("lib/python*/site-packages")
        for package in Path(sysconfig.get_path("purelib")).iterdir():
            if "natten" not in package.name:
                (self.packages / package.name).symlink_to(package)
        inherited = ("PYTHONPATH", "PYTEST_", "NATTEN_", "GITHUB_")
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(inherited)
        }
        self.environment["NATTEN_CUDA"] = "0"

    def python(self, *arguments):
        command = [self.executable, *arguments]
        done = subprocess.run(
            command,
            cwd=self.home,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def install(self, requirement):
        self.python("-m", "pip", "install", "--no-index", "--no-build-isolation", requirement)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, with nothing built."""
    return Path(shutil.copytree(CHECKOUT, tmp_path / "source", ignore=GENERATED))
