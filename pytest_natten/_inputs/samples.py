"""Turns what the user gave into samples: named calls with their signature."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pytest_natten._inputs import names
from pytest_natten._inputs.call import Call, is_inexact
from pytest_natten._inputs.declarations import Declarations
from pytest_natten._inputs.domains import Domain, domains_of
from pytest_natten._inputs.domains.indices import is_index
from pytest_natten._inputs.functions import as_function
from pytest_natten._inputs.modules import padding_rows
from pytest_natten._inputs.noise import generator_for
from pytest_natten._inputs.shapes import parse_shapes
from pytest_natten._inputs.signature import bind, parameters_of
from pytest_natten._model.spec import OpSpec, Sample
from pytest_natten._torch_private import ops

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_SAMPLE_BYTES = 1 << 30
MAX_SAMPLES = 1000


class BoundSample:
    """One call that is known, or claimed, to work. Variations start from it."""

    def __init__(
        self,
        function: Callable[..., Any],
        sample: Sample,
        shapes: str | None = None,
        place: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        """`place` gives a module's parameters and buffers the device and dtype under test."""
        self.padding_rows = padding_rows(function)
        function, state = as_function(function)
        sample = Sample(*sample.args, **sample.kwargs, **{name: place(t) for name, t in state.items()})
        self.function = function
        self.keeps_form = frozenset(state)  # tensors whose sizes and strides the op may rely on
        self.overload = _overload(function, sample)
        self.parameters = parameters_of(self.overload or function)
        given = bind(self.parameters, sample.args, sample.kwargs)
        if (size := sum(tensor.nbytes for tensor in given.tensors.values())) > MAX_SAMPLE_BYTES:
            raise ValueError(f"the sample holds {size >> 20} MiB; the limit is {MAX_SAMPLE_BYTES >> 20} MiB")
        if any(tensor.is_meta for tensor in given.all_tensors.values()):
            raise ValueError("the sample holds a meta tensor; the checks need real values")
        self.requires_grad = tuple(label for label, tensor in given.tensors.items() if tensor.requires_grad)
        with torch.inference_mode(False):
            self.call = given.copy()
        self.call.roomy = any(parameter.written for parameter in self.parameters)
        passed = Call({k: v for k, v in self.call.arguments.items() if k not in state}, self.call.positional)
        self.declared_sizes = None if shapes is None else parse_shapes(shapes, passed, self.parameters)
        self.may_be_refused = False  # made in a dtype that nobody promised
        self.family = 0  # samples that differ only in dtype share it, and one of them is varied
        self.pinned: frozenset[str] = frozenset()  # tensors whose dtype the user chose
        self.in_backward = False  # recorded during a backward, so only autograd makes this call
        self._declarations: Declarations | None = None

    def declare(self, spec: OpSpec) -> None:
        """Take on the spec's `domains` and `assume`. Raises ValueError if they do not fit the sample."""
        self._declarations = Declarations(spec, self.parameters, self.call)
        vars(self).pop("domains", None)

    @property
    def declared(self) -> Mapping[str, Domain]:
        return self._declarations.domains if self._declarations else {}

    def admits(self, call: Call) -> bool:
        """Whether a varied call keeps to what is declared."""
        forms = ((call.tensors.get(label), self.call.tensors.get(label)) for label in self.keeps_form)
        if any(
            b is not None and (a is None or (a.shape, a.stride()) != (b.shape, b.stride())) for a, b in forms
        ):
            return False
        return self._declarations is None or self._declarations.admits(call)

    @cached_property
    def domains(self) -> dict[str, Domain]:
        """Of each tensor: declared, or guessed."""
        return domains_of(self.call, self.declared)

    def may_leave_its_bounds(self, call: Call) -> bool:
        """Floats that are not free, such as probabilities, lie outside the sample's own range."""
        for label, domain in self.domains.items():
            own, given = self.call.tensors[label], call.tensors.get(label)
            if given is None or not (given.is_floating_point() and given.itemsize > 1 and own.numel()):
                continue
            if not domain.elementwise:
                is_inside = domain.contains(given.detach(), call.arguments)
            elif domain.contains(torch.tensor([-1e3, 1e3]), call.arguments):
                continue
            else:
                low, high = own.to(given).aminmax()
                is_inside = bool(((low <= given) & (given <= high)).all())
            if not is_inside:
                return True
        return False

    @cached_property
    def gradients(self) -> list[str]:
        """Of a call in a backward: the incoming gradients, which are all that the forward has not settled."""
        labels = list(self.call.tensors)
        return [label for label in labels if label in names.GRADIENT] or labels[:1]

    @cached_property
    def has_indices(self) -> bool:
        return any(map(is_index, self.call.tensors.values()))

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """The floating dtype that the sample is 'in'."""
        floats = (t for label, t in self.call.tensors.items() if is_inexact(t) and label not in self.pinned)
        return next((tensor.dtype for tensor in floats), None)

    @cached_property
    def device(self) -> torch.device:
        devices = [tensor.device for tensor in self.call.all_tensors.values()]
        devices += [leaf for leaf in self.call.leaves.values() if isinstance(leaf, torch.device)]
        return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def _overload(function: Callable[..., Any], sample: Sample) -> ops.OpOverload | None:
    operator = ops.as_operator(function)
    if not isinstance(operator, ops.OpOverloadPacket):
        return operator
    try:
        return ops.resolve(operator, sample.args, sample.kwargs)
    except RuntimeError:  # calling it raises the same error, which eager.runs then reports
        return None


