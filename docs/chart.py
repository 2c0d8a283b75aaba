"""Draws the README's chart: python docs/chart.py docs/speed.svg RESULTS.json..."""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

target, *sources = sys.argv[1:]
runs = [json.loads(Path(source).read_text()) for source in sources]
ratios = {
    case["name"].partition("net=")[2]: case["standing"]["eager"]["to_fastest"]
    for run in runs
    for case in run["cases"]
    if case["suite"] != "small-net" and "net=" in case["name"]
}

matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fastcnn"})
figure = Figure(figsize=(6.4, 0.8 + 0.28 * len(ratios)), layout="constrained")
axes = figure.subplots()
axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1f×", padding=3)
axes.axvline(1, color="black", linewidth=0.8)
axes.invert_yaxis()
axes.margins(x=0.08)
axes.spines[["top", "right"]].set_visible(False)
axes.set_xlabel("Speed of a training step, where the fastest stock PyTorch is 1")
figure.savefig(target, metadata={"Date": None})
