"""Plans for the norms of column_kernels.py: how a call is divided among programs, and its launches."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ...core.addressing import as_vector, cdiv, dims_of, index_type, operand, power_of_two
from ...core.dtypes import HALVES, compute_type
from ...core.plan import VECTOR_BYTES, Device, Operand, Plan, Scalar, Tensor, cached, integer, real
from ...engines.columns import ColumnLayout, Extent
from ...engines.moments import Statistics
from ...engines.partial_sums import allocate_partials, sum_partials
from ...engines.pointwise import Tile
from ...engines.reduction import MAX_CHAIN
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
_MOST_WORDS = 16
"""That a thread reads of each number in the workspace. They take registers."""


class ColumnTile(NamedTuple):
    row_bytes: int
    """Of a unit. Narrow ones are likelier to stay in cache, and wide ones are read faster."""
    threads: int
    subtiles: int
    stages: int
    split_bytes: int
    """What a program reads twice in one launch. Those that run at once have to fit in cache together."""
    resident: int
    """Threads on each multiprocessor, where a pass takes three launches."""


def column_tile(itemsize: int, operands: int) -> ColumnTile:
    return ColumnTile(128, 128, 8 // operands, 1, 2**16, 512)


class _Division(NamedTuple):
    layout: ColumnLayout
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
        self.vector, self.tile = VECTOR_BYTES // self.itemsize, column_tile(self.itemsize, self.operands)
        self.count = real(self.rows * size, self.compute)

    def forward(self, eps: Scalar, statistics: Statistics, y: Tensor) -> None:
        epsilon = eps.passed_as(self.compute)
        if division := self._in_one_launch():
            self._launch_whole(column_forward, division, True, y=self._matrix(y), statistics=statistics, eps=epsilon)
            return
        division = self._in_three_launches()
        pooled = self._pool(division, self._partials(division, None), statistics, epsilon, _NO_PAIR)
        self._results(division, Saved(as_vector(pooled.first), as_vector(pooled.second)), None, None, y)

    def evaluate(self, means: Tensor, variances: Tensor, eps: Scalar, y: Tensor) -> None:
        saved = Saved(as_vector(means), as_vector(variances))
        self._results(self._in_three_launches(), saved, eps.passed_as(self.compute), None, y)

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
            division = self._in_three_launches()
            partials = self._partials(division, saved)
            if by_group or d_x:
                pooled = self._pool(division, partials, None, None, totals)
            if d_x:
                self._results(division, saved, None, pooled, d_x)
            sums = [one for one, out in zip(partials, (d_bias, d_weight), strict=True) if one and out]
        if outputs:
            sum_partials(self.plan, sums, outputs)

    def _matrix(self, tensor: Tensor) -> Operand:
        return operand(tensor, dims_of(tensor, 0, 1), dims_of(tensor, 1, self.axis), dims_of(tensor, self.axis))

    def _lanes(self, row_bytes: int) -> int:
        """Few rows leave a narrow tile idle, as long as there are enough units without."""
        lanes = row_bytes // self.itemsize
        if self.rows <= 64 and self.samples * self.columns >= 8 * lanes * self.plan.device.multiprocessors:
            lanes *= 4
        return min(lanes, power_of_two(self.columns))

    def _in_one_launch(self) -> _Division | None:
        """None unless a unit of whole groups fits in a tile's width, and in cache."""
        device, tile = self.plan.device, self.tile
        least = self.size if self.columns % self.vector else math.lcm(self.size, self.vector)
        for row_bytes in tile.row_bytes, tile.row_bytes // 2:
            lanes = max(self._lanes(row_bytes), power_of_two(least))
            lanes *= 2 if lanes < self.columns and 4 * (lanes % least) > lanes else 1
            block = min(self.columns, lanes - lanes % least)
            groups, layout = power_of_two(lanes // self.size), _layout(tile, lanes, self.vector)
            if lanes > 1024:
                continue
            units, steps = self.samples * cdiv(self.columns, block), cdiv(self.rows, layout.rows * tile.subtiles)
            unit_bytes = self.rows * block * self.itemsize * self.operands
            most = min(
                steps,
                _MOST_WORDS * tile.threads // groups or 1,
                device.multiprocessors,
                device.max_programs // units or 1,
            )
            if unit_bytes <= 2 * most * tile.split_bytes:
                filling = cdiv(2 * device.multiprocessors, units) if unit_bytes > tile.split_bytes else 1
                splits = min(most, max(filling, cdiv(unit_bytes, tile.split_bytes)))
                return _Division(layout, block, cdiv(steps, cdiv(steps, splits)), groups)
        return None

    def _in_three_launches(self) -> _Division:
        """Whole waves of programs: one, unless accuracy needs shorter sums."""
        lanes = self._lanes(self.tile.row_bytes)
        layout, units = _layout(self.tile, lanes, self.vector), self.samples * cdiv(self.columns, lanes)
        steps = cdiv(self.rows, layout.rows * self.tile.subtiles)
        wave = max(1, self.tile.resident // self.tile.threads * self.plan.device.multiprocessors // units)
        chain = MAX_CHAIN * (32 if self.x.tensor.dtype in HALVES else 2)
        return _Division(layout, lanes, min(steps, wave * cdiv(steps * self.tile.subtiles, wave * chain)))

    def _common(self, division: _Division) -> dict[str, Any]:
        columns, block = integer(self.columns, self.vector), integer(division.block, self.vector)
        extent = Extent(integer(self.rows), columns, block, integer(division.splits))
        return dict(extent=extent, size=integer(self.size) if self.size > 1 else None, INDEX=self.index)

    def _launch(self, kernel: Any, division: _Division, **arguments: Any) -> None:
        programs = self.samples * cdiv(self.columns, division.block) * division.splits
        arguments |= self._common(division)
        self.plan.launch(kernel, programs, x=self.x, TILE=division.layout, threads=self.tile.threads, **arguments)

    def _launch_whole(self, kernel: Any, division: _Division, pools: bool, **arguments: Any) -> None:
        """`pools` unless nothing needs the numbers of whole groups."""
        groups, splits = division.groups, division.splits
        words = self.samples * cdiv(self.columns, division.block) * groups
        workspace = allocate_workspace(self.plan, self.x.tensor, words, splits) if pools else None
        slots = _slots(self.plan.device, self.tile.threads, groups, splits) if workspace else 1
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
            TILE_ROWS=division.layout.rows * self.tile.subtiles,
            POOL=tile,
            threads=tile.threads,
            **self._common(division),
        )
        return pooled

    def _results(self, division: _Division, saved: Saved, eps: Any, pooled: Pair | None, out: Tensor) -> None:
        arguments = dict(grad=self.grad, out=self._matrix(out), saved=saved, eps=eps, pooled=pooled)
        self._launch(column_results, division, parameters=self.parameters, COMPUTE=self.compute, **arguments)


def _slots(device: Device, threads: int, groups: int, splits: int) -> int:
    """A word for each thread at least, as in `SplitTile.slots`. Steps of 4 bound the compilations."""
    slots = max(16, cdiv(max(device.warp_size, min(threads, device.max_threads)), groups))
    while slots < splits:
        slots *= 4
    return min(slots, max(power_of_two(splits), _MOST_WORDS * threads // groups))