def as_sample(arguments: Any) -> Sample:
    if isinstance(arguments, Sample):
        return arguments
    if isinstance(arguments, Tensor):
        return Sample(arguments)
    if isinstance(arguments, list | tuple):
        return Sample(*arguments)
    raise TypeError(f"a sample must be a tuple of arguments or a Sample, not {type(arguments).__name__}")


class _Make:
    """The `make` that a spec's `samples` receives."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int) -> None:
        self.device, self.dtype = device, dtype
        self.pinned: list[Tensor] = []
        self._generator = generator_for("make", seed)

    def __call__(
        self,
        *shape: Any,
        dtype: torch.dtype | None = None,
        low: float | None = None,
        high: float | None = None,
        requires_grad: bool = False,
    ) -> Tensor:
        size = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        kind = dtype or self.dtype
        if low is not None and high is not None and low >= high:
            raise ValueError(f"make() needs low < high, but got low={low} and high={high}")
        if not (kind.is_floating_point or kind.is_complex):
            low = low or 0
            top = int(high) if high is not None else 2 if kind == torch.bool else int(low) + 10
            values = torch.randint(int(low), top, size, generator=self._generator)
        elif low is None and high is None:
            wide = torch.complex64 if kind.is_complex else torch.float32
            values = torch.randn(size, generator=self._generator, dtype=wide)
        else:
            low = (high or 0) - 4 if low is None else low
            values = torch.empty(size).uniform_(
                low, low + 4 if high is None else high, generator=self._generator
            )
        tensor = values.to(self.device, kind).requires_grad_(requires_grad)
        if dtype is not None:
            self.pinned.append(tensor)
        return tensor

    def placed(self, tensor: Tensor) -> Tensor:
        dtype = self.dtype if tensor.is_floating_point() else None
        return tensor.detach().to(self.device, dtype).requires_grad_(tensor.requires_grad)


def declared_samples(spec: OpSpec, device: torch.device, seed: int) -> list[BoundSample]:
    """The spec's samples in each dtype under test."""
    samples = []
    for dtype in spec.dtypes or FLOAT_DTYPES:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtypes must hold torch dtypes, not {dtype!r}")
        make = _Make(device, dtype, seed)
        try:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                made = spec.samples(make)
                if made is None or isinstance(made, Tensor | Sample):
                    raise TypeError("samples must return a list of argument tuples, such as [(make(4, 6),)]")
                given = [arguments for arguments, _ in zip(made, range(MAX_SAMPLES + 1), strict=False)]
        except Exception:
            if spec.dtypes or dtype == FLOAT_DTYPES[0]:
                raise
            continue  # the user's own preparation does not work in this dtype
        if not 0 < len(given) <= MAX_SAMPLES:
            raise ValueError(f"samples must return from 1 to {MAX_SAMPLES} samples")
        if any(isinstance(arguments, Tensor) for arguments in given):
            raise TypeError("samples must return a list of argument tuples: write [(x,)] or [(x, y)]")
        for family, arguments in enumerate(map(as_sample, given)):
            sample = BoundSample(spec.op, arguments, spec.shapes, make.placed)
            tensors = bind(sample.parameters, arguments.args, arguments.kwargs).tensors
            sample.pinned = frozenset(k for k, t in tensors.items() if any(t is p for p in make.pinned))
            sample.family, sample.may_be_refused = family, spec.dtypes is None
            samples.append(sample)
    return samples
