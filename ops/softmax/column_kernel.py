"""Softmax and its kin down long columns. The reduction engine finds each one's total, and a map gives the results.

A program for each block of columns would leave most of the device idle, and read too few bytes of each row.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..core.addressing import cdiv, dims_of, operand, power_of_two
from ..core.dtypes import compute_type
from ..core.language import jit, tl
from ..core.plan import Plan, cached, integer
from ..engines.columns import ColumnLayout, Extent, map_columns, place_of
from ..engines.combiners import SUM, exponentials
from ..engines.reduction import Reduction, chain_for, reduce_into
from ..engines.row_view import Matrices
from .terms import Mode, result

LONG_COLUMN = 1024
"""Up to here a block of columns is still in cache for its second reading, and one launch is the quicker."""


@jit
def _product(values: tl.tuple, parameters: tl.tuple) -> tl.tensor:
    return values[0] * values[1]


@jit
def _statistics(state: tl.tuple, parameters: tl.tuple) -> tl.tuple:
    """An infinite element spoils its whole column, as in PyTorch."""
    top, total = state
    return top, tl.where(total == float("inf"), float("nan"), total)


@jit
def _result(constants: tl.tuple, values: tl.tuple) -> tl.tensor:
    statistics, MODE = constants
    return result(values[0], values[len(values) - 1], statistics[0], statistics[len(statistics) - 1], MODE)


@jit
def column_softmax(
    sources: tl.tuple,
    statistics: tl.tuple,
    out: tl.tuple,
    extent: tl.tuple,
    TILE: tl.tuple,
    MODE: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    """`statistics` are each column's maximum and total, or in a backward pass its total alone."""
    place = place_of(tl.program_id(0).to(INDEX), extent, TILE, False)
    # Loaded as a whole tile, they take its layout. A single row would impose its own, through shared memory.
    column = tl.broadcast_to(place.column, (TILE.rows, TILE.columns))
    loaded = [tl.load(statistic + column, place.present, 1) for statistic in statistics]
    map_columns(out, sources, (loaded, MODE), _result, place, extent, TILE, loaded[0].dtype)


class MapTile(NamedTuple):
    """For a program of 128 threads."""

    row_bytes: int
    subtiles: int
    stages: int
    resident: int
    """Programs on each multiprocessor."""


def map_tile(operands: int) -> MapTile:
    """The programs sweep back through memory, and so meet what the reduction has left in cache."""
    return MapTile(256, 8 // operands, 1, 16)


@cached
def _layout(lanes: int, vector: int, subtiles: int, stages: int) -> ColumnLayout:
    return ColumnLayout(max(1, 128 * vector // lanes), lanes, tuple(range(subtiles)), stages)


def map_long_columns(plan: Plan, matrices: Matrices, mode: Mode, index: torch.dtype) -> None:
    """What `Matrices` calls a row is a column here, as it is in memory."""
    sources = matrices.tensors[:-1]
    x, columns, rows, compute = sources[0], matrices.rows, matrices.width, compute_type(sources[0].dtype)
    axis = len(x.shape) - 1
    if not mode.backward:
        combiner, read = exponentials(mode.half, _statistics), sources
    elif mode.log:
        combiner, read = SUM, sources[:1]
    else:
        # The saved result comes first to decide the order of reading, since a gradient is often expanded.
        combiner, read = SUM._replace(term=_product), sources[::-1]
    types = (compute,) * (1 if mode.backward else 2)
    statistics = tuple([plan.allocate(dtype, (columns,)) for dtype in types])
    reduce_into(
        plan, Reduction(combiner, x.dtype, types, chain=chain_for(matrices.tensors[-1].dtype)), read, [axis], statistics
    )

    row_bytes, subtiles, stages, resident = map_tile(len(sources))
    # A tensor that is contiguous the other way needs a square tile.
    crossed = any([tensor.strides[-1] == 1 for tensor in matrices.tensors])
    lanes = min(matrices.run, power_of_two(columns), 32 if crossed else row_bytes // x.dtype.itemsize)
    layout, blocks = _layout(lanes, x.vector, subtiles, stages), cdiv(columns, lanes)
    splits = min(cdiv(rows, layout.rows * subtiles), max(1, resident * plan.device.multiprocessors // blocks))
    if blocks > 2 * plan.device.multiprocessors:
        splits = cdiv(rows, 1024)  # no wave is whole, so short programs even out the last
    *operands, target = [
        operand(tensor, (), dims_of(tensor, axis), dims_of(tensor, 0, axis)) for tensor in matrices.tensors
    ]
    plan.launch(
        column_softmax,
        blocks * splits,
        sources=tuple(operands),
        statistics=statistics,
        out=target,
        extent=Extent(
            integer(rows, x.vector if crossed else 1), matrices.rows_argument, integer(lanes, x.vector), integer(splits)
        ),
        TILE=layout,
        MODE=mode,
        INDEX=index,
        threads=128,
    )
