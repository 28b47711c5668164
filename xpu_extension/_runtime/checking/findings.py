"""What a check found, and how it is told."""

from __future__ import annotations

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

MOST_SHOWN = 10


@dataclass
class Mismatch:
    """Calls of one op, with like arguments, whose results differed from PyTorch's."""

    op: str
    arguments: str
    """Shapes, strides and dtypes."""
    error: str
    reproduction: str
    """A program that makes such a call on random values. A compiled graph's group has none."""
    calls: int = 1

    def __str__(self) -> str:
        program = textwrap.indent(self.reproduction, "    ")
        heading = f"{self.op}({self.arguments}): {self.error}"
        return f"{heading}\nTo reproduce it on random values:\n{program}" if program else heading


@dataclass
class Findings:
    checked: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """By reason."""
    mismatches: dict[tuple[str, str], Mismatch] = field(default_factory=dict)

    def __str__(self) -> str:
        found = list(self.mismatches.values())
        lines = [f"Checked {self.checked} calls against PyTorch: {sum(one.calls for one in found) or 'none'} differed."]
        lines += [f"Not checked: {calls} {reason}." for reason, calls in self.skipped.items()]
        lines += [f"\n{mismatch}" for mismatch in found[:MOST_SHOWN]]
        if len(found) > MOST_SHOWN:
            lines.append(f"\n{len(found) - MOST_SHOWN} more kinds of call are in report.mismatches.")
        return "\n".join(lines)


def describe_arguments(values: Sequence[Any]) -> str:
    """Without the values of tensors and floats, so that the steps of a loop make one finding."""
    return ", ".join(map(_described, values))


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)} strides {value.stride()}"
    if isinstance(value, list | tuple):
        return f"[{describe_arguments(value)}]"
    return "float" if isinstance(value, float) else repr(value)


def reproduction(
    qualified: str, args: Sequence[Any], kwargs: dict[str, Any], device_type: str, registered_by: str | None
) -> str:
    lines = ["import torch, xpu_extension"]
    if registered_by:
        lines.append(f"# First import or run {registered_by!r}, which registers the kernel.")

    def source(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            name = f"t{sum(line.startswith('t') for line in lines)}"
            lines.append(f"{name} = {_random_like(value)}")
            return name
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(source, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        return f"torch.{value!r}" if isinstance(value, torch.device) else repr(value)

    words = [*map(source, args), *(f"{name}={source(value)}" for name, value in kwargs.items())]
    lines.append(f"with xpu_extension.use_open_triton(device={device_type!r}, check=True) as report:")
    return "\n".join([*lines, f"    torch.ops.{qualified}({', '.join(words)})", "print(report)"])


def span_of(tensor: torch.Tensor) -> int:
    """The elements from its first to its last."""
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return sum((size - 1) * stride for size, stride in dims) + 1 if tensor.numel() else 0


def _random_like(tensor: torch.Tensor) -> str:
    """Within the range of its values, which keeps indices valid and variances positive."""
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    count, options = offset + span_of(tensor), f"device={str(tensor.device)!r}"
    values = tensor.real.double() if tensor.is_complex() else tensor.double()
    values = values[values.isfinite()]
    low, high = (float(end) for end in values.aminmax()) if values.numel() else (0.0, 1.0)
    if tensor.is_floating_point() or tensor.is_complex():
        flat = f"(torch.rand({count}, {options}) * {high - low:.6g} + {low:.6g})"
    else:
        flat = f"torch.randint({int(max(low, -(2**62)))}, {int(min(high, 2**62)) + 1}, ({count},), {options})"
    return f"{flat}.to({tensor.dtype}).as_strided({tuple(tensor.shape)}, {tensor.stride()}, {offset})"
