"""The one comparer. Tolerances come from the dtype, and from how much rounding can move the result.

A difference within a few roundings passes at once. A larger one is held against the op's measured
sensitivity: how far the expected result moves when the inputs move by a rounding error. That excuses
ties, kinks, thresholds and ill-conditioned inputs, and nothing else.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_natten._harness.backward import GRADIENT, backward_of, run_both_ways
from pytest_natten._harness.case import Case, Values
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._harness.tf32 import may_use_tf32
from pytest_natten._inputs.call import Call, is_inexact, is_plain
from pytest_natten._inputs.noise import noise
from pytest_natten._inputs.variations import Fill, Impossible

RELATIVE_TOLERANCE = {torch.float64: 1e-9, torch.float32: 3e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_TF32_TOLERANCE = 2e-3
_SENSITIVITY_MARGIN = 4
_DRAWS = 6
_PIECE = 1 << 20
_TRIALS = 2 + 2 * _DRAWS
_LONGEST_CREDITED = 8192  # a longer sum is expected to be blocked, or pairwise


class Difference(NamedTuple):
    label: str
    detail: str  # such as "3 of 24 elements differ ..."
    actual: Any
    expected: Any
    allowed: float = 0.0  # an absolute tolerance that a correct result meets
    wrong: Tensor | None = None  # which elements
    worst: tuple[int, ...] = ()  # the index of one of them


def difference_at(
    label: str, actual: Tensor, expected: Tensor, wrong: Tensor, allowed: Tensor | float = 0.0
) -> Difference:
    """Describes the elements that `wrong` marks. `allowed` is the tolerance, of all or of each."""
    got, due, wrong = _wide(actual), _wide(expected), wrong.cpu()
    flat = int(torch.where(wrong, (got - due).abs().nan_to_num(torch.inf, torch.inf), -1).argmax())
    worst = tuple(int(i) for i in torch.unravel_index(torch.tensor(flat), due.shape)) if due.dim() else ()
    bound = float(allowed[worst]) if isinstance(allowed, Tensor) else allowed
    detail = (
        f"{int(wrong.sum())} of {wrong.numel()} elements differ; the worst, at {list(worst)}, is "
        f"{got[worst].item():.7g} against {due[worst].item():.7g} (tolerance {bound:.2g})"
    )
    return Difference(label, detail, actual, expected, bound, wrong, worst)


def _numbers(value: Any) -> Tensor | None:
    """As a strided tensor that arithmetic works on."""
    if isinstance(value, bool | int | float | complex):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if not isinstance(value, Tensor) and getattr(getattr(value, "dtype", None), "kind", "?") in "biufc":
        return torch.tensor(value.copy())  # NumPy's
    if not isinstance(value, Tensor) or value.is_meta:
        return None
    value = value.detach()
    if value.is_nested:
        return torch.cat([part.flatten() for part in value.unbind()])
    return value.dequantize() if value.is_quantized else value.to_dense()


def _wide(tensor: Tensor) -> Tensor:
    return tensor.cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def _typical(tensor: Tensor) -> float:
    sizes = _wide(tensor.flatten()[: 1 << 16]).abs()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    # The lower quartile: unmoved by outliers, and by huge masking values.
    return float(sizes.kthvalue(len(sizes) // 4 + 1).values) * 2 if len(sizes) else 0.0


def typical_in_sample(case: Case, label: str) -> float:
    """The usual magnitude of this result. An entry far below it is the remainder of a cancellation."""

    def compute() -> float:
        try:
            values = backward_of(case.root) if label.startswith(GRADIENT) else case.root.eager.values
        except (Skip, OpError):
            return 0.0
        tensor = _numbers(values.get(label))
        return 0.0 if tensor is None else _typical(tensor)

    return case.root.once(("typical", label), compute)


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    floats = [dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def precision_of(case: Case) -> torch.dtype:
    """The least precise dtype that the op may compute in on this input."""

    def compute() -> torch.dtype:
        # Many kernels compute in float32 whatever they are given; only a float64 sample promises more.
        promised = torch.float32 if case.sample.may_be_refused or not case.floats else torch.float64
        inputs = (*case.call.all_tensors.values(), *case.sample.call.all_tensors.values())
        given = [value for value in case.call.arguments.values() if isinstance(value, torch.dtype)]
        given = [dtype for dtype in given if dtype.itemsize > 1]  # float8 is for storage
        return coarsest([promised, *given, *(tensor.dtype for tensor in inputs if is_inexact(tensor))])

    return case.once("precision", compute)


def longest_axis(case: Case) -> int:
    lengths = (size for tensor in case.call.tensors.values() for size in tensor.shape)
    return case.once("longest axis", lambda: min(max(lengths, default=0), _LONGEST_CREDITED))


def relative_tolerance(case: Case, dtype: torch.dtype) -> float:
    longest = longest_axis(case)
    # Adding terms one by one in float32 is sound, and loses this much.
    summation = (
        longest * torch.finfo(torch.promote_types(dtype, torch.float32)).eps / 4 if dtype.itemsize > 1 else 0
    )
    return RELATIVE_TOLERANCE.get(dtype, torch.finfo(dtype).eps) + summation


def nudged(case: Case, call: Call, size: float, trial: int, zeros_as: float | None = None) -> Call:
    """A copy with the floats moved by `size`, relatively: all up, all down, then each its own way.

    The last trials reverse the random ones, so that every tie is broken both ways.
    """
    sign, trial = (-1, trial - _DRAWS) if trial >= 2 + _DRAWS else (1, trial)
    moved = {}
    for label, tensor in call.tensors.items():
        domain = case.sample.domains.get(label)
        if not is_inexact(tensor) or (domain and not domain.continuous):
            continue
        direction = (1, -1)[trial] if trial < 2 else sign * noise(tensor, "nudge", label, trial)
        # Zeros have to move too, or ties between them would stay.
        magnitude = torch.where(
            tensor == 0, (zeros_as or size) if trial >= 2 else 0, tensor.abs()
        ).nan_to_num(0, 0, 0)
        step = (magnitude * direction * size).to(tensor.dtype)
        moved[label] = tensor + (domain.tangent(step, tensor) if domain else step)
    return call.copy().replace(moved)


class Comparison:
    """Compares results on one input.

    `recompute(call)` gives the expected values for a call near `around`; by default it is the op itself.
    `precision` widens the tolerance to another dtype's. With `against_truth`, the expected values come
    from another implementation: where they are not finite they say nothing, and the spec's tolerance holds.
    `slack` multiplies the dtype's tolerance, and `measured=False` leaves the sensitivity out.
    `reruns` are further runs that gave `expected`: their spread is the op's own noise, and is allowed.
    """

    def __init__(
        self,
        case: Case,
        expected: Values,
        *,
        recompute: Callable[[Call], Values] | None = None,
        around: Call | None = None,
        precision: torch.dtype = torch.float64,
        against_truth: bool = False,
        measured: bool = True,
        slack: float = 1,
        reruns: Sequence[Values] = (),
    ) -> None:
        self._case, self._expected, self._around, self._against_truth = case, expected, around, against_truth
        self._recompute = recompute or self._run_op
        self._precision = (
            precision_of(case) if precision == torch.float64 else coarsest([precision_of(case), precision])
        )
        self._slack, self._reruns = slack, reruns
        self._trials: dict[tuple[torch.dtype, bool], list[Values]] = {}
        self._trial_count = _TRIALS if measured else 0

    def _run_op(self, call: Call) -> Values:
        labels = [label.removeprefix(GRADIENT) for label in self._expected if label.startswith(GRADIENT)]
        return run_both_ways(self._case, call, labels)

    def _nearby(self, dtype: torch.dtype, for_indices: bool = False) -> Iterator[Values]:
        """For indices, zeros move as far as ones do, or a softmax would round their ties back together."""
        trials = self._trials.setdefault((dtype, for_indices), [])
        for trial in range(self._trial_count):
            if trial == len(trials):
                # Random moves average out along a long axis, while the rounding of its sum adds up.
                roundings = max(16, 2 * longest_axis(self._case)) if trial >= 2 else 16
                size = torch.finfo(dtype).eps * (1 if dtype.itemsize <= 2 else roundings)
                try:
                    start = self._around or self._case.call.dense()
                    call = nudged(self._case, start, size, trial, 1.0 if for_indices else None)
                    with self._case.guessing_values():
                        trials.append(self._recompute(call))
                except (OpError, Skip):
                    trials.append({})
            yield trials[trial]

    def first_difference(self, actual: Values, also_rounded: Values | None = None) -> Difference | None:
        """`also_rounded` is another sound result: an error of its size is allowed.

        Raises Skip if there is nothing to compare, which is not the same as finding no difference.
        """
        for label, expected in self._expected.items():
            if label not in actual:
                return Difference(label, "it is missing", None, expected)
            values = label, actual[label], expected, (also_rounded or {}).get(label)
            difference = self._compare(*values)
            if difference and self._precision == torch.float32 and may_use_tf32(self._case):
                difference = self._compare(*values, least=_TF32_TOLERANCE)
            if difference:
                return difference
        if (self._expected or self._against_truth) and not any(
            map(self._says_something, self._expected.values())
        ):
            raise Skip("the result holds no tensor, number or text that could be compared")
        return None

    def _says_something(self, expected: Any) -> bool:
        if (numbers := _numbers(expected)) is None:
            return isinstance(expected, str | bytes)
        return not self._against_truth or not all(
            bool(_wide(piece).isnan().all()) for piece in numbers.flatten().split(_PIECE)
        )

    def _compare(
        self, label: str, actual_value: Any, expected_value: Any, rounded: Any, least: float = 0
    ) -> Difference | None:
        def differ(detail: str) -> Difference:
            return Difference(label, detail, actual_value, expected_value)

        if isinstance(expected_value, str | bytes):
            return (
                None
                if type(actual_value) is type(expected_value) and actual_value == expected_value
                else differ("the texts differ")
            )
        actual, expected = _numbers(actual_value), _numbers(expected_value)
        if actual is None or expected is None:
            return (
                differ("only one is a tensor or number") if (actual is None) != (expected is None) else None
            )
        if actual.shape != expected.shape:
            nearby = (_numbers(trial.get(label)) for trial in self._nearby(self._precision))
            if any(other is not None and other.shape != expected.shape for other in nearby):
                return None  # a size that depends on data, at a threshold
            return differ(f"the shapes are {list(actual.shape)} and {list(expected.shape)}")
        if (
            actual.dtype == expected.dtype
            and actual.itemsize > 1
            and torch.equal(actual, expected.to(actual.device))
        ):
            return None
        exact = not (actual.is_floating_point() or actual.is_complex())
        dtype = self._precision if exact else coarsest([self._precision, actual.dtype])
        relative = 0.0 if exact else self._slack * max(relative_tolerance(self._case, dtype), least)
        floor = 0.0 if exact or self._case.variation.is_long else typical_in_sample(self._case, label)
        declared = self._declared_tolerance(dtype) if self._against_truth and not exact else None

        def tolerance(due: Tensor) -> Tensor:
            return declared[0] * due.abs() + declared[1] if declared else (due.abs() + floor) * relative

        if not exact and actual.numel() > _PIECE:  # whole, in float64, these would take many times the memory
            pieces = zip(
                *(map(_wide, each.flatten().split(_PIECE)) for each in (actual, expected)), strict=True
            )
            if all(bool(((got - due).abs() <= tolerance(due)).all()) for got, due in pieces):
                return None
        got, due = _wide(actual), _wide(expected)
        error, allowed = (got - due).abs(), tolerance(due)
        if (
            exact and actual.dtype == expected.dtype == torch.int64
        ):  # beyond 2**53, float64 hides a difference
            error = torch.maximum(error, (actual.cpu() != expected.cpu()).double())
        if bool((error <= allowed.nan_to_num(0, 0)).all()):
            return None

        settled = (got == due) | (got.isnan() & due.isnan())
        if self._against_truth and not exact:
            # Near overflow, sound ways to compute a result overflow at different points.
            extreme = ~(due.abs() < torch.finfo(dtype).max / 64)
            settled |= extreme | (~got.isfinite() & (extreme & due.isfinite()).any())
        if exact:
            settled &= error == 0
            if self._against_truth and actual.dtype in (torch.int32, torch.int64):
                settled |= self._ties(due) & (got >= 0) & (got < longest_axis(self._case)) & (due >= 0)
        allowed = allowed.nan_to_num(0, 0)
        if not (declared and declared[2]):
            allowed = torch.maximum(allowed, (due.abs().nan_to_num(0, 0) + _typical(due)) * relative)
            allowed += 0 if exact else torch.finfo(dtype).tiny * torch.finfo(dtype).eps * 4
            if (other := _numbers(rounded)) is not None and other.shape == due.shape:
                allowed = self._widened(allowed, settled, _wide(other), due, 1 if exact else 2)
            unwidened = allowed
            # float8 is rounded from a wider result, and one element's step is too large to excuse others.
            is_byte = dtype.itemsize == 1
            nudge = coarsest([precision_of(self._case), torch.float32]) if is_byte else dtype
            trials = self._nearby(nudge, actual.dtype in (torch.int32, torch.int64))
            for trial in itertools.chain(self._reruns, trials):
                if bool((settled | (error <= allowed)).all()):
                    break
                if (other := _numbers(trial.get(label))) is not None and other.shape == due.shape:
                    margin = 1 if exact else _SENSITIVITY_MARGIN
                    allowed = torch.maximum(
                        allowed, self._widened(unwidened, settled, _wide(other), due, margin, exact, is_byte)
                    )
            is_lost_in_rounding = not (exact or is_byte) and bool((due.abs() <= allowed).all())
            if is_lost_in_rounding and not bool((settled | (error <= allowed)).all()):
                allowed = allowed + self._remainder(label, expected, dtype)
        wrong = ~(settled | (error <= allowed))
        if not bool(wrong.any()):
            return None
        return difference_at(label, got, due, wrong, allowed)._replace(
            actual=actual_value, expected=expected_value
        )

    def _remainder(self, label: str, expected: Tensor, dtype: torch.dtype) -> float:
        """What `dtype` leaves of terms that cancel exactly, as in the gradient of a bias before a softmax.

        A more precise `expected` is then all rounding error too, and tells how large the terms are.
        """
        inputs = (self._around or self._case.call).tensors.values()
        own = coarsest(tensor.dtype for tensor in (expected, *inputs))
        coarser_by, due = torch.finfo(dtype).eps / torch.finfo(own).eps, _wide(expected)
        others = (_numbers(trial.get(label)) for trial in self._nearby(own)) if coarser_by > 1 else ()
        moves = (_wide(other) - due for other in others if other is not None and other.shape == due.shape)
        rounding = max((float(move.abs().nan_to_num(0, 0).max()) for move in moves), default=0.0)
        return _SENSITIVITY_MARGIN * rounding * coarser_by

    def _ties(self, indices: Tensor) -> Tensor:
        """Where the sorted values that come with these indices tie. No nudge parts an underflow."""
        tied = torch.zeros_like(indices, dtype=torch.bool)
        for values in self._expected.values() if indices.dim() else ():
            if not (is_plain(values) and values.is_floating_point() and values.shape == indices.shape):
                continue
            ranked = values.cpu().double()
            steps = ranked.diff()
            # Otherwise neighbours are separate results, as in pooling, and not one ranking.
            if (steps <= 0).all() or (steps >= 0).all():
                tied |= ranked == 0
                tied[..., 1:] |= steps == 0
                tied[..., :-1] |= steps == 0
        return tied

    @staticmethod
    def _widened(
        allowed: Tensor,
        settled: Tensor,
        other: Tensor,
        due: Tensor,
        margin: float,
        discrete: bool = False,
        each_alone: bool = False,
    ) -> Tensor:
        """`allowed`, plus what `other` shows to be open to rounding. Settles what it makes non-finite."""
        settled |= other.isfinite() != due.isfinite()
        moved = (other - due).abs().nan_to_num(0, 0)
        largest = float(moved.max())
        if discrete and float((due - due.mean()).abs().max()) <= 2 * largest:
            # An index or a flag can jump across its whole range, which must not excuse its neighbours,
            # unless so much moves that these are ties.
            return allowed + torch.where(
                (moved > 0) | (moved.count_nonzero() * 4 >= moved.numel()), torch.inf, 0
            )
        return allowed + margin * (moved if each_alone else largest)

    def _declared_tolerance(self, dtype: torch.dtype) -> tuple[float, float, bool] | None:
        """The spec's rtol and atol, and whether they are meant for this very dtype."""
        spec = self._case.session.spec
        rtol, atol = (
            given.get(dtype) if isinstance(given, Mapping) else given for given in (spec.rtol, spec.atol)
        )
        if rtol is None and atol is None:
            return None
        by_dtype = isinstance(spec.rtol, Mapping) or isinstance(spec.atol, Mapping)
        first = self._case.session.subject.samples[0].dtype or dtype
        default = RELATIVE_TOLERANCE.get(dtype, 0.0)
        binding = by_dtype or torch.finfo(dtype).eps <= torch.finfo(first).eps
        return default if rtol is None else rtol, default if atol is None else atol, binding


def systematic(case: Case, find: Callable[[Case], Difference | None]) -> Difference | None:
    """What `find` finds, if it affects many elements, or the same ones with other values.

    A sound formula cancels badly at a few values in a narrow dtype. A fault belongs to positions.
    """
    first = find(case)
    if first is None or first.wrong is None:
        return first
    with contextlib.suppress(Impossible, OpError, Skip):
        second = find(case.varied(case.variation.plus(Fill(case.variation.pattern or "random", 1))))
        if second is None or second.wrong is None or second.wrong.shape != first.wrong.shape:
            return None
        widespread = min(first.wrong.double().mean(), second.wrong.double().mean()) >= 0.25
        return first if widespread or 2 * (first.wrong & second.wrong).sum() >= first.wrong.sum() else None
    return first


def first_difference(case: Case, actual: Values, expected: Values) -> Difference | None:
    """Between two runs of the op itself on the same values."""
    return Comparison(case, expected).first_difference(actual) if case.repeats else None
