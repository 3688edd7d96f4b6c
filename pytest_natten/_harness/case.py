"""One input of the op, and its plain eager result, which the checks compare other runs with."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from pytest_natten._harness import state, strays
from pytest_natten._harness.errors import Fatal, OpError, Skip
from pytest_natten._harness.session import OpSession
from pytest_natten._inputs import overloads
from pytest_natten._inputs.build import build
from pytest_natten._inputs.call import Call, argument_of, is_inexact, is_plain
from pytest_natten._inputs.domains.indices import may_index_elsewhere
from pytest_natten._inputs.variations import Fill, Impossible, Overload, Relayout, Variation
from pytest_natten._torch_private import ops, trees
from pytest_natten._triton_private.launches import Launch

T = TypeVar("T")
# Results by label: "output[0]", "x after the call", "gradient of x".
Values = dict[str, Any]

AFTER = " after the call"
_KEPT_ELEMENTS = 1 << 19  # larger cases are rebuilt for each check


def output_values(output: Any) -> Values:
    return {} if output is None else dict(trees.leaves(output, "output"))


def frozen(values: Values) -> Values:
    """Copies that a later call cannot overwrite."""
    return {label: v.detach().clone() if isinstance(v, Tensor) else v for label, v in values.items()}


def same_bits(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.itemsize > 1 and torch.equal(first, second):
        return True
    flat = (
        t.detach().resolve_conj().clone(memory_format=torch.contiguous_format).view(-1)
        for t in (first, second)
    )
    return torch.equal(*(t.view(torch.uint8) for t in flat))


class _lazy(Generic[T]):
    """`functools.cached_property` without its lock, which a kernel that hangs would hold for good."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: object = None) -> T:
        value = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return value


class Eager(NamedTuple):
    values: Values
    written: frozenset[str]  # inputs that the schema lets the op write to, or that it did write to
    random: bool  # it drew from a generator
    leaked: dict[str, tuple[Any, Any]]
    seconds: float


