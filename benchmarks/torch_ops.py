"""Run torch's own ops through `check_op` and report every alarm. The exit status is 1 if there is one."""

import argparse
import re
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fixtures.zoo.aten import TORCH_OPS
from fixtures.zoo.judges import check_op_alarms, in_child, warm_up


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="select by name")
    parser.add_argument("-v", action="store_true", help="print the failure messages")
    parser.add_argument("--skip", action="append", default=[], metavar="CHECK", help="leave a check out")
    options = parser.parse_args()
    entries = [entry for name, entry in TORCH_OPS.items() if re.search(options.k, name)]
    if not entries:
        parser.error(f"no op matches {options.k!r}")

    warm_up(skip=options.skip)
    accused = []
    for entry in entries:
        started = time.perf_counter()
        alarms = in_child(partial(check_op_alarms, entry, skip=options.skip))
        print(
            f"{entry.name:32} {time.perf_counter() - started:5.1f}s  {', '.join(alarms) or 'ok'}", flush=True
        )
        if alarms:
            accused.append(entry.name)
            if options.v:
                print(*alarms.values(), sep="\n", flush=True)
    print(f"{len(entries) - len(accused)} of {len(entries)} ops raised no alarm", *accused, sep="\n  ")
    return 1 if accused else 0


if __name__ == "__main__":
    sys.exit(main())
