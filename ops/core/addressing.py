"""How kernels address strided tensors without a copy.

A kernel sees a tensor as a few *axes* (the rows and columns of a norm, say), each of which may stand for several
dimensions. An *axis layout* turns an index along one axis into an offset. It is the tuple
`(stride, size, stride, size, ..., stride)`, fastest dimension first. An *operand* is `(pointer, layout, layout, ...)`,
with a layout for each axis.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .language import jit, tl
from .plan import Number, Operand, Tensor, cached, integer

Dims = tuple[tuple[int, int], ...]
"""(size, stride) pairs, fastest first."""

AxisLayouts = tuple[tuple[Any, ...], tuple[Number, ...]]
"""The `kinds` and `numbers` of an `Operand`."""


@jit
def locate(index: tl.tensor, layout: tl.tuple) -> tl.tensor:
    offset = index * 0
    # Unsigned division takes about half the instructions of signed.
    unsigned: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    for dim in tl.static_range(0, len(layout) - 1, 2):
        size = layout[dim + 1].to(unsigned)
        offset += (index.to(unsigned) % size).to(index.dtype) * layout[dim]
        index = (index.to(unsigned) // size).to(index.dtype)
    return offset + index * layout[len(layout) - 1]


@jit
def offsets(operand: tl.tuple, indices: tl.tuple) -> tl.tensor:
    offset = locate(indices[0], operand[1])
    for axis in tl.static_range(1, len(indices)):
        offset += locate(indices[axis], operand[axis + 1])
    return offset


@jit
def peel(start: tl.tensor, length: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """Split runs that begin at any offset into whole aligned vectors and a remainder, the few elements on either side.

    Returns where the vectors begin in the run, how many elements they hold, and the remainder's positions and
    mask, along a last axis of 2 * VECTOR. `start` is a scalar or a column, and `length` is at least VECTOR.
    """
    head = (VECTOR - start % VECTOR) % VECTOR
    body = (length - head) // VECTOR * VECTOR
    lane = tl.arange(0, 2 * VECTOR)[None, :]
    remainder = tl.where(lane < head, lane, lane + body)
    return head, body, remainder, remainder < length


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


def merge(dims: Iterable[tuple[int, int]]) -> Dims:
    """Drop dimensions of size 1, and join neighbours that continue each other in memory."""
    merged: list[tuple[int, int]] = []
    continuing = None
    for size, stride in dims:
        if size == 1:
            continue
        if stride == continuing:
            inner_size, stride = merged.pop()
            size *= inner_size
        merged.append((size, stride))
        continuing = size * stride
    return tuple(merged)


def dims_of(tensor: Tensor, start: int = 0, stop: int | None = None) -> Dims:
    """A range of the tensor's dimensions, merged, in the order of a row-major index."""
    return _row_major(tensor.shape[start:stop], tensor.strides[start:stop])


@cached
def _row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> Dims:
    return merge(zip(shape[::-1], strides[::-1], strict=True))


def axis_layout(dims: Dims, vector: int) -> list[Any]:
    """Strides 0 and 1 are compiled in. Of the other numbers, only whether they hold whole vectors is."""
    steps: list[Any] = []
    for size, stride in dims:
        steps += (integer(stride, vector) if stride > 1 else stride, integer(size, 1 if steps else vector))
    return steps[:-1] or [integer(0, vector)]


@cached
def _described(vector: int, *axes: Dims) -> AxisLayouts:
    layouts = [axis_layout(dims, vector) for dims in axes]
    kinds = tuple([tuple([step.kind if type(step) is Number else step for step in layout]) for layout in layouts])
    return kinds, tuple([step for layout in layouts for step in layout if type(step) is Number])


def _layouts(vector: int, *axes: Dims) -> AxisLayouts:
    # A layout leaves out the size of its slowest dimension, which is the one that a new shape most often changes.
    return _described(vector, *[dims and (*dims[:-1], (0, dims[-1][1])) for dims in axes])


def operand(tensor: Tensor, *axes: Dims, vector: int = 0) -> Operand:
    """A shorter `vector` than the tensor's own lets the compiler know of strides that hold only those."""
    return Operand(tensor, *_layouts(vector or tensor.vector, *axes))


def lie_alike(model: Operand, *others: Operand | None) -> bool:
    """Whether the offsets of one serve them all, and computing those takes a division that is worth saving."""
    same = all([other.kinds == model.kinds and other.numbers == model.numbers for other in others if other])
    return same and any([len(layout) > 1 for layout in model.kinds])


def vector_within(length: int, vector: int) -> int:
    """Half a `vector` where a run of this length, such as a 14x14 image, holds only those. Shorter ones gain little."""
    return vector // 2 if vector >= 8 and length % vector == vector // 2 else vector


def as_matrix(tensor: Tensor, axis: int) -> Operand:
    """The dimensions before `axis` number the rows, and the others the columns."""
    return Operand(tensor, *_matrix_layouts(tensor.shape, tensor.strides, axis, tensor.vector))


@cached
def _matrix_layouts(shape: tuple[int, ...], strides: tuple[int, ...], axis: int, vector: int) -> AxisLayouts:
    return _layouts(vector, _row_major(shape[:axis], strides[:axis]), _row_major(shape[axis:], strides[axis:]))


def as_vector(tensor: Tensor | None) -> Operand | None:
    return Operand(tensor, *_vector_layouts(tensor.shape, tensor.strides, tensor.vector)) if tensor else None


@cached
def _vector_layouts(shape: tuple[int, ...], strides: tuple[int, ...], vector: int) -> AxisLayouts:
    # A single element takes the same kernel as many.
    return _layouts(vector, _row_major(shape, strides) or ((1, 1),))


def index_type(*tensors: Tensor) -> torch.dtype:
    """32 bits where they suffice, with room for a loop's last step past the end."""
    for tensor in tensors:
        if tensor.span >= 2**31 - 2**27 or tensor.numel >= 2**31 - 2**27:
            return torch.int64
    return torch.int32
