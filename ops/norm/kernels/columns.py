"""Plans for the norms of column_kernels.py: how a call is divided among programs, and its launches."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ...core.addressing import as_vector, cdiv, dims_of, index_type, operand, power_of_two
from ...core.dtypes import compute_type
from ...core.plan import VECTOR_BYTES, Operand, Plan, Scalar, Tensor, cached, integer, real
from ...engines.columns import ColumnLayout, Extent
from ...engines.moments import Statistics
from ...engines.partial_sums import allocate_partials, sum_partials
from ...engines.pointwise import Tile
from ...engines.reduction import MAX_CHAIN
from ...engines.rows import SECTOR_BYTES
from ...engines.split_rows import allocate_workspace
from .column_kernels import (
    Pair,
    Parameters,
    Saved,
    column_backward,
    column_forward,
    column_partials,
    column_results,
    pool_partials,
)

_NO_PAIR = Pair(None, None)
_MOST_SPLITS = 16
"""Of a unit in one launch. With more, the exchange costs more than the second reading."""


class ColumnTile(NamedTuple):
    row_bytes: int
    """Of a unit. Narrow ones give more programs, and wide ones are read faster."""
    threads: int
    subtiles: int
    stages: int
    program_bytes: int
    """What a program takes on. 0 asks for one wave of programs, however long."""
    ragged_bytes: int = 2**15
    """The most that it takes of an operand without vector loads, since only other programs then hide its waits."""


def whole_tile(rows: int, is_small: bool, operands: int) -> ColumnTile:
    """For a pass in one launch, whose running programs have to fit in cache together. Few rows take a single step."""
    if rows <= 256:
        return ColumnTile(64, 64, 8 // operands, 1, 2**16)
    # On a small input, the two launches that narrow units save count for more than the width of a load.
    return ColumnTile(SECTOR_BYTES if is_small else 128, 128, 4 // operands, 4, 2**16)


def partials_tile(itemsize: int, operands: int) -> ColumnTile:
    """Long programs leave few partial sums to pool."""
    return ColumnTile(64 * itemsize, 128, 8 if itemsize == 2 and operands == 1 else 4 // operands, 3, 0)


def results_tile(itemsize: int, operands: int) -> ColumnTile:
    """Stores gain from wider rows than loads do."""
    return ColumnTile(256, 128, 4 // operands, 3, 0, 2**15 // itemsize)


class _Division(NamedTuple):
    layout: ColumnLayout
    threads: int
    block: int
    splits: int
    groups: int = 0
    """A power of two that holds those of a unit, if the pass takes one launch."""


@cached
def _layout(tile: ColumnTile, lanes: int, vector: int) -> ColumnLayout:
    return ColumnLayout(max(1, tile.threads * vector // lanes), lanes, tuple(range(tile.subtiles)), tile.stages)


class ColumnNorm:
    """One pass of a norm, on tensors viewed as (samples, rows ..., columns ...), with the columns from `axis` on."""

    def __init__(
        self, plan: Plan, x: Tensor, grad: Tensor | None, axis: int, size: int, parameters: Parameters
    ) -> None:
        """A group has `size` columns."""
        self.plan, self.axis, self.size, self.parameters = plan, axis, size, parameters
        self.x, self.grad, self.index = self._matrix(x), grad and self._matrix(grad), index_type(x, grad or x)
        self.samples, self.rows, self.columns = x.shape[0], math.prod(x.shape[1:axis]), math.prod(x.shape[axis:])
        self.compute, self.operands = compute_type(x.dtype), 2 if grad else 1
        self.itemsize = max(x.dtype.itemsize, (grad or x).dtype.itemsize)
        self.vector = VECTOR_BYTES // self.itemsize
        self.ragged = self.columns % self.vector > 0 or not x.aligned
        self.count = real(self.rows * size, self.compute)

    def forward(self, eps: Scalar, statistics: Statistics, y: Tensor) -> None:
        epsilon = eps.passed_as(self.compute)
        if division := self._in_one_launch():
            self._launch_whole(column_forward, division, True, y=self._matrix(y), statistics=statistics, eps=epsilon)
            return
        division = self._divided(partials_tile)
        pooled = self._pool(division, self._partials(division, None), statistics, epsilon, _NO_PAIR)
        self._results(Saved(as_vector(pooled.first), as_vector(pooled.second)), None, None, y)

    def evaluate(self, means: Tensor, variances: Tensor, eps: Scalar, y: Tensor) -> None:
        saved = Saved(as_vector(means), as_vector(variances))
        self._results(saved, eps.passed_as(self.compute), None, y)

    def backward(
        self, means: Tensor, rstds: Tensor, d_x: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None
    ) -> None:
        """Fill whichever of the outputs are given."""
        saved, by_group = Saved(as_vector(means), as_vector(rstds)), self.parameters.by_group
        totals = Pair(d_bias, d_weight) if by_group else _NO_PAIR
        outputs = [] if by_group else [out for out in (d_bias, d_weight) if out]
        if division := self._in_one_launch():
            sums = allocate_partials(self.plan, self.samples * division.splits, outputs)
            gradients = Pair(d_bias and sums[0], d_weight and sums[-1]) if outputs else totals
            arguments = dict(grad=self.grad, d_x=d_x and self._matrix(d_x), saved=saved, gradients=gradients)
            self._launch_whole(column_backward, division, by_group or d_x is not None, **arguments)
        else:
            division = self._divided(partials_tile)
            partials = self._partials(division, saved)
            if by_group or d_x:
                pooled = self._pool(division, partials, None, None, totals)
            if d_x:
                self._results(saved, None, pooled, d_x)
            sums = [one for one, out in zip(partials, (d_bias, d_weight), strict=True) if one and out]
        if outputs:
            sum_partials(self.plan, sums, outputs)

    def _matrix(self, tensor: Tensor) -> Operand:
        return operand(tensor, dims_of(tensor, 0, 1), dims_of(tensor, 1, self.axis), dims_of(tensor, self.axis))

    def _in_one_launch(self) -> _Division | None:
        """None unless a unit of whole groups fits in a tile's width, and in cache."""
        device, column_bytes = self.plan.device, self.rows * self.itemsize * self.operands
        is_small = column_bytes * self.columns * self.samples <= 2**17 * device.multiprocessors
        tile = self._fitted(whole_tile(self.rows, is_small, self.operands))
        least = self.size if self.columns % self.vector else math.lcm(self.size, self.vector)
        lanes = max(min(tile.row_bytes // self.itemsize, power_of_two(self.columns)), power_of_two(least))
        if lanes < self.columns and 4 * (lanes % least) > lanes:
            lanes *= 2
        tile = tile._replace(threads=max(tile.threads, lanes // self.vector))
        block, layout = min(self.columns, lanes - lanes % least), _layout(tile, lanes, self.vector)
        units, steps = self.samples * cdiv(self.columns, block), cdiv(self.rows, layout.rows * tile.subtiles)
        splits = min(steps, cdiv(column_bytes * block, tile.program_bytes))
        # An exchange repays its wait only among programs that fill the device, and that pool their columns first.
        may_split = (
            self.size > 1 and lanes <= 128 and 4 * device.multiprocessors <= units * splits <= device.max_programs
        )
        if lanes > 1024 or splits > (min(_MOST_SPLITS, device.multiprocessors) if may_split else 1):
            return None
        return _Division(
            layout, tile.threads, block, cdiv(steps, cdiv(steps, splits)), power_of_two(lanes // self.size)
        )

    def _fitted(self, tile: ColumnTile) -> ColumnTile:
        return tile._replace(stages=1) if self.ragged else tile  # prefetching single elements is slow

    def _divided(self, heuristic: Callable[[int, int], ColumnTile]) -> _Division:
        device, tile = self.plan.device, self._fitted(heuristic(self.itemsize, self.operands))
        lanes = min(tile.row_bytes // self.itemsize, power_of_two(self.columns))
        layout, units = _layout(tile, lanes, self.vector), self.samples * cdiv(self.columns, lanes)
        steps = cdiv(self.rows, layout.rows * tile.subtiles)
        if tile.program_bytes:
            splits = cdiv(self.rows * lanes * self.itemsize * self.operands, tile.program_bytes)
        else:
            # One wave of 512 threads on each multiprocessor, or several if accuracy needs shorter sums.
            wave = max(1, 512 // tile.threads * device.multiprocessors // units)
            splits = wave * cdiv(steps * tile.subtiles, wave * MAX_CHAIN * (32 if self.itemsize == 2 else 4))
        if self.ragged:
            splits = max(splits, self.rows * lanes * self.itemsize // tile.ragged_bytes)
        return _Division(layout, tile.threads, lanes, min(steps, splits, device.max_programs // units or 1))

    def _common(self, division: _Division) -> dict[str, Any]:
        columns, block = integer(self.columns, self.vector), integer(division.block, self.vector)
        extent = Extent(integer(self.rows), columns, block, integer(division.splits))
        return dict(extent=extent, size=integer(self.size) if self.size > 1 else None, INDEX=self.index)

    def _launch(self, kernel: Any, division: _Division, **arguments: Any) -> None:
        programs = self.samples * cdiv(self.columns, division.block) * division.splits
        arguments |= self._common(division)
        self.plan.launch(kernel, programs, x=self.x, TILE=division.layout, threads=division.threads, **arguments)

    def _launch_whole(self, kernel: Any, division: _Division, pools: bool, **arguments: Any) -> None:
        """`pools` unless nothing needs the numbers of whole groups."""
        groups, splits = division.groups, division.splits
        words = self.samples * cdiv(self.columns, division.block) * groups
        workspace = allocate_workspace(self.plan, self.x.tensor, words, splits) if pools else None
        # A word for each thread at least, as in `SplitTile.slots`.
        slots = max(_MOST_SPLITS, max(division.threads, self.plan.device.warp_size) // groups) if workspace else 1
        shared = dict(parameters=self.parameters, workspace=workspace, count=self.count, SLOTS=slots)
        self._launch(kernel, division, GROUPS=Tile(groups, power_of_two(self.size), 0), **shared, **arguments)

    def _partials(self, division: _Division, saved: Saved | None) -> Pair:
        shape = self.samples * division.splits, self.columns
        partials = Pair(self.plan.allocate(self.compute, shape), self.plan.allocate(self.compute, shape))
        self._launch(column_partials, division, grad=self.grad, saved=saved, partials=partials)
        return partials

    def _pool(self, division: _Division, partials: Pair, statistics: Any, eps: Any, gradients: Pair) -> Pair:
        groups = self.samples * self.columns // self.size
        pooled = Pair(self.plan.allocate(self.compute, (groups,)), self.plan.allocate(self.compute, (groups,)))
        # Two shapes suffice for so little work, and each further one would be a compilation.
        tile = Tile(16, 64, 256) if division.splits * self.size <= 128 else Tile(4, 512, 256)
        self.plan.launch(
            pool_partials,
            cdiv(groups, tile.rows),
            partials=partials,
            pooled=pooled,
            statistics=statistics,
            eps=eps,
            parameters=self.parameters,
            gradients=gradients,
            count=self.count,
            groups=integer(groups),
            TILE_ROWS=division.layout.rows * len(division.layout.subtiles),
            POOL=tile,
            threads=tile.threads,
            **self._common(division),
        )
        return pooled

    def _results(self, saved: Saved, eps: Any, pooled: Pair | None, out: Tensor) -> None:
        arguments = dict(grad=self.grad, out=self._matrix(out), saved=saved, eps=eps, pooled=pooled)
        self._launch(
            column_results, self._divided(results_tile), parameters=self.parameters, COMPUTE=self.compute, **arguments
        )
