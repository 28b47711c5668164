"""What the steps of a trial say: whether our way is faster, what limits it, and what to try next."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .comparison import Unserved, table
from .models import Mode

FEWEST_STEPS = 5
"""Timed ones each way, for a verdict."""
_LEAST_DIFFERENCE = 0.02
"""Of a step. Clocks and temperature move a device by this much, however alike its steps are."""
_BUSY = 0.85
"""The share of a step for which a device works when it is the limit. Small gaps between kernels make up the rest."""
_UNEVEN = 1.25
"""A mean this far above the median comes from stalls that the median hides."""
_COSTLY = 0.1
"""The share of a step's device time that makes an op worth a word of advice."""
_MOST_SHOWN = 5
_LIBRARY_OPS = "mm", "conv", "attention", "rnn", "nccl", "c10d"
"""Parts of the names of ops that are left to the vendor's libraries."""
_WAYS = {"block": "with the overrides", "fuse": "with --fuse", "compile": "with --compile"}


@dataclass(frozen=True)
class Timing:
    steps: int
    median_ms: float
    lower_quartile_ms: float
    upper_quartile_ms: float
    mean_ms: float
    peak_bytes: int | None

    @classmethod
    def of(cls, times_ms: Sequence[float], peak_bytes: int | None = None) -> Timing:
        lower, median, upper = statistics.quantiles(times_ms, n=4, method="inclusive")
        return cls(len(times_ms), median, lower, upper, statistics.fmean(times_ms), peak_bytes)

    @property
    def margin_ms(self) -> float:
        """A box plot's notch. Medians whose notches do not overlap differ with about 95% confidence."""
        return 1.58 * (self.upper_quartile_ms - self.lower_quartile_ms) / math.sqrt(self.steps)


@dataclass
class Evidence:
    device: str
    mode: Mode
    step: str | None = None
    """The function or the model whose calls part the steps."""
    steps: int = 0
    native: Timing | None = None
    ours: Timing | None = None
    warm_up_steps: int = 0
    warm_up_seconds: float = 0.0
    launcher: str | None = None
    device_ms: float | None = None
    """The sum of the kernel times of one step our way, if one was profiled."""
    unserved: list[Unserved] = field(default_factory=list)
    graph_breaks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failure: str | None = None


@dataclass(frozen=True)
class Verdict:
    """Its fields are the keys in the JSON report."""

    outcome: str
    """"faster", "slower", "within the noise", "too few steps" or "failed"."""
    summary: str
    mode: Mode
    step: str | None
    try_next: str
    native: Timing | None = None
    ours: Timing | None = None
    speedup: float | None = None
    warm_up_seconds: float | None = None
    """What our way's untimed steps took beyond their usual time."""
    limit: str | None = None
    """"host" or "device"."""
    device_ms: float | None = None
    unserved: Sequence[Unserved] = ()
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        return "\n".join([self.summary, *self._details(), *self.notes, f"Try next: {self.try_next}"])

    def _details(self) -> Iterator[str]:
        if not (self.native and self.ours):
            return
        heading = "", "steps", "median ms", "middle half", "peak memory", ""
        yield from ["", *table([heading, _row("native", self.native), _row(_WAYS[self.mode], self.ours)]), ""]
        if self.unserved:
            rows = [(one.op, f"{one.ms:.2f}", one.reason) for one in self.unserved]
            yield from [*table([("costliest ops not served", "ms a step", ""), *rows]), ""]
        warm_up = f"Steps were counted by the calls of {self.step}. Warming up took {self.warm_up_seconds:.1f} s"
        if self.outcome == "faster" and self.warm_up_seconds:
            steps = math.ceil(1e3 * self.warm_up_seconds / (self.native.median_ms - self.ours.median_ms))
            warm_up += f", which is won back in {steps:,} step{'s' * (steps != 1)}"
        yield f"{warm_up}."
        if self.device_ms:
            share = min(1.0, self.device_ms / self.ours.median_ms)
            yield f"The {self.limit} is the limit: {_WAYS[self.mode]}, the device works for {share:.0%} of a step."


def _row(name: str, timing: Timing) -> tuple[str, ...]:
    spread = f"{timing.lower_quartile_ms:.2f} to {timing.upper_quartile_ms:.2f}"
    peak = "-" if timing.peak_bytes is None else f"{timing.peak_bytes / 2**20:,.0f} MiB"
    return name, str(timing.steps), f"{timing.median_ms:.2f}", spread, peak, ""


