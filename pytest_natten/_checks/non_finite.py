"""What must hold when an input has NaN, an infinity, or a number past a kernel's stand-in for one."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pytest_natten._checks import scripts as s
from pytest_natten._checks.gradient_values import lost_finite_gradient
from pytest_natten._checks.reference import against_reference
from pytest_natten._checks.registry import Mismatch, check, differing
from pytest_natten._harness.case import Case, Values
from pytest_natten._harness.compare import Comparison, difference_at
from pytest_natten._harness.errors import OpError, Skip
from pytest_natten._harness.reference import reference_values, run_reference
from pytest_natten._inputs.call import Call, in_double, is_plain
from pytest_natten._inputs.domains.indices import is_index
from pytest_natten._inputs.noise import noise
from pytest_natten._inputs.variations import Fill, Impossible, Resize, Variation
from pytest_natten._inputs.variations.fills import GENERIC_PATTERNS
from pytest_natten._inputs.variations.plants import PADDING, Plant, region
from pytest_natten._planning import planner

Masks = dict[str, Tensor]
_STAND_IN = -1e4  # a result below this may mean minus infinity
_ROUND_SIZES = (64, 4096)


def _is_mirrored(case: Case, output: str, label: str, axis: int) -> bool:
    """Reversing the input along the axis turns each value i of the result into size - 1 - i."""
    size, call = case.call.tensors[label].shape[axis], case.call.dense()
    flipped = {
        name: call.tensors[name].flip(
            [at for at, each in enumerate(call.tensors[name].shape) if each == size]
        )
        for name in case.floats
    }
    usual, mirrored = case.eager.values[output], case.run(call.replace(flipped))[output]
    return is_index(usual) and torch.equal(
        (size - 1 - usual).flatten().sort()[0], mirrored.flatten().sort()[0]
    )


def _indexed_axis(root: Case, output: str) -> tuple[str, int] | None:
    plan = planner.plan_of(root)
    axes = [(label, axis) for label in root.floats for axis in range(root.call.tensors[label].dim())]
    # An op that lets unused lanes win is still right on values of one of the signs.
    for pattern in GENERIC_PATTERNS:
        with contextlib.suppress(OpError, Impossible):
            cases = [root.varied(start.plus(Fill(pattern))) for start in (plan.odd, plan.base)]
            for label, axis in axes:
                if all(_is_mirrored(case, output, label, axis) for case in cases):
                    return label, axis
    return None


def _indexed_axes(root: Case) -> dict[str, tuple[str, int]]:
    """The results that are indices into an axis of an input, with that axis."""

    def compute() -> dict[str, tuple[str, int]]:
        outputs = (label for label, value in root.eager.values.items() if is_plain(value) and is_index(value))
        return {output: found for output in outputs if (found := _indexed_axis(root, output))}

    return root.once("indexed axes", compute)


def _depends_on_tiles(case: Case, output: str, place: tuple[str, int]) -> bool:
    """At some round size the result is in range on any values. So the size is not how the op says "none"."""
    plan = planner.plan_of(case)
    group = next((g for g in plan.groups if any(p[:2] == place for p in g.places)), None)
    starts = (case.variation, *(plan.base.plus(Fill(each)) for each in ("negative", "positive", "zeros")))

    def is_in_range(variation: Variation) -> bool:
        with contextlib.suppress(OpError, Impossible):
            other = case.varied(variation)
            return bool(other.eager.values[output].max() < other.call.tensors[place[0]].shape[place[1]])
        return False

    return group is not None and any(
        all(is_in_range(start.plus(Resize(group, size))) for start in starts) for size in _ROUND_SIZES
    )


def _repeats(ids: Tensor) -> bool:
    return ids.dim() > 0 and bool((ids.sort().values.diff() == 0).any())


def _bad_index(case: Case, expected: Values | None, is_finite: bool = False) -> Mismatch | None:
    for output, (label, axis) in _indexed_axes(case.root).items():
        ids, due, size = (
            case.eager.values[output],
            (expected or {}).get(output),
            case.call.tensors[label].shape[axis],
        )
        if not ids.numel():
            continue
        # Without a reference to say otherwise, -1 may be how the op says "none".
        least, most = (
            (-1, size - 1) if due is None else (min(int(due.min()), 0), max(int(due.max()), size - 1))
        )
        result = s.run(s.inputs())[output]
        if ids.min() < least or ids.max() > most:
            is_padding = ids.max() > most and _depends_on_tiles(case, output, (label, axis))
            if is_finite and not is_padding:
                continue
            return Mismatch(
                f"{output} holds an index outside {label}.shape[{axis}], which is {size}",
                {"indices": ids},
                code="index_out_of_range",
                effect="Whatever uses the index reads or writes outside its tensor.",
                cause="An unused lane of the last tile wins the comparison."
                if is_padding
                else 'No element wins a comparison, so the value for "not found" is returned.',
                fix="Fill unused lanes with a value that cannot win, and let the lower index win a tie."
                if is_padding
                else "Start from a valid index, and decide where NaN and -inf rank.",
                script=s.within(
                    s.attribute(s.attribute(result, "max" if ids.max() > most else "min"), "item"),
                    least,
                    most,
                ),
            )
        is_ranking = (
            due is not None
            and ids.dim() > 1
            and not (_repeats(due) or _repeats(case.root.eager.values[output]))
        )
        if is_ranking and _repeats(ids) and _is_top_k(case.root, output):
            return Mismatch(
                f"a row of {output} holds one index twice",
                {"op": ids, "reference": due},
                code="index_repeats",
                effect="One element is picked twice, and another never.",
                cause="A picked element is marked by setting it to -inf, which no longer sets it apart.",
                fix="Keep a mask of the elements that have been picked.",
                script=s.equal(s.repeats_in_rows(result), 0),
            )
    return None


def _is_top_k(root: Case, output: str) -> bool:
    """Rows of the result never repeat an index on ordinary values, as they would by chance in an argmax."""
    others = (root.with_other_values(draw) for draw in range(1, 13))
    return all(other and not _repeats(other.eager.values[output]) for other in others)


def _changed(first: Values, second: Values) -> Masks:
    """Which elements differ. Raises Skip if the results are not alike in form."""
    masks = {}
    for label, value in first.items():
        if is_plain(value):
            if not is_plain(second.get(label)) or second[label].shape != value.shape:
                raise Skip("the size of the result depends on the values")
            masks[label] = (in_double(value) != in_double(second[label])).to(value.device)
    return masks


def _with_finite_plants(clean: Case, plant: Plant) -> Iterator[Call]:
    """Finite values, far above and far below the others, where the plant goes."""
    for sign in (1, -1):
        call = clean.call.dense()
        for label in plant.labels:
            x = call.tensors[label]
            values = (
                noise(x, "plant", label).abs() * sign * (8 * float(x.nan_to_num(0, 0, 0).abs().max()) + 1)
            )
            x.copy_(torch.where(region(x.shape, plant.part).to(x.device), values, x))
        yield call


def _dependent(clean: Case, plant: Plant, usual: Values, compute: Callable[[Call], Values]) -> Masks:
    """The elements of the results that depend on the planted ones."""
    masks = _changed(usual, usual)
    for call in _with_finite_plants(clean, plant):
        with contextlib.suppress(OpError):
            masks = {label: masks[label] | mask for label, mask in _changed(usual, compute(call)).items()}
    return masks


def _planted_slices(case: Case, plant: Plant, result: Tensor) -> Tensor | None:
    """A mask of the result's rows (axis 0) that had a plant, if it shares that axis with the input."""
    x = case.call.tensors[plant.labels[0]]
    if not (x.dim() and result.dim() and len(x) == len(result)):
        return None
    planted = region(x.shape, plant.part).reshape(len(x), -1).any(1).to(result.device)
    return planted.view(-1, *[1] * (result.dim() - 1)).expand(result.shape)


