"""Results as Markdown tables, aligned so that they also read well in a terminal."""

import statistics
from collections import defaultdict

from tests.benchmark.peers import PEERS
from tests.benchmark.results import COLD_GROUP, HOST_GROUP, LOGITS_GROUP, MODEL_GROUP, STEP_GROUP, Results
from tests.benchmark.whole_steps.agreement import checked, loss_gap

LABELS = {"floor": "floor", "native": "eager", "ours": "ours", "fused": "with fuse", "cold": "ours with a cold cache"}
LABELS |= {name: peer.label for name, peer in PEERS.items()}
STEP_COLUMNS = ("ours", "fused", "liger", "compile")
WHOLE_STEP_LABELS = {
    "native": "eager",
    "ours": "block",
    "fused": "fuse",
    "compiled": "compile",
    "compile": "torch.compile",
    "graphs": "reduce-overhead",
}
COLD_LABELS = {"native": "eager", "ours": "block", "background": "background"}
LOGITS_LABELS = {
    "native": "eager",
    "liger": "Liger",
    "ours": "ours",
    "fused": "fuse, deferred",
    "undeferred": "compile, not deferred",
    "compiled": "compile",
}
HEADINGS = {
    LOGITS_GROUP: "Training without logits",
    COLD_GROUP: "Cold starts",
    STEP_GROUP: "Whole steps",
    "conv": "Batch norm, pooling, upsampling and padding",
    "tail": "Indexing, small ops and scans",
    "matmul": "Matrix products with an odd side",
    "weak": "Awkward shapes",
}
NO_GPU = "No GPU: the cases were shrunk and interpreted, so these times mean nothing."


def figure(row: dict, column: str, key="device_us") -> float | None:
    """A measurement, unless it is missing or its case failed."""
    entry = row.get(column, {})
    return None if "error" in entry else entry.get(key)


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def floor_share(row: dict, column: str | None) -> float | None:
    return ratio(figure(row, "floor"), figure(row, column)) if column else None


def best_peer(row: dict) -> str | None:
    """The fastest column other than ours, eager PyTorch included."""
    timed = [column for column in ("native", *PEERS) if figure(row, column)]
    return min(timed, key=lambda column: figure(row, column), default=None)


def step_speedup(row: dict, column: str) -> float | None:
    """Of a model's step, over the eager steps that were taken in turns with it."""
    return ratio(figure(row, column, "eager_step_ms"), figure(row, column, "step_ms"))


def is_unchanged(row: dict, column: str) -> bool:
    return bool(figure(row, column, "unchanged"))


def training_speedups(rows: dict, column: str) -> list[float]:
    """What goes into a column's mean. Liger has none, because it is measured on one training model."""
    if column == "liger":
        return []
    sources = [(row, "ours" if is_unchanged(row, column) else column) for row in rows.values()]
    return [step_speedup(row, source) for row, source in sources if figure(row, source, "trains")]


def whole_step_speedups(rows: dict, column: str) -> dict[str, float | None]:
    """By workload. Where `fuse` changes nothing, it has the block's figure."""
    return {name: step_speedup(row, "ours" if is_unchanged(row, column) else column) for name, row in rows.items()}


def geometric_mean(values: list[float | None]) -> float | None:
    return statistics.geometric_mean(filter(None, values)) if any(values) else None


def heading(group: str) -> str:
    return HEADINGS.get(group) or group.replace("_", " ").capitalize()


def setting(results: Results) -> str:
    return ", ".join([results.card or "CPU", *(f"{name} {version}" for name, version in results.versions.items())])


def summary(results: Results) -> str:
    """Every group, for the terminal."""
    sections = [f"{heading(group)}: {section(results, group)}" for group, rows in results.groups.items() if rows]
    return "\n\n".join(sections if results.card else [*sections, NO_GPU])


