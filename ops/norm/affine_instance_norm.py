"""Affine instance norm as a group norm with one channel a group, and with statistics as precise as batch norm's."""

from collections.abc import Sequence

from ..core.dtypes import compute_type
from ..core.example import IMAGES, Arguments, Example, MainInput
from ..core.plan import Plan, Scalar, Tensor, require
from ..core.registry import register
from ..engines.moments import RowCopy, Statistics
from ..engines.pointwise import identity, map_elements
from .arguments import allocate_gradients, check_saved, parameter_dtype
from .kernels.group_backward import group_gradients
from .kernels.group_forward import normalise_groups
from .kernels.groups import group_shape


def _example(x: MainInput) -> Arguments:
    samples, channels, _ = x.as_images()
    parameter, statistic = x.like((channels,)), x.statistic(samples * channels)
    return dict(weight=parameter, bias=parameter, weights=x.like((samples * channels,)), mean=statistic, rstd=statistic)


_EXAMPLE = Example(_example, IMAGES)


@register(
    "affine_instance_norm",
    "instance_norm",
    namespace="xpu_extension",
    covers="An affine one without running statistics. Any other runs as a batch norm",
    example=_EXAMPLE,
)
def forward(plan: Plan, x: Tensor, weight: Tensor, bias: Tensor, eps: Scalar) -> tuple[Tensor, ...]:
    """The last result is the weight of each channel of each sample."""
    require(len(x.shape) > 2)
    dtype = parameter_dtype(plan, x, x.shape[1:2], (weight, bias), may_be_fp32=True)
    shape, each_channel = group_shape(x, x.shape[1]), (x.shape[0] * x.shape[1],)
    y, weights = plan.allocate(x.dtype, x.shape), plan.allocate(dtype, each_channel)
    means, rstds = (plan.allocate(compute_type(x.dtype), each_channel) for _ in range(2))
    statistics = Statistics(means, rstds, copy=RowCopy(shape.parameter(weight), weights))
    normalise_groups(plan, x, shape, weight, bias, eps, statistics, y)
    return y, means, rstds, weights


@register("affine_instance_norm_backward", "instance_norm", backward=True, namespace="xpu_extension", example=_EXAMPLE)
def backward(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    weights: Tensor,
    means: Tensor,
    rstds: Tensor,
    eps: Scalar,
    output_mask: Sequence[bool],
) -> tuple[Tensor, ...]:
    require(len(x.shape) > 2)
    samples, channels = x.shape[:2]
    parameter_dtype(plan, x, (samples * channels,), [weights], may_be_fp32=True)
    check_saved(grad, x, samples * channels, compute_type(x.dtype), means, rstds)
    weight = weights.view((channels,), weights.strides)
    d_x, d_weight, d_bias = gradients = allocate_gradients(plan, (x, weight, weight), output_mask)
    if any(output_mask):
        if grad.strides[-1] > 1:  # one channel of a channels_last tensor is slow to read
            source, grad = grad, plan.allocate(grad.dtype, grad.shape)
            map_elements(plan, identity, grad, [source], grad.dtype)
        group_gradients(plan, grad, x, group_shape(x, channels), weight, means, rstds, d_x, d_weight, d_bias)
    return tuple([gradient or plan.allocate(x.dtype, (0,)) for gradient in gradients])
