"""Running one step both ways, and matching up the ops of the two sides."""

import inspect
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable

import torch

from .._dispatch.api import use_open_triton
from .._launchers.shortcuts import SHORTCUTS
from .._runtime.backend import Unavailable, choose_backend, device_type
from .._runtime.report import Report
from .._runtime.selection import Names
from .comparison import Comparison, OpComparison, Unserved
from .profiling import Profile, clock, profile_step

WARM_UPS = 2
"""An optimizer's second step calls other ops than its first."""

_NORMS = {"aten::batch_norm": "batch_norm", "aten::instance_norm": "instance_norm"}
_CROSS_ENTROPY_PARTS = [
    "aten::_log_softmax",
    "aten::_log_softmax_backward_data",
    "aten::nll_loss_forward",
    "aten::nll_loss_backward",
    "aten::nll_loss2d_forward",
    "aten::nll_loss2d_backward",
]


def compare(
    step: Callable[[], object],
    *,
    repeats: int = 5,
    include: Names = None,
    exclude: Names = None,
    device: str | torch.device | None = None,
) -> Comparison:
    """Time `step()` on PyTorch's kernels and on ours, as a whole and op by op. Printing the result gives a table.

    The step runs `2 * (repeats + 3)` times, with all its side effects: each way twice to warm up, `repeats` times
    on the clock, and once under the profiler. `include`, `exclude` and `device` are those of `use_open_triton`.
    """
    lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if not callable(step) or any(test(step) for test in lazy):
        raise TypeError("step must be a plain function that does the work when called, as in compare(lambda: model(x))")
    if type(repeats) is not int or repeats < 1:
        raise ValueError(f"repeats must be a positive integer, not {repeats!r}")
    sides = use_open_triton(False), use_open_triton(include=include, exclude=exclude, device=device)
    try:
        where = choose_backend(device_type(device)).type
    except Unavailable as cause:
        raise RuntimeError(f"xpu_extension: {cause}, so there is nothing to compare") from None

    # The sides take turns, so that drift affects both. The profiler comes last, since it slows later launches.
    times: tuple[list[float], ...] = [], []
    for _ in range(WARM_UPS + repeats):
        for side, seconds in zip(sides, times, strict=True):
            with side:
                start = clock(where)
                step()
                seconds.append(clock(where) - start)
    with sides[0]:
        native = profile_step(step, where)
    with sides[1] as report:
        ours = profile_step(step, where)

    native_ms, triton_ms = (statistics.median(seconds[WARM_UPS:]) * 1e3 for seconds in times)
    runs = 2 * (WARM_UPS + repeats + 1)
    return Comparison(where, runs, native_ms, triton_ms, native.total_ms, ours.total_ms, *_by_op(native, ours, report))


def _by_op(native: Profile, ours: Profile, report: Report) -> tuple[dict[str, OpComparison], dict[str, float]]:
    rows = _row_names(report, native)
    calls, fallbacks = _counts_by_row(report, rows)
    (native_ms, _), (triton_ms, uncovered) = _attribute(native, rows), _attribute(ours, rows)
    ops = {
        row: OpComparison(calls[row], native_ms[row], triton_ms[row], dict(fallbacks[row]))
        for row in sorted(set(rows.values()), key=lambda row: (-native_ms[row], row))
    }
    return ops, {name: ms for name, ms in sorted(uncovered.items(), key=lambda item: -item[1]) if ms > 0}


def unserved_ops(profile: Profile, report: Report) -> list[Unserved]:
    """Of a step with the overrides on, the costliest first: the ops that we lack, and those that only fell back."""
    from ..ops import OPS

    # PyTorch's kernel does the work of a padded matrix product too.
    screened = {_profiled_as(overload) for overload, op in OPS.items() if op.screen}
    rows = _row_names(report, profile)
    calls, fallbacks = _counts_by_row(report, rows)
    by_row, rest = _attribute(profile, {name: row for name, row in rows.items() if name not in screened})
    found = [Unserved(name, ms) for name, ms in rest.items() if not name.startswith("xpu_extension::")]
    found += [Unserved(row, by_row[row], ", ".join(reasons)) for row, reasons in fallbacks.items() if not calls[row]]
    return sorted([one for one in found if one.ms > 0], key=lambda one: -one.ms)


def _counts_by_row(report: Report, rows: dict[str, str]) -> tuple[Counter[str], dict[str, Counter[str]]]:
    calls: Counter[str] = Counter()
    fallbacks: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for overload, count in report.hits.items():
        calls[rows[_profiled_as(overload)]] += count
    for (overload, reason), count in report.fallbacks.items():
        fallbacks[rows[_profiled_as(overload)]][reason] += count
    return calls, fallbacks


def _profiled_as(overload: str) -> str:
    """A report also counts what is no op, such as compiled graphs. The profiler has no name for those."""
    from ..ops import OPS

    if overload not in OPS:
        return overload
    return f"{OPS[overload].namespace}::{overload.partition('.')[0]}"


def _row_names(report: Report, native: Profile) -> dict[str, str]:
    """The row of each name that the profiler may give to an op in the report, on either side."""
    from ..ops import OPS

    common = {overload: (*op.names, overload)[0] for overload, op in OPS.items()}
    counted = {*report.hits, *(overload for overload, _ in report.fallbacks)}
    called = {common[overload] for overload in counted if overload in OPS}
    with_forward = {common[overload] for overload, op in OPS.items() if not op.backward}
    labels = {name: name if name in with_forward else f"{name} backward" for name in called}
    # Where two ops share kernels the profiler cannot tell them apart, so one row has both.
    norms = {next((name for name in call.stack if name in _NORMS), None) for call in native.calls} - {None}
    if "batch_norm" in called and norms:
        labels["batch_norm"] = labels["instance_norm"] = " + ".join(sorted(_NORMS[str(name)] for name in norms))
    if {"cross_entropy", "log_softmax"} <= called:
        labels["cross_entropy"] = labels["log_softmax"] = "cross_entropy + log_softmax"
    rows = {_profiled_as(overload): labels[name] for overload, name in common.items() if name in called}
    for shortcut in SHORTCUTS:
        if common[shortcut.overload] in called:
            rows[f"aten::{shortcut.composite}"] = labels[common[shortcut.overload]]
    if "cross_entropy" in called:
        rows.update(dict.fromkeys(_CROSS_ENTROPY_PARTS, labels["cross_entropy"]))
    return rows | {name: name for name in counted if name not in OPS}


def _attribute(profile: Profile, rows: dict[str, str]) -> tuple[dict[str, float], dict[str, float]]:
    """Time by row, and by op for the rest. An op is charged for those that it calls, since one kernel replaces all."""
    by_row: defaultdict[str, float] = defaultdict(float)
    rest: defaultdict[str, float] = defaultdict(float)
    for call in profile.calls:
        if row := next((rows[name] for name in call.stack if name in rows), None):
            by_row[row] += call.ms
        else:
            rest[call.stack[-1].removeprefix("aten::")] += call.ms
    return by_row, rest