def section(results: Results, group: str) -> str:
    """One group's table, with the card, the versions and the reason for each gap."""
    rows = results.groups[group]
    if group == STEP_GROUP:
        rows = checked(rows)
        notes = "\n".join(_notes(rows, WHOLE_STEP_LABELS, {}, WHOLE_STEP_LABELS))
        return f"{setting(results)}.\n\n{_whole_step_tables(rows)}\n\n{notes}".strip()
    if group == LOGITS_GROUP:
        rows = checked(rows)
        notes = "\n".join(_notes(rows, LOGITS_LABELS, results.failures, LOGITS_LABELS))
        return f"{setting(results)}.\n\n{_logits_tables(rows)}\n\n{notes}".strip()
    if group == COLD_GROUP:
        notes = "\n".join(_notes(rows, COLD_LABELS, {}, COLD_LABELS))
        return f"{setting(results)}.\n\n{markdown(_cold_table(rows))}\n\n{notes}".strip()
    if group == MODEL_GROUP:
        notes = "\n".join([*_notes(rows, ["native", "cold", *STEP_COLUMNS], {}), *_cache_notes(rows)])
        return f"{setting(results)}.\n\n{_model_tables(rows)}\n\n{notes}".strip()
    if group == HOST_GROUP:
        columns, table = ["native", "ours"], _host_table(rows)
    else:
        columns = ["floor", "native", *results.peers, "ours"]
        table = _kernel_table(rows, columns)
    notes = "\n".join(_notes(rows, columns, results.failures))
    return f"{setting(results)}. Times in microseconds.\n\n{markdown(table)}\n\n{notes}".strip()


def _whole_step_tables(rows):
    columns = [
        column for column in WHOLE_STEP_LABELS if column != "graphs" or any(column in row for row in rows.values())
    ]

    def table(title, eager_title, cell):
        """`cell(row, column)` gives the text."""
        body = [
            [name, *("same" if is_unchanged(row, column) else cell(row, column) for column in columns)]
            for name, row in rows.items()
        ]
        return [[title, eager_title, *(WHOLE_STEP_LABELS[column] for column in columns[1:])], *body]

    def speedup(row, column):
        if column == "native":
            return _cell(figure(row, "ours", "eager_step_ms") or figure(row, column, "step_ms"))
        return _cell(step_speedup(row, column), "{:.2f}x")

    def peak(row, column):
        if column == "graphs":  # a replay works in its graph's pool, which PyTorch does not count as allocated
            return "-"
        return _cell(ratio(figure(row, column, "peak_bytes"), 1e9), "{:.2f}")

    def first_step(row, column):
        return _cell(
            figure(row, column, "first_step_s"), "≤ {:.1f}" if figure(row, column, "side_by_side") else "{:.1f}"
        )

    def loss(row, column):
        if column == "native":
            return _cell(row.get(column, {}).get("losses", [None])[0], "{:.4g}")
        return _cell(loss_gap(row, column), "{:.2%}")

    wall = table("speed-up", "eager ms", speedup)
    speedups = [whole_step_speedups(rows, column) for column in columns[1:]]
    compiled = [name for name, value in whole_step_speedups(rows, "compile").items() if value]
    for title, names in ("**geometric mean**", list(rows)), ("of those with torch.compile", compiled):
        means = [geometric_mean([values[name] for name in names]) for values in speedups]
        wall.append([title, "", *(_cell(mean, "{:.2f}x") for mean in means)])
    wall.insert(-1, ["workloads in the mean", "", *(str(sum(map(bool, values.values()))) for values in speedups)])
    others = [
        table("device time, ms", "eager", lambda row, column: _cell(figure(row, column, "device_ms"))),
        table("peak memory, GB", "eager", peak),
        table("first step, seconds", "eager", first_step),
        table("difference in loss", "eager's loss", loss),
    ]
    return "\n\n".join(map(markdown, [wall, *others]))


def _logits_tables(rows):
    def cell(row, column):
        if tokens := figure(row, column, "tokens"):
            return f"{tokens:,} tokens"
        peak = ratio(figure(row, column, "peak_bytes"), 1e9)
        return f"{_cell(figure(row, column, 'step_ms'))} / {_cell(peak, '{:.2f}')}"

    def table(title, columns):
        body = [[name, *(cell(row, one) for one in columns)] for name, row in rows.items() if columns[-1] in row]
        return markdown([[title, *(LOGITS_LABELS[column] for column in columns)], *body])

    layers = table("tokens x hidden x vocabulary, ms / GB", ["native", "liger", "ours"])
    return f"{layers}\n\n{table('whole step, ms / GB', [column for column in LOGITS_LABELS if column != 'ours'])}"


