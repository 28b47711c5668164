"""`cat`, which is also behind `stack`."""

import functools
from collections.abc import Sequence

from ..core.dtypes import promote, require_movable
from ..core.plan import Decline, Plan, Tensor, require
from ..core.registry import register
from ..core.strides import joined_strides
from .multi_copy import MAX_SLICES, copy_slices, decline_slivers

LARGE_INPUT_BYTES = 2**24
"""From here on, a launch costs little beside the copy. Below it PyTorch wins by taking dozens of inputs in each."""


@register("cat", "cat", "stack", may_be_empty=("tensors",), covers="One launch for up to 8 inputs")
def cat(plan: Plan, tensors: Sequence[Tensor], dim: int) -> Tensor:
    require(all([tensor.shape for tensor in tensors]))
    require_movable(plan, *[tensor.dtype for tensor in tensors])
    inputs = [tensor for tensor in tensors if tensor.numel]
    if not inputs:
        raise Decline("empty tensor")
    model, rank = inputs[0].shape, len(inputs[0].shape)
    require(-rank <= dim < rank)
    dim %= rank
    before, after = model[:dim], model[dim + 1 :]
    # An empty vector may join tensors of any shape, and still has its say in the dtype and the strides.
    for shape in {tensor.shape for tensor in tensors} - {(0,)}:
        require(len(shape) == rank and shape[:dim] == before and shape[dim + 1 :] == after)

    dtype = functools.reduce(promote, [tensor.dtype for tensor in tensors])
    shape = (*before, sum([tensor.shape[dim] for tensor in inputs]), *after)
    out = plan.allocate(dtype, shape, joined_strides(tensors, shape))
    if len(inputs) > MAX_SLICES and out.numel * dtype.itemsize < len(inputs) * LARGE_INPUT_BYTES:
        raise Decline("native is faster")
    pairs, start = [], 0
    for tensor in inputs:
        pairs.append((out.narrow(dim, start, tensor.shape[dim]), tensor))
        start += tensor.shape[dim]
    decline_slivers([target for target, _ in pairs])
    copy_slices(plan, pairs)
    return out
