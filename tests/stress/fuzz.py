"""Runs random cases against float64 on sanitized CPU kernels: python -m tests.stress.fuzz"""

import argparse
import collections
import contextlib
import gc
import json
import os
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import torch

from . import sanitized
from .allocation_failure import fail_each_allocation
from .random_cases import Case

_MAX_FAILURES = 10  # For each process.


def run_cases(seed, start, stop, module, fail_allocations):
    """In a child process: prints a line for each case, with its kernels or null if it failed."""
    if module:
        sanitized.load_module(module)
    torch.set_num_threads(1)
    gc.freeze()
    for number in range(start, stop):
        case, names = Case.from_number(seed, number), None
        if stop - start == 1:
            print(case, file=sys.stderr)
        try:
            with (
                fail_each_allocation()
                if fail_allocations
                else contextlib.nullcontext([]) as failures
            ):
                names = case.run() + [f"{case.problem.op_name} failed allocations"] * len(failures)
        except Exception:
            print(f"Case {number}, {case}\n{traceback.format_exc(limit=-1)}", file=sys.stderr)
        print(json.dumps(names), flush=True)


def _supervise_child(arguments, start, stop, module):
    """Yields each case's number and line. A sanitizer's report ends the child, not the run."""
    environment = sanitized.make_environment() if module else os.environ
    failures = 0
    while start < stop and failures < _MAX_FAILURES:
        task = arguments.seed, start, stop, module, arguments.fail_allocations
        with subprocess.Popen(
            [sys.executable, "-c", f"from {__spec__.name} import run_cases; run_cases{task}"],
            cwd=sanitized.ROOT,
            env=environment | {"OMP_WAIT_POLICY": "passive"},
            stdout=subprocess.PIPE,
        ) as child:
            for names in map(json.loads, child.stdout):
                yield start, names
                start, failures = start + 1, failures + (names is None)
                if failures == _MAX_FAILURES:
                    child.kill()
                    return
        if child.returncode:
            yield min(start, stop - 1), None
            start, failures = start + 1, failures + 1


def _run_job(arguments, job, module):
    start, stop = (arguments.start + arguments.cases * i // arguments.jobs for i in (job, job + 1))
    counts = collections.Counter()
    for number, names in _supervise_child(arguments, start, stop, module):
        counts.update(["failed"] if names is None else ["passed", *names])
        if names is None:
            replay = f"--seed {arguments.seed} --start {number} --cases 1"
            replay += (
                " --plain" * arguments.plain + " --fail-allocations" * arguments.fail_allocations
            )
            print(f"FAILED. Replay: python -m {__spec__.name} {replay}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start", type=int, default=0, help="the first case's number")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--plain", action="store_true", help="use the ordinary build")
    mode.add_argument(
        "--fail-allocations", "--starved", action="store_true", help="fail each allocation in turn"
    )
    arguments = parser.parse_args()
    module = None if arguments.plain else str(sanitized.build_module())
    with ThreadPoolExecutor(arguments.jobs) as pool:
        job_counts = pool.map(lambda job: _run_job(arguments, job, module), range(arguments.jobs))
        counts = sum(job_counts, collections.Counter())
    passed, failed = counts.pop("passed", 0), counts.pop("failed", 0)
    for name, count in sorted(counts.items()):
        print(f"{count:8,}  {name}")
    print(f"{passed:,} of {arguments.cases:,} cases passed, {failed:,} failed")
    return int(failed > 0 or passed < arguments.cases)


if __name__ == "__main__":
    sys.exit(main())
