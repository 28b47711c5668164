"""The first pass of a row norm's backward when rows do not fit in registers: sum(h) and sum(h * n) along each row."""

from __future__ import annotations

import torch

from ...core.addressing import cdiv, offsets
from ...core.dtypes import compute_type
from ...core.language import jit, tl
from ...core.plan import Device, Plan, Tensor, integer
from ...engines.rows import NO_EPILOGUE, Epilogue, RowTile, load_vector
from .backward_inputs import BackwardInputs

MAX_SPLITS = 256


@jit
def gradient_sums(
    inputs: tl.tuple,
    epilogue: tl.tuple,
    EPILOGUE: tl.constexpr,
    sums: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    TILE: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    """One program for each split, of this `length`, of a tile's rows."""
    COMPUTE: tl.constexpr = sums.dtype.element_ty
    # Last rows first, so that the next launch starts on what is still in cache.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(INDEX)
    splits = tl.cdiv(width, length)
    row, start = program // splits * TILE.rows + tl.arange(0, TILE.rows)[:, None], program % splits * length
    live = row < rows
    grad_sum = tl.zeros((TILE.rows, TILE.columns), COMPUTE)
    grad_dot = tl.zeros((TILE.rows, TILE.columns), COMPUTE)
    for first in tl.range(start, tl.minimum(start + length, width), TILE.columns, num_stages=TILE.stages):
        column = first + tl.arange(0, TILE.columns)[None, :]
        mask = column < width
        h = tl.load(inputs.grad[0] + offsets(inputs.grad, (row, column)), live & mask, 0).to(COMPUTE)
        if EPILOGUE is not None:
            h = EPILOGUE(epilogue, h, None, row, live, first, column, mask)
        if inputs.weight is not None:
            h *= load_vector(inputs.weight, column, mask, COMPUTE)
        grad_sum += h
        n = tl.load(inputs.x[0] + offsets(inputs.x, (row, column)), live & mask, 0).to(COMPUTE)
        if inputs.means is not None:
            n -= load_vector(inputs.means, row, live, COMPUTE)
        grad_dot += h * (n * load_vector(inputs.rstds, row, live, COMPUTE))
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
    plan: Plan, inputs: BackwardInputs, rows: int, width: int, index: torch.dtype, epilogue: Epilogue
) -> Tensor:
    """Returns both sums of each split, as (rows, splits, 2)."""
    x = inputs.x.tensor
    tile = row_sums_tile(plan.device, rows, x.dtype.itemsize)
    if epilogue is not NO_EPILOGUE:
        tile = tile._replace(stages=1)
    length = _split_length(plan.device, rows, width, tile.columns)
    splits = cdiv(width, length)
    sums = plan.allocate(compute_type(x.dtype), (rows, splits, 2))
    plan.launch(
        gradient_sums,
        cdiv(rows, tile.rows) * splits,
        inputs=inputs,
        epilogue=epilogue.arguments,
        EPILOGUE=epilogue.function,
        sums=sums,
        rows=integer(rows),
        width=integer(width, x.vector),
        length=integer(length, x.vector),
        TILE=tile.constants(peeled=1),
        INDEX=index,
        threads=tile.threads,
    )
    return sums
