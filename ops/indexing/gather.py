"""Reading through indices: `gather`, `index_select`, which is behind `embedding`, and `x[indices]`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..core.dtypes import as_bits
from ..core.plan import Plan, Tensor, contiguous_strides
from ..core.registry import register
from ..core.strides import copy_strides, lies_as, result_strides, unsqueezed
from ..engines.indirect import Indexed, map_indirect
from ..engines.pointwise import identity
from .arguments import (
    BY_ELEMENT,
    BY_ROW,
    Subscript,
    by_element,
    by_slice,
    check_bounds,
    require_on_device,
    subscript,
)

aten = torch.ops.aten


def _read(plan: Plan, out: Tensor, shape: tuple[int, ...], table: Indexed) -> Tensor:
    map_indirect(plan, identity, shape, [as_bits(out)], [table._replace(tensor=as_bits(table.tensor))])
    return out


@register("gather", "gather", covers="Any dimension and strides; an int64 or int32 index", example=BY_ELEMENT)
def gather(plan: Plan, x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    require_on_device(plan, x, index)
    shape, table = by_element(x, dim, index)
    out = plan.allocate(x.dtype, index.shape)
    check_bounds(plan, aten.gather.out, x, dim, index, like=out)
    return _read(plan, out, shape, table)


@register(
    "index_select",
    "index_select",
    "embedding",
    covers="Any dimension and strides. `embedding` calls it, so either name selects both",
    example=BY_ROW,
)
def index_select(plan: Plan, x: Tensor, dim: int, index: Tensor) -> Tensor:
    require_on_device(plan, x, index)
    shape, table = by_slice(x, dim, index)
    out = plan.allocate(x.dtype, shape if x.shape else ())
    check_bounds(plan, aten.index_select.out, x, dim, index, like=out)
    return _read(plan, out, shape, table)


@register(
    "index.Tensor",
    "index",
    covers="`x[indices]` with integer tensors on the device: several, broadcast, negative, adjacent or not",
    example=BY_ROW,
)
def index(plan: Plan, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    chosen = subscript(plan, x, indices)
    shape, table = chosen.reaching(x)
    takes_rows = not chosen.before and len(chosen.common) == len(chosen.selected) == 1 and 1 not in shape
    if takes_rows and x.strides == contiguous_strides(x.shape):
        out = plan.allocate(x.dtype, shape)  # the number of rows often follows the data, so this is planned often
    else:
        operands = [x.view(shape, table.strides), *_as_iterated(plan, chosen)]
        out = plan.allocate(x.dtype, shape, result_strides(operands, shape))
    check_bounds(plan, aten.index.Tensor_out, x, indices, like=out)
    return _read(plan, out, shape, table)


def _as_iterated(plan: Plan, chosen: Subscript) -> list[Tensor]:
    """The indices after the copies that PyTorch makes of them, which have a say in the result's strides."""
    indices = [one if one.dtype == torch.int64 else one.view(one.shape, copy_strides(one)) for one in chosen.indices]
    indices = [unsqueezed(one, len(chosen.before), len(chosen.after)) for one in indices]
    if plan.device.type == "cpu" or all([one.strides == indices[0].strides for one in indices]):
        return indices
    plain = contiguous_strides(indices[0].shape)
    return [one if lies_as(one, plain) else one.view(one.shape, plain) for one in indices]
