"""Compiles csrc/cuda for the host, over the emulator, once per state of the sources."""

import hashlib
import os
import subprocess
from pathlib import Path

from filelock import FileLock

from .scripts import ROOT

EMULATOR = Path(__file__).resolve().parent / "emulator"
BUILDS = ROOT / "build" / "cuda-emulator"
COMPILER = "g++"  # the fibers use its __builtin_longjmp

_COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wall", "-Wextra"]
_SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def _compile(sources, flags, kind):
    """The objects of `sources`. A header changes all of them."""
    headers = sorted(
        [*(ROOT / "csrc" / "cuda").rglob("*.h"), *(ROOT / "csrc").glob("*.h"), *EMULATOR.glob("*.h")]
    )
    for source in sources:
        read = [path for path in headers if source.suffix == ".cu" or path.parent == EMULATOR]
        digest = hashlib.sha256(
            repr(flags).encode() + b"".join(path.read_bytes() for path in (source, *read))
        )
        command = [COMPILER, *_COMMON, *flags, "-c", "-x", "c++", source]
        yield _made(f"{kind}-{source.stem}", digest, ".o", command)


def _made(name, digest, suffix, command):
    target = BUILDS / f"{name}-{digest.hexdigest()[:16]}{suffix}"
    with FileLock(BUILDS / f"{name}.lock"):
        if not target.exists():
            for stale in BUILDS.glob(f"{name}-*{suffix}"):
                stale.unlink()
            partial = target.with_suffix(".partial")
            subprocess.run([*command, "-o", partial], check=True)
            os.replace(partial, target)
    return target


def build(sanitized=False):
    """The path of the library. The machine itself is never instrumented: it switches stacks."""
    BUILDS.mkdir(parents=True, exist_ok=True)
    kind, flags = ("sanitized", ["-O0", *_SANITIZE]) if sanitized else ("plain", ["-O1"])
    kernels = sorted([*(ROOT / "csrc" / "cuda").rglob("*.cu"), *EMULATOR.glob("*.cu")])
    objects = [
        *_compile(sorted(EMULATOR.glob("*.cpp")), ["-O2"], "machine"),
        *_compile(kernels, [*flags, "-include", str(EMULATOR / "hardware.h")], kind),
    ]
    digest = hashlib.sha256(repr(objects).encode())
    return _made(f"lib{kind}", digest, ".so", [COMPILER, "-shared", *flags, *objects, "-ldl"])
