"""An RMS or layer norm that a model spells out: along any one dimension, in mixed dtypes, and perhaps by 1 + weight.

Unlike PyTorch's own ops, and like the elementwise ones that it stands for, it keeps the layout of its input.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..core.example import Arguments, Example, MainInput
from ..core.language import jit, tl
from ..core.plan import Plan, Scalar, Tensor, require
from ..core.registry import register
from ..core.strides import copy_strides
from ..engines.pointwise import map_elements
from .arguments import check_fused, check_statistics, fused_gradients, row_example
from .kernels.row_backward import row_norm_gradients
from .kernels.row_forward import normalise_rows


@jit
def _plus_one(weight: tl.tensor) -> tl.tensor:
    return weight + 1


def _scale(plan: Plan, weight: Tensor | None, plus_one: bool, compute: torch.dtype) -> Tensor | None:
    if not (weight and plus_one):
        return weight
    scale = plan.allocate(compute, weight.shape)
    map_elements(plan, _plus_one, scale, [weight], compute)
    return scale


def _example(x: MainInput) -> Arguments:
    statistic = x.statistic(math.prod(x.shape[:-1]))
    return row_example(x) | dict(mean=statistic, rstd=statistic, dim=len(x.shape) - 1)


_EXAMPLE = Example(_example)


@register(
    "fused_norm", "fused_norm", namespace="xpu_extension", covers="What [fused modules](fuse.md) call", example=_EXAMPLE
)
def forward(
    plan: Plan,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Scalar,
    dtype: torch.dtype,
    dim: int,
    centre: bool,
    plus_one: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    require(0 <= dim < len(x.shape))
    compute, rows = check_fused(plan, x, x.shape[dim], weight, bias, dtype=dtype), x.numel // x.shape[dim]
    y = plan.allocate(dtype, x.shape, copy_strides(x))
    means, rstds = plan.allocate(compute, (rows if centre else 0,)), plan.allocate(compute, (rows,))
    normalise_rows(
        plan,
        x=x.with_last(dim),
        axis=len(x.shape) - 1,
        weight=_scale(plan, weight, plus_one, compute),
        bias=bias,
        eps=eps.passed_as(compute),
        means=means if centre else None,
        rstds=rstds,
        y=y.with_last(dim),
    )
    return y, means, rstds


@register(
    "fused_norm_backward",
    "fused_norm",
    backward=True,
    namespace="xpu_extension",
    may_be_empty=("mean",),
    example=_EXAMPLE,
)
def backward(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    means: Tensor,
    rstds: Tensor,
    output_mask: Sequence[bool],
    eps: Scalar,
    dtype: torch.dtype,
    dim: int,
    centre: bool,
    plus_one: bool,
) -> tuple[Tensor, ...]:
    """`dtype` is that of the parameters."""
    require(0 <= dim < len(x.shape) and grad.shape == x.shape)
    width = x.shape[dim]
    compute = check_fused(plan, x, width, weight, dtype=grad.dtype)
    check_statistics(x.numel // width, compute, rstds)
    if centre:
        check_statistics(x.numel // width, compute, means)
    gradients = fused_gradients(plan, x, width, dtype, output_mask)
    d_x, d_weight, d_bias = (gradient if gradient.numel else None for gradient in gradients)
    if any(output_mask):
        row_norm_gradients(
            plan,
            grad=grad.with_last(dim),
            x=x.with_last(dim),
            axis=len(x.shape) - 1,
            weight=_scale(plan, weight, plus_one, compute),
            means=means if centre else None,
            rstds=rstds,
            d_x=d_x and d_x.with_last(dim),
            d_weight=d_weight,
            d_bias=d_bias,
        )
    return tuple(gradients)
