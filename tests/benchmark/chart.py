"""The charts: each case's share of the floor, and the speed-up of each model and whole step."""

import math
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tests.benchmark.results import MODEL_GROUP, STEP_GROUP, Results
from tests.benchmark.tables import (
    LABELS,
    best_peer,
    floor_share,
    geometric_mean,
    is_unchanged,
    setting,
    step_speedup,
    training_speedups,
    whole_step_speedups,
)
from tests.benchmark.whole_steps.agreement import checked

# Text stays text and ids are fixed, so that the file is small and changes only when the figures do.
SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "benchmarks", "font.size": 9}
MODEL_COLORS = {"ours": "#8fbfe6", "fused": "#17559b", "compiled": "#0b2545", "liger": "#e6a04b", "compile": "#c4c4c4"}
MODEL_LABELS = LABELS | {"ours": "xpu_extension", "fused": "with fuse(model)", "compiled": "with compile(model)"}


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


def draw_models(results: Results, path: Path):
    _draw_speedups(results, _model_speedups(results.groups[MODEL_GROUP]), path, size=(9, 2.6))


def draw_steps(results: Results, path: Path):
    rows = checked(results.groups[STEP_GROUP])
    means = {column: geometric_mean(list(whole_step_speedups(rows, column).values())) for column in MODEL_COLORS}
    _draw_speedups(results, _with_means(rows, "geometric mean", means), path, size=(13, 3.6), rotation=30, ha="right")


@matplotlib.rc_context(SVG_STYLE)
def _draw_speedups(results, speedups_by_name, path, size, **tick_style):
    """Bars start at eager's speed, so that a loss hangs below the line. A failure keeps its place, as a dash."""
    bars, ticks, place = defaultdict(dict), {}, 0
    for name, speedups in speedups_by_name.items():
        for index, (column, speedup) in enumerate(speedups.items()):
            bars[column][place + index] = speedup
        ticks[name] = place + (len(speedups) - 1) / 2
        place += len(speedups) + 0.8
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    for column in filter(bars.get, MODEL_COLORS):
        places, speedups = zip(*bars[column].items(), strict=True)
        gains = [speedup - 1 if speedup else 0 for speedup in speedups]
        drawn = axes.bar(places, gains, 1, bottom=1, color=MODEL_COLORS[column], label=MODEL_LABELS[column])
        axes.bar_label(drawn, [f"{speedup:.2f}" if speedup else "-" for speedup in speedups], padding=1, fontsize=7)
    axes.axhline(1, color="#333333", linewidth=1)
    axes.set_xticks(list(ticks.values()), list(ticks), **tick_style)
    axes.use_sticky_edges = False
    axes.margins(x=0.01, y=0.12)
    axes.set_ylabel("speed-up over eager")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(bars), frameon=False)
    figure.suptitle(f"{results.card}, torch {results.versions['torch']}", x=0.01, ha="left", fontsize=9)
    figure.savefig(path, metadata={"Date": None})


def _model_speedups(rows):
    means = {column: geometric_mean(training_speedups(rows, column)) for column in MODEL_COLORS}
    return _with_means(rows, "training,\ngeo. mean", means)


def _with_means(rows, title, means):
    """Speed-ups by row and then column, for the columns that were tried, and last the means."""
    speedups = {
        name: {
            column: step_speedup(row, column)
            for column in MODEL_COLORS
            if column == "ours" or (column in row and not is_unchanged(row, column))
        }
        for name, row in rows.items()
    }
    return speedups | {title: {column: mean for column, mean in means.items() if mean}}
