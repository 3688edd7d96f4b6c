"""Finite differences that know when they cannot be trusted."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from pytest_natten._harness.case import Case
from pytest_natten._inputs.call import Call, in_double
from pytest_natten._inputs.domains.ranges import span_of
from pytest_natten._inputs.noise import noise

# Relative steps, smallest first. The large ones see through a kernel that rounds to float32 inside.
_STEPS = {8: (1e-6, 1e-5, 1e-4, 1e-3, 1e-2), 4: (1e-3, 3e-3, 1e-2, 3e-2), 2: (3e-2, 6e-2, 0.12)}
_AGREEMENT = {8: 1e-3, 4: 1e-2, 2: 0.1}
_QUICK_AGREEMENT = 1e-4


class SlopeVerdict(NamedTuple):
    kind: str  # "agrees", "differs", "flat", "stepped" (flat at small steps), or "unclear" (a kink, or noise)
    numeric: float = math.nan
    analytic: float = math.nan
    step: float = 0.0
    tolerance: float = 0.0


def inner_product(first: Tensor, second: Tensor) -> Tensor:
    """Terms of the real inner product, under which autograd's complex gradients are ordinary ones."""
    first = in_double(first)
    return (first.conj() * second.to(first.device)).real


class Slope:
    """The weighted sum of the outputs, as one input moves along a random direction."""

    def __init__(self, case: Case, call: Call, label: str, weights: dict[str, Tensor], draw: int = 0) -> None:
        self._case, self._call, self._label, self._weights = case, call, label, weights
        self._x = call.tensors[label]
        domain = case.sample.domains.get(label)
        sample = case.sample.call.tensors.get(label)
        scale = 1.0
        direction = noise(self._x, "direction", label, draw)
        if domain and domain.continuous and sample is not None:
            scale = case.root.once(("scale", label), lambda: min(max(map(abs, span_of(sample))) / 2, 1e3))
            direction = domain.tangent(direction, self._x)
        is_table = direction.dim() == 2 and label == next(iter(case.floats), None)
        padding = case.sample.padding_rows.get(label, call.arguments.get("padding_idx") if is_table else None)
        if type(padding) is int and -len(direction) <= padding < len(direction):
            direction[padding] = 0  # an embedding gives that row no gradient, on purpose
        self.direction = direction * scale
        self._itemsize = min(tensor.dtype.to_real().itemsize for tensor in (self._x, *weights.values()))

    def keep_ties(self) -> None:
        """Move all elements alike."""
        self.direction = torch.full_like(self.direction, float(self.direction.abs().mean()))

    def _outputs(self, step: float) -> dict[str, Tensor]:
        moved = self._call.replace({self._label: torch.add(self._x, self.direction, alpha=step)})
        with self._case.guessing_values():
            values = self._case.run(
                moved.copy() if self._case.eager.written or moved.has_generator else moved
            )
        return {label: values[label].clone() for label in self._weights}

    def _rise(self, upper: dict[str, Tensor], lower: dict[str, Tensor]) -> float:
        total = 0.0
        for label, weight in self._weights.items():
            if upper[label].shape != weight.shape or lower[label].shape != weight.shape:
                return math.nan
            terms = inner_product(weight, in_double(upper[label]) - in_double(lower[label]))
            total += float(terms.masked_fill_((weight == 0).to(terms.device), 0).sum())
        return total

    def judge(self, gradient: Tensor, typical: float) -> SlopeVerdict:
        terms = inner_product(gradient, self.direction)
        analytic = float(terms.sum())
        norm = float(terms.nan_to_num(0, 0, 0).norm()) + typical * float(self.direction.norm()) / 10
        steps = _STEPS[self._itemsize]
        ends = {steps[0]: (self._outputs(steps[0]), self._outputs(-steps[0]))}
        quick = self._rise(*ends[steps[0]]) / (2 * steps[0])
        if abs(quick - analytic) <= _QUICK_AGREEMENT * norm:
            return SlopeVerdict("agrees")
        ends.update((step, (self._outputs(step), self._outputs(-step))) for step in steps[1:])
        centre = self._outputs(0)
        slopes = {step: self._rise(*pair) / (2 * step) for step, pair in ends.items()}
        tolerance = _AGREEMENT[self._itemsize] * norm
        if any(abs(slope - analytic) <= tolerance for slope in slopes.values()):
            return SlopeVerdict("agrees")
        finite = all(bool(tensor.isfinite().all()) for tensor in (self._x, *centre.values()))
        still = [slopes[step] == 0 == self._rise(ends[step][0], centre) for step in steps]
        if finite and math.isfinite(analytic) and still[0] and still[1]:
            return SlopeVerdict("flat" if all(still) else "stepped", 0.0, analytic, steps[0], tolerance)

        def doubt(step: float, larger: float) -> float:
            """What the estimate may be off by: its drift with the step, a kink within it, and rounding."""
            upper, lower = ends[step]
            kink = abs(self._rise(upper, centre) - self._rise(centre, lower)) / step
            rounding = sum(
                float(in_double(centre[label].abs().nan_to_num(0, 0)).norm())
                * torch.finfo(centre[label].dtype).eps
                for label in self._weights
            )
            total = abs(slopes[step] - slopes[larger]) + kink + rounding / step / 4
            return total if math.isfinite(total) else math.inf

        uncertainty, step = min((doubt(*pair), pair[0]) for pair in itertools.pairwise(steps))
        slope = slopes[step]
        tolerance += (10 if self._itemsize == 8 else 2) * uncertainty
        if not math.isfinite(analytic):
            smooth = finite and uncertainty <= 1e-3 * (abs(slope) + norm)
            return SlopeVerdict("differs" if smooth else "unclear", slope, analytic, step, tolerance)
        # Every step must take the same side. A branch that the kernel rounds coarsely is invisible to small
        # steps, and a pole to large ones.
        dissent = any(abs(other - analytic) < abs(other - slope) for other in slopes.values())
        if abs(slope - analytic) > tolerance and not dissent:
            return SlopeVerdict("differs", slope, analytic, step, tolerance)
        return SlopeVerdict("unclear")

    def elementwise(self, step: float) -> Tensor:
        """The whole numerical gradient, for showing. It takes two calls per element."""
        whole, gradient = self.direction, torch.zeros(self._x.shape, dtype=torch.float64)
        for index in range(self._x.numel()):
            self.direction = torch.zeros_like(whole, memory_format=torch.contiguous_format)
            self.direction.view(-1)[index] = 1
            gradient.view(-1)[index] = self._rise(self._outputs(step), self._outputs(-step)) / (2 * step)
        self.direction = whole
        return gradient
