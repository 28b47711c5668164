"""Group norm. PyTorch keeps its statistics in the dtype of the parameters."""

from collections.abc import Sequence

import torch

from ..core.example import IMAGES, Example
from ..core.plan import Decline, Plan, Scalar, Tensor, Unsupported, contiguous_strides, require
from ..core.registry import register
from ..core.strides import channels_last_strides, lies_as
from ..engines.moments import Statistics
from .arguments import allocate_gradients, check_saved, group_example, parameter_dtype
from .kernels.group_backward import group_gradients
from .kernels.group_forward import normalise_groups
from .kernels.groups import group_shape

_TAKES_ANY_LAYOUT = torch.__version__ >= "2.14.0.dev0"
"""Before that, `group_norm` made the input contiguous for these ops, which raise if it is not."""


def _check(
    plan: Plan, x: Tensor, samples: int, channels: int, spatial_size: int, groups: int, *parameters: Tensor | None
) -> tuple[torch.dtype, Sequence[int]]:
    """Returns the dtype of the statistics and the strides of a result."""
    on_cpu = plan.device.type == "cpu"
    dtype = parameter_dtype(plan, x, (channels,), parameters, may_be_fp32=on_cpu)
    require(groups > 0 and channels % groups == 0 and x.numel == samples * channels * spatial_size)
    if x.shape[:2] != (samples, channels):
        raise Unsupported("shape differs from N and C")
    if _TAKES_ANY_LAYOUT and not on_cpu and channels_last_strides(x):
        raise Decline("channels_last")
    strides = (channels_last_strides(x) if on_cpu else None) or contiguous_strides(x.shape)
    require(_TAKES_ANY_LAYOUT or lies_as(x, strides))
    return dtype, strides


_EXAMPLE = Example(group_example, IMAGES)


@register(
    "native_group_norm",
    "group_norm",
    covers="Any rank from 2, affine or not. On a GPU, PyTorch first copies a channels_last input",
    example=_EXAMPLE,
)
def group_norm(
    plan: Plan,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    samples: int,
    channels: int,
    spatial_size: int,
    groups: int,
    eps: Scalar,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, strides = _check(plan, x, samples, channels, spatial_size, groups, weight, bias)
    y = plan.allocate(x.dtype, x.shape, strides)
    means, rstds = plan.allocate(dtype, (samples, groups)), plan.allocate(dtype, (samples, groups))
    normalise_groups(plan, x, group_shape(x, groups), weight, bias, eps, Statistics(means, rstds), y)
    return y, means, rstds


@register("native_group_norm_backward", "group_norm", backward=True, example=_EXAMPLE)
def group_norm_backward(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    means: Tensor,
    rstds: Tensor,
    weight: Tensor | None,
    samples: int,
    channels: int,
    spatial_size: int,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    dtype, strides = _check(plan, x, samples, channels, spatial_size, groups, weight)
    check_saved(grad, x, samples * groups, dtype, means, rstds)
    if _TAKES_ANY_LAYOUT and lies_as(x, strides):
        strides = x.strides  # in dimensions of size 1 too
    d_x = plan.allocate(x.dtype, x.shape, strides) if output_mask[0] else None
    # The op is not told of the bias. Its gradient is shaped after the weight, if there is one.
    like_bias = weight or means.view((channels,), (1,))
    d_weight, d_bias = allocate_gradients(plan, (weight, like_bias), output_mask[1:])
    if any(output_mask):
        group_gradients(plan, grad, x, group_shape(x, groups), weight, means, rstds, d_x, d_weight, d_bias)
    return d_x, d_weight, d_bias