def _only_where(masks: Masks, actual: Values, expected: Values) -> Values:
    """`actual` where the masks are set, and `expected` elsewhere."""
    judged = dict(expected)
    for label, mask in masks.items():
        wide = torch.promote_types(
            *(t.dtype if t.itemsize > 1 else torch.float32 for t in (actual[label], expected[label]))
        )
        device = actual[label].device
        merged = torch.where(mask.to(device), actual[label].to(wide), expected[label].to(device, wide))
        judged[label] = merged.to(actual[label].dtype)
    return judged


_LEAK = {
    "code": "spreads",
    "effect": "One bad token, or stale padding, spoils results that do not depend on it.",
    "cause": "Elements that should not count are multiplied by zero, or share a maximum or a scale with "
    "the others.",
    "fix": "Leave them out with a select (`where`, a masked load), since 0 * NaN and 0 * inf are NaN.",
}


def _other_rows(case: Case, clean: Case, plant: Plant) -> Mismatch | None:
    """Without a reference: rows that finite values in one row do not reach are not reached by these."""
    actual, usual = case.eager.values, clean.eager.values
    others = {}
    for label, changed in _changed(usual, actual).items():
        own = _planted_slices(case, plant, changed)
        if own is not None and (changed & ~own).any():
            others[label] = ~own
    dependent = _dependent(clean, plant, usual, clean.run) if others else {}
    masks = {k: mask for k, mask in others.items() if dependent[k].any() and not (dependent[k] & mask).any()}
    difference = masks and Comparison(clean, usual).first_difference(_only_where(masks, actual, usual))
    if not difference:
        return None
    script = s.same(
        *(s.at(s.run(s.inputs(c.call)), difference.label, difference.worst) for c in (case, clean))
    )
    summary = "a non-finite value in one row changes the results of other rows"
    return differing(summary, difference, "with it", "without it", script=script, **_LEAK)


