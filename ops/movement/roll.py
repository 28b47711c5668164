"""`roll` in one pass: each rolled dimension cuts the tensor in two, and every slice is copied to its new place."""

from collections.abc import Sequence

from ..core.addressing import dims_of, operand
from ..core.dtypes import require_movable
from ..core.example import Example
from ..core.plan import Plan, Tensor, contiguous_strides, integer, require
from ..core.registry import register
from ..core.strides import joined_strides
from .copy import as_moved
from .multi_copy import copy_slices, decline_slivers, launch_slices


@register(
    "roll",
    "roll",
    covers="One launch for up to 3 rolled dimensions",
    example=Example(lambda x: dict(shifts=[x.shape[-1] // 2], dims=[-1])),
)
def roll(plan: Plan, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    require_movable(plan, x.dtype)
    rank = len(x.shape)
    require(len(shifts) == max(1, len(dims)) and all([-rank <= dim < rank for dim in dims]))
    if not dims:
        return _roll_flattened(plan, x, shifts[0] % x.numel)
    totals = [0] * rank
    for shift, dim in zip(shifts, dims, strict=True):
        totals[dim] += shift
    strides = _strides_on_cpu(x, shifts, dims) if plan.device.type == "cpu" else contiguous_strides(x.shape)
    out = plan.allocate(x.dtype, x.shape, strides)
    pairs = [(out, x)]
    for dim, (size, total) in enumerate(zip(x.shape, totals, strict=True)):
        if shift := total % size:
            pairs = [
                (target.narrow(dim, to, length), source.narrow(dim, start, length))
                for target, source in pairs
                for to, start, length in ((shift, 0, size - shift), (0, size - shift, shift))
            ]
    if len(dims) == 1:  # PyTorch takes a pass for each
        decline_slivers([target for target, _ in pairs])
    copy_slices(plan, pairs)
    return out


def _roll_flattened(plan: Plan, x: Tensor, shift: int) -> Tensor:
    out = plan.allocate(x.dtype, x.shape)
    target, source = as_moved(out.view((x.numel,), (1,)), x)
    whole, rest = operand(source, dims_of(source)), x.numel - shift
    halves = (target.narrow(0, shift, rest), 0), (target.narrow(0, 0, shift), integer(rest, x.vector))
    launch_slices(plan, [(operand(half, ((half.numel, 1),)), whole, skip) for half, skip in halves if half.numel])
    return out


def _strides_on_cpu(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Sequence[int]:
    """There PyTorch rolls one dimension after another with `cat`, which may keep channels_last."""
    for shift, dim in zip(shifts, dims, strict=True):
        dim, size = dim % len(x.shape), x.shape[dim]
        halves = [x.narrow(dim, 0, length) for length in (shift % size, size - shift % size)]
        x = x.view(x.shape, joined_strides(halves, x.shape))
    return x.strides
