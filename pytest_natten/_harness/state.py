"""The global settings and random generators that an op must leave as it found them."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from pytest_natten._torch_private.flags import flags_unfrozen
from pytest_natten._torch_private.threads import set_thread_count

with contextlib.suppress(ImportError):
    import numpy.random  # noqa: F401  # NumPy loads it on first use, which may be inside a kernel

_CPU = torch.device("cpu")
MATMUL_USES_TF32 = "(torch.backends.cuda.matmul.fp32_precision == 'tf32')"


class Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    default: Any = False  # None if it depends on the machine


def _attribute(owner: object, name: str, default: object) -> Setting:
    return Setting(partial(getattr, owner, name), partial(setattr, owner, name), default)


def _flushes_denormals() -> bool:
    return sys.float_info.min / 4 == 0


def _default_device() -> torch.device:
    # A default device is a torch function mode. Asking whether there is one is much quicker.
    return torch.get_default_device() if torch.overrides.has_torch_function((0,)) else _CPU


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


def _set_warn_only(warn_only: bool) -> None:
    torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled(), warn_only=warn_only)


def _set_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.fp32_precision = "tf32" if allowed else "none"


def _sdpa_flag(name: str) -> tuple[str, Setting]:
    read, write = (
        getattr(torch.backends.cuda, each) for each in (f"{name}_sdp_enabled", f"enable_{name}_sdp")
    )
    return f"torch.backends.cuda.{name}_sdp_enabled()", Setting(read, write, True)


# Keyed by the expression that reads the setting.
SETTINGS = {
    "torch.get_default_dtype()": Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    "torch.get_num_threads()": Setting(torch.get_num_threads, set_thread_count, None),
    "torch.is_grad_enabled()": Setting(torch.is_grad_enabled, torch.set_grad_enabled, True),
    "torch.is_autocast_enabled('cpu')": Setting(
        partial(torch.is_autocast_enabled, "cpu"), partial(torch.set_autocast_enabled, "cpu")
    ),
    "torch.are_deterministic_algorithms_enabled()": Setting(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    ),
    "torch.is_deterministic_algorithms_warn_only_enabled()": Setting(
        torch.is_deterministic_algorithms_warn_only_enabled, _set_warn_only
    ),
    "torch.is_anomaly_enabled()": Setting(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "torch.get_float32_matmul_precision()": Setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
    ),
    "torch.get_default_device()": Setting(_default_device, _set_default_device, _CPU),
    "torch.backends.mkldnn.enabled": _attribute(torch.backends.mkldnn, "enabled", True),
    **{
        f"torch.backends.cudnn.{name}": _attribute(
            torch.backends.cudnn, name, name in ("enabled", "allow_tf32")
        )
        for name in ("benchmark", "enabled", "deterministic", "allow_tf32")
    },
    MATMUL_USES_TF32: Setting(lambda: torch.backends.cuda.matmul.fp32_precision == "tf32", _set_tf32),
    **dict(map(_sdpa_flag, ("flash", "mem_efficient", "math", "cudnn"))),
    "(sys.float_info.min / 4 == 0)": Setting(_flushes_denormals, torch.set_flush_denormal),
}
# Reading these starts the accelerator. Setting a stream also makes its device the current one.
_ON_ACCELERATOR = {
    "torch.accelerator.current_device_index()": Setting(
        torch.accelerator.current_device_index, torch.accelerator.set_device_index, None
    ),
    "torch.accelerator.current_stream()": Setting(
        torch.accelerator.current_stream, torch.accelerator.set_stream, None
    ),
}
CONVOLUTION_PRECISION = "torch.backends.cudnn.conv.fp32_precision"
# Every call reads the settings twice, so a CPU op is spared these.
GPU_PRECISIONS = {
    CONVOLUTION_PRECISION: _attribute(torch.backends.cudnn.conv, "fp32_precision", "tf32"),  # type: ignore[attr-defined]
    **{
        f"torch.backends.cuda.matmul.{name}": _attribute(torch.backends.cuda.matmul, name, True)
        for name in ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")
    },
}
ALL_SETTINGS = {**SETTINGS, **GPU_PRECISIONS, **_ON_ACCELERATOR}
DEFAULTS = {name: each.default for name, each in ALL_SETTINGS.items() if each.default is not None}


def read(names: Iterable[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        try:
            found[name] = ALL_SETTINGS[name].read()
        except RuntimeError:  # the older TF32 switches, once the newer ones have been set
            continue
    return found


def snapshot(device: torch.device = _CPU) -> dict[str, Any]:
    return read(SETTINGS if device.type == "cpu" else ALL_SETTINGS)


def write(name: str, value: Any) -> None:
    with flags_unfrozen():
        ALL_SETTINGS[name].write(value)


def restore(wanted: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Put settings back. Returns the wanted and the found value of those that differed."""
    found = read(wanted)
    if found == wanted:
        return {}
    for name, value in wanted.items():
        if read([name]).get(name, value) != value:  # read again, since one write may change the next setting
            write(name, value)
    return {name: (value, found[name]) for name, value in wanted.items() if found.get(name, value) != value}


def seed_everything(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)


def next_random_numbers(device: torch.device) -> dict[str, float]:
    """One draw from each global generator, keyed by the expression that draws it."""
    numbers = {
        "torch.rand(()).item()": torch.rand((), dtype=torch.float64).item(),
        "random.random()": random.random(),
    }
    if device.type != "cpu":
        numbers[f"torch.rand((), device={str(device)!r}).item()"] = torch.rand((), device=device).item()
    if numpy_random := sys.modules.get("numpy.random"):
        numbers["numpy.random.random()"] = numpy_random.random()
    return numbers


@contextlib.contextmanager
def generators_preserved(device: torch.device) -> Iterator[None]:
    numpy_random = sys.modules.get("numpy.random")
    python_state, numpy_state = random.getstate(), numpy_random and numpy_random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        random.setstate(python_state)
        if numpy_random:
            numpy_random.set_state(numpy_state)
