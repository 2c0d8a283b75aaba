"""Checks the result of a pytest run in a subprocess."""

import re


def assert_suite_passed(process):
    """pytest also exits with status 0 if its tests were skipped. It must be run with `-ra`."""
    output = process.stdout[-8000:] + (process.stderr or "")[:8000]
    assert process.returncode == 0, output
    passed_count = sum(map(int, re.findall(r"(\d+) passed", process.stdout)[-1:]))
    skips = re.findall(r"^SKIPPED \[(\d+)\] (.*)", process.stdout, re.MULTILINE)
    skipped_count = sum(int(count) for count, reason in skips if "pass --slow" not in reason)
    assert passed_count > skipped_count, output
