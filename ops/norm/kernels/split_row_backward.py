"""The first pass of a row norm's backward when rows do not fit in registers: sum(h) and sum(h * n) along each row."""

from __future__ import annotations

from typing import Any

import torch

from ...core.addressing import cdiv, offsets
from ...core.dtypes import compute_type
from ...core.language import jit, tl
from ...core.plan import Device, Plan, Tensor, integer
from ...engines.rows import NO_EPILOGUE, Epilogue, RowTile, load_vector

MAX_SEGMENTS = 256


@jit
def gradient_sums(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    means: tl.tuple,
    rstds: tl.tuple,
    gate: tl.tuple,
    GATE: tl.constexpr,
    sums: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    segment: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    COMPUTE: tl.constexpr = sums.dtype.element_ty
    # Last rows first, so that the next launch starts on what is still in cache.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    segments = tl.cdiv(width, segment)
    row, start = program // segments * ROWS + tl.arange(0, ROWS)[:, None], program % segments * segment
    live = row < rows
    level = tl.zeros((ROWS, COLUMNS), COMPUTE)
    slope = tl.zeros((ROWS, COLUMNS), COMPUTE)
    for first in tl.range(start, tl.minimum(start + segment, width), COLUMNS, num_stages=STAGES):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask = column < width
        h = tl.load(grad[0] + offsets(grad, (row, column)), live & mask, 0).to(COMPUTE)
        if GATE is not None:
            h = GATE(gate, h, None, row, live, first, column, mask)
        if weight is not None:
            h *= load_vector(weight, column, mask, COMPUTE)
        level += h
        n = tl.load(x[0] + offsets(x, (row, column)), live & mask, 0).to(COMPUTE)
        if means is not None:
            n -= load_vector(means, row, live, COMPUTE)
        slope += h * (n * load_vector(rstds, row, live, COMPUTE))
    pair = sums + 2 * (row * segments + program % segments)
    tl.store(pair, tl.sum(level, 1, keep_dims=True), live)
    tl.store(pair + 1, tl.sum(slope, 1, keep_dims=True), live)


def row_sums_tile(device: Device, rows: int, itemsize: int) -> RowTile:
    """With few programs on a multiprocessor, each has to prefetch."""
    if rows >= 4 * device.multiprocessors:
        return RowTile(1, 8192 // max(2, itemsize), 256)
    return RowTile(1, 16384 // max(2, itemsize), 512, stages=3 if device.shared_bytes > 2**17 else 1)


def _segment_length(device: Device, rows: int, width: int, columns: int) -> int:
    """Rows are cut into segments only when there are too few of them to fill the device."""
    if rows >= device.multiprocessors or width <= 4 * columns:
        return width
    segments = min(MAX_SEGMENTS, max(2, 2 * device.multiprocessors // rows))
    return cdiv(width, segments * columns) * columns


def sum_gradients(
    plan: Plan, inputs: tuple[Any, ...], rows: int, width: int, index: torch.dtype, gate: Epilogue
) -> Tensor:
    """`inputs` are the kernel's up to `rstds`. Returns both sums of each segment, as (rows, segments, 2)."""
    x = inputs[1].tensor
    tile = row_sums_tile(plan.device, rows, x.dtype.itemsize)
    segment = _segment_length(plan.device, rows, width, tile.columns)
    segments = cdiv(width, segment)
    sums = plan.allocate(compute_type(x.dtype), (rows, segments, 2))
    extent = integer(rows), integer(width, x.vector), integer(segment, x.vector)
    constants = tile.rows, tile.columns, tile.stages if gate is NO_EPILOGUE else 1, index
    programs = cdiv(rows, tile.rows) * segments
    plan.launch(gradient_sums, programs, *inputs, *gate[:2], sums, *extent, *constants, threads=tile.threads)
    return sums
