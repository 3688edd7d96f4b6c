"""The builds of the kernels under test.

By default those are the installed ones that this CPU runs. NATTEN_CPU_RUNNER names a command instead:
`foreign/runner.cpp` linked to a build for sanitizers, emulated instructions or another processor.
"""

import os
import shlex
import struct
import subprocess

import pytest
import torch

from natten._backends import cpu
from natten._backends.native import NativeBackend

RUNNER = os.environ.get("NATTEN_CPU_RUNNER")


class RunnerBackend:
    """Sends each call, with the memory of its tensors, to a runner process."""

    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.description = f"cpu ({self.process.stdout.readline().decode().strip()})"

    def __getattr__(self, kernel):
        def call(*arguments):
            storages = [value.untyped_storage() for value in arguments if isinstance(value, torch.Tensor)]
            self.storages = {storage.data_ptr(): storage for storage in storages}
            getattr(NativeBackend, kernel)(self, *arguments)

        return call

    def launch(self, name, like, arguments):
        params = struct.pack("QqQ", 0, torch.get_num_threads(), 0) + arguments
        self.process.stdin.write(struct.pack("16sq", name.encode(), len(self.storages)) + params)
        memories = [torch.empty(0, dtype=torch.uint8).set_(each).numpy() for each in self.storages.values()]
        for address, memory in zip(self.storages, memories, strict=True):
            self.process.stdin.write(struct.pack("QQ", address, memory.size) + memory.tobytes())
        self.process.stdin.flush()
        for memory in memories:
            assert self.process.stdout.readinto(memory) == memory.size, "the runner died: see its stderr"

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0


@pytest.fixture(scope="session", params=["runner"] if RUNNER else cpu.usable_instruction_sets())
def backend(request):
    if RUNNER:
        runner = RunnerBackend(shlex.split(RUNNER))
        yield runner
        runner.close()
    else:
        yield cpu.load(request.param)


@pytest.fixture(autouse=True)
def _one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
