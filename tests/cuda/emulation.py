"""The emulated GPU as tests see it: its settings, its record of launches, and torch's view of it."""

import contextlib
import ctypes
import subprocess
from types import SimpleNamespace

import torch

from natten._backends import native

from .scripts import import_benchmark

short_name = import_benchmark("gpu_resources").short_name


class Settings(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_int64)
            for name in [
                "order",
                "detect_races",
                "shared_limit",
                "devices",
                "has_kernel_image",
                "swap_mma_operands",
            ]
        ),
        ("removed_site", ctypes.c_char * 128),
    )


class LaunchRecord(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in [
            "kernel_offset",
            "device",
            "stream",
            "blocks",
            "shared_bytes",
            "mma",
            "global_stores",
            "bank_conflicts",
        ]
    )


class EmulatedGpu:
    def __init__(self, path):
        self.path = path
        self.library = native.open_library(path)
        self.library.emulator_settings.restype = ctypes.POINTER(Settings)
        self.library.emulator_launches.restype = ctypes.POINTER(LaunchRecord)
        self.library.emulator_make_mistake.restype = ctypes.c_char_p
        self.settings = self.library.emulator_settings().contents
        symbols = subprocess.run(
            ["nm", "-C", "--defined-only", path], capture_output=True, text=True, check=True
        )
        named = ((line.split()[0], short_name(line.split(" ", 2)[2])) for line in symbols.stdout.splitlines())
        self.kernels = {int(offset, 16): name for offset, name in named if name}

    @property
    def launches(self):
        records = self.library.emulator_launches()[: self.library.emulator_launch_count()]
        return [
            SimpleNamespace(
                kernel=self.kernels.get(record.kernel_offset),
                **{name: getattr(record, name) for name, _ in LaunchRecord._fields_},
            )
            for record in records
        ]

    def make_mistake(self, mistake, memory):
        """Runs a kernel of faulty_kernels.cu, and returns the emulator's complaint."""
        reason = self.library.emulator_make_mistake(mistake.encode(), ctypes.c_void_p(memory.data_ptr()))
        return reason and reason.decode()

    def reset(self):
        self.library.emulator_reset()

    def pose_as_cuda(self, monkeypatch):
        """Makes `natten._backends.cuda` load the emulator for devices such as `cpu:1`.

        Returns torch's side of the pretence, for a test to change and inspect.
        """
        state = SimpleNamespace(device=0, stream=1, capturing=False, capability=(8, 6), sync_debug_mode=0)

        @contextlib.contextmanager
        def device(index):
            previous, state.device = state.device, state.device if index is None else index
            try:
                yield
            finally:
                state.device = previous

        stand_ins = {
            "device": device,
            "current_device": lambda: state.device,
            "current_stream": lambda index: SimpleNamespace(cuda_stream=100 * index + state.stream),
            "get_device_capability": lambda index: state.capability,
            "is_current_stream_capturing": lambda: state.capturing,
            "get_sync_debug_mode": lambda: state.sync_debug_mode,
            "set_sync_debug_mode": lambda mode: setattr(state, "sync_debug_mode", mode),
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        find_library = native.find_library
        monkeypatch.setattr(
            native, "find_library", lambda name: self.path if name == "natten_cuda" else find_library(name)
        )
        return state