def judge(evidence: Evidence) -> Verdict:
    native, ours, way = evidence.native, evidence.ours, _WAYS[evidence.mode]
    if evidence.failure:
        summary = f"No verdict: {evidence.failure}."
        return Verdict("failed", summary, evidence.mode, evidence.step, "see what `xpu-extension info` says.")
    if not (native and ours):
        return _too_few_steps(evidence)

    speedup = native.median_ms / ours.median_ms
    noise_ms = max(native.margin_ms + ours.margin_ms, _LEAST_DIFFERENCE * native.median_ms)
    if abs(native.median_ms - ours.median_ms) <= noise_ms:
        outcome = "within the noise"
        summary = f"No difference {way}: {speedup:.2f}x is within the noise of {noise_ms / native.median_ms:.0%}."
    elif speedup > 1:
        outcome, summary = "faster", f"Faster {way}: {speedup:.2f}x the native speed."
    else:
        outcome, summary = "slower", f"Slower {way}: {speedup:.2f}x the native speed."
    device_ms = None if evidence.device == "cpu" else evidence.device_ms or None
    limit = None if device_ms is None else "device" if device_ms >= _BUSY * ours.median_ms else "host"
    return Verdict(
        outcome,
        summary,
        evidence.mode,
        evidence.step,
        _advice(evidence, outcome, limit),
        native,
        ours,
        speedup,
        warm_up_seconds=max(0.0, evidence.warm_up_seconds - evidence.warm_up_steps * ours.median_ms / 1e3),
        limit=limit,
        device_ms=device_ms,
        unserved=evidence.unserved[:_MOST_SHOWN],
        notes=[*_caveats(evidence, native, ours), *evidence.notes],
    )


def _too_few_steps(evidence: Evidence) -> Verdict:
    if evidence.step is None:
        seen = "This process saw none. Any process that it started has its own verdict."
        advice = f"run it with steps of an optimizer or, without one, calls of a model on the {evidence.device} device."
    else:
        seen = f"It saw {evidence.steps}, counted by the calls of {evidence.step}."
        if evidence.warm_up_steps:
            seen += f" {evidence.warm_up_steps} of them went into capturing, compiling and warming up."
        elif evidence.launcher is None:
            seen += " All ran natively."
        advice = f"run at least {max(60, 2 * evidence.steps)} steps."
    return Verdict("too few steps", f"Too few steps for a verdict. {seen}", evidence.mode, evidence.step, advice)


def _caveats(evidence: Evidence, native: Timing, ours: Timing) -> Iterator[str]:
    if any(side.mean_ms > _UNEVEN * side.median_ms for side in (native, ours)):
        yield (
            "Some steps took far longer than the rest, as when they wait for data. The mean is "
            f"{native.mean_ms:.2f} ms natively and {ours.mean_ms:.2f} ms {_WAYS[evidence.mode]}."
        )
    if evidence.device == "cpu":
        yield "On the CPU kernels run in Triton's interpreter, so these times mean nothing."
    elif evidence.device_ms is None:
        yield "No step was profiled, so the limit and the costliest ops are unknown. That comes after the timed steps."
    elif not evidence.device_ms:
        yield "The profiler saw no kernel, so the limit and the costliest ops are unknown."


def _advice(evidence: Evidence, outcome: str, limit: str | None) -> str:
    if evidence.device == "cpu":
        return "run it on a GPU."
    if evidence.launcher == "python" and evidence.device == "cuda" and limit == "host":
        return "get the C++ launcher, which takes half the host time. `xpu-extension info` says what it lacks."
    if evidence.mode != "compile":
        if outcome == "slower" and limit == "device":
            return "find the op that lost with xpu_extension.compare(step), and name it in --exclude."
        gain = "replays the model without Python" if limit == "host" else "fuses the ops between matrix products"
        return f"--compile, which {gain}."
    if evidence.graph_breaks and limit != "device":
        return f"remove the model's graph breaks. {evidence.graph_breaks[0]}"
    if outcome == "slower":
        return "--fuse in place of --compile. It needs no capture, and suits shapes that keep changing."
    if limit == "host":
        return "a larger batch, or less Python between the model's calls, such as loading data or calling .item()."
    own = [one for one in evidence.unserved if not any(part in one.op for part in _LIBRARY_OPS)]
    if own and evidence.device_ms and own[0].ms >= _COSTLY * evidence.device_ms:
        if own[0].op.startswith("_foreach"):
            return "fused=True for the optimizer, if it takes that."
        return f"a kernel of your own for {own[0].op}, registered with xpu_extension.extend."
    if outcome == "faster":
        return "keep it, with xpu_extension.compile(model) and xpu_extension.enable() in the program."
    return "a lower precision such as bfloat16, since fusing gains nothing here."
