"""The three ways in which PyTorch's ops take indices, checked and described for the indirect engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.dtypes import require_movable
from ..core.example import Arguments, Example, MainInput
from ..core.plan import Decline, Plan, Scalar, Tensor, require
from ..core.strides import broadcast_shape, broadcast_strides
from ..engines.indirect import Indexed, Lookup

INDEX_DTYPES = torch.int64, torch.int32


def require_on_device(plan: Plan, *tensors: Tensor | Scalar) -> None:
    if not all([isinstance(tensor, Tensor) for tensor in tensors]):
        raise Decline("tensors on different devices")
    require_movable(plan, *[tensor.dtype for tensor in tensors])


def check_bounds(plan: Plan, overload: Any, *arguments: Any, like: Tensor, **keywords: Any) -> None:
    """A GPU's kernel asserts that the indices are in bounds. On the CPU, PyTorch raises an error that names the index.

    So there its `out` overload runs first, into a buffer `like` the result that is then dropped.
    """
    if plan.device.type == "cpu":
        plan.call(overload, *arguments, **keywords, out=plan.allocate(like.dtype, like.shape))


def at_least_1d(tensor: Tensor) -> Tensor:
    return tensor if tensor.shape else tensor.view((1,), (1,))


def wrapped_dim(x: Tensor, dim: int) -> int:
    rank = max(1, len(x.shape))
    require(-rank <= dim < rank)
    return dim % rank


def _along(x: Tensor, dim: int, index: Tensor) -> Indexed:
    x = at_least_1d(x)
    return Indexed(x, (*x.strides[:dim], 0, *x.strides[dim + 1 :]), [Lookup(index, x.shape[dim], x.strides[dim])])


def by_element(x: Tensor, dim: int, index: Tensor) -> tuple[tuple[int, ...], Indexed]:
    """As `gather` and `scatter` take them: the shape of the map, which is the index's, and how it reaches `x`."""
    dim, index, sizes = wrapped_dim(x, dim), at_least_1d(index), x.shape or (1,)
    require(index.dtype in INDEX_DTYPES and len(index.shape) == len(sizes))
    require(all([other == dim or index.shape[other] <= size for other, size in enumerate(sizes)]))
    return index.shape, _along(x, dim, index)


def by_slice(x: Tensor, dim: int, index: Tensor) -> tuple[tuple[int, ...], Indexed]:
    """As `index_select` and `index_add` take them: a vector of positions along one dimension."""
    dim, index, sizes = wrapped_dim(x, dim), at_least_1d(index), x.shape or (1,)
    require(index.dtype in INDEX_DTYPES and len(index.shape) == 1 and (bool(x.shape) or index.numel == 1))
    after = len(sizes) - dim - 1
    spread = index.view(index.shape + (1,) * after, index.strides + (0,) * after)
    return (*sizes[:dim], index.numel, *sizes[dim + 1 :]), _along(x, dim, spread)


class Subscript(NamedTuple):
    """As `x[indices]` takes them. The indices' common shape replaces the dimensions that they select along."""

    selected: list[int]
    before: list[int]
    after: list[int]
    """The other dimensions of `x`, by their side of the common shape. All come after unless the selected adjoin."""
    common: tuple[int, ...]
    indices: list[Tensor]
    """Expanded to the common shape."""

    def lookups(self, x: Tensor, trailing: int) -> list[Lookup]:
        """For a map that has so many dimensions after the common shape."""
        shape, zeros = self.common + (1,) * trailing, (0,) * trailing
        return [
            Lookup(index.view(shape, index.strides + zeros) if trailing else index, x.shape[dim], x.strides[dim], True)
            for dim, index in zip(self.selected, self.indices, strict=True)
        ]

    def reaching(self, x: Tensor) -> tuple[tuple[int, ...], Indexed]:
        def around(values: Sequence[int], middle: tuple[int, ...]) -> tuple[int, ...]:
            return *map(values.__getitem__, self.before), *middle, *map(values.__getitem__, self.after)

        strides = around(x.strides, (0,) * len(self.common))
        return around(x.shape, self.common), Indexed(x, strides, self.lookups(x, len(self.after)))


def subscript(plan: Plan, x: Tensor, indices: Sequence[Tensor | None]) -> Subscript:
    if len(indices) == 1 and type(only := indices[0]) is Tensor and only.dtype in INDEX_DTYPES and x.shape:
        require_on_device(plan, x)
        return Subscript([0], [], list(range(1, len(x.shape))), only.shape, [only])
    given = [index for index in indices if index is not None]
    require_on_device(plan, x, *given)
    if any([index.dtype in (torch.bool, torch.uint8) for index in given]):
        raise Decline("a mask as an index")
    require(bool(given) and len(indices) <= len(x.shape) and all([index.dtype in INDEX_DTYPES for index in given]))
    selected = [dim for dim, index in enumerate(indices) if index is not None]
    others = [dim for dim in range(len(x.shape)) if dim not in selected]
    split = selected[0] if selected[-1] - selected[0] < len(selected) else 0
    common = broadcast_shape(given)
    expanded = [index.view(common, broadcast_strides(index, common)) for index in given]
    return Subscript(selected, others[:split], others[split:], common, expanded)


def _elements(x: MainInput) -> Arguments:
    return dict(index=x.like(dtype=torch.int64), reduce="amax")


def _rows(x: MainInput) -> Arguments:
    index = x.like(x.shape[:1], torch.int64)
    return dict(dim=0, index=index, indices=[index])


BY_ELEMENT, BY_ROW = Example(_elements), Example(_rows)
