"""Group and instance norm that keep a tensor channels_last: its pixels are rows, and its channels columns."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..core.addressing import as_vector
from ..core.example import IMAGES, Arguments, Example, MainInput
from ..core.plan import Plan, Scalar, Tensor, require
from ..core.registry import register
from ..core.strides import copy_strides
from ..engines.moments import Statistics
from .arguments import check_fused, check_statistics, fused_gradients, group_example
from .kernels.column_kernels import Parameters
from .kernels.columns import ColumnNorm


def _norm(
    plan: Plan, x: Tensor, grad: Tensor | None, groups: int, weight: Tensor | None, bias: Tensor | None
) -> ColumnNorm:
    parameters = Parameters(as_vector(weight), as_vector(bias), by_group=False)
    return ColumnNorm(
        plan, x.with_last(1), grad and grad.with_last(1), len(x.shape) - 1, x.shape[1] // groups, parameters
    )


def _example(x: MainInput) -> Arguments:
    samples, channels, _ = x.as_images()
    groups, images = math.gcd(channels, 32), x.like((samples, *x.shape[2:], channels)).movedim(-1, 1)
    statistic = x.statistic(samples * groups)
    return group_example(x) | dict(x=images, grad=images, groups=groups, mean=statistic, rstd=statistic)


_EXAMPLE = Example(_example, IMAGES)


@register(
    "channels_last_norm",
    "channels_last_norm",
    namespace="xpu_extension",
    covers="What [fused modules](fuse.md) call",
    example=_EXAMPLE,
)
def forward(
    plan: Plan, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Scalar, dtype: torch.dtype, groups: int
) -> tuple[Tensor, Tensor, Tensor]:
    require(len(x.shape) > 2 and groups > 0 and x.shape[1] % groups == 0)
    compute = check_fused(plan, x, x.shape[1], weight, bias, dtype=dtype)
    y = plan.allocate(dtype, x.shape, copy_strides(x))
    means, rstds = (plan.allocate(compute, (x.shape[0] * groups,)) for _ in range(2))
    _norm(plan, x, None, groups, weight, bias).forward(eps, Statistics(means, rstds), y.with_last(1))
    return y, means, rstds


@register(
    "channels_last_norm_backward", "channels_last_norm", backward=True, namespace="xpu_extension", example=_EXAMPLE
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
    groups: int,
) -> tuple[Tensor, ...]:
    """`dtype` is that of the parameters."""
    require(len(x.shape) > 2 and groups > 0 and x.shape[1] % groups == 0 and grad.shape == x.shape)
    compute = check_fused(plan, x, x.shape[1], weight, dtype=grad.dtype)
    check_statistics(x.shape[0] * groups, compute, means, rstds)
    require(means.strides == rstds.strides == (1,))
    gradients = fused_gradients(plan, x, x.shape[1], dtype, output_mask)
    d_x, d_weight, d_bias = (one if needed else None for one, needed in zip(gradients, output_mask, strict=True))
    if any(output_mask):
        _norm(plan, x, grad, groups, weight, None).backward(means, rstds, d_x and d_x.with_last(1), d_weight, d_bias)
    return tuple(gradients)
