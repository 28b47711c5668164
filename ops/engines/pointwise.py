"""The pointwise engine: `out = function(*operands)` for any broadcasting, strides and dtypes.

Elements are visited in the output's memory order. If an operand is fastest along another dimension, programs take
2-D tiles instead, so that every tensor is still read along its own fast dimension.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.addressing import cdiv, index_type, merge, offsets, operand, vector_within
from ..core.dtypes import can_cast, compute_type, convert, guard_fits
from ..core.language import compiled_with, jit, tl
from ..core.overlap import write_in_place
from ..core.plan import VECTOR_BYTES, Number, Operand, Plan, Scalar, Tensor, cached, integer, require
from ..core.strides import broadcast_shape, broadcast_strides, copy_strides, result_strides

LARGE = 2**22
"""Elements from which a better fitting tile repays its compilation. Fewer take about as long as their launch."""

_keeping_denormals = compiled_with(enable_reflect_ftz=False)


@jit
def _fetch(
    source: tl.tuple, indices: tl.tuple, mask: tl.tensor, COMMON: tl.constexpr, COMPUTE: tl.constexpr
) -> tl.tensor:
    if len(source) > 1:
        pointers = source[0] + offsets(source, indices)
        # Masked lanes hold 1, so that they divide safely.
        value = convert(tl.load(pointers) if mask is None else tl.load(pointers, mask, 1), COMMON)
    elif source[0].dtype.is_ptr():
        value = convert(tl.load(source[0]), COMMON)
    elif COMMON.is_floating():
        # As in PyTorch, a host scalar is not rounded to half precision first.
        value = source[0]
    else:
        value = convert(source[0], COMMON)
    return convert(value, COMPUTE)


@jit
def _apply(
    outs: tl.tuple,
    sources: tl.tuple,
    indices: tl.tuple,
    mask: tl.tensor,
    FUNCTION: tl.constexpr,
    INNER: tl.constexpr,
    COMMON: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> None:
    values = [_fetch(source, indices, mask, COMMON, COMPUTE) for source in sources]
    results = FUNCTION(*values) if INNER is None else FUNCTION(INNER, *values)
    for i in tl.static_range(len(outs)):
        result = convert(convert(results[i] if len(outs) > 1 else results, COMMON), outs[i][0].dtype.element_ty)
        tl.store(outs[i][0] + offsets(outs[i], indices), result, mask)


@_keeping_denormals
@jit
def pointwise_linear(
    outs: tl.tuple,
    sources: tl.tuple,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    FUNCTION: tl.constexpr,
    INNER: tl.constexpr,
    COMMON: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(INDEX) * BLOCK
    index = start + tl.arange(0, BLOCK)
    # Only the last program takes a mask, so an odd count costs the others no vector loads.
    if start + BLOCK <= count:
        _apply(outs, sources, (index,), None, FUNCTION, INNER, COMMON, COMPUTE)
    else:
        _apply(outs, sources, (index,), index < count, FUNCTION, INNER, COMMON, COMPUTE)


@_keeping_denormals
@jit
def pointwise_tiled(
    outs: tl.tuple,
    sources: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    TILE: tl.tuple,
    FUNCTION: tl.constexpr,
    INNER: tl.constexpr,
    COMMON: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(INDEX)
    across, down = tl.cdiv(columns, TILE.columns), tl.cdiv(rows, TILE.rows)
    column = program % across * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    row = program // across % down * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    batch = program // across // down
    _apply(outs, sources, (batch, row, column), (row < rows) & (column < columns), FUNCTION, INNER, COMMON, COMPUTE)


@jit
def identity(value: tl.tensor) -> tl.tensor:
    return value


class Tile(NamedTuple):
    rows: int
    columns: int
    threads: int


@cached
def linear_tile(itemsize: int) -> Tile:
    """`itemsize` is that of the narrowest tensor, which should get a whole vector in each thread."""
    return Tile(1, 128 * max(8, VECTOR_BYTES // itemsize), 128)


@cached
def square_tile(rows: int, columns: int, large: bool) -> Tile:
    """Square, unless one side is short or leaves many lanes idle. There are few shapes, to bound the compilations."""
    area, shortest = 4096, min(rows, columns)
    if shortest <= 16:
        short = 4 if shortest <= 4 else 16
        return Tile(short, area // short, 256) if rows < columns else Tile(area // short, short, 256)
    square = Tile(64, 64, 256)
    if not large:
        return square
    oblong = min(Tile(32, 128, 256), Tile(128, 32, 256), key=lambda tile: _covered(rows, columns, tile))
    # Idle lanes keep fewer loads in flight, but a side of 32 halves the length of each run in memory.
    return oblong if 1.15 * _covered(rows, columns, oblong) < _covered(rows, columns, square) else square


def _covered(rows: int, columns: int, tile: Tile) -> int:
    return cdiv(rows, tile.rows) * tile.rows * cdiv(columns, tile.columns) * tile.columns


def elementwise(
    plan: Plan,
    function: Any,
    operands: Sequence[Tensor | Scalar],
    common: torch.dtype,
    parameters: Sequence[Scalar | Number] = (),
    in_place: bool = False,
    *,
    inner: Any = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Plan an ATen op that converts `operands` to `common` and returns `function(*operands, *parameters)`.

    The result has the dtype `common` too, unless given its own.
    """
    dtype = dtype or common
    if in_place:
        out = operands[0]
        require(isinstance(out, Tensor) and out.shape == broadcast_shape(operands) and can_cast(dtype, out.dtype))
        assert isinstance(out, Tensor)
        write_in_place(plan, out, operands[1:])
    else:
        out = allocate_result(plan, operands, common, dtype)
    map_elements(plan, function, out, [*operands, *parameters], common, inner)
    return out


