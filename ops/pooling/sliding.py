"""The sliding windows of max and average pooling: PyTorch's checks, the output's shape, and which windows hold what."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.example import IMAGES, Arguments, Example, MainInput
from ..core.language import jit, tl
from ..core.plan import Plan, Tensor, cached, integer, require
from ..engines.window import require_floats, with_rank


class Slide(NamedTuple):
    """One dimension. Window `o` begins at `o * stride - padding`, and spans `reach` elements."""

    size: Any
    pooled: Any
    reach: Any
    stride: Any
    padding: Any
    dilation: Any

    @property
    def overhang(self) -> int:
        """How far windows reach outside the input."""
        return max(self.padding, (self.pooled - 1) * self.stride - self.padding + self.reach - self.size)

    @property
    def tiles(self) -> bool:
        """Each element lies in one window."""
        return self.reach == self.stride and self.pooled * self.stride >= self.size + self.padding

    def as_argument(self) -> Slide:
        """The usual strides and dilation are compiled in, since kernels divide by them."""
        stride = self.stride if self.stride <= 2 else integer(self.stride)
        dilation = 1 if self.dilation == 1 else integer(self.dilation)
        return Slide(
            integer(self.size), integer(self.pooled), integer(self.reach), stride, integer(self.padding), dilation
        )


@jit
def windows_over(low: tl.tensor, high: tl.tensor, slide: tl.tuple) -> tl.tuple:
    """The first window that reaches the elements from `low` to `high`, and how many do."""
    first = tl.maximum(low + (slide.padding - slide.reach + slide.stride), 0) // slide.stride
    return first, tl.minimum((high + slide.padding) // slide.stride + 1, slide.pooled) - first


def slides(
    plan: Plan,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> tuple[tuple[int, ...], Slide, Slide]:
    """The pooled shape, then the rows and the columns."""
    require_floats(plan, x.dtype)
    lists = kernel, stride or kernel, padding, dilation
    require(len(x.shape) in (3, 4) and all([len(values) in (1, 2) for values in lists]))
    rows = _slide(x.shape[-2], *[values[0] for values in lists], ceil_mode)
    columns = _slide(x.shape[-1], *[values[-1] for values in lists], ceil_mode)
    return (*x.shape[:-2], rows.pooled, columns.pooled), rows, columns


@cached
def _slide(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Slide:
    require(min(kernel, stride, dilation) > 0 and 0 <= padding <= kernel // 2)
    reach = (kernel - 1) * dilation + 1
    pooled = (size + 2 * padding - reach + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (pooled - 1) * stride >= size + padding:
        pooled -= 1
    require(pooled > 0 and max(size + reach + stride, dilation) < 2**31)
    return Slide(size, pooled, reach, stride, padding, dilation)


def _halving(main: MainInput) -> Arguments:
    """A typical call of any pooling: windows of 2x2."""
    x = with_rank(main, 4)
    pooled = [size // 2 for size in x.shape[2:]]
    shape = *x.shape[:2], *pooled
    tensors = dict(self=x.like(), grad_output=x.like(shape), indices=x.like(shape, torch.int64))
    window = dict(kernel_size=[2, 2], stride=[2, 2], padding=[0, 0], dilation=[1, 1])
    return dict(tensors, **window, divisor_override=None, output_size=pooled)


EXAMPLE = Example(_halving, IMAGES)
