"""Several strided copies in one launch, for ops that assemble their result from slices of their inputs.

The same chunk of every slice is copied at the same time, which suits slices that interleave in memory, such as the two
halves of each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core.addressing import Dims, cdiv, index_type, merge, offsets
from ..core.dtypes import convert
from ..core.language import jit, tl
from ..core.plan import VECTOR_BYTES, Decline, Operand, Plan, Tensor, integer
from ..engines.pointwise import Tile, joint_layout
from .copy import as_moved, copy_elements

MAX_SLICES = 8
"""In one launch. Each adds to the kernel's code and arguments."""


@jit
def _copy_chunk(slice_: tl.tuple, index: tl.tensor, mask: tl.tensor) -> None:
    values = tl.load(slice_[1][0] + offsets(slice_[1], (index + slice_[3],)), mask)
    tl.store(slice_[0][0] + offsets(slice_[0], (index,)), convert(values, slice_[0][0].dtype.element_ty), mask)


@jit
def multi_copy(slices: tl.tuple, shared: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr) -> None:
    """A slice is (target, source, its length, how many of the source's to skip, whether they end mid-vector).

    A chunk is `shared` by a program for each slice, or by just one.
    """
    start = (tl.program_id(0) // shared).to(INDEX) * BLOCK
    index = start + tl.arange(0, BLOCK)
    for i in tl.static_range(len(slices)):
        if (start < slices[i][2]) & ((shared == 1) | (tl.program_id(0) % shared == i)):
            # A mask that may end within a vector would cost every program its vector loads.
            if slices[i][4] and start + BLOCK <= slices[i][2]:
                _copy_chunk(slices[i], index, None)
            else:
                _copy_chunk(slices[i], index, index < slices[i][2])


def slice_tile(itemsize: int) -> Tile:
    """One vector for each thread. Longer chunks measured slower."""
    return Tile(1, 128 * VECTOR_BYTES // itemsize, 128)


def decline_slivers(targets: Sequence[Tensor]) -> None:
    """Slices that interleave every few elements write each sector in several goes, which shows on a large result."""
    runs = [next((size for size, stride in dims if stride == 1), 1) for dims in map(_by_stride, targets)]
    itemsize = targets[0].dtype.itemsize
    longest = max(runs) * itemsize
    if longest < 64 and longest % VECTOR_BYTES and sum([target.numel for target in targets]) * itemsize > 2**22:
        raise Decline("native is faster")


def _by_stride(tensor: Tensor) -> Dims:
    return merge(sorted(zip(tensor.shape, tensor.strides, strict=True), key=lambda dim: dim[1]))


def copy_slices(plan: Plan, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each (target, source), which have one shape. A slice that is transposed gets a tiled launch of its own."""
    slices = []
    for target, source in pairs:
        axes, (into, out_of) = joint_layout(as_moved(target, source))
        if len(axes) > 1 or len(pairs) == 1:
            copy_elements(plan, target, source)
        else:
            slices.append((into, out_of, 0))
    for first in range(0, len(slices), MAX_SLICES):
        launch_slices(plan, slices[first : first + MAX_SLICES])


def launch_slices(plan: Plan, slices: Sequence[tuple[Operand, Operand, Any]]) -> None:
    """Each is (target, source, how many of the source's elements to skip)."""
    tensors = [side.tensor for slice_ in slices for side in slice_[:2]]
    narrowest = max(tensors, key=lambda tensor: tensor.vector)
    tile, counts = slice_tile(narrowest.dtype.itemsize), [slice_[0].tensor.numel for slice_ in slices]
    arguments = [
        (target, source, integer(count, narrowest.vector), skip, count % narrowest.vector > 0)
        for (target, source, skip), count in zip(slices, counts, strict=True)
    ]
    # Among slices of unlike sizes, most programs of the smaller ones would start only to find nothing to do.
    shared = len(slices) if 2 * min(counts) > max(counts) else 1
    block = plan.device.coarsened(tile.columns, 1, lambda side: cdiv(max(counts), side) * shared)
    programs, extent = cdiv(max(counts), block) * shared, (integer(shared), block, index_type(*tensors))
    plan.launch(multi_copy, programs, tuple(arguments), *extent, threads=tile.threads)
