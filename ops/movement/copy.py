"""`copy_`, which is behind `clone`, `contiguous` and `to`: any strides and any cast, on the pointwise engine."""

from __future__ import annotations

import torch

from ..core.dtypes import HALVES, as_bits, require_movable
from ..core.example import Example
from ..core.overlap import write_in_place
from ..core.plan import Decline, Plan, Scalar, Tensor, require
from ..core.registry import register
from ..core.strides import broadcast_shape
from ..engines.pointwise import identity, map_elements


def as_moved(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    return (as_bits(target), as_bits(source)) if source.dtype == target.dtype else (target, source)


def copy_elements(plan: Plan, target: Tensor, source: Tensor) -> None:
    target, source = as_moved(target, source)
    map_elements(plan, identity, target, [source], torch.float32 if source.dtype in HALVES else source.dtype)


_TRANSPOSING = Example(lambda x: dict(src=x.like(x.shape[::-1]).permute(*reversed(range(len(x.shape))))))


@register(
    "copy_",
    "copy",
    "clone",
    "contiguous",
    "to",
    covers="Any strides, broadcasting and cast within one device. The four names select the same overload",
    example=_TRANSPOSING,
)
def copy(plan: Plan, target: Tensor | Scalar, source: Tensor | Scalar, non_blocking: bool) -> Tensor:
    # A transfer from a host tensor may be asynchronous or captured, so its value cannot be read now.
    if isinstance(target, Scalar) or (isinstance(source, Scalar) and not source.wrapped):
        raise Decline("tensors on different devices")
    require_movable(plan, target.dtype, source.dtype)
    require(broadcast_shape((target, source)) == target.shape)
    write_in_place(plan, target, [source])
    if isinstance(source, Scalar):
        map_elements(plan, identity, target, [source], target.dtype)
    else:
        copy_elements(plan, target, source)
    return target
