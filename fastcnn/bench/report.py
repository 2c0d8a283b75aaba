"""Turns measurements into ratios, a table and JSON."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

from .cases import Case
from .implementations import FASTCNN
from .jobs import Record, Settings

PROFILE_ROW_COUNT = 12
WORST_ROW_COUNT = 15
LEGEND = """\
A case is forward plus backward, or a whole training step; with infer, it is forward alone.
If onnxruntime or openvino is a peer, fastcnn runs such a case through fastcnn.freeze.
Times are medians of interleaved rounds.
best, eager: how many times faster fastcnn is than the fastest stock peer, and than stock eager.
peak: the fraction of the roofline. FMA counts dense direct convolutions and matrix products;
  copy counts each input, parameter, output and gradient once, and nothing saved between passes.
MiB: the peak held from torch's allocator during a call, for fastcnn/the fastest peer."""


def compare_to_baselines(record: Record, mode: str, machine: Record) -> Record | None:
    """Returns fastcnn's speed ratios in one mode, or None if it was not timed."""
    baseline_seconds = dict(record["seconds"][mode])
    fastcnn_seconds = baseline_seconds.pop(FASTCNN, None)
    if fastcnn_seconds is None:
        return None
    fastest = min(baseline_seconds, key=baseline_seconds.__getitem__, default=None)
    roofline_seconds = {
        "FMA": record["flops"] / machine["flops_per_second"],
        "copy": record["bytes"] / machine["bytes_per_second"],
    }
    bound = max(roofline_seconds, key=roofline_seconds.__getitem__)
    return {
        "fastest_peer": fastest,
        "to_fastest": baseline_seconds[fastest] / fastcnn_seconds if fastest else None,
        "to_eager": baseline_seconds["eager"] / fastcnn_seconds
        if "eager" in baseline_seconds
        else None,
        "bound": bound,
        "share_of_peak": roofline_seconds[bound] / fastcnn_seconds,
    }


def compute_geometric_means(records: list[Record]) -> list[Record]:
    groups = defaultdict(list)
    for record in records:
        for mode, comparison in record["standing"].items():
            groups[record["suite"], mode].append(comparison)
    means = []
    for (suite, mode), comparisons in groups.items():
        mean: Record = {"suite": suite, "mode": mode, "cases": len(comparisons)}
        for key in ("to_fastest", "to_eager"):
            ratios = [comparison[key] for comparison in comparisons if comparison[key]]
            mean[key] = statistics.geometric_mean(ratios) if ratios else None
            mean[f"worst_{key}"] = min(ratios, default=None)
        means.append(mean)
    return means


def _format_duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _format_ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else "-"


def _print_line(line: str) -> None:
    print(line, flush=True)


class Report:
    """Prints and saves each result immediately, so that an interrupted run keeps its results."""

    def __init__(self, machine: Record, settings: Settings, path: Path | None) -> None:
        self.machine, self.settings, self.path = machine, settings, path
        self.records: dict[str, Record] = {}
        cpu = f"{machine['cpu']} ({machine['isa'] or 'no kernels'}, {machine['threads']} threads)"
        _print_line(
            f"{machine['gpu'] or cpu}, {settings.dtype}, torch {machine['versions']['torch']}"
        )
        _print_line(
            f"Measured peaks: {machine['flops_per_second'] / 1e9:,.0f} GFLOP/s (torch's best "
            f"matmul or conv), {machine['bytes_per_second'] / 1e9:,.0f} GB/s (read plus written)"
        )
        _print_line(LEGEND)
        self._print_row("mode", "fastcnn", "best", "peer", "eager", "peak", "MiB", "case")

    @property
    def failed(self) -> bool:
        return any(record["errors"] for record in self.records.values())

    @staticmethod
    def _print_row(*cells: str) -> None:
        _print_line("{:5} {:>9} {:>7} {:13} {:>7} {:>9} {:>13}  {}".format(*cells))

    def add_result(self, case: Case, job_result: Record) -> None:
        record: Record = {"suite": case.suite, "name": case.name, "standing": {}} | job_result
        self.records[case.name] = record
        for mode, times in record.get("seconds", {}).items():
            comparison = compare_to_baselines(record, mode, self.machine)
            if comparison is None:
                continue
            record["standing"][mode] = comparison
            baseline = comparison["fastest_peer"]
            memory = (record["peak_memory"][name] / 2**20 for name in (FASTCNN, baseline) if name)
            self._print_row(
                mode,
                _format_duration(times[FASTCNN]),
                _format_ratio(comparison["to_fastest"]),
                baseline or "-",
                _format_ratio(comparison["to_eager"]),
                f"{comparison['share_of_peak']:.0%} {comparison['bound']:4}",
                "/".join(f"{size:.1f}" for size in memory),
                case.name,
            )
        self._print_errors_and_save(case, job_result)

    def add_profile(self, case: Case, job_result: Record) -> None:
        rows = self.records[case.name]["profile"] = job_result.get("profile", [])
        self.records[case.name]["errors"] |= job_result.get("errors", {})
        _print_line(
            f"\n{case.name}: {_format_duration(sum(row['seconds'] for row in rows))} in all"
        )
        for row in rows[:PROFILE_ROW_COUNT]:
            _print_line(
                f"{_format_duration(row['seconds']):>10} {row['count']:3g}x {row['name'][:90]}"
            )
        self._print_errors_and_save(case, job_result)

    def print_means(self) -> None:
        _print_line("\nGeometric means (worst case)")
        for mean in compute_geometric_means(list(self.records.values())):
            fastest, eager = (
                f"{_format_ratio(mean[key])} ({_format_ratio(mean[f'worst_{key}'])})"
                for key in ("to_fastest", "to_eager")
            )
            _print_line(f"{mean['suite']:11} {mean['mode']:5} best {fastest:16} eager {eager}")

    def print_worst(self) -> None:
        ratios = sorted(
            (comparison["to_fastest"], mode, name)
            for name, record in self.records.items()
            for mode, comparison in record["standing"].items()
            if comparison["to_fastest"]
        )
        if not ratios:
            return
        mean = statistics.geometric_mean(ratio for ratio, _, _ in ratios)
        _print_line(
            f"\nGeometric mean of all {len(ratios)} ratios: {_format_ratio(mean)}. The worst:"
        )
        for ratio, mode, name in ratios[:WORST_ROW_COUNT]:
            _print_line(f"{_format_ratio(ratio):>7} {mode:5} --case {name}")

    def _print_errors_and_save(self, case: Case, job_result: Record) -> None:
        for error_key, error in job_result.get("errors", {}).items():
            _print_line(f"FAILED {case.name} ({error_key}): {error}")
        if self.path is None:
            return
        records = list(self.records.values())
        document = {
            "machine": self.machine,
            "settings": vars(self.settings),
            "legend": LEGEND,
            "geometric_means": compute_geometric_means(records),
            "cases": records,
        }
        temporary_path = self.path.with_name(self.path.name + ".part")
        temporary_path.write_text(json.dumps(document, indent=1, default=str) + "\n")
        temporary_path.replace(self.path)
