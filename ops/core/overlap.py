"""When an op may write to one of its inputs."""

from collections.abc import Iterable

from .plan import Apart, Decline, Plan, Tensor


def write_in_place(plan: Plan, target: Tensor, others: Iterable[object] = ()) -> None:
    """Declare that the plan writes `target` element by element while it reads the tensors among `others`."""
    require_distinct_elements(target)
    plan.written.append(target.slot)
    for other in others:
        if isinstance(other, Tensor):
            plan.apart.append(apart_from(target, other))


def write_anywhere(plan: Plan, target: Tensor, others: Iterable[object]) -> None:
    """As `write_in_place`, for writes in no particular order. Not even the target itself may then be read."""
    write_in_place(plan, target)
    plan.apart += [apart_from(target, one)._replace(may_coincide=False) for one in others if isinstance(one, Tensor)]


def require_distinct_elements(target: Tensor) -> None:
    """Raises `Decline` unless each element has memory of its own."""
    reach = 1
    for stride, size in sorted(zip(target.strides, target.shape, strict=True)):
        if size > 1:
            if stride < reach:
                raise Decline("output overlaps itself")
            reach += (size - 1) * stride


def apart_from(target: Tensor, other: Tensor) -> Apart:
    low, high = -other.span * other.dtype.itemsize, target.span * target.dtype.itemsize
    alike = (other.dtype, other.shape, other.strides) == (target.dtype, target.shape, target.strides)
    interleaving = _interleaving(target, other) if target.span > target.numel else _NO_GAP
    return Apart(target.slot, other.slot, low, high, alike, *interleaving)


_NO_GAP = (1, 1, 0)


def _interleaving(target: Tensor, other: Tensor) -> tuple[int, int, int]:
    """A period within which each tensor keeps to a window of its own, as column slices of one matrix do."""
    for stride in sorted({stride for size, stride in zip(target.shape, target.strides, strict=True) if size > 1}):
        period = stride * target.dtype.itemsize
        gap_low, gap_high = _window(target, period), period - _window(other, period)
        if gap_low <= gap_high:
            return period, gap_low, gap_high
    return _NO_GAP


def _window(tensor: Tensor, period: int) -> int:
    """A bound on the bytes that the tensor covers, with its addresses taken modulo `period`."""
    itemsize = tensor.dtype.itemsize
    dims = zip(tensor.shape, tensor.strides, strict=True)
    return itemsize + sum((size - 1) * (stride * itemsize % period) for size, stride in dims)
