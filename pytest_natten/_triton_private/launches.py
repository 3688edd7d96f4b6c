"""Kernel launches as data, and the conditions under which they are interpreted."""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_natten._torch_private import wording
from pytest_natten._util.paths import is_users_file

Place = tuple[str, int]  # a file and a line
FILLER = "_pytest_natten_filler"  # an attribute of a meta tensor's storage: the integers that it repeats


class CannotInterpret(RuntimeError):
    """The interpreter gives up on a launch. That says nothing about the kernel."""


class TooCostly(CannotInterpret):
    """The call would take more steps than it is allowed."""

    def __init__(self, message: str = "the input is too large for the Triton interpreter") -> None:
        super().__init__(message)


class KernelError(RuntimeError):
    """Triton would refuse to compile the kernel for these arguments, or an assertion in it fails."""


def _lack_of_gpu(error: BaseException) -> CannotInterpret | None:
    """A wrapper of Triton kernels raised because its tensors are on the CPU."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = next((frame for frame in reversed(frames) if is_users_file(frame.f_code.co_filename)), None)
    if last is None or "triton" not in last.f_globals:
        return None
    # Such as `if device == "cuda": ... elif device == "xpu": ...`, with no branch for the CPU.
    no_branch = isinstance(error, UnboundLocalError) and "cuda" in last.f_code.co_consts
    if not (no_branch or wording.lacks_gpu(error)):
        return None
    return CannotInterpret(
        f"{last.f_code.co_name} needs a real GPU: it raises {type(error).__name__}: {error}"
    )


def interpreter_limit(error: BaseException | None) -> CannotInterpret | None:
    """The interpreter's own error, if it is behind this one."""
    if error is not None and (limit := _lack_of_gpu(error)):
        return limit
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, CannotInterpret):
            return error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None


def filler_of(tensor: Any) -> list[int]:
    """The integers that a meta tensor repeats, from its own first element on."""
    filler: list[int] = getattr(tensor.untyped_storage(), FILLER, [])
    start = tensor.storage_offset() % max(len(filler), 1)
    return filler[start:] + filler[:start]


class Conditions(NamedTuple):
    """What a GPU leaves open, and what to look for."""

    order: str = "together"  # programs run in lockstep, or one by one: "forward" or "reverse"
    undefined: int = 0  # the byte in masked-off lanes of loads that have no `other`
    undefined_at: Place | None = None  # only that load gets the byte
    unwritten: int | None = None  # the byte that fresh memory is known to be filled with
    config: int = 0  # which config an autotuner picks, modulo their number
    every_config: bool = False  # configs that differ only in warps and stages count too
    trials: int = 0  # autotuners first try out up to this many configs, as on the first call with a new key
    only_kernel: str | None = None  # `order`, `config` and `trials` apply to this kernel alone
    races: bool = False  # look for accesses of different programs that conflict
    # On meta tensors: "none" runs no program, and "ends" the first and last programs and loop iterations.
    on_meta: str = "none"
    keep_for_compiling: bool = False  # fill in `Launch.request`
    on_any_device: bool = False  # also interpret launches on an accelerator, on copies

    def for_kernel(self, name: str) -> "Conditions":
        applying = (
            self if self.only_kernel in (None, name) else self._replace(order="together", config=0, trials=0)
        )
        return applying._replace(only_kernel=None)


class Budget:
    """The steps that launches may still take. A step is about one instruction on 4096 lanes."""

    def __init__(self, steps: float = math.inf, on_progress: Callable[[], None] = lambda: None) -> None:
        self.steps, self.on_progress = steps, on_progress


class Access(NamedTuple):
    """One lane of one load, store or atomic."""

    kind: str  # "load", "store" or "atomic"
    place: Place
    program: tuple[int, int, int]
    argument: str
    offset: int  # in elements, from the argument's first
    value: Any = None


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def extent(self) -> int:
        """The elements from the first to the last, gaps included."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return reach + 1 if math.prod(self.shape) else 0


@dataclass
class Observations:
    """What the programs of a launch did. Each dictionary keeps the first access of each source line."""

    dot_flops: int = 0
    discards: bool = False  # some lanes of blocks are masked off or not selected, so some work is for nothing
    strays: dict[Place, Access] = field(default_factory=dict)  # outside the argument, or in its gaps
    undefined: dict[Place, Access] = field(default_factory=dict)  # masked off, with no `other`
    unwritten: dict[Place, Access] = field(default_factory=dict)  # reads of memory that nothing wrote
    stores: dict[tuple[Place, str], Access] = field(default_factory=dict)  # for each argument too
    read: dict[str, None] = field(default_factory=dict)  # the arguments
    wraps: dict[Place, int] = field(default_factory=dict)  # the true results that did not fit 32 bits
    farthest: int = 0  # on meta tensors: the largest offset of an access inside its argument, in elements

    def absorb(self, later: "Observations") -> None:
        self.dot_flops += later.dot_flops
        self.discards |= later.discards
        self.farthest = max(self.farthest, later.farthest)
        for name in ("strays", "undefined", "unwritten", "stores", "read", "wraps"):
            known = getattr(self, name)
            known.update({key: value for key, value in getattr(later, name).items() if key not in known})


class Tuning(NamedTuple):
    config: str
    configs: int  # that differ in more than warps and stages
    all_configs: int
    restored: tuple[str, ...]  # the arguments in reset_to_zero and restore_value

    @property
    def benchmarks(self) -> bool:
        """The autotuner has a choice, so it runs the kernel many times before the real launch."""
        return self.all_configs > 1


@dataclass
class Launch:
    kernel: str
    place: Place
    bare: bool  # no registered op is around it
    interpreted: bool = False
    grid: tuple[int, int, int] = (0, 0, 0)
    layouts: dict[str, Layout] = field(default_factory=dict)
    seen: Observations = field(default_factory=Observations)
    steps: int = 0
    race: tuple[Access, Access] | None = None
    left_unwritten: Access | None = None  # a store, with the offset of an element that none reached
    tuning: Tuning | None = None
    compiled: Any = None  # of a launch on a GPU: Triton's compiled kernel
    request: Any = None  # with `Conditions.keep_for_compiling`: the kernel and its arguments
