"""The charts: each case's share of the floor, each model's speed-up, and each whole step's speed-up and first step."""

import math
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tests.benchmark.results import MODEL_GROUP, PYTORCHS_COMPILERS, STEP_GROUP, Results
from tests.benchmark.tables import (
    LABELS,
    WHOLE_STEP_LABELS,
    best_peer,
    figure,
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
MODEL_COLORS = {"ours": "#8fbfe6", "fused": "#3d86c6", "compiled": "#0b2545", "liger": "#e6a04b", "compile": "#c4c4c4"}
MODEL_LABELS = LABELS | {"ours": "xpu_extension", "fused": "with fuse(model)"}
GAP = 0.9  # between clusters, in bars


@matplotlib.rc_context(SVG_STYLE)
def draw(results: Results, group: str, path: Path):
    rows = results.groups[group]
    places = range(len(rows))

    def shares(column_of):
        return [floor_share(row, column_of(row)) or math.nan for row in rows.values()]

    canvas = Figure(figsize=(10, 1.4 + 0.25 * len(rows)), layout="constrained")
    axes = canvas.subplots()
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
    canvas.suptitle(setting(results), fontsize=9)
    canvas.legend(handles=series, loc="outside lower center", ncols=len(series), frameon=False)
    canvas.savefig(path, metadata={"Date": None})


@matplotlib.rc_context(SVG_STYLE)
def draw_models(results: Results, path: Path):
    rows = results.groups[MODEL_GROUP]
    means = {column: geometric_mean(training_speedups(rows, column)) for column in MODEL_COLORS}
    speedups = _speedups(rows) | {"training,\ngeometric mean": {column: mean for column, mean in means.items() if mean}}
    canvas = _canvas(speedups, width=7)
    _draw_speedups(canvas.subplots(), speedups)
    _save(canvas, results, MODEL_LABELS, path)


@matplotlib.rc_context(SVG_STYLE)
def draw_steps(results: Results, path: Path):
    """What each step gains, and beside it the wait that this costs."""
    rows = checked(results.groups[STEP_GROUP])
    speedups = _speedups(rows) | _step_means(rows)
    canvas = _canvas(speedups, width=9)
    gains, waits = canvas.subplots(ncols=2, sharey=True, width_ratios=[3, 2])
    _draw_speedups(gains, speedups)

    def wait(name, column):
        row = rows.get(name, {})
        if not (seconds := figure(row, column, "first_step_s")):
            return 0, ""
        return seconds, f"{'≤ ' if figure(row, column, 'side_by_side') else ''}{seconds:.1f}"

    _draw_bars(waits, speedups, wait, start=0)
    waits.tick_params(left=False)
    waits.set_title("first step from empty caches, seconds", fontsize=9)
    _save(canvas, results, WHOLE_STEP_LABELS, path)


def _speedups(rows):
    """By row and then column, for the columns that were tried."""
    return {
        name: {
            column: step_speedup(row, column)
            for column in MODEL_COLORS
            if column == "ours" or (column in row and not is_unchanged(row, column))
        }
        for name, row in rows.items()
    }


def _step_means(rows):
    """`torch.compile` stands only beside means of the same workloads."""
    by_column = {column: whole_step_speedups(rows, column) for column in MODEL_COLORS}
    shared = [name for name, speedup in by_column["compile"].items() if speedup]
    ours = [column for column in MODEL_COLORS if column not in PYTORCHS_COMPILERS]

    def means(names, columns):
        found = {column: geometric_mean([by_column[column][name] for name in names]) for column in columns}
        return {column: mean for column, mean in found.items() if mean}

    titled = {
        "geometric mean\nof all": means(rows, ours),
        f"of the {len(shared)} with\ntorch.compile": means(shared, MODEL_COLORS),
    }
    return {title: found for title, found in titled.items() if found}


def _canvas(speedups, width):
    return Figure(figsize=(width, 1 + 0.115 * sum(len(row) + GAP for row in speedups.values())), layout="constrained")


def _draw_speedups(axes, speedups):
    """Bars start at eager's speed, so that a loss points the other way. A failure keeps its place, as a dash."""

    def gain(name, column):
        speedup = speedups[name][column]
        return (speedup - 1, f"{speedup:.2f}") if speedup else (0, "-")

    _draw_bars(axes, speedups, gain, start=1)
    axes.axvline(1, color="#333333", linewidth=1)
    axes.use_sticky_edges = False
    axes.set_title("speed-up over eager (below 1 is slower)", fontsize=9)


def _draw_bars(axes, columns_by_name, bar, start):
    """A cluster for each name. `bar(name, column)` gives a length and its text."""
    bars, ticks, place = defaultdict(list), {}, 0
    for name, columns in columns_by_name.items():
        for index, column in enumerate(columns):
            bars[column].append((place + index, *bar(name, column)))
        ticks[name] = place + (len(columns) - 1) / 2
        place += len(columns) + GAP
    for column in filter(bars.get, MODEL_COLORS):
        places, lengths, texts = zip(*bars[column], strict=True)
        drawn = axes.barh(places, lengths, 1, left=start, color=MODEL_COLORS[column], label=column)
        axes.bar_label(drawn, texts, padding=2, fontsize=7)
    axes.set_yticks(list(ticks.values()), list(ticks))
    axes.set_ylim(place - GAP, -1)
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def _save(canvas, results, labels, path):
    handles, columns = canvas.axes[0].get_legend_handles_labels()
    names = [labels[column] for column in columns]
    canvas.legend(handles, names, loc="outside upper right", ncols=len(names), frameon=False)
    canvas.supxlabel(f"{results.card}, torch {results.versions['torch']}", x=0.01, ha="left", fontsize=9)
    canvas.savefig(path, metadata={"Date": None})
