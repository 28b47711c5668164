"""The charts: each case's share of the floor, and each model's speed-up."""

import math
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tests.benchmark.results import MODEL_GROUP, Results
from tests.benchmark.tables import (
    LABELS,
    best_peer,
    floor_share,
    geometric_mean,
    setting,
    step_speedup,
    training_speedups,
)

# Text stays text and ids are fixed, so that the file is small and changes only when the figures do.
SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "benchmarks", "font.size": 9}


@matplotlib.rc_context(SVG_STYLE)
def draw(results: Results, group: str, path: Path):
    rows = results.groups[group]
    places = range(len(rows))

    def shares(column_of):
        return [floor_share(row, column_of(row)) or math.nan for row in rows.values()]

    figure = Figure(figsize=(10, 1.4 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    series = [
        axes.barh(places, shares(lambda row: "ours"), height=0.62, color="#7fb2dd", label="ours"),
        axes.scatter(shares(lambda row: "native"), places, s=22, color="#333333", label="eager", zorder=4),
        axes.scatter(
            shares(best_peer), places, s=150, marker="|", lw=2.5, color="#d95f02", label="best peer", zorder=3
        ),
    ]
    axes.axvline(1, color="#333333", linestyle=":", linewidth=1)
    axes.set_yticks(places, list(rows))
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel="floor / device time (higher is faster)")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(setting(results), fontsize=9)
    figure.legend(handles=series, loc="outside lower center", ncols=len(series), frameon=False)
    figure.savefig(path, metadata={"Date": None})


@matplotlib.rc_context(SVG_STYLE)
def draw_models(results: Results, path: Path):
    """Bars start at eager's speed, so that a loss hangs below the line."""
    rows = results.groups[MODEL_GROUP]
    colors = {"ours": "#3b87c8", "compile": "#c4c4c4"}
    columns = [column for column in colors if any(step_speedup(row, column) for row in rows.values())]
    width = 0.8 / len(columns)
    figure = Figure(figsize=(8, 2.5), layout="constrained")
    axes = figure.subplots()
    for index, column in enumerate(columns):
        speedups = [step_speedup(row, column) for row in rows.values()]
        speedups.append(geometric_mean(training_speedups(rows, column)))
        places = [place + (index + 0.5) * width - 0.4 for place in range(len(speedups))]
        gains = [speedup - 1 if speedup else 0 for speedup in speedups]
        label = "xpu_extension" if column == "ours" else LABELS[column]
        bars = axes.bar(places, gains, width, bottom=1, color=colors[column], label=label)
        axes.bar_label(bars, [f"{speedup:.2f}" if speedup else "-" for speedup in speedups], padding=1, fontsize=8)
    axes.axhline(1, color="#333333", linewidth=1)
    axes.set_xticks(range(len(rows) + 1), [*rows, "training,\ngeo. mean"])
    axes.use_sticky_edges = False
    axes.margins(x=0.01, y=0.12)
    axes.set_ylabel("speed-up over eager")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(columns), frameon=False)
    figure.suptitle(f"{results.card}, torch {results.versions['torch']}", x=0.01, ha="left", fontsize=9)
    figure.savefig(path, metadata={"Date": None})
