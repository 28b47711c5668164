"""`cat`, which is also behind `stack`."""

import functools
from collections.abc import Sequence

from ..core.dtypes import promote
from ..core.plan import Decline, Plan, Tensor, require
from ..core.registry import register
from ..core.strides import joined_strides
from .copy import require_movable
from .multi_copy import MAX_SLICES, copy_slices, decline_slivers

LARGE_PIECE_BYTES = 2**24
"""From here on, a launch costs little beside the copy. Below it PyTorch wins by taking dozens of pieces in each."""


@register("cat", "cat", "stack", may_be_empty=("tensors",), covers="One launch for up to 8 inputs")
def cat(plan: Plan, tensors: Sequence[Tensor], dim: int) -> Tensor:
    require(all([tensor.shape for tensor in tensors]))
    require_movable(plan, *[tensor.dtype for tensor in tensors])
    pieces = [tensor for tensor in tensors if tensor.numel]
    if not pieces:
        raise Decline("empty tensor")
    model, rank = pieces[0].shape, len(pieces[0].shape)
    require(-rank <= dim < rank)
    dim %= rank
    before, after = model[:dim], model[dim + 1 :]
    # An empty vector may join tensors of any shape, and still has its say in the dtype and the strides.
    for shape in {tensor.shape for tensor in tensors} - {(0,)}:
        require(len(shape) == rank and shape[:dim] == before and shape[dim + 1 :] == after)

    dtype = functools.reduce(promote, [tensor.dtype for tensor in tensors])
    shape = (*before, sum([piece.shape[dim] for piece in pieces]), *after)
    out = plan.allocate(dtype, shape, joined_strides(tensors, shape))
    if len(pieces) > MAX_SLICES and out.numel * dtype.itemsize < len(pieces) * LARGE_PIECE_BYTES:
        raise Decline("native is faster")
    pairs, start = [], 0
    for piece in pieces:
        pairs.append((out.narrow(dim, start, piece.shape[dim]), piece))
        start += piece.shape[dim]
    decline_slivers([target for target, _ in pairs])
    copy_slices(plan, pairs)
    return out
