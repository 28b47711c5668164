"""Several strided copies in one launch, for ops that assemble their result from boxes of their inputs.

A program copies the same stretch of every box. Boxes that interleave in memory, such as the two halves of each row,
are then read and written at the same time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .addressing import cdiv, index_type, offsets
from .copy import as_moved, copy_elements
from .dtypes import convert
from .language import jit, tl
from .plan import VECTOR_BYTES, Operand, Plan, Tensor, integer
from .pointwise import Tile, walk_together

MAX_BOXES = 8
"""In one launch. Each adds to the kernel's code and arguments."""


@jit
def _copy_stretch(box: tl.tuple, index: tl.tensor) -> None:
    live = index < box[2]
    values = tl.load(box[1][0] + offsets(box[1], (index + box[3],)), live)
    tl.store(box[0][0] + offsets(box[0], (index,)), convert(values, box[0][0].dtype.element_ty), live)


@jit
def boxed_copy(boxes: tl.tuple, BLOCK: tl.constexpr, INDEX: tl.constexpr) -> None:
    """A box is (target, source, the number of elements, how many of the source's to skip)."""
    start = tl.program_id(0).to(INDEX) * BLOCK
    for i in tl.static_range(len(boxes)):
        if start < boxes[i][2]:
            _copy_stretch(boxes[i], start + tl.arange(0, BLOCK))


def box_tile(itemsize: int) -> Tile:
    """One vector for each thread. Longer stretches measured slower."""
    return Tile(1, 128 * VECTOR_BYTES // itemsize, 128)


def copy_boxes(plan: Plan, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each (target, source), which have one shape. A box that is transposed gets a tiled launch of its own."""
    boxes = []
    for target, source in pairs:
        axes, (into, out_of) = walk_together(as_moved(target, source))
        if len(axes) > 1 or len(pairs) == 1:
            copy_elements(plan, target, source)
        else:
            boxes.append((into, out_of, 0))
    for first in range(0, len(boxes), MAX_BOXES):
        launch_boxes(plan, boxes[first : first + MAX_BOXES])


def launch_boxes(plan: Plan, boxes: Sequence[tuple[Operand, Operand, Any]]) -> None:
    """Each is (target, source, how many of the source's elements to skip)."""
    tensors = [side.tensor for box in boxes for side in box[:2]]
    narrowest = max(tensors, key=lambda tensor: tensor.vector)
    tile, counts = box_tile(narrowest.dtype.itemsize), [box[0].tensor.numel for box in boxes]
    arguments = [
        (target, source, integer(count, narrowest.vector), skip)
        for (target, source, skip), count in zip(boxes, counts, strict=True)
    ]
    programs = cdiv(max(counts), tile.columns)
    plan.launch(boxed_copy, programs, tuple(arguments), tile.columns, index_type(*tensors), threads=tile.threads)
