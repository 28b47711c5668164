"""Kernels that hold whole rows in registers: how they divide a matrix among programs, and load and store it.

A program takes tiles of ROWS rows at a fixed step. Triton's tiles are a power of two wide, so a row comes in
*subtiles* of COLUMNS columns, numbered by the constant tuple SUBTILES, and a width such as 5120 leaves no lanes idle.

Rows of an odd width start at unaligned addresses. They are *peeled* (PEEL > 1) into subtiles of aligned vectors and a
last subtile, the *remainder*, with the unaligned head and tail. A program then keeps to rows that are PEEL apart, which
all peel alike, so that its weights and column sums stay in the same registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.addressing import cdiv, dims_of, locate, offsets, peel, power_of_two
from ..core.dtypes import convert
from ..core.language import jit, tl
from ..core.plan import Device, Number, Plan, Tensor, cached, contiguous_strides, integer
from .pointwise import identity, map_elements

SECTOR_BYTES = 32
"""The least that a load takes from memory."""

BYTES_IN_FLIGHT = 52 * 1024
"""What a multiprocessor should have prefetched. Less leaves latency exposed, and more measured slower."""


class Subtile(NamedTuple):
    """Made inside a kernel."""

    column: tl.tensor
    mask: tl.tensor
    """Whether each column lies within the row."""


@jit
def first_row(program: tl.tensor, ROWS: tl.constexpr, PEEL: tl.constexpr) -> tl.tensor:
    return program // PEEL * (PEEL * ROWS) + program % PEEL


@jit
def column_subtiles(
    program: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr, SUBTILES: tl.tuple, PEEL: tl.constexpr
) -> tl.tuple:
    """A `Subtile` for each of SUBTILES."""
    lane = tl.arange(0, COLUMNS)[None, :].to(program.dtype)
    pairs = ()  # type: tuple[Any, ...]
    if PEEL > 1:
        head, body, remainder, in_remainder = peel(program % PEEL * width, width, PEEL)
        for i in tl.static_range(len(SUBTILES) - 1):
            pairs = pairs + ((head + i * COLUMNS + lane, i * COLUMNS + lane < body),)
        pairs = pairs + ((remainder, in_remainder),)
    else:
        for i in tl.static_range(len(SUBTILES) - 1):
            pairs = pairs + ((i * COLUMNS + lane, tl.full(lane.shape, True, tl.int1)),)
        last = (len(SUBTILES) - 1) * COLUMNS + lane
        pairs = pairs + ((last, last < width),)
    # Named last, since Triton 3.6 drops the fields of the tuples that + joins.
    return [Subtile(pair[0], pair[1]) for pair in pairs]


@jit
def _pointers(
    matrix: tl.tuple, row: tl.tensor, subtiles: tl.tuple, SUBTILE: tl.constexpr, PEEL: tl.constexpr
) -> tl.tensor:
    if PEEL > 1 and len(subtiles) - 1 > SUBTILE:
        # The same offsets, in a form whose alignment the compiler can see.
        COLUMNS: tl.constexpr = subtiles[0].column.shape[1]
        offset = tl.cdiv(locate(row, matrix[1]), PEEL) * PEEL + SUBTILE * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    else:
        offset = offsets(matrix, (row, subtiles[SUBTILE].column))
    return matrix[0] + offset


@jit
def load_remainder(
    matrix: tl.tuple, row: tl.tensor, rows: tl.tensor, subtiles: tl.tuple, PEEL: tl.constexpr
) -> tl.tensor:
    """The compiler does not prefetch loads this narrow, so kernels ask for them one step ahead themselves."""
    if PEEL > 1:
        LAST: tl.constexpr = len(subtiles) - 1
        return tl.load(_pointers(matrix, row, subtiles, LAST, PEEL), (row < rows) & subtiles[LAST].mask, 0)
    else:
        return 0


@jit
def load_subtiles(
    matrix: tl.tuple,
    remainder: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    subtiles: tl.tuple,
    PEEL: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    """Zero where masked."""
    values = ()  # type: tuple[Any, ...]
    for i in tl.static_range(len(subtiles)):
        if PEEL > 1 and i == len(subtiles) - 1:
            values = values + (remainder.to(COMPUTE),)
        else:
            pointers = _pointers(matrix, row, subtiles, i, PEEL)
            values = values + (tl.load(pointers, live & subtiles[i].mask, 0).to(COMPUTE),)
    return values


@jit
def store_subtile(
    matrix: tl.tuple,
    value: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    subtiles: tl.tuple,
    SUBTILE: tl.constexpr,
    PEEL: tl.constexpr,
) -> None:
    value = convert(value, matrix[0].dtype.element_ty)
    tl.store(_pointers(matrix, row, subtiles, SUBTILE, PEEL), value, live & subtiles[SUBTILE].mask)


@jit
def load_vector(vector: tl.tuple, index: tl.tensor, mask: tl.tensor, COMPUTE: tl.constexpr) -> tl.tensor:
    """One value for each row or for each column. Zero where masked."""
    return tl.load(vector[0] + locate(index, vector[1]), mask, 0).to(COMPUTE)


@jit
def row_sum(values: tl.tuple) -> tl.tensor:
    """Over all but the first axis. Subtiles of one shape are added first, since summing across threads is slow."""
    alike = values[0]
    total = 0
    for i in tl.static_range(1, len(values)):
        if values[i].shape[1] == alike.shape[1]:
            alike += values[i]
        else:
            total += tl.sum(values[i], 1, keep_dims=True)
    if len(alike.shape) == 3:
        alike = tl.sum(alike, 2, keep_dims=True)
    return total + tl.sum(alike, 1, keep_dims=True)


class Epilogue(NamedTuple):
    """An elementwise step fused onto a row norm: a Triton function, which the kernels call on each tile."""

    arguments: tuple[Any, ...] | None
    """A kernel takes these as `epilogue` and the function as EPILOGUE, and hands the one to the other."""
    function: Any
    tensors: Sequence[Tensor] = ()
    """Those that it addresses."""
    least_width: int = 1
    """Of a tile."""


NO_EPILOGUE = Epilogue(None, None)


class RowLayout(NamedTuple):
    """A tile as a kernel takes it."""

    rows: int
    columns: int
    subtiles: tuple[int, ...]
    """Their numbers, since Triton's comprehensions run over tuples alone."""
    peel: int
    stages: int


