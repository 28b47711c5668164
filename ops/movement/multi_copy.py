"""Several strided copies in one launch, for ops that assemble their result from slices of their inputs.

The same chunk of every slice is copied at the same time, which suits slices that interleave in memory, such as the two
halves of each row.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..core.addressing import Dims, cdiv, index_type, merge, offsets
from ..core.dtypes import convert
from ..core.language import jit, tl
from ..core.plan import VECTOR_BYTES, Decline, Number, Operand, Plan, Tensor, cached, integer
from ..engines.pointwise import Tile, joint_layout
from .copy import as_moved, copy_elements

MAX_SLICES = 8
"""In one launch. Each adds to the kernel's code and arguments."""


class Slice(NamedTuple):
    """One of a launch's copies."""

    target: Operand
    source: Operand
    numel: Number
    skip: Number | int
    """How many of the source's elements come before the slice."""
    ragged: bool
    """Whether it ends within a vector."""


@jit
def _copy_chunk(copy: tl.tuple, index: tl.tensor, mask: tl.tensor) -> None:
    values = tl.load(copy.source[0] + offsets(copy.source, (index + copy.skip,)), mask)
    tl.store(copy.target[0] + offsets(copy.target, (index,)), convert(values, copy.target[0].dtype.element_ty), mask)


@jit
def multi_copy(slices: tl.tuple, shared: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr) -> None:
    """A chunk of BLOCK elements is `shared` by a program for each `Slice`, or by just one."""
    start = (tl.program_id(0) // shared).to(INDEX) * BLOCK
    index = start + tl.arange(0, BLOCK)
    for i in tl.static_range(len(slices)):
        if (start < slices[i].numel) & ((shared == 1) | (tl.program_id(0) % shared == i)):
            # A mask that may end within a vector would cost every program its vector loads.
            if slices[i].ragged and start + BLOCK <= slices[i].numel:
                _copy_chunk(slices[i], index, None)
            else:
                _copy_chunk(slices[i], index, index < slices[i].numel)


@cached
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
    copies = []
    for target, source in pairs:
        axes, (into, out_of) = joint_layout(as_moved(target, source))
        if len(axes) > 1 or len(pairs) == 1:
            copy_elements(plan, target, source)
        else:
            copies.append((into, out_of, 0))
    for first in range(0, len(copies), MAX_SLICES):
        launch_slices(plan, copies[first : first + MAX_SLICES])


def launch_slices(plan: Plan, copies: Sequence[tuple[Operand, Operand, Number | int]]) -> None:
    """Each is the target, source and skip of a `Slice`."""
    tensors = [side.tensor for target, source, _ in copies for side in (target, source)]
    narrowest = max(tensors, key=lambda tensor: tensor.vector)
    tile, counts = slice_tile(narrowest.dtype.itemsize), [target.tensor.numel for target, _, _ in copies]
    slices = [
        Slice(target, source, integer(count, narrowest.vector), skip, count % narrowest.vector > 0)
        for (target, source, skip), count in zip(copies, counts, strict=True)
    ]
    # Among slices of unlike sizes, most programs of the smaller ones would start only to find nothing to do.
    longest = max(counts)
    shared = len(slices) if 2 * min(counts) > longest else 1
    block = plan.device.coarsened(tile.columns, 1, lambda side: cdiv(longest, side) * shared)
    plan.launch(
        multi_copy,
        cdiv(longest, block) * shared,
        slices=tuple(slices),
        shared=integer(shared),
        BLOCK=block,
        INDEX=index_type(*tensors),
        threads=tile.threads,
    )
