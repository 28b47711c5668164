"""Writing through indices along one dimension: `scatter`, `scatter_add`, `scatter_reduce` and `index_add`.

PyTorch's GPU kernels for these take their elements in no fixed order, and so do ours.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.dtypes import HALVES, as_bits, can_cast, compute_type, divide, guard_fits, held_as
from ..core.language import jit, tl
from ..core.overlap import write_anywhere
from ..core.plan import Decline, Device, Plan, Scalar, ScalarArgument, Tensor, integer, require
from ..core.registry import register_with_in_place
from ..engines.indirect import Indexed, Source, map_indirect
from ..engines.pointwise import identity, map_elements
from ..engines.scattered_writes import add, maximum, minimum
from .arguments import BY_ELEMENT, BY_ROW, at_least_1d, by_element, by_slice, check_bounds, require_on_device

aten = torch.ops.aten

_WRITES = {"sum": add, "mean": add, "amax": maximum, "amin": minimum}


@jit
def _scaled(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return x * alpha


@jit
def _averaged(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    return divide(total, tl.maximum(count, 1))


def _result(plan: Plan, x: Tensor, in_place: bool, *read: Tensor) -> Tensor:
    """It starts out equal to `x`."""
    if in_place:
        write_anywhere(plan, x, read)
        return x
    out = plan.allocate(x.dtype, x.shape)
    map_elements(plan, identity, as_bits(out), [as_bits(x)], as_bits(x).dtype)
    return out


def _corner(plan: Plan, x: Tensor, index: Tensor, src: Tensor) -> Tensor:
    """The part of `src` that the index covers."""
    require_on_device(plan, x, index, src)
    shape, src = at_least_1d(index).shape, at_least_1d(src)
    require(src.dtype == x.dtype and len(src.shape) == len(shape) and all(map(int.__le__, shape, src.shape)))
    return src.view(shape, src.strides)


def _check_bounds(plan: Plan, x: Tensor, dim: int, index: Tensor) -> None:
    """`gather` raises the same error."""
    check_bounds(plan, aten.gather.out, x, dim, index, like=x.view(index.shape, index.strides))


def scalar_source(plan: Plan, value: Scalar, dtype: torch.dtype) -> ScalarArgument:
    """To be converted to `dtype`."""
    if value.dtype.is_complex:
        raise Decline("complex dtype")
    guard_fits(plan, value, dtype)
    if not value.dtype.is_floating_point:
        guard_fits(plan, value, torch.int64)
        return value.passed_as(torch.int64)
    return value.passed_as(compute_type(dtype) if dtype.is_floating_point else torch.float64)


def _sums_halves(device: Device) -> bool:
    """The sum is the only atomic in half precision. On the CPU, PyTorch keeps even that in fp32."""
    return device.type != "cpu"


def _accumulate(
    plan: Plan, x: Tensor, read: Sequence[Tensor], in_place: bool, write: Any, into: Callable[[Tensor], None]
) -> Tensor:
    """The result, once `into` has combined the source with a tensor that starts out equal to `x`."""
    if x.dtype.itemsize < 4 and x.dtype not in HALVES:
        raise Decline("unsupported dtype")  # no atomics are so narrow
    if write is add and x.dtype.is_floating_point:
        plan.uses_atomics()
    if x.dtype not in HALVES or (write is add and _sums_halves(plan.device)):
        out = _result(plan, x, in_place, *read)
        into(out)
        return out
    out = _result(plan, x, True, *read) if in_place else plan.allocate(x.dtype, x.shape)
    wide = plan.allocate(torch.float32, x.shape)
    map_elements(plan, identity, wide, [x], wide.dtype)
    into(wide)
    map_elements(plan, identity, out, [wide], wide.dtype)
    return out


@register_with_in_place("scatter.src", "scatter", covers="A tensor or a number as the source", example=BY_ELEMENT)
def scatter(plan: Plan, x: Tensor, dim: int, index: Tensor, src: Tensor, in_place: bool = False) -> Tensor:
    source = _corner(plan, x, index, src)
    _check_bounds(plan, x, dim, index)
    plan.uses_atomics()  # which of several writes to one place stays
    out = _result(plan, x, in_place, index, src)
    shape, target = by_element(as_bits(out), dim, index)
    map_indirect(plan, identity, shape, [target], [as_bits(source)])
    return out


@register_with_in_place("scatter.value", "scatter", example=BY_ELEMENT)
def scatter_value(plan: Plan, x: Tensor, dim: int, index: Tensor, value: Scalar, in_place: bool = False) -> Tensor:
    require_on_device(plan, x, index)
    _check_bounds(plan, x, dim, index)
    out = _result(plan, x, in_place, index)
    shape, target = by_element(out, dim, index)
    map_indirect(plan, identity, shape, [target], [scalar_source(plan, value, x.dtype)])
    return out


@register_with_in_place(
    "scatter_reduce.two",
    "scatter_reduce",
    covers="`sum`, `amax`, `amin`, and `mean` of floats, with or without `include_self`",
    example=BY_ELEMENT,
)
def scatter_reduce(
    plan: Plan, x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool, in_place: bool = False
) -> Tensor:
    source, write = _corner(plan, x, index, src), _WRITES.get(reduce)
    if write is None or (reduce == "mean" and not x.dtype.is_floating_point):
        raise Decline("unsupported reduction")
    if write is not add and x.dtype in HALVES and x.numel > 2 * index.numel:
        raise Decline("native is faster")  # than taking all of `x` through fp32
    _check_bounds(plan, x, dim, index)

    def into(out: Tensor) -> None:
        shape, target = by_element(out, dim, index)
        if not include_self:
            map_indirect(plan, identity, shape, [target], [held_as(_neutral(reduce, out.dtype), out.dtype)])
        map_indirect(plan, identity, shape, [target], [source], write)
        if reduce == "mean":
            counts = _counts(plan, target, dim, include_self)
            map_elements(plan, _averaged, target.tensor, [target.tensor, counts], compute_type(out.dtype))

    return _accumulate(plan, x, (index, src), in_place, write, into)


def _neutral(reduce: str, dtype: torch.dtype) -> float:
    if reduce in ("sum", "mean"):
        return 0
    limits = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return limits[reduce == "amin"]


def _counts(plan: Plan, target: Indexed, dim: int, include_self: bool) -> Tensor:
    """Of the terms in each element. A whole row that an expanded index sends to one place is counted once."""
    index = target.lookups[0].indices
    sizes, shape = list(target.tensor.shape), list(index.shape)
    for other, stride in enumerate(index.strides):
        if not stride and other != dim % len(sizes) and shape[other] == sizes[other]:
            sizes[other] = shape[other] = 1
    counts = plan.allocate(torch.int32, sizes)
    map_elements(plan, identity, counts, [integer(int(include_self))], counts.dtype)
    counted, tally = by_element(counts, dim, index.view(shape, index.strides))
    map_indirect(plan, identity, counted, [tally], [integer(1)], add)
    return counts


@register_with_in_place("scatter_add", "scatter_add", covers="Floats, int32 and int64", example=BY_ELEMENT)
def scatter_add(plan: Plan, x: Tensor, dim: int, index: Tensor, src: Tensor, in_place: bool = False) -> Tensor:
    return scatter_reduce(plan, x, dim, index, src, "sum", True, in_place)


@register_with_in_place("index_add", "index_add", covers="Floats, int32 and int64, with `alpha`", example=BY_ROW)
def index_add(
    plan: Plan, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Scalar, in_place: bool = False
) -> Tensor:
    require_on_device(plan, x, index, source)
    require(source.dtype == x.dtype and alpha.dtype != torch.bool and can_cast(alpha.dtype, x.dtype))
    require(source.shape == (by_slice(x, dim, index)[0] if x.shape else ()))
    check_bounds(plan, aten.index_add.out, x, dim, index, source, like=x)
    sources: list[Source] = [source, scalar_source(plan, alpha, x.dtype)]

    def into(out: Tensor) -> None:
        shape, target = by_slice(out, dim, index)
        map_indirect(plan, _scaled, shape, [target], sources, add)

    return _accumulate(plan, x, (index, source), in_place, add, into)
