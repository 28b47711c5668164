"""The first pass of a row norm's backward when rows do not fit in registers: sum(h) and sum(h * n) along each row."""

from __future__ import annotations

from typing import Any

import torch

from ...core.addressing import cdiv, offsets
from ...core.dtypes import compute_type
from ...core.language import jit, tl
from ...core.plan import Device, Plan, Tensor, integer
from ...engines.rows import NO_EPILOGUE, Epilogue, RowTile, load_vector

MAX_SPLITS = 256


@jit
def gradient_sums(
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    means: tl.tuple,
    rstds: tl.tuple,
    epilogue: tl.tuple,
    EPILOGUE: tl.constexpr,
    sums: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    COMPUTE: tl.constexpr = sums.dtype.element_ty
    # Last rows first, so that the next launch starts on what is still in cache.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    splits = tl.cdiv(width, length)
    row, start = program // splits * ROWS + tl.arange(0, ROWS)[:, None], program % splits * length
    live = row < rows
    grad_sum = tl.zeros((ROWS, COLUMNS), COMPUTE)
    grad_dot = tl.zeros((ROWS, COLUMNS), COMPUTE)
    for first in tl.range(start, tl.minimum(start + length, width), COLUMNS, num_stages=STAGES):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask = column < width
        h = tl.load(grad[0] + offsets(grad, (row, column)), live & mask, 0).to(COMPUTE)
        if EPILOGUE is not None:
            h = EPILOGUE(epilogue, h, None, row, live, first, column, mask)
        if weight is not None:
            h *= load_vector(weight, column, mask, COMPUTE)
        grad_sum += h
        n = tl.load(x[0] + offsets(x, (row, column)), live & mask, 0).to(COMPUTE)
        if means is not None:
            n -= load_vector(means, row, live, COMPUTE)
        grad_dot += h * (n * load_vector(rstds, row, live, COMPUTE))
    pair = sums + 2 * (row * splits + program % splits)
    tl.store(pair, tl.sum(grad_sum, 1, keep_dims=True), live)
    tl.store(pair + 1, tl.sum(grad_dot, 1, keep_dims=True), live)


def row_sums_tile(device: Device, rows: int, itemsize: int) -> RowTile:
    """With few programs on a multiprocessor, each has to prefetch."""
    if rows >= 4 * device.multiprocessors:
        return RowTile(1, 8192 // max(2, itemsize), 256)
    return RowTile(1, 16384 // max(2, itemsize), 512, stages=3 if device.shared_bytes > 2**17 else 1)


def _split_length(device: Device, rows: int, width: int, columns: int) -> int:
    """Rows are split only when there are too few of them to fill the device."""
    if rows >= device.multiprocessors or width <= 4 * columns:
        return width
    splits = min(MAX_SPLITS, max(2, 2 * device.multiprocessors // rows))
    return cdiv(width, splits * columns) * columns


def sum_gradients(
    plan: Plan, inputs: tuple[Any, ...], rows: int, width: int, index: torch.dtype, epilogue: Epilogue
) -> Tensor:
    """`inputs` are the kernel's up to `rstds`. Returns both sums of each split, as (rows, splits, 2)."""
    x = inputs[1].tensor
    tile = row_sums_tile(plan.device, rows, x.dtype.itemsize)
    length = _split_length(plan.device, rows, width, tile.columns)
    splits = cdiv(width, length)
    sums = plan.allocate(compute_type(x.dtype), (rows, splits, 2))
    extent = integer(rows), integer(width, x.vector), integer(length, x.vector)
    constants = tile.rows, tile.columns, tile.stages if epilogue is NO_EPILOGUE else 1, index
    programs = cdiv(rows, tile.rows) * splits
    plan.launch(gradient_sums, programs, *inputs, *epilogue[:2], sums, *extent, *constants, threads=tile.threads)
    return sums
