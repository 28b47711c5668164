"""Kernels that hold whole rows in registers: how they divide a matrix among programs, and load and store it.

A program takes tiles of ROWS rows at a fixed step. Its columns come in *parts*, numbered by the constant tuple PARTS.
Usually there is one. Rows of an odd width start at unaligned addresses, so they are *peeled* (PEEL > 1) into a part of
aligned vectors and a part with the few other elements. A program then keeps to rows that are PEEL apart, which all
peel alike, so that its weights and column sums stay in the same registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .addressing import cdiv, dims_of, locate, offsets, operand, peel
from .dtypes import convert
from .language import jit, tl
from .plan import Device, Number, Plan, Tensor, contiguous_strides, integer
from .pointwise import identity, map_elements

SECTOR_BYTES = 32
"""The least that a load takes from memory."""


@jit
def first_row(program: tl.tensor, ROWS: tl.constexpr, PEEL: tl.constexpr) -> tl.tensor:
    return program // PEEL * (PEEL * ROWS) + program % PEEL


@jit
def column_parts(
    program: tl.tensor, start: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr, PEEL: tl.constexpr
) -> tl.tuple:
    """(columns, mask) for each part."""
    lane = tl.arange(0, COLUMNS)[None, :].to(program.dtype)
    if PEEL > 1:
        head, body, edge, on_edge = peel(program % PEEL * width, width, PEEL)
        return (head + lane, lane < body), (edge, on_edge)
    else:
        return ((start + lane, start + lane < width),)


@jit
def _pointers(matrix: tl.tuple, row: tl.tensor, column: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    if ALIGNED > 1:
        # The same offsets, in a form whose alignment the compiler can see.
        offset = tl.cdiv(locate(row, matrix[1]), ALIGNED) * ALIGNED + tl.arange(0, column.shape[1])[None, :]
    else:
        offset = offsets(matrix, (row, column))
    return matrix[0] + offset


@jit
def load_parts(
    matrix: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    parts: tl.tuple,
    PARTS: tl.tuple,
    PEEL: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    """Zero where masked."""
    pointers = [_pointers(matrix, row, parts[i][0], 1 if i else PEEL) for i in PARTS]
    return [tl.load(pointers[i], live & parts[i][1], 0).to(COMPUTE) for i in PARTS]


@jit
def store_parts(
    matrix: tl.tuple, values: tl.tuple, row: tl.tensor, live: tl.tensor, parts: tl.tuple, PEEL: tl.constexpr
) -> None:
    for i in tl.static_range(len(parts)):
        pointers = _pointers(matrix, row, parts[i][0], 1 if i else PEEL)
        tl.store(pointers, convert(values[i], matrix[0].dtype.element_ty), live & parts[i][1])


@jit
def load_vector(vector: tl.tuple, index: tl.tensor, mask: tl.tensor, COMPUTE: tl.constexpr) -> tl.tensor:
    """One value for each row or for each column. Zero where masked."""
    return tl.load(vector[0] + locate(index, vector[1]), mask, 0).to(COMPUTE)


@jit
def row_sum(values: tl.tuple) -> tl.tensor:
    total = tl.sum(values[0], 1, keep_dims=True)
    for i in tl.static_range(1, len(values)):
        total += tl.sum(values[i], 1, keep_dims=True)
    return total


class RowTile(NamedTuple):
    rows: int
    columns: int
    threads: int
    programs_per_multiprocessor: int = 0
    """0 gives each tile a program of its own."""
    stages: int = 1
    """Above 1, the next tiles are prefetched into on-chip memory."""

    def programs(self, device: Device, rows: int, peeled: int) -> int:
        tiles = cdiv(rows, self.rows * peeled) * peeled
        limit = self.programs_per_multiprocessor * device.multiprocessors
        return min(tiles, max(peeled, limit - limit % peeled)) if limit else tiles

    def fitted(self, device: Device, bytes_per_element: int) -> RowTile:
        """With no more stages than the device has on-chip memory for."""
        room = (device.shared_bytes - 8192) // (self.rows * self.columns * bytes_per_element)
        return self if self.stages <= room + 1 else self._replace(stages=max(0, room) + 1)


def as_matrix(tensor: Tensor, axis: int) -> tuple[Any, ...]:
    """The dimensions before `axis` number the rows, and the others the columns."""
    return operand(tensor, dims_of(tensor, 0, axis), dims_of(tensor, axis))


def row_count(rows: int, axis: int, *matrices: Tensor) -> Number:
    """Whether the count holds whole vectors matters only to a matrix that is contiguous down its columns."""
    columnar = any([dims[0][1] == 1 for matrix in matrices if (dims := dims_of(matrix, 0, axis))])
    return integer(rows, matrices[0].vector if columnar and matrices[0].numel > rows else 1)


def as_vector(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else operand(tensor, dims_of(tensor))


def peel_of(width: int, matrices: Sequence[Tensor]) -> int:
    """PEEL. Narrow rows are not worth a second part."""
    vector = matrices[0].vector
    if width % vector == 0 or width < 32 * vector:
        return 1
    return vector if all([matrix.aligned and dims_of(matrix) == [(matrix.numel, 1)] for matrix in matrices]) else 1


def parts_of(peeled: int) -> tuple[int, ...]:
    return (0, 1) if peeled > 1 else (0,)


def is_transposed(tensor: Tensor, axis: int, tile_rows: int) -> bool:
    """Whether a tile of rows would use only a sliver of each sector that it loads, and its neighbours the rest."""
    columns, itemsize = dims_of(tensor, axis), tensor.dtype.itemsize
    if not columns or columns[0][1] * itemsize < SECTOR_BYTES:
        return False
    rows = dims_of(tensor, 0, axis)
    row_major_reach = min(tile_rows, rows[0][0]) * itemsize if rows and rows[0][1] == 1 else 0
    return row_major_reach < SECTOR_BYTES and math.prod(tensor.shape) >= 2**16


def staged(plan: Plan, tensor: Tensor, out: Tensor) -> Tensor:
    """Transpose `tensor` into the op's contiguous output, to be overwritten there. This takes no scratch memory."""
    copy = out.view(tensor.shape, contiguous_strides(tensor.shape))
    map_elements(plan, identity, copy, [tensor], tensor.dtype)
    return copy
