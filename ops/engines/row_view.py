"""Tensors seen as matrices whose rows run along one dimension, for kernels that take a chunk of a row at a time.

With PEEL > 1 (see rows.py) a tile has one row, and its columns count from the row's first aligned element.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..core.addressing import as_matrix, dims_of, offsets, peel, power_of_two
from ..core.language import jit, tl
from ..core.plan import Number, Operand, Tensor, integer
from .rows import is_columnar, peel_of


@jit
def row_bounds(row: tl.tensor, width: tl.tensor, PEEL: tl.constexpr) -> tl.tuple:
    """As `peel`, for a scalar `row`. Without PEEL the whole row is the body."""
    if PEEL > 1:
        return peel(row * width, width, PEEL)
    else:
        return 0, width, 0, 0


@jit
def body_pointers(matrix: tl.tuple, row: tl.tensor, column: tl.tensor, PEEL: tl.constexpr) -> tl.tensor:
    if PEEL > 1:
        return matrix[0] + (tl.cdiv(offsets(matrix, (row,)), PEEL) * PEEL + column)
    else:
        return matrix[0] + offsets(matrix, (row, column))


class Matrices(NamedTuple):
    tensors: list[Tensor]
    operands: list[Operand | None]
    rows: int
    width: int
    peeled: int
    run: int
    """Above 1 if some matrix is contiguous down its columns: about how many rows lie side by side."""
    small: bool
    """Bound by latency, so that no specialised kernel would repay its compilation."""

    @classmethod
    def along(cls, dim: int, *tensors: Tensor | None) -> Matrices:
        """The tensors have one shape. The first is not None."""
        moved = [tensor.with_last(dim) if tensor and dim != len(tensor.shape) - 1 else tensor for tensor in tensors]
        present = [tensor for tensor in moved if tensor]
        *outer, width = present[0].shape
        axis, rows = len(outer), math.prod(outer)
        runs = [_run_of(tensor, axis) for tensor in present if is_columnar(tensor, axis)]
        small = rows * width < 2**16 and width <= 4096
        peeled = 1 if small or runs else peel_of(width, sorted(present, key=lambda tensor: -tensor.vector))
        operands = [as_matrix(tensor, axis) if tensor else None for tensor in moved]
        return cls(present, operands, rows, width, peeled, min(1024, power_of_two(max(runs, default=1))), small)

    @property
    def rows_argument(self) -> Number:
        """Whether the count holds whole vectors matters only down a contiguous column."""
        return integer(self.rows, self.tensors[0].vector if self.run > 1 else 1)

    @property
    def width_argument(self) -> Number:
        return integer(self.width, self.tensors[0].vector)


def _run_of(tensor: Tensor, axis: int) -> int:
    size, _ = dims_of(tensor, 0, axis)[0]
    return size