class RowTile(NamedTuple):
    rows: int
    columns: int
    threads: int
    subtiles: int = 1
    resident: int = 0
    """Programs on each multiprocessor, which then loop over the tiles. 0 gives each tile a program of its own."""
    stages: int = 1
    """Above 1, the next tiles are prefetched into on-chip memory."""

    def programs(self, device: Device, rows: int, peeled: int) -> int:
        tiles = cdiv(rows, self.rows * peeled) * peeled
        limit = self.resident * device.multiprocessors
        return min(tiles, max(peeled, limit - limit % peeled)) if limit else tiles

    def prefetching(self, device: Device, resident: int, width: int, bytes_per_column: int) -> RowTile:
        tiles = BYTES_IN_FLIGHT / (self.rows * width * bytes_per_column)
        resident = min(resident, max(2, round(tiles / 2)))
        ahead = round(tiles / resident)
        room = (device.shared_bytes - 8192) // (self.rows * self.columns * self.subtiles * bytes_per_column)
        return self._replace(resident=resident, stages=1 + max(0, min(max(2, ahead), 4, room)))

    @cached
    def constants(self, peeled: int) -> RowLayout:
        return RowLayout(self.rows, self.columns, tuple(range(self.subtiles + (peeled > 1))), peeled, self.stages)


def spanning(rows: int, width: int, threads: int, vector: int) -> RowTile:
    """A tile over `width` in subtiles of a vector for each thread, or in one subtile if a few of those are the same."""
    columns = min(power_of_two(width), threads * vector)
    subtiles = cdiv(width, columns)
    if subtiles in (2, 4):
        columns, subtiles = columns * subtiles, 1
    return RowTile(rows, columns, threads, subtiles)


def is_columnar(tensor: Tensor, axis: int) -> bool:
    """Whether the matrix is contiguous down its columns."""
    if tensor.strides[-1] == 1 and tensor.shape[-1] > 1:
        return False
    rows = dims_of(tensor, 0, axis)
    return bool(rows) and rows[0][1] == 1 and math.prod(tensor.shape[axis:]) > 1


def row_count(rows: int, vector: int, columnar: bool) -> Number:
    """Whether the count holds whole vectors matters only down a contiguous column."""
    return integer(rows, vector if columnar else 1)


def peel_of(width: int, matrices: Sequence[Tensor]) -> int:
    """PEEL. Narrow rows are not worth a remainder."""
    vector = matrices[0].vector
    if width % vector == 0 or width < 32 * vector:
        return 1
    return vector if all([matrix.aligned and is_flat(matrix) for matrix in matrices]) else 1


def is_flat(tensor: Tensor) -> bool:
    return dims_of(tensor) == ((tensor.numel, 1),)


def can_stage(tensor: Tensor, out: Tensor | None) -> bool:
    return out is not None and out.dtype == tensor.dtype and is_flat(out)


def needs_staging(tensor: Tensor, axis: int, tile_rows: int) -> bool:
    """Whether a tile would use only a sliver of each sector that it loads."""
    itemsize = tensor.dtype.itemsize
    if tensor.strides[-1] * itemsize < SECTOR_BYTES or tensor.numel < 2**16:
        return False
    columns = dims_of(tensor, axis)
    if not columns or columns[0][1] * itemsize < SECTOR_BYTES:
        return False
    return not is_columnar(tensor, axis) or min(tile_rows, dims_of(tensor, 0, axis)[0][0]) * itemsize < SECTOR_BYTES


def staged(plan: Plan, tensor: Tensor, out: Tensor) -> Tensor:
    """Transpose `tensor` into the op's contiguous output, to be overwritten there. This takes no scratch memory."""
    copy = out.view(tensor.shape, contiguous_strides(tensor.shape))
    map_elements(plan, identity, copy, [tensor], tensor.dtype)
    return copy
