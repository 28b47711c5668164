"""`x[indices] = values`, and with `accumulate` the gradient of `x[indices]`, which PyTorch sums in a fixed order."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..core.dtypes import as_bits
from ..core.overlap import write_anywhere
from ..core.plan import Decline, Plan, Scalar, Tensor, require
from ..core.registry import register
from ..core.strides import broadcast_shape, broadcast_strides
from ..engines.indirect import map_indirect
from ..engines.pointwise import identity, map_elements
from ..engines.scattered_writes import add
from ..engines.segments import sum_segments
from .arguments import BY_ROW, Subscript, check_bounds, subscript
from .scatter import scalar_source


@register(
    "_index_put_impl_",
    "index_put",
    "index_put_",
    covers="`x[indices] = values` with the indices that `index` takes. `accumulate` for floats, int32 and int64",
    example=BY_ROW,
)
def index_put(
    plan: Plan, x: Tensor, indices: Sequence[Tensor | None], values: Tensor | Scalar, accumulate: bool, unsafe: bool
) -> Tensor:
    chosen = subscript(plan, x, indices)
    shape, target = chosen.reaching(x)
    reached = x.view(shape, target.strides)
    require(values.dtype == x.dtype and broadcast_shape((reached, values)) == shape)
    write_anywhere(plan, x, (values, *chosen.indices))
    check_bounds(plan, torch.ops.aten.index.Tensor_out, x, indices, like=reached)
    if isinstance(values, Scalar) and not accumulate:
        map_indirect(plan, identity, shape, [target], [scalar_source(plan, values, x.dtype)])
        return x
    if isinstance(values, Scalar):
        number, values = values, plan.allocate(x.dtype, ())
        map_elements(plan, identity, values, [number], x.dtype)
    if not accumulate:
        if values.span > 1:
            plan.uses_atomics()  # which of several writes to one place stays
        map_indirect(plan, identity, shape, [target._replace(tensor=as_bits(x))], [as_bits(values)])
    elif x.dtype.is_floating_point:
        _sum_in_order(plan, x, chosen, values.view(shape, broadcast_strides(values, shape)))
    elif x.dtype.itemsize >= 4:
        map_indirect(plan, identity, shape, [target], [values], add)
    else:
        raise Decline("unsupported dtype")
    return x


def _sum_in_order(plan: Plan, x: Tensor, chosen: Subscript, values: Tensor) -> None:
    start, rank = len(chosen.before), len(chosen.common)
    target = _permuted(x, chosen.selected + chosen.before + chosen.after)
    source = _permuted(values, [*range(start, start + rank), *range(start), *range(start + rank, len(values.shape))])
    sum_segments(plan, target, source, chosen.lookups(x, 0), rank, onto=True)


def _permuted(tensor: Tensor, dims: list[int]) -> Tensor:
    return tensor.view([tensor.shape[dim] for dim in dims], [tensor.strides[dim] for dim in dims])
