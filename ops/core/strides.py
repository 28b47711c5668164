"""The shape and strides that PyTorch gives a result."""

from collections.abc import Sequence

from .plan import Scalar, Tensor, contiguous_strides, require


def broadcast_shape(operands: Sequence[Tensor | Scalar]) -> tuple[int, ...]:
    shape = operands[0].shape
    for operand in operands[1:]:
        if operand.shape and operand.shape != shape:
            short, long = sorted((shape, operand.shape), key=len)
            sizes = list(long)
            for dim, size in enumerate(short, len(long) - len(short)):
                require(size == 1 or sizes[dim] in (1, size))
                sizes[dim] = max(size, sizes[dim])
            shape = tuple(sizes)
    return shape


def broadcast_strides(operand: Tensor | Scalar, shape: Sequence[int]) -> Sequence[int]:
    if operand.shape == shape:
        return operand.strides
    strides = [0] * len(shape)
    for dim in range(-len(operand.shape), 0):
        if operand.shape[dim] == shape[dim]:
            strides[dim] = operand.strides[dim]
    return strides


def result_strides(operands: Sequence[Tensor | Scalar], shape: tuple[int, ...]) -> Sequence[int]:
    """The strides of dimensions of size 1 follow PyTorch too, since later ops guess memory formats from them."""
    plain = contiguous_strides(shape)
    if operands[0].strides == plain and operands[0].shape == shape and 1 not in shape:
        return plain  # the first operand orders every pair of dimensions
    row_major = range(len(shape) - 1, -1, -1)
    if all([operand.shape == shape for operand in operands]):
        if all([_is_packed(operand, row_major) for operand in operands]):
            return plain
        if len(shape) == 4 and all([_is_packed(operand, _channels_last_order(4)) for operand in operands]):
            return _packed_strides(shape, _channels_last_order(4))
        first = operands[0]
        if is_dense(first) and all([operand.strides == first.strides for operand in operands]):
            return first.strides
    return _packed_strides(shape, _fastest_first(shape, [broadcast_strides(operand, shape) for operand in operands]))


def copy_strides(tensor: Tensor) -> Sequence[int]:
    """The strides of `tensor.clone()`."""
    if is_dense(tensor):
        return tensor.strides
    return _packed_strides(tensor.shape, _fastest_first(tensor.shape, [tensor.strides]))


def unsqueezed(tensor: Tensor, before: int, after: int) -> Tensor:
    """`reshape` with so many dimensions of size 1 on either side, which sets the stride of every such dimension."""
    shape = (1,) * before + tensor.shape + (1,) * after
    strides, step = [0] * before + [*tensor.strides] + [0] * after, tensor.strides[-1] if tensor.shape else 1
    for dim in reversed(range(len(shape))):
        if shape[dim] == 1:
            strides[dim] = step
        step = strides[dim] * shape[dim]
    return tensor.view(shape, strides)


def joined_strides(tensors: Sequence[Tensor], shape: tuple[int, ...]) -> Sequence[int]:
    """The strides of `cat(tensors)`, which has this shape."""
    if all(map(channels_last_strides, tensors)):
        return _packed_strides(shape, _channels_last_order(len(shape)))
    return contiguous_strides(shape)


def _channels_last_order(rank: int) -> tuple[int, ...]:
    return 1, *range(rank - 1, 1, -1), 0


def channels_last_strides(tensor: Tensor) -> Sequence[int] | None:
    """The packed strides of that format, if PyTorch takes the tensor's own to suggest it."""
    shape, strides = tensor.shape, tensor.strides
    if len(shape) not in (4, 5) or not strides[1] or not tensor.numel:
        return None
    order, reach = _channels_last_order(len(shape)), 0
    for dim in order:
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return None
        reach = strides[dim] * shape[dim]
    return _packed_strides(shape, order)


def channels_last_packing(shape: Sequence[int]) -> Sequence[int] | None:
    """The strides of that format, for the ranks that have it."""
    return _packed_strides(shape, _channels_last_order(len(shape))) if len(shape) in (4, 5) else None


def suggested_strides(tensor: Tensor, shape: Sequence[int]) -> Sequence[int]:
    """The packed strides of `shape` in the memory format that the tensor suggests."""
    if channels_last_strides(tensor):
        return _packed_strides(shape, _channels_last_order(len(shape)))
    return contiguous_strides(tuple(shape))


def lies_as(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Whether it has these strides in every dimension longer than 1."""
    return tensor.strides == strides or all(
        [size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.strides, strides, strict=True)]
    )


def is_dense(tensor: Tensor | Scalar) -> bool:
    return _is_packed(tensor, sorted(range(len(tensor.shape)), key=tensor.strides.__getitem__))


def _is_packed(tensor: Tensor | Scalar, order: Sequence[int]) -> bool:
    step = 1
    for dim in order:
        size = tensor.shape[dim]
        if size != 1 and tensor.strides[dim] != step:
            return False
        step *= size
    return True


def _packed_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step *= shape[dim]
    return strides


def _fastest_first(shape: Sequence[int], operands: Sequence[Sequence[int]]) -> list[int]:
    """An insertion sort, because broadcasting leaves some pairs of dimensions without an order."""
    order = list(range(len(shape) - 1, -1, -1))
    for start in range(1, len(order)):
        moving = start
        for ahead in range(start - 1, -1, -1):
            slower = _is_slower(order[ahead], order[moving], shape, operands)
            if slower:
                order[ahead], order[moving], moving = order[moving], order[ahead], ahead
            elif slower is not None:
                break
    return order


def _is_slower(a: int, b: int, shape: Sequence[int], operands: Sequence[Sequence[int]]) -> bool | None:
    """The first operand that spans both dimensions and tells them apart decides."""
    for strides in operands:
        if strides[a] and strides[b]:
            if strides[a] != strides[b]:
                return strides[a] > strides[b]
            if shape[a] > shape[b]:
                return True
    return None