def _is_meaningful(plant: Plant, expected: Values) -> bool:
    """The reference treats the planted value as a number: it gives no NaN, and no infinity of its own."""
    floats = [
        in_double(value) for value in expected.values() if is_plain(value) and value.is_floating_point()
    ]
    value = float(plant.value)
    if value == -math.inf:
        return not any(bool((x.isnan() | x.isposinf()).any()) for x in floats)
    return not math.isnan(value) and all(bool(x.isfinite().all()) for x in floats)


def _wrong_finite(case: Case, clean: Case, plant: Plant) -> Mismatch | None:
    """Results that the reference gives as finite, except those that rest on how NaN is propagated."""
    actual, expected = case.eager.values, reference_values(case)
    _changed(expected, actual)
    if not Comparison(case, expected, against_truth=True, measured=False).first_difference(actual):
        return None
    usual = reference_values(clean)
    dependent = _dependent(clean, plant, usual, lambda call: run_reference(clean, call))
    dependent = {label: mask | dependent[label] for label, mask in _changed(usual, expected).items()}
    is_meaningful, masks = _is_meaningful(plant, expected), {}
    for label, depends in dependent.items():
        # Within a row, sound kernels spread NaN further than a reference may, as causal attention does.
        own = None if plant.part == PADDING else _planted_slices(case, plant, depends)
        masks[label] = ~depends if own is None else ~(depends | own)
        if is_meaningful and (plant.is_far or actual[label].is_floating_point()):
            masks[label] = torch.ones_like(depends)
        elif not actual[label].is_floating_point() and depends.dim():
            masks[label] &= ~depends.any(-1, keepdim=True)  # a row of indices shifts as a whole
    difference, by_reference = against_reference(case, _only_where(masks, actual, expected))
    if not difference or against_reference(clean, clean.eager.values)[0]:
        return None
    script = s.same(
        *(s.at(run, difference.label, difference.worst) for run in (s.run(s.inputs()), by_reference))
    )
    if not (difference.wrong is not None and (difference.wrong & dependent[difference.label].cpu()).any()):
        summary = "a non-finite value changes results that do not depend on it"
        return differing(summary, difference, "op", "reference", script=script, **_LEAK)
    return differing(
        "the result is wrong where the reference gives a finite one",
        difference,
        "op",
        "reference",
        code="finite_stand_in" if plant.is_far else "differs",
        effect="Masked rows and empty segments give NaN, or a wrong value.",
        cause="A finite constant stands in for infinity, as the start of a running maximum or as a mask."
        if plant.is_far
        else "Infinity is subtracted from itself, as in exp(x - max), or multiplied by zero.",
        fix="Use a true infinity, and treat an infinite maximum as 0 before subtracting it.",
        script=script,
    )


