"""Plans a sample's variations, and gives each check the ones that it can afford and judge."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from pytest_natten._harness.case import Case, output_values
from pytest_natten._harness.errors import Fatal, OpError
from pytest_natten._harness.reference import like_the_op
from pytest_natten._inputs.call import is_inexact
from pytest_natten._inputs.variations import Change, Impossible, Relayout, Resize, Tier, Variation
from pytest_natten._inputs.variations.reach import Reach
from pytest_natten._planning import fuzz, long_sizes
from pytest_natten._planning.paths import python_path
from pytest_natten._planning.plan import Plan, make_plan
from pytest_natten._planning.trials import must_stop, works

Inputs = Callable[[Case], list[Variation]]

_MAX_PATHS = 5


def plan_of(case: Case) -> Plan:
    return case.session.learn(("plan", case.variation.sample), lambda: make_plan(case.root))


def has_fixed_sizes(root: Case) -> bool:
    """The op or its reference took no other size that was tried, and the user has not said so."""
    was_tried = not (root.sample.in_backward or root.sample.declared_sizes)
    return (
        was_tried and any(tensor.dim() for tensor in root.call.tensors.values()) and not plan_of(root).groups
    )


def at_usual_sizes(case: Case) -> Variation:
    """The case's other changes, without those of size."""
    return plan_of(case).base.plus(*case.variation.minus(*case.variation.of(Resize)).changes)


def fuzzed(root: Case, share: int = 1) -> list[Variation]:
    """The sample's part of the random combinations, or 1 / share of that."""
    plan, settings = plan_of(root), root.session.settings
    draws = fuzz.draws(settings.seed, settings.examples)

    def compute() -> list[Variation]:
        found = []
        for draw in draws:
            variation = fuzz.combination(plan, draw)
            if not must_stop(root) and not works(root, variation):
                # Leave out what fails on its own, so that the rest is still tried together.
                unfit = [
                    c for c in variation.changes if not must_stop(root) and not works(root, plan.base.plus(c))
                ]
                variation = variation if must_stop(root) else plan.base.plus(*variation.minus(*unfit).changes)
            found.append(variation)
        return found

    return root.once("fuzzed", compute)[: len(draws) // share]


def few(root: Case, *more: Change, overloads: bool = True) -> list[Variation]:
    """For checks that make many calls per input: odd sizes, each other argument, and these changes."""
    plan = plan_of(root)
    changes = (*plan.arguments, *(plan.overloads if overloads else ()), *more)
    return [plan.odd, *(plan.base.plus(change) for change in changes), *fuzzed(root, 8)]


def core(root: Case) -> list[Variation]:
    """One or two variations of each kind, for the checks that are too costly for the sweep."""
    return root.once("core", lambda: [*plan_of(root).tier(Tier.CORE), *fuzzed(root, 4)])


def sweep(root: Case) -> list[Variation]:
    return root.once("sweep", lambda: [*core(root), *plan_of(root).tier(Tier.SWEEP), *fuzzed(root)])


def with_extremes(root: Case) -> list[Variation]:
    """For checks that compare no values: on these inputs, sound implementations differ."""
    return [*sweep(root), *plan_of(root).tier(Tier.EXTREME)]


def degenerate(root: Case) -> list[Variation]:
    """Rows of zeros, equal arguments, rows that are all padding."""
    return plan_of(root).tier(Tier.DEGENERATE)


def non_finite(root: Case) -> list[Variation]:
    return plan_of(root).tier(Tier.NON_FINITE)


def is_valid_by_reference(case: Case) -> bool:
    """The reference takes the input, and all its results are finite. The op itself is not called."""
    reference = case.session.spec.reference

    def compute() -> bool:
        assert reference
        given = case.call.copy()
        with contextlib.suppress(OpError, Fatal), case.session.step("probe of the reference", case.variation):
            results = output_values(case.session.invoke(lambda: given.apply(like_the_op(case, reference))))
            written = (tensor for label, tensor in given.tensors.items() if label in case.root.eager.written)
            return all(bool(v.isfinite().all()) for v in (*results.values(), *written) if is_inexact(v))
        return False

    return reference is not None and case.once("valid by reference", compute)


def beyond(root: Case) -> list[Variation]:
    """Inputs outside the sample's evident domain, on which the reference gives a result."""

    def is_valid(variation: Variation) -> bool:
        with contextlib.suppress(Impossible):
            return is_valid_by_reference(root.varied(variation))
        return False

    def candidates() -> Iterator[Variation]:
        yield from plan_of(root).tier(Tier.BEYOND)
        for reach in plan_of(root).changes(Reach, [Tier.BEYOND]):
            for variation in (*long_axes(root), *huge_axes(root)):
                longest = max(variation.of(Resize), key=lambda change: change.size)
                if "dtypes" not in variation.kinds and any(
                    p[:2] == reach.target for p in longest.group.places
                ):
                    yield variation.plus(reach)

    if root.session.spec.reference is None:
        return []
    return root.once("beyond", lambda: list(filter(is_valid, candidates())))


def long_axes(root: Case) -> list[Variation]:
    """Each axis in turn at some thousands."""
    key = ("long axes", root.variation.sample)
    return root.session.learn(key, lambda: long_sizes.long_axes(root, plan_of(root)))


def huge_axes(root: Case) -> list[Variation]:
    """Each axis in turn past what 16 bits can count, with the others as short as they may be."""
    key = ("huge axes", root.variation.sample)
    return root.session.learn(key, lambda: long_sizes.huge_axes(root, plan_of(root)))


def huge_axes_for_training(root: Case, trained: Sequence[str]) -> list[Variation]:
    def compute() -> list[Variation]:
        plain = (variation for variation in huge_axes(root) if not variation.pattern)
        return [variation for variation in plain if long_sizes.affords_backward(root, variation, trained)]

    return root.session.learn(("huge axes for training", root.variation.sample), compute)


def with_long_axes(root: Case) -> list[Variation]:
    return [*sweep(root), *long_axes(root)]


def everything(root: Case) -> list[Variation]:
    """Every input that some check may meet."""
    return [
        *with_extremes(root),
        *degenerate(root),
        *beyond(root),
        *non_finite(root),
        *long_axes(root),
        *huge_axes(root),
    ]


def favouring(*kinds: str, layouts: Sequence[str] = ()) -> Inputs:
    """The core, and the whole sweep for these kinds of variation and these layouts."""

    def wanted(change: Change) -> bool:
        return bool(change.kinds & set(kinds)) or (isinstance(change, Relayout) and change.layout in layouts)

    def inputs(root: Case) -> list[Variation]:
        base = set(plan_of(root).base.changes)
        return [*core(root), *(v for v in sweep(root) if any(wanted(c) for c in v.changes if c not in base))]

    return inputs


def new_paths(root: Case) -> list[Variation]:
    """Compiling is costly: only the inputs that take a wrapper down new lines, and a few random ones."""

    def path(case: Case) -> frozenset[object]:
        call = case.call.copy()
        return python_path(case, lambda: call.apply(case.function))

    def compute() -> Iterator[Variation]:
        seen = path(root)
        for variation in sweep(root) if seen else ():
            if (
                not must_stop(root)
                and works(root, variation)
                and (lines := path(root.varied(variation))) - seen
            ):
                seen |= lines
                yield variation

    return [*root.once("new paths", lambda: list(compute())[:_MAX_PATHS]), *fuzzed(root, 32)]


def other_arguments(root: Case) -> list[Variation]:
    """The sample at its working size, alone and with each other value of an option."""
    plan = plan_of(root)
    return [plan.base, *(plan.base.plus(change) for change in plan.arguments)]
