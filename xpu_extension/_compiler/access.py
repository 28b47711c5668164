"""Where each element of an iteration space lies, and the algebra that pushes views through that.

Elements are numbered in row-major order, and an `Access` takes that number to an offset. So a reshape changes nothing,
and every other view is a composition.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..ops.core.addressing import Dims, merge
from ..ops.core.plan import cached


class Access(NamedTuple):
    offset: int
    dims: Dims
    """Merged, so equal maps are equal tuples."""

    @property
    def distinct(self) -> int:
        """How many elements it reaches."""
        return math.prod([size for size, stride in self.dims if stride])

    @property
    def broadcasts(self) -> bool:
        return any([not stride for _, stride in self.dims])


def strided(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Access:
    return Access(offset, merge(zip(shape[::-1], strides[::-1], strict=True)))


def in_order(count: int) -> Access:
    return Access(0, merge([(count, 1)]))


@cached
def compose(outer: Access, inner: Access) -> Access | None:
    """`inner(outer(i))`, or None if no strides describe that."""
    if len(inner.dims) < 2:
        scale = inner.dims[0][1] if inner.dims else 0
        dims = merge([(size, stride * scale) for size, stride in outer.dims])
        return Access(inner.offset + outer.offset * scale, dims)
    weights = [1, *itertools.accumulate([size for size, _ in inner.dims[:-1]], operator.mul)]
    reach = [outer.offset // weight % size for weight, (size, _) in zip(weights, inner.dims, strict=True)]
    offset = inner.offset + sum([digit * stride for digit, (_, stride) in zip(reach, inner.dims, strict=True)])
    parts = []
    for size, stride in outer.dims:
        while size > 1 and stride:
            digit = sum([weight <= stride for weight in weights]) - 1
            (limit, scale), (step, rest) = inner.dims[digit], divmod(stride, weights[digit])
            taken = size if step * (size - 1) < limit else limit // step
            reach[digit] += step * (taken - 1)
            # Past the limit a digit would carry into the next.
            if rest or taken < 2 or size % taken or reach[digit] >= limit or (taken < size and limit % step):
                return None
            parts.append((taken, step * scale))
            size, stride = size // taken, stride * taken
        parts.append((size, 0))
    return Access(offset, merge(parts))


def ranked(access: Access) -> Access:
    """The dense layout that has the access's dimensions in the same order in memory. Broadcast ones come last."""
    strides, step = [0] * len(access.dims), 1
    for dim in sorted(range(len(strides)), key=lambda dim: access.dims[dim][1] or math.inf):
        strides[dim], step = step, step * access.dims[dim][0]
    return Access(0, merge([(size, stride) for (size, _), stride in zip(access.dims, strides, strict=True)]))


@cached
def inverse(access: Access) -> Access | None:
    """From each offset back to its element, if the access is dense."""
    if ranked(access) != access:
        return None
    weights = itertools.accumulate([size for size, _ in access.dims], operator.mul, initial=1)
    digits = sorted([(stride, size, weight) for (size, stride), weight in zip(access.dims, weights, strict=False)])
    return Access(0, merge([(size, weight) for _, size, weight in digits]))


def common_sizes(accesses: Iterable[Access]) -> list[int] | None:
    """The fewest dimensions, fastest first, along which every access has a stride. None for 2x3 beside 3x2."""
    cuts = {1}
    for access in accesses:
        cuts.update(itertools.accumulate([size for size, _ in access.dims], operator.mul))
    pairs = list(itertools.pairwise(sorted(cuts)))
    return None if any([high % low for low, high in pairs]) else [high // low for low, high in pairs]


def strides_along(access: Access, sizes: Sequence[int]) -> list[int] | None:
    """The stride of each of these dimensions, fastest first, if each has a single one."""
    strides, remaining, left, stride = [], iter(access.dims), 1, 0
    for size in sizes:
        if left == 1 and size > 1:
            left, stride = next(remaining)
        if left % size:
            return None
        strides.append(stride)
        left, stride = left // size, stride * size
    return strides


def strides_of(access: Access, shape: Sequence[int]) -> tuple[int, ...] | None:
    """As a tensor of that shape would have them."""
    strides = strides_along(access, shape[::-1])
    return None if strides is None else tuple(strides[::-1])


def widened(access: Access, shape: Sequence[int], dim: int, before: int, size: int) -> Access | None:
    """The access continued along `dim` to that size, of which `before` positions precede its own."""
    inner, own, outer = math.prod(shape[dim + 1 :]), shape[dim], math.prod(shape[:dim])
    spans = (inner, 1), (own, inner), (outer, inner * own)
    parts = [compose(Access(0, merge([span])), access) for span in spans]
    if common_sizes([access, Access(0, spans)]) is None or None in parts:
        return None
    fast, along, slow = [part.dims for part in parts if part]
    if len(along) > 1:
        return None
    stride = along[0][1] if along else 0
    return Access(access.offset - before * stride, merge([*fast, (size, stride), *slow]))
