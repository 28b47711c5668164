"""A row norm's backward in one launch, for rows that do not fit in one program's registers.

row_backward.py has the formulas. A program keeps to one split of the columns, whose partial sums stay in its registers.
For each tile of rows, the splits swap their two sums along each row, and then read the tile again from cache.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...core.addressing import as_matrix, cdiv, offsets
from ...core.dtypes import compute_type, convert
from ...core.language import compiled_with, jit, tl
from ...core.plan import Device, Plan, Tensor, integer, real
from ...engines.partial_sums import allocate_partials, partial_sum_programs, store_partials, sum_partials
from ...engines.rows import Subtile, load_vector
from ...engines.split_rows import allocate_workspace, exchange, nothing_known
from .backward_inputs import BackwardInputs


class WideTile(NamedTuple):
    rows: int
    threads: int
    """Each takes one vector of every row."""


@jit
def _load(
    inputs: tl.tuple, row: tl.tensor, rows: tl.tensor, split: tl.tuple, COMPUTE: tl.constexpr, POLICY: tl.constexpr
) -> tl.tuple:
    """g, x - mean and rstd."""
    live = row < rows
    mask = live & split.mask
    g = tl.load(inputs.grad[0] + offsets(inputs.grad, (row, split.column)), mask, 0, eviction_policy=POLICY)
    x = tl.load(inputs.x[0] + offsets(inputs.x, (row, split.column)), mask, 0, eviction_policy=POLICY).to(COMPUTE)
    if inputs.means is not None:
        x -= load_vector(inputs.means, row, live, COMPUTE)
    return g.to(COMPUTE), x, load_vector(inputs.rstds, row, live, COMPUTE)


@jit
def _split(
    inputs: tl.tuple, number: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr, COMPUTE: tl.constexpr
) -> tl.tuple:
    """Its columns and their weights."""
    column = number * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if inputs.weight is None:
        return Subtile(column, column < width), tl.full((1, 1), 1, COMPUTE)
    else:
        return Subtile(column, column < width), load_vector(inputs.weight, column, column < width, COMPUTE)


@jit
def _total(words: tl.tensor, ROWS: tl.constexpr, COMPUTE: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(words.to(COMPUTE, bitcast=True), (words.shape[0] // ROWS, ROWS)), 0)[:, None]


@compiled_with(maxnreg=128)
@jit
def wide_row_backward(
    inputs: tl.tuple,
    d_x: tl.tuple,
    weight_partials: tl.tensor,
    bias_partials: tl.tensor,
    workspace: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    per_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    COMPUTE: tl.constexpr = per_column.dtype
    splits = tl.cdiv(width, COLUMNS).to(tl.int32)
    program, own = (tl.program_id(0) // splits).to(INDEX), tl.program_id(0) % splits
    step, lane = (tl.num_programs(0) // splits).to(INDEX) * ROWS, tl.arange(0, ROWS)[:, None]
    d_weight, d_bias = tl.zeros((1, COLUMNS), COMPUTE), tl.zeros((1, COLUMNS), COMPUTE)
    for first in range(program * ROWS, rows, step):
        row = first + lane
        split, known = own, nothing_known(workspace, splits * ROWS, SLOTS)
        while split < splits:
            columns, weights = _split(inputs, split.to(INDEX), width, COLUMNS, COMPUTE)
            g, x, rstd = _load(inputs, row, rows, columns, COMPUTE, "evict_last")
            sums = tl.sum(g * weights, 1)[None, :], tl.sum(g * weights * (x * rstd), 1)[None, :]
            split, known = exchange(workspace, known, first // ROWS, splits, own, split, sums[0], sums[1])
        columns, weights = _split(inputs, own.to(INDEX), width, COLUMNS, COMPUTE)
        g, x, rstd = _load(inputs, row, rows, columns, COMPUTE, "evict_first")
        n = x * rstd
        if weight_partials is not None:
            d_weight += tl.sum(g * n, 0, keep_dims=True)
        if bias_partials is not None:
            d_bias += tl.sum(g, 0, keep_dims=True)
        h = g * weights
        if inputs.means is not None:
            h -= _total(known[0], ROWS, COMPUTE) * per_column
        result = convert((h - n * (_total(known[1], ROWS, COMPUTE) * per_column)) * rstd, d_x[0].dtype.element_ty)
        pointers = d_x[0] + offsets(d_x, (row, columns.column))
        tl.store(pointers, result, (row < rows) & columns.mask, eviction_policy="evict_first")
    columns = _split(inputs, own.to(INDEX), width, COLUMNS, COMPUTE)[0]
    if weight_partials is not None:
        store_partials(weight_partials + program * width, (d_weight,), (columns,))
    if bias_partials is not None:
        store_partials(bias_partials + program * width, (d_bias,), (columns,))


def wide_tile(device: Device, x: Tensor, width: int) -> WideTile | None:
    """None where two launches cost no more: on an input that stays in cache."""
    if x.numel * x.dtype.itemsize < 2**17 * device.multiprocessors or x.dtype == torch.float64:
        return None
    if x.dtype.itemsize == 4 and width <= 32 * 256 * x.vector:
        return WideTile(8, 256)
    return WideTile(4, 128) if width <= 32 * 128 * x.vector else WideTile(4, 256)


def wide_row_gradients(
    plan: Plan,
    inputs: BackwardInputs,
    axis: int,
    rows: int,
    width: int,
    d_x: Tensor,
    outputs: tuple[Tensor | None, Tensor | None],
    index: torch.dtype,
) -> bool:
    """Fill `d_x` and those of the weight's and the bias's gradients that are given. False if it would not pay."""
    device, x = plan.device, inputs.x.tensor
    tile = wide_tile(device, x, width)
    if tile is None:
        return False
    columns, threads = tile.threads * x.vector, max(device.warp_size, min(tile.threads, device.max_threads))
    splits, steps, wanted = cdiv(width, columns), cdiv(rows, tile.rows), [out for out in outputs if out]
    # Programs wait for each other, so all must be resident. The limit on registers leaves room for 512 threads.
    resident = 512 // tile.threads * device.multiprocessors
    if not 1 < splits <= min(resident, threads // tile.rows):
        return False
    filling = cdiv(steps, cdiv(steps, resident // splits))
    programs = partial_sum_programs(x, filling, steps, wanted)
    partials = allocate_partials(plan, programs, wanted)
    plan.launch(
        wide_row_backward,
        programs * splits,
        inputs=inputs,
        d_x=as_matrix(d_x, axis),
        weight_partials=outputs[0] and partials[0],
        bias_partials=outputs[1] and partials[-1],
        workspace=allocate_workspace(plan, x, steps * tile.rows, splits),
        rows=integer(rows),
        width=integer(width, x.vector),
        per_column=real(1 / width, compute_type(x.dtype)),
        ROWS=tile.rows,
        COLUMNS=columns,
        SLOTS=threads,
        INDEX=index,
        threads=tile.threads,
    )
    sum_partials(plan, partials, wanted)
    return True
