"""Sums over all programs: each writes a partial sum, and a small second launch adds those in a fixed order."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.addressing import cdiv, index_type, power_of_two
from ..core.dtypes import HALVES, compute_type, convert
from ..core.language import jit, tl
from ..core.plan import Device, Plan, Tensor, cached, integer
from .reduction import MAX_CHAIN, scratch_limit
from .rows import RowTile, Subtile


@jit
def store_partials(partials: tl.tensor, sums: tl.tuple, subtiles: tl.tuple) -> None:
    for i in tl.static_range(len(subtiles)):
        total = convert(tl.sum(sums[i], 0, keep_dims=True), partials.dtype.element_ty)
        tl.store(partials + subtiles[i].column, total, subtiles[i].mask)


@jit
def add_partials(
    partials: tl.tuple,
    outputs: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Column sums of several matrices of `count` rows in one launch."""
    column = tl.program_id(0).to(INDEX) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    totals = [tl.zeros((ROWS, COLUMNS), matrix.dtype.element_ty) for matrix in partials]
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(INDEX)
        live = (row < count) & (column < width)
        added = ()  # type: tl.tuple
        for i in tl.static_range(len(partials)):
            added = added + (totals[i] + tl.load(partials[i] + (row * width + column), live, 0),)
        totals = added
    for i in tl.static_range(len(outputs)):
        store_partials(outputs[i], (totals[i],), (Subtile(column, column < width),))


@cached
def partials_tile(device: Device, width: int) -> RowTile:
    """About one program for each multiprocessor, with most of its partial sums in one load."""
    columns = min(1024, max(8, power_of_two(cdiv(width, device.multiprocessors))))
    return RowTile(min(256, 4096 // columns), columns, 256)


def partial_sum_programs(x: Tensor, programs: int, steps: int, outputs: Sequence[Tensor], multiple: int = 1) -> int:
    """How many share the `steps`: more than `programs` if accuracy needs that, fewer if the scratch memory does."""
    if outputs:
        chain = MAX_CHAIN * (256 if outputs[0].dtype in HALVES else 2)
        bytes_per_program = len(outputs) * outputs[0].numel * compute_type(x.dtype).itemsize
        programs = min(programs * cdiv(steps, programs * chain), scratch_limit(x) // bytes_per_program)
    return max(multiple, programs - programs % multiple)


def allocate_partials(plan: Plan, programs: int, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Where the programs put their partial sums of each output. A single program writes the outputs themselves."""
    if programs == 1 or not outputs:
        return outputs
    width = outputs[0].numel
    size = cdiv(programs * width, 4) * 4
    scratch = plan.allocate(compute_type(outputs[0].dtype), (len(outputs) * size,))
    return [scratch.view((programs, width), (width, 1), i * size) for i in range(len(outputs))]


def sum_partials(plan: Plan, partials: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    if partials is not outputs:
        count, width = partials[0].shape
        tile = partials_tile(plan.device, width)
        plan.launch(
            add_partials,
            cdiv(width, tile.columns),
            partials=tuple(partials),
            outputs=tuple(outputs),
            count=integer(count),
            width=integer(width, partials[0].vector),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            INDEX=index_type(partials[0]),
            threads=tile.threads,
        )
