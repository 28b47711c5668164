"""Forward pass of the norms on rows too wide for registers. Each split of a row is read twice, once from cache."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...core.addressing import cdiv, lie_alike, locate, offsets
from ...core.dtypes import convert
from ...core.language import jit, tl
from ...core.plan import Number, Operand, Plan, ScalarArgument, integer
from ...engines.moments import Statistics, inverse_deviation, pooled, record, streamed
from ...engines.rows import NO_EPILOGUE, Epilogue
from ...engines.split_rows import SplitTile, allocate_workspace, exchange, nothing_known


class SplitLayout(NamedTuple):
    """A tile as `split_norm` takes it."""

    lanes: int
    subtiles: tuple[int, ...]
    """A step of the first reading takes these, of `lanes` columns each."""
    columns: int
    """In a step of the second reading."""
    slots: int
    alike: bool
    """x and y share their offsets."""
    one_channel: bool
    """A row has a single weight and bias."""
    long_channels: bool


@jit
def _parameter(
    parameter: tl.tuple,
    row: tl.tensor,
    first: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    spatial_size: tl.tensor,
    LONG_CHANNELS: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tensor:
    """A row norm's parameters have a value for each column. A group norm's have one for each channel."""
    if spatial_size is None:
        return tl.load(parameter[0] + offsets(parameter, (column,)), column < width, 0).to(COMPUTE)
    elif LONG_CHANNELS:
        # The columns lie in at most two channels.
        channel = first // spatial_size
        boundary = (channel + 1) * spatial_size
        early = tl.load(parameter[0] + offsets(parameter, (row, channel)))
        late = tl.load(parameter[0] + offsets(parameter, (row, channel + 1)), boundary < width, 0)
        return tl.where(column < boundary, early.to(COMPUTE), late.to(COMPUTE))
    else:
        # Without a mask, the compiler loads once for each vector.
        channel = locate(column, (0, spatial_size, 1))
        return tl.load(parameter[0] + offsets(parameter, (row, tl.where(column < width, channel, 0)))).to(COMPUTE)


@jit
def split_norm(
    x: tl.tuple,
    y: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    statistics: tl.tuple,
    eps: tl.tensor,
    epilogue: tl.tuple,
    EPILOGUE: tl.constexpr,
    workspace: tl.tuple,
    width: tl.tensor,
    length: tl.tensor,
    spatial_size: tl.tensor,
    TILE: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    """One program for each split of a row, of this `length`. Without a `workspace`, that is the whole row."""
    COMPUTE: tl.constexpr = eps.dtype
    COLUMNS: tl.constexpr = TILE.columns
    CENTRE: tl.constexpr = statistics.means is not None
    splits = tl.cdiv(width, length).to(tl.int32)
    row, own = (tl.program_id(0) // splits).to(INDEX), tl.program_id(0) % splits
    if workspace is None:
        mean, variance = streamed(x, row, 0, width, TILE.lanes, TILE.subtiles, CENTRE, COMPUTE)
    else:
        split, known = own, nothing_known(workspace, splits, TILE.slots)
        while split < splits:
            skipped = split.to(INDEX) * length
            count = tl.minimum(length, width - skipped)
            centre, spread = streamed(x, row, skipped, count, TILE.lanes, TILE.subtiles, CENTRE, COMPUTE)
            split, known = exchange(workspace, known, row, splits, own, split, centre, spread * count)
        slot = tl.arange(0, TILE.slots).to(INDEX)
        counts = tl.where(slot < splits, tl.minimum(length, width - slot * length), 0).to(COMPUTE)
        means, squares = [words.to(COMPUTE, bitcast=True) for words in known]
        mean, variance = pooled(counts, means, squares, width)
    rstd = inverse_deviation(variance, eps)
    record(statistics, row, own == 0, mean, variance, rstd)

    scale, shift = rstd, None
    if TILE.one_channel:
        if weight is not None:
            scale *= tl.load(weight[0] + offsets(weight, (row,))).to(COMPUTE)
        if bias is not None:
            shift = tl.load(bias[0] + offsets(bias, (row,))).to(COMPUTE)
    start = own.to(INDEX) * length
    steps = tl.cdiv(tl.minimum(length, width - start), COLUMNS)
    for step in range(steps):
        # Backwards, since the end of the row was read last.
        first = start + (steps - 1 - step) * COLUMNS
        column = first + tl.arange(0, COLUMNS)
        live = column < width
        at = offsets(x, (row, column))
        values = (tl.load(x[0] + at, live, eviction_policy="evict_first").to(COMPUTE) - mean) * scale
        if weight is not None and not TILE.one_channel:
            values *= _parameter(weight, row, first, column, width, spatial_size, TILE.long_channels, COMPUTE)
        if bias is not None:
            if TILE.one_channel:
                values += shift
            else:
                values += _parameter(bias, row, first, column, width, spatial_size, TILE.long_channels, COMPUTE)
        if EPILOGUE is not None:
            rows = row + tl.zeros((1, 1), INDEX)
            values *= tl.reshape(
                EPILOGUE(epilogue, rows, rows >= 0, first, column[None, :], live[None, :], COMPUTE), (COLUMNS,)
            )
        y_pointers = y[0] + (at if TILE.alike else offsets(y, (row, column)))
        tl.store(y_pointers, convert(values, y[0].dtype.element_ty), live, eviction_policy="evict_first")


def split_tile(width: int, itemsize: int) -> SplitTile:
    """Small splits keep what is in flight within the cache. Half precision needs larger ones to repay the exchange."""
    if width * itemsize <= 2**16 or width * itemsize > 2**22:
        return SplitTile(256, 4, 4)
    if itemsize == 2 and width > 2**20:
        return SplitTile(256, 4, 8)
    return SplitTile(128, 4, 4) if itemsize == 2 else SplitTile(128, 8, 1)


def normalise_split_rows(
    plan: Plan,
    *,
    x: Operand,
    y: Operand,
    weight: Operand | None,
    bias: Operand | None,
    statistics: Statistics,
    eps: ScalarArgument | Number,
    rows: int,
    width: int,
    index: torch.dtype,
    epilogue: Epilogue = NO_EPILOGUE,
    spatial_size: int = 0,
) -> None:
    """Only a group norm has a `spatial_size`."""
    device, vector = plan.device, x.tensor.vector
    tile = split_tile(width, x.tensor.dtype.itemsize)
    lanes = tile.threads * vector
    columns = lanes * tile.vectors
    length = columns * max(tile.steps, cdiv(width, columns * tile.most_splits(device, rows)))
    splits = cdiv(width, length)
    if epilogue is not NO_EPILOGUE or spatial_size < columns:
        columns = lanes * min(2, tile.vectors)  # an epilogue or a parameter for each element takes registers
    plan.launch(
        split_norm,
        rows * splits,
        x=x,
        y=y,
        weight=weight,
        bias=bias,
        statistics=statistics,
        eps=eps,
        epilogue=epilogue.arguments,
        EPILOGUE=epilogue.function,
        workspace=allocate_workspace(plan, x.tensor, rows, splits),
        width=integer(width, vector),
        length=integer(length, vector),
        spatial_size=integer(spatial_size, vector) if spatial_size else None,
        TILE=SplitLayout(
            *(lanes, tuple(range(tile.vectors)), columns, tile.slots(device)),
            alike=lie_alike(x, y),
            one_channel=spatial_size == width,
            long_channels=spatial_size >= columns,
        ),
        INDEX=index,
        threads=tile.threads,
    )