def allocate_result(plan: Plan, operands: Sequence[Tensor | Scalar], common: torch.dtype, dtype: torch.dtype) -> Tensor:
    shape = broadcast_shape(operands)
    layouts = [promoted(source, common) for source in operands] if plan.device.type == "cpu" else operands
    return plan.allocate(dtype, shape, result_strides(layouts, shape))


def promoted(source: Tensor | Scalar, common: torch.dtype) -> Tensor | Scalar:
    """Some of PyTorch's kernels, and all on the CPU, promote by copying. The result follows the strides of the copy."""
    if isinstance(source, Tensor) and source.dtype != common:
        return source.view(source.shape, copy_strides(source))
    return source


def map_elements(
    plan: Plan,
    function: Any,
    out: Tensor | Sequence[Tensor],
    sources: Sequence[Tensor | Scalar | Number],
    common: torch.dtype,
    inner: Any = None,
) -> None:
    """Launch `out[...] = function(*sources)`. The sources broadcast to `out`, which may be several of one shape.

    An `inner` Triton function is passed to `function` first.
    """
    outs = [out] if isinstance(out, Tensor) else out
    shape, compute = outs[0].shape, compute_type(common)
    tensors = [*outs, *[source for source in sources if isinstance(source, Tensor) and source.shape]]
    itemsize = min([tensor.dtype.itemsize for tensor in tensors])
    axes, operands = joint_layout(tensors)
    remaining = iter(operands[len(outs) :])
    arguments = tuple(
        [
            next(remaining) if isinstance(source, Tensor) and source.shape else (_single_value(plan, source, compute),)
            for source in sources
        ]
    )
    targets, index = tuple(operands[: len(outs)]), index_type(*tensors)

    if len(axes) == 1:
        count, tile = outs[0].numel, linear_tile(itemsize)
        block = plan.device.coarsened(tile.columns, 1, lambda side: cdiv(count, side))
        plan.launch(
            pointwise_linear,
            cdiv(count, block),
            outs=targets,
            sources=arguments,
            count=integer(count),
            BLOCK=block,
            FUNCTION=function,
            INNER=inner,
            COMMON=common,
            COMPUTE=compute,
            INDEX=index,
            threads=tile.threads,
        )
    else:
        batch, rows, columns = [math.prod([shape[dim] for dim in axis]) for axis in axes]
        tile, vector = square_tile(rows, columns, outs[0].numel >= LARGE), VECTOR_BYTES // itemsize
        plan.launch(
            pointwise_tiled,
            batch * cdiv(rows, tile.rows) * cdiv(columns, tile.columns),
            outs=targets,
            sources=arguments,
            rows=integer(rows, vector),
            columns=integer(columns, _column_vector(shape, axes, vector)),
            TILE=tile,
            FUNCTION=function,
            INNER=inner,
            COMMON=common,
            COMPUTE=compute,
            INDEX=index,
            threads=tile.threads,
        )


