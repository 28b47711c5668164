"""The chart of one group: each case's share of the floor."""

import math
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from tests.benchmark.results import Results
from tests.benchmark.tables import best_peer, floor_share, setting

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
