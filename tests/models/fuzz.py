"""Checks many random models: `python -m tests.models.fuzz --cases 2000 --seed 3`."""

import argparse
import collections
import sys
import traceback

from tests.models.comparison import FRONTENDS, check_case, draw_valid_case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1000, help="models for each frontend")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0, help="index of the first model")
    parser.add_argument("--frontend", choices=FRONTENDS, help="default: both")
    options = parser.parse_args()
    failure_count, kernel_counts = 0, collections.Counter()
    for index in range(options.start, options.start + options.cases):
        case = draw_valid_case(options.seed, index)
        for frontend in [options.frontend] if options.frontend else FRONTENDS:
            try:
                kernel_counts.update(set.union(*check_case(case, frontend)))
            except Exception as error:
                failure_count += 1
                traceback.print_exception(error, limit=-3)
                selection = f"--seed {options.seed} --start {index} --frontend {frontend}"
                print(f"python -m tests.models.fuzz {selection} --cases 1", file=sys.stderr)
    print(f"{failure_count} failures. Models that ran each kernel: {dict(kernel_counts)}")
    return int(failure_count > 0 or not kernel_counts)


if __name__ == "__main__":
    sys.exit(main())