def joint_layout(tensors: Sequence[Tensor]) -> tuple[list[list[int]], list[Operand]]:
    """The dimensions on each axis, one axis or three for tiles, and the operands. The first tensor is the output."""
    out, shape = tensors[0], tensors[0].shape
    strides = [broadcast_strides(tensor, shape) for tensor in tensors]
    order = sorted([dim for dim, size in enumerate(shape) if size > 1], key=out.strides.__getitem__)
    axes = tile_axes(shape, order, strides) or [order]
    return axes, [
        operand(
            tensor,
            *[merge([(shape[dim], steps[dim]) for dim in axis]) for axis in axes],
            vector=_column_vector(shape, axes, tensor.vector) if tensor.strides == out.strides else 0,
        )
        for tensor, steps in zip(tensors, strides, strict=True)
    ]


def _column_vector(shape: Sequence[int], axes: list[list[int]], vector: int) -> int:
    """Storing a batch of images an element at a time is slow enough to repay a kernel for half vectors."""
    if len(axes) == 1:
        return vector
    batch_dims, _, column_dims = axes
    if not batch_dims:
        return vector
    columns = math.prod([shape[dim] for dim in column_dims])
    return vector_within(columns, vector) if columns > 64 else vector


def _single_value(plan: Plan, source: Tensor | Scalar | Number, compute: torch.dtype) -> Any:
    if not isinstance(source, Scalar):
        return source
    if compute.is_floating_point:
        return source.passed_as(compute)
    if source.dtype.is_floating_point:
        return source.passed_as(torch.float64)
    guard_fits(plan, source, torch.int64)
    return source.passed_as(torch.int64)


def tile_axes(shape: Sequence[int], order: list[int], strides: Sequence[Sequence[int]]) -> list[list[int]] | None:
    """The batch, row and column dimensions of a 2-D tiling, if some source is not fastest where the output is."""
    for steps in strides[1:]:
        if len(order) < 2 or steps[order[0]] <= 1:
            continue
        fastest = min([dim for dim in order if steps[dim]], key=steps.__getitem__)
        if fastest != order[0]:
            split = order.index(fastest)
            columns, rows = _run(shape, order[:split], strides), _run(shape, order[split:], strides)
            if _wastes_tiles(shape, rows, columns):
                return None
            return [[dim for dim in order if dim not in columns and dim not in rows], rows, columns]
    return None


def _wastes_tiles(shape: Sequence[int], *axes: list[int]) -> bool:
    """Many small matrices are better read in the output's order, since the cache then holds each one."""
    rows, columns = [math.prod([shape[dim] for dim in axis]) for axis in axes]
    return _covered(rows, columns, square_tile(rows, columns, False)) > 4 * rows * columns and math.prod(shape) >= 2**18


def _run(shape: Sequence[int], dims: list[int], strides: Sequence[Sequence[int]]) -> list[int]:
    """The leading `dims` that merge into one in every tensor."""
    for count in range(1, len(dims)):
        inner, outer = dims[count - 1], dims[count]
        if any(steps[inner] * shape[inner] != steps[outer] for steps in strides):
            return dims[:count]
    return dims
