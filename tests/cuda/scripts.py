"""Imports the scripts of benchmarks/, which import each other by their bare names."""

import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def import_benchmark(name):
    sys.path.insert(0, str(ROOT / "benchmarks"))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(ROOT / "benchmarks"))
