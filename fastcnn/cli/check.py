"""Report which backends are available, and validate each against torch."""

from argparse import ArgumentParser, Namespace

import torch

from .. import backends
from ..backends import cpu
from ..bench import machine
from ..check import CheckResult, check_target, list_targets


def configure_parser(parser: ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if an active backend fails or disagrees with torch."


def run_command(arguments: Namespace) -> int:
    versions = machine.get_versions()
    print(", ".join(f"{name} {version}" for name, version in versions.items() if version))
    failed = False
    for backend in backends.BACKEND_NAMES:
        if backend == "torch":
            print("torch: active; it is the fallback for the other backends")
        elif reason := backends.load_backend(backend).get_unavailable_reason():
            print(f"{backend}: not active: {reason}")
        else:
            print(
                f"{backend}: active{_format_cpu_details() if backend == 'cpu' else ''}", flush=True
            )
            for target in list_targets(backend):
                result = check_target(target)
                print(f"  {target}: {_format_result(result)}", flush=True)
                failed |= bool(result.failures)
    return int(failed)


def _format_cpu_details() -> str:
    return f", with {cpu.get_isa()} on {torch.get_num_threads()} threads"


def _format_result(result: CheckResult) -> str:
    summary = f"agrees with torch on {len(result.errors)} cases"
    if result.errors:
        summary += f" (largest error against float64: {max(result.errors):.0e})"
    lines = [summary]
    lines += [f"FAILED {name}: {reason}" for name, reason in result.failures.items()]
    return "\n    ".join(lines)
