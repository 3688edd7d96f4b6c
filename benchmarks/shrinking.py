"""The plugin's shrinker against hypothesis's, on the first failure of each faulty op in the zoo.

Both start from the same failing input, may drop its changes and lower its sizes, and pay one attempt for
each distinct input. Crashes are left out: hypothesis's shrinker would die with the process.
"""

import json
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import hypothesis
from hypothesis.internal.conjecture.engine import ConjectureRunner  # nothing public shrinks a given input
from hypothesis.internal.escalation import InterestingOrigin

from fixtures.zoo import FAULTS
from fixtures.zoo.judges import check_op_alarms, in_child, warm_up
from pytest_natten._inputs.variations import Resize, Variation
from pytest_natten._planning import planner
from pytest_natten._runner import check_run, shrinking

CHECKS = ["schema", "fake", "kernel.layout", "reference", "grad.values"]


def by_hypothesis(failure, attempt):
    start = failure.case.variation
    resized = {change.group: change.size for change in start.of(Resize)}
    groups = [group for group in planner.plan_of(failure.case).groups if resized.get(group, group.size)]
    sizes = [resized.get(group, group.size) for group in groups]
    others = [change for change in start.changes if not isinstance(change, Resize) or not change.size]
    known = {}

    def test(data):
        kept = [change for change in others if data.draw_boolean()]
        drawn = [data.draw_integer(1, size) for size in sizes]
        resizes = [Resize(g, size) for g, size in zip(groups, drawn, strict=True) if size != g.size]
        variation = Variation(start.sample).plus(*resizes, *kept)
        if variation not in known:
            known[variation] = failure if set(variation.changes) == set(start.changes) else attempt(variation)
        if (found := known[variation]) and found.fault == failure.fault:
            smallest.append(found)
            data.mark_interesting(InterestingOrigin(AssertionError, None, None, (), ()))

    smallest, failure.case.session.shrinking = [failure], True  # so that both meet the same checks
    runner = ConjectureRunner(test, settings=hypothesis.settings(database=None, deadline=None))
    runner.cached_test_function([True] * len(others) + sizes)
    runner.shrink_interesting_test_cases()
    failure.case.session.shrinking = False
    return min(smallest, key=elements)


def elements(failure):
    return sum(tensor.numel() for tensor in failure.case.call.tensors.values())


def compare(log, failure, attempt, budget):
    def measured(shrinker):
        attempts = []
        found = shrinker(failure, lambda variation: attempts.append(variation) or attempt(variation))
        return found, [elements(found), len(attempts)]

    found, ours = measured(partial(shrinking.shrink, budget=budget))
    if not failure.death and not log.read_text():
        log.write_text(json.dumps([ours, measured(by_hypothesis)[1]]))
    return found


def main():
    warm_up(skip=["compile", "grad.traceable"])
    rows = []
    for entry in FAULTS.values():
        with tempfile.NamedTemporaryFile() as file:
            log = Path(file.name)
            check_run.shrink = partial(compare, log)
            if entry.kind not in ("hang", "crash"):
                in_child(partial(check_op_alarms, entry, True, checks=CHECKS))
            if text := log.read_text():
                rows.append(json.loads(text))
                print(f"{entry.name:40} elements and attempts: ours, hypothesis {text}", flush=True)
    ours, theirs = (statistics.mean(row[side][1] for row in rows) for side in (0, 1))
    smaller, larger = (sum(row[side][0] < row[1 - side][0] for row in rows) for side in (0, 1))
    print(f"{len(rows)} failures: ours is smaller in {smaller} and larger in {larger}")
    print(f"mean attempts: ours {ours:.1f}, hypothesis {theirs:.1f}")


if __name__ == "__main__":
    main()