def _model_tables(rows):
    def peak_share(row, column):
        return ratio(figure(row, column, "peak_bytes"), figure(row, column, "eager_peak_bytes"))

    def beside(row, value, template):
        return ["same" if is_unchanged(row, column) else _cell(value(row, column), template) for column in STEP_COLUMNS]

    labels = [LABELS[column] for column in STEP_COLUMNS]
    steps = [["speed-up", *labels, "eager ms", "ours ms"]]
    memory = [["peak memory", *labels]]
    starts = [["first step, seconds", "eager", "ours, cold cache", "ours, warm cache", "torch.compile"]]
    starts[0] += ["fuse itself", "modules fused"]
    for name, row in rows.items():
        times = [_cell(figure(row, "ours", key)) for key in ("eager_step_ms", "step_ms")]
        steps.append([name, *beside(row, step_speedup, "{:.2f}x"), *times])
        memory.append([name, *beside(row, peak_share, "{:.3f}")])
        first = {column: figure(row, column, "first_step_s") for column in ("native", "cold", "ours", "compile")}
        if figure(row, "ours", "new_cache_entries"):
            first["ours"] = None
        fusing = _cell(figure(row, "fused", "fuse_s"), "{:.2f}"), _cell(figure(row, "fused", "fused_modules"), "{}")
        starts.append([name, *map(_cell, first.values()), *fusing])
    speedups = [training_speedups(rows, column) for column in STEP_COLUMNS]
    steps.append(["**training, geometric mean**", *(_cell(geometric_mean(values), "{:.2f}x") for values in speedups)])
    steps.append(["models in the mean", *(_cell(len(values) or None, "{}") for values in speedups)])
    return "\n\n".join(map(markdown, (steps, memory, starts)))


def _cache_notes(rows):
    for name, row in rows.items():
        if figure(row, "ours", "new_cache_entries"):
            yield f"- ours with a warm cache, {name}: the first step still had kernels to compile"


def _cold_table(rows):
    cells = {f"first step, {label}": (column, "first_step_s") for column, label in COLD_LABELS.items()}
    cells |= {"entering the block": ("ours", "entering_s"), "background, all served": ("background", "served_s")}
    body = [[name, *(_cell(figure(row, *cell)) for cell in cells.values())] for name, row in rows.items()]
    return [["seconds", *cells], *body]


def _host_table(rows):
    table = [["case", "eager", "ours", "ours / eager"]]
    for name, row in rows.items():
        native, ours = figure(row, "native", "host_us"), figure(row, "ours", "host_us")
        table.append([name, _cell(native), _cell(ours), _cell(ratio(ours, native), "{:.2f}x")])
    return table


def _kernel_table(rows, columns):
    derived = ["torch/ext", "of floor", "vs best", "latency", "scratch MB"]
    table = [["case", *(LABELS[column] for column in columns), *derived]]
    speedups = [ratio(figure(row, "native"), figure(row, "ours")) for row in rows.values()]
    for (name, row), speedup in zip(rows.items(), speedups, strict=True):
        against_best = ratio(figure(row, "ours"), figure(row, best_peer(row)))
        scratch = figure(row, "ours", "scratch_bytes")
        table.append(
            [
                name,
                *(_cell(figure(row, column)) for column in columns),
                _cell(speedup, "{:.0%}"),
                _cell(floor_share(row, "ours"), "{:.2f}"),
                _cell(against_best and against_best - 1, "{:+.1%}"),
                " / ".join(_cell(figure(row, column, "latency_us"), "{:.0f}") for column in ("native", "ours")),
                _cell(scratch and scratch / 1e6),
            ]
        )
    shares = [[floor_share(row, column) for row in rows.values()] for column in columns]
    means = [
        *(_cell(geometric_mean(values), "{:.3f}") for values in shares),
        _cell(geometric_mean(speedups), "{:.0%}"),
    ]
    table.append(["**floor / time, geometric mean**", *means])
    table.append(["cases in the mean", *(str(sum(map(bool, values))) for values in [*shares, speedups])])
    return table


def _notes(rows, columns, failures, labels=LABELS):
    for column in columns:
        if column in failures:
            yield f"- {labels[column]}: {failures[column]}"
        failed = defaultdict(list)
        for name, row in rows.items():
            error = row.get(column, {}).get("error", "NoKernel")
            if not error.startswith("NoKernel"):
                # The driver's long message says nothing of the case, and stays in the results file.
                failed["it crashed" if error.startswith("AcceleratorError") else error].append(name)
        for reason, names in failed.items():
            yield f"- {labels[column]}, {names[0] if len(names) == 1 else f'{len(names)} cases'}: {reason}"


def _cell(value, template="{:.1f}"):
    return "-" if value is None else template.format(value)


def markdown(table):
    table = [row + [""] * (len(table[0]) - len(row)) for row in table]
    first, *widths = (max(3, *map(len, column)) for column in zip(*table, strict=True))
    lines = [[name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in table]
    lines.insert(1, ["-" * first, *(":".rjust(width, "-") for width in widths)])
    return "\n".join(f"|{'|'.join(line)}|" for line in lines)
