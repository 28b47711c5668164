"""Where an output lies in the input, in PyTorch's float arithmetic, and the exact inverse that a gradient needs."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

import torch

from ..core.language import jit, tl
from ..core.plan import Decline, Number, integer, real

MAX_INVERTED = 2**20
"""Up to this size, inverting a coordinate in float32 is off by less than half an output."""


class Mapping(NamedTuple):
    """Output `o` lies at `(o + before) * scale - after`, rounded once."""

    size: Number
    resized: Number
    scale: Number
    inverse: Number
    before: Number
    after: Number
    rounds: bool
    """False if the scale is a power of two."""


@jit
def coordinate(output: tl.tensor, mapping: tl.tuple) -> tl.tensor:
    centre = output.to(mapping.scale.dtype) + mapping.before
    return tl.fma(centre, tl.broadcast_to(mapping.scale, centre.shape), tl.broadcast_to(-mapping.after, centre.shape))


@jit
def _first_at(target: tl.tensor, mapping: tl.tuple) -> tl.tensor:
    """The first output at or past the target. The forward's own arithmetic corrects the estimate."""
    bound = target.to(mapping.scale.dtype)
    estimate = tl.maximum((bound + mapping.after) * mapping.inverse - mapping.before, 0)
    if mapping.rounds:
        first = (estimate + 0.5).to(target.dtype)
        first += (coordinate(first, mapping) < bound).to(target.dtype)
    else:
        first = tl.ceil(estimate).to(target.dtype)
    return tl.minimum(first, mapping.resized)


@jit
def outputs_near(position: tl.tensor, BELOW: tl.constexpr, mapping: tl.tuple) -> tl.tuple:
    """The first output in [position - BELOW, position + 1), and their number. The last input gets the rest."""
    first = _first_at(position - BELOW, mapping)
    return first, tl.where(position == mapping.size - 1, mapping.resized, _first_at(position + 1, mapping)) - first


def scale_of(size: int, resized: int, factor: float | None, dtype: torch.dtype) -> float:
    """A factor outranks the ratio of the sizes."""
    return rounded(1 / factor if factor else size / resized, dtype)


def rounded(value: float, dtype: torch.dtype) -> float:
    return value if dtype == torch.float64 else struct.unpack("f", struct.pack("f", value))[0]


def mapping_of(size: int, resized: int, scale: float, before: float, after: float, dtype: torch.dtype) -> Mapping:
    return Mapping(
        integer(size),
        integer(resized),
        real(scale, dtype),
        real(1 / scale if scale else resized, dtype),
        real(before, dtype),
        real(after, dtype),
        rounds=math.frexp(scale)[0] != 0.5,
    )


def most_outputs_near(mapping: Mapping, below: int) -> int:
    """A bound on the count of `outputs_near`."""
    size, resized, _, inverse, before, after = [number.value for number in mapping[:6]]
    if max(size, resized) > MAX_INVERTED:
        raise Decline("too long for exact float32 coordinates")
    # Rounding can move an output across either end.
    slack = resized * 2.0**-22 if mapping.rounds else 0
    last = resized - math.ceil((size - 1 - below + after) * inverse - before - slack)
    return int(min(resized, max(math.ceil((below + 1) * inverse + 2 * slack), last)))
