"""Sums to which every program adds: each writes its share, and a small second launch adds those in a fixed order."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.addressing import cdiv, index_type, power_of_two
from ..core.dtypes import HALVES, compute_type, convert
from ..core.language import jit, tl
from ..core.plan import Device, Plan, Tensor, cached, integer
from .reduction import MAX_CHAIN, scratch_limit
from .rows import RowTile


@jit
def store_partials(shares: tl.tensor, sums: tl.tuple, parts: tl.tuple) -> None:
    for i in tl.static_range(len(parts)):
        total = convert(tl.sum(sums[i], 0, keep_dims=True), shares.dtype.element_ty)
        tl.store(shares + parts[i][0], total, parts[i][1])


@jit
def add_partials(
    shares: tl.tuple,
    outputs: tl.tuple,
    count: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
    WHICH: tl.tuple,
    INDEX: tl.constexpr,
) -> None:
    """Column sums of several matrices in one launch."""
    column = tl.program_id(0).to(INDEX) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    totals = [tl.zeros((COUNT, COLUMNS), matrix.dtype.element_ty) for matrix in shares]
    for first in range(0, count, COUNT):
        row = first + tl.arange(0, COUNT)[:, None].to(INDEX)
        live = (row < count) & (column < width)
        totals = [totals[i] + tl.load(shares[i] + (row * width + column), live, 0) for i in WHICH]
    for i in tl.static_range(len(outputs)):
        store_partials(outputs[i], (totals[i],), ((column, column < width),))


@cached
def partials_tile(device: Device, width: int) -> RowTile:
    """About one program for each multiprocessor, with most of its shares in one load."""
    columns = min(1024, max(8, power_of_two(cdiv(width, device.multiprocessors))))
    return RowTile(min(256, 4096 // columns), columns, 256)


def partial_sum_programs(x: Tensor, programs: int, steps: int, outputs: Sequence[Tensor], multiple: int = 1) -> int:
    """How many share the `steps`: more than `programs` if accuracy needs that, fewer if the scratch memory does."""
    if outputs:
        chain = MAX_CHAIN * (256 if outputs[0].dtype in HALVES else 2)
        share_bytes = len(outputs) * outputs[0].numel * compute_type(x.dtype).itemsize
        programs = min(programs * cdiv(steps, programs * chain), scratch_limit(x) // share_bytes)
    return max(multiple, programs - programs % multiple)


def allocate_partials(plan: Plan, programs: int, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Where the programs put their shares of each output. A single program writes the outputs themselves."""
    if programs == 1 or not outputs:
        return outputs
    width = outputs[0].numel
    size = cdiv(programs * width, 4) * 4
    scratch = plan.allocate(compute_type(outputs[0].dtype), (len(outputs) * size,))
    return [scratch.view((programs, width), (width, 1), i * size) for i in range(len(outputs))]


def sum_partials(plan: Plan, shares: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    if shares is not outputs:
        count, width = shares[0].shape
        tile = partials_tile(plan.device, width)
        extent = integer(count), integer(width, shares[0].vector), tile.rows, tile.columns
        constants = tuple(range(len(outputs))), index_type(shares[0])
        programs = cdiv(width, tile.columns)
        plan.launch(add_partials, programs, tuple(shares), tuple(outputs), *extent, *constants, threads=tile.threads)