class Case:
    def __init__(self, session: OpSession, variation: Variation) -> None:
        self.session, self.variation = session, variation
        self.sample = session.subject.samples[variation.sample]
        self.launches: list[Launch] = []  # of Triton kernels, in the first run
        self._cache: dict[object, Any] = {}

    @staticmethod
    def of(session: OpSession, variation: Variation) -> "Case":
        """The one Case of this variation. Raises Impossible if it describes no call."""
        known: dict[Variation, Case] = session.once("cases", dict)
        if case := known.get(variation):
            return case
        case = Case(session, variation)
        if case.call.elements <= _KEPT_ELEMENTS or not variation.changes:
            known[variation] = case
        return case

    def varied(self, variation: Variation) -> "Case":
        return Case.of(self.session, variation)

    @property
    def root(self) -> "Case":
        """The sample that this is a variation of."""
        return self.varied(Variation(self.variation.sample))

    def with_other_values(self, draw: int = 1) -> "Case | None":
        """A case that the op accepts with the same sizes, layouts and arguments, but other values."""
        try:
            other = self.varied(self.variation.plus(Fill("random", draw)))
            return None if other.refusal else other
        except Impossible:
            return None

    def once(self, key: object, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    @_lazy
    def overload(self) -> ops.OpOverload | None:
        other = self.variation.of(Overload)
        return ops.lookup(other[0].name) if other else self.sample.overload

    @_lazy
    def function(self) -> Callable[..., Any]:
        return self.overload if self.overload and self.variation.of(Overload) else self.sample.function

    @_lazy
    def call(self) -> Call:
        """The input. It is never passed to the op: `call.copy()` is."""
        if not self.variation.changes:
            return self.sample.call
        if other := self.variation.of(Overload):
            out_layouts = [change for change in self.variation.of(Relayout) if change.labels == ("out",)]
            plain = self.varied(self.variation.minus(*other, *out_layouts))
            if plain.refusal:
                raise Impossible
            assert plain.overload and self.overload
            outputs = [v for label, v in plain.eager.values.items() if not label.endswith(AFTER)]
            layout = out_layouts[0].layout if out_layouts else None
            return overloads.adapt(plain.call, plain.overload, self.overload, outputs, layout)
        written = () if self.root.refusal else self.root.eager.written | self.root.overwritten_on_purpose
        call = build(self.sample, self.variation, self.session.settings.seed, written)
        if self.session.subject.spares_device and (
            may_index_elsewhere(self.sample.call, call) or self.sample.may_leave_its_bounds(call)
        ):
            raise Impossible
        return call

    @_lazy
    def declared_written(self) -> frozenset[str]:
        names = {p.name for p in ops.parameters(self.overload) if p.written} if self.overload else set()
        return frozenset(label for label in self.call.tensors if argument_of(label) in names)

    @_lazy
    def overwritten_on_purpose(self) -> frozenset[str]:
        """The tensors that the spec's `mutates` names."""
        names = self.session.spec.mutates
        return frozenset(
            label for label in self.call.tensors if label in names or argument_of(label) in names
        )

    def _invoke(self, call: Call) -> Any:
        return self.session.invoke(lambda: call.apply(self.function))

    @_lazy
    def _first_run(self) -> Eager | OpError:
        session, call = self.session, self.call.copy()
        unused = session.once(
            "unused generators", lambda: session.invoke(lambda: state.next_random_numbers(session.device))
        )
        versions = {label: ops.version_of(tensor) for label, tensor in call.tensors.items()}
        strays.keep_off(session, "eager", self.variation, self.call, self._invoke)
        with session.step("eager", self.variation):
            start = time.thread_time()
            try:
                output = self._invoke(call)
            except OpError as error:
                session.rule_out_unchecked_launch(error.error, lambda: self._invoke(self.call.copy()))
                return error
            finally:
                self.launches = session.launches
            seconds = time.thread_time() - start
            for value in () if self.variation.changes else output_values(output).values():
                if isinstance(value, Tensor):
                    session.watch(value.device)
        if not self.variation.changes:
            session.sample_steps[self.variation.sample] = self.steps
        session.slowest_call = max(session.slowest_call, seconds)
        numbers = state.next_random_numbers(session.device)
        tagged = self.overload is not None and torch.Tag.nondeterministic_seeded in self.overload.tags
        random = any(numbers[key] != value for key, value in unused.items()) or call.has_generator
        written = self.declared_written | {
            label
            for label, tensor in call.tensors.items()
            # A function's write may change no value, as relu_ does on a positive or an empty input.
            if (not self.overload and ops.version_of(tensor) != versions[label])
            or not same_bits(tensor, self.call.tensors[label])
        }
        values = frozen(_with_written(output, call, written))
        if tagged and not random:  # it may have a generator of its own
            again = self.call.copy()
            with session.step("eager", self.variation):
                other = _with_written(self._invoke(again), again, written)
            random = any(is_plain(v) and not same_bits(v, other[k]) for k, v in values.items())
            self._cache["own generator"] = random
        return Eager(values, written, random, session.leaked, seconds)

    @property
    def refusal(self) -> Exception | None:
        """What the op raised on this input, in plain eager mode."""
        return self._first_run.error if isinstance(self._first_run, OpError) else None

    @property
    def eager(self) -> Eager:
        if isinstance(self._first_run, OpError):
            raise self._first_run
        return self._first_run

    @property
    def steps(self) -> int:
        """What the first run cost the Triton interpreter."""
        return sum(launch.steps for launch in self.launches)

    @property
    def repeats(self) -> bool:
        """The same seed gives the same result."""
        return not (self.eager.random and self._cache.get("own generator"))

    def skip_unless_it_repeats(self) -> None:
        if not self.repeats:
            raise Skip("the op draws from a random generator of its own")

    def run(self, call: Call, function: Callable[..., Any] | None = None, where: str = "the op") -> Values:
        """Call the op on exactly these tensors, which it may write to."""
        is_risky = self.session.devices and not function and self.sample.may_leave_its_bounds(call)
        is_guess = is_risky and not self.sample.may_leave_its_bounds(self.call)
        if is_guess and self.session.subject.spares_device:
            raise OpError(ValueError("these values could trip a device-side assert"), where)
        with self.guessing_values() if is_guess else contextlib.nullcontext():
            output = self.session.invoke(lambda: call.apply(function or self.function), where)
        return self.values(output, call)

    @contextlib.contextmanager
    def guessing_values(self) -> Iterator[None]:
        """They may lie outside the op's domain. On a device, it can refuse them only by an assert."""
        step = self.session.step("probe of other values", self.variation)
        try:
            with step if self.session.devices else contextlib.nullcontext():
                yield
        except Fatal as fatal:
            if fatal.death.device_error != "assert":
                raise
            raise OpError(RuntimeError(fatal.death.text)) from None

    def values(self, output: Any, call: Call) -> Values:
        return _with_written(output, call, self.eager.written)

    @_lazy
    def floats(self) -> tuple[str, ...]:
        """The inputs that could require grad."""
        return tuple(label for label, tensor in self.call.tensors.items() if is_inexact(tensor))


def _with_written(output: Any, call: Call, written: Iterable[str]) -> Values:
    return {**output_values(output), **{label + AFTER: call.tensors[label] for label in sorted(written)}}
