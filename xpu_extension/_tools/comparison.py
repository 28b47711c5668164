"""The result of `compare`, and its table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

UNCOVERED_SHOWN = 8


class OpComparison(NamedTuple):
    calls: int
    """Served by Triton kernels in one step, backward calls included."""
    native_ms: float
    triton_ms: float
    """With the overrides on, so it includes the fallbacks."""
    fallbacks: dict[str, int]
    """Calls left to PyTorch, by reason."""


@dataclass(frozen=True)
class Unserved:
    """An op that ran on PyTorch's kernel."""

    op: str
    ms: float
    reason: str = ""
    """Why, if we have a kernel for it."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """One step, with and without the overrides. Printing it gives a table."""

    device: str
    runs: int
    """How many times the step ran in all."""
    native_ms: float
    """The median wall time of a step."""
    triton_ms: float
    native_device_ms: float
    """The sum of a step's kernel times."""
    triton_device_ms: float
    ops: dict[str, OpComparison]
    uncovered: dict[str, float]
    """The device time of each other op with the overrides on, the costliest first."""

    @property
    def speedup(self) -> float:
        return self.native_ms / self.triton_ms

    def __repr__(self) -> str:
        wall = f"{self.native_ms:.3f} ms on PyTorch, {self.triton_ms:.3f} ms with Triton"
        lines = [
            f"Wall time of a step: {wall}" + ("" if self.device == "cpu" else f", a speed-up of {self.speedup:.2f}x")
        ]
        lines += ["", *table(self._op_rows())]
        if self.uncovered:
            costliest = [(name, f"{ms:.3f}", "") for name, ms in self.uncovered.items()][:UNCOVERED_SHOWN]
            lines += ["", *table([("costliest ops not covered", "device ms", ""), *costliest])]
        lines += ["", f"The step ran {self.runs} times, half of them each way. The tables are for one step."]
        if not any(op.calls for op in self.ops.values()):
            lines.append(
                f"No call ran on Triton. Are the step's tensors on the {self.device} device, and its ops covered?"
            )
        if self.device == "cpu":
            lines.append("On the CPU kernels run in Triton's interpreter, so these times mean nothing.")
        elif not self.native_device_ms:
            lines.append("The profiler saw no kernel, so there are no device times.")
        return "\n".join(lines)

    def _op_rows(self) -> list[tuple[str, ...]]:
        def row(name: str, calls: object, native: float, triton: float, reasons: str = "") -> tuple[str, ...]:
            return name, str(calls), f"{max(native, 0):.3f}", f"{max(triton, 0):.3f}", reasons

        rows: list[tuple[str, ...]] = [("device time by op", "served", "PyTorch ms", "Triton ms", "fallbacks")]
        native, triton = self.native_device_ms, self.triton_device_ms
        for name, op in self.ops.items():
            reasons = ", ".join(f"{reason} ({calls})" for reason, calls in op.fallbacks.items())
            rows.append(row(name, op.calls, op.native_ms, op.triton_ms, reasons))
            native, triton = native - op.native_ms, triton - op.triton_ms
        total = row("total", sum(op.calls for op in self.ops.values()), self.native_device_ms, self.triton_device_ms)
        return [*rows, row("everything else", "", native, triton), total]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Each row is a name, figures and a remark."""
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, figures, widths), remark]).rstrip()
        for name, *figures, remark in rows
    ]