def _overflows_either_way(case: Case, clean: Case, plant: Plant) -> bool:
    """With the other sign the op is wrong too. Then squares overflow; a stand-in has one sign."""
    mirrored = dataclasses.replace(plant, value=repr(-float(plant.value)))
    with contextlib.suppress(Skip, OpError, Impossible):
        other = case.varied(case.variation.plus(mirrored))
        return not _is_meaningful(mirrored, reference_values(other)) or bool(
            _wrong_finite(other, clean, mirrored)
        )
    return True


def _means_absent(case: Case, plant: Plant, output: str) -> bool:
    """One element of -inf leaves this result of the reference finite, as in a maximum or a log-sum-exp."""
    with contextlib.suppress(Skip, Impossible, OpError):
        single = dataclasses.replace(plant, labels=plant.labels[:1], part="in one element")
        return bool(reference_values(case.varied(case.variation.plus(single)))[output].isfinite().all())
    return False


def _lost_infinity(case: Case, plant: Plant) -> Mismatch | None:
    for label, due in reference_values(case).items():
        got = case.eager.values.get(label)
        if not (is_plain(due) and due.is_floating_point() and due.itemsize > 1 and is_plain(got)):
            continue
        assert got is not None
        wrong = due.isneginf() & got.isfinite() & (got > _STAND_IN)
        if (due.isneginf() & got.isnan()).any() and _means_absent(case, plant, label):
            wrong |= due.isneginf() & got.isnan()
        if wrong.any():
            difference = difference_at(label, got, due, wrong)
            runs = (s.run(s.inputs()), s.run(s.inputs(), reference=case.session.spec.reference))
            return differing(
                "where all inputs are -inf, the reference gives -inf and the op does not",
                difference,
                "op",
                "reference",
                code="loses_infinity",
                effect="A fully masked row, or an impossible event, turns into NaN or an ordinary number.",
                cause='-inf is subtracted from itself, or is taken to mean "empty".',
                fix="Treat an infinite maximum as 0 before subtracting it, and tell empty groups by "
                "their count.",
                script=s.same(*(s.at(run, label, difference.worst) for run in runs)),
            )
    return None


def _judges_finite_inputs(root: Case) -> bool:
    """Without a reference, no other check would see an index out of range on a degenerate input."""
    return root.session.spec.reference is None and not root.eager.random and bool(_indexed_axes(root))


def _inputs(root: Case) -> list[Variation]:
    return [*(planner.degenerate(root) if _judges_finite_inputs(root) else ()), *planner.non_finite(root)]


@check("kernel.non_finite", inputs=_inputs, compares=True, occasional=True)
def non_finite(case: Case) -> Mismatch | None:
    """NaN and infinity spoil no index and no other row, and what the reference gives as finite is right."""
    plant = next((each for each in case.variation.of(Plant) if each.ground == "non_finite"), None)
    if plant is None and case.variation.changes and _judges_finite_inputs(case.root):
        return _bad_index(case, None, is_finite=True)
    if case.eager.random:
        raise Skip("the op is random")
    if plant is None:
        raise Skip("the op takes no non-finite input")
    clean = case.varied(case.variation.minus(plant))
    if clean.refusal:
        raise Skip("the op refuses this input")
    if case.session.spec.reference is None:
        return _bad_index(case, None) or _other_rows(case, clean, plant)
    expected = reference_values(case)
    if mismatch := _bad_index(case, expected):
        return mismatch
    with contextlib.suppress(Skip):  # as when all of the reference's results are NaN
        mismatch = _wrong_finite(case, clean, plant)
    if mismatch:
        return None if plant.is_far and _overflows_either_way(case, clean, plant) else mismatch
    if float(plant.value) == -math.inf and _is_meaningful(plant, expected):
        _changed(expected, case.eager.values)
        return _lost_infinity(case, plant) or lost_finite_gradient(case)
    return None
