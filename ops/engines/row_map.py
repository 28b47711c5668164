"""A map over a matrix with a few constants for each row, which are loaded once for a tile and not for each element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..core.addressing import as_vector, cdiv, dims_of, index_type, offsets, operand, power_of_two, vector_within
from ..core.dtypes import compute_type, convert
from ..core.language import jit, tl
from ..core.plan import Number, Plan, ScalarArgument, Tensor, integer
from .pointwise import Tile
from .rows import load_vector


@jit
def _constant(source: tl.tuple, row: tl.tensor, live: tl.tensor, COMPUTE: tl.constexpr) -> tl.tensor:
    if len(source) > 1:
        return load_vector(source, row, live, COMPUTE)
    else:
        return source[0]


@jit
def row_map(
    out: tl.tuple,
    x: tl.tuple,
    constants: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    BODY: tl.constexpr,
    TILE: tl.tuple,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    program, across = tl.program_id(0).to(INDEX), tl.cdiv(width, TILE.columns)
    row = program // across * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    column = program % across * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    mask = (row < rows) & (column < width)
    values = tl.load(x[0] + offsets(x, (row, column)), mask).to(COMPUTE)
    known = [_constant(source, row, row < rows, COMPUTE) for source in constants]
    tl.store(out[0] + offsets(out, (row, column)), convert(BODY(values, *known), out[0].dtype.element_ty), mask)


def row_map_tile(width: int, vector: int) -> Tile:
    """Four vectors a thread. The widest tile that leaves at most an eighth of its lanes idle, in steps of 4."""
    area = columns = 512 * vector
    while columns > 8 * vector and 8 * (-width % columns) > width:
        columns //= 4
    columns = min(columns, max(vector, power_of_two(width)))
    return Tile(area // columns, columns, 128)


def map_rows(
    plan: Plan, body: Any, out: Tensor, x: Tensor, axis: int, constants: Sequence[Tensor | Number | ScalarArgument]
) -> None:
    """Launch `out = body(x, *constants)`. A tensor among those has the shape of x before `axis`."""
    rows, width = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    tile, vector = row_map_tile(width, x.vector), vector_within(width, x.vector)
    tall = plan.device.coarsened(tile.rows, tile.columns, lambda side: cdiv(rows, side) * cdiv(width, tile.columns))
    plan.launch(
        row_map,
        cdiv(rows, tall) * cdiv(width, tile.columns),
        out=operand(out, dims_of(out, 0, axis), dims_of(out, axis), vector=vector),
        x=operand(x, dims_of(x, 0, axis), dims_of(x, axis), vector=vector),
        constants=tuple([as_vector(one) if isinstance(one, Tensor) else (one,) for one in constants]),
        rows=integer(rows),
        width=integer(width, vector),
        BODY=body,
        TILE=tile._replace(rows=tall),
        COMPUTE=compute_type(x.dtype),
        INDEX=index_type(x, out),
        threads=tile.threads,
    )
