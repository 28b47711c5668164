"""Instance norm on the group norm kernels.

PyTorch runs it as a batch norm over one contiguous sample that holds the channels of all samples: through cuDNN's ops
if the weight is fp32, and otherwise through its own. Any other batch norm is declined.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..core.addressing import as_vector
from ..core.dtypes import compute_type
from ..core.example import IMAGES, Arguments, Example, MainInput
from ..core.language import jit, tl
from ..core.overlap import write_in_place
from ..core.plan import Decline, Plan, Scalar, Tensor, contiguous_strides, real, require
from ..core.registry import register
from ..core.strides import lies_as
from ..engines.moments import Running, Statistics, inverse_deviation
from ..engines.pointwise import identity, map_elements
from .arguments import allocate_gradients, check_saved, parameter_dtype
from .kernels.group_backward import group_gradients
from .kernels.group_forward import normalise_groups
from .kernels.groups import group_shape


@jit
def _with_running_statistics(
    x: tl.tensor, mean: tl.tensor, variance: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    return (x - mean) * inverse_deviation(variance, eps) * weight + bias


def _check(
    plan: Plan, x: Tensor, running_mean: Tensor | None, running_variance: Tensor | None, *parameters: Tensor | None
) -> torch.dtype:
    """Returns the dtype of the saved statistics."""
    if len(x.shape) < 3 or x.shape[0] != 1 or not lies_as(x, contiguous_strides(x.shape)):
        raise Decline("batch norm")
    require((running_mean is None) == (running_variance is None))
    dtype = parameter_dtype(plan, x, x.shape[1:2], (*parameters, running_mean, running_variance), may_be_fp32=True)
    return dtype if plan.device.type == "cpu" else compute_type(x.dtype)


def _example(x: MainInput) -> Arguments:
    """As instance norm calls it: on one sample whose channels are those of all samples."""
    samples, channels, _ = x.as_images()
    sample, vector = x.like((1, samples * channels, *x.shape[2:])), x.statistic(samples * channels)
    vectors = ["weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd", "save_var"]
    samples_by_name = dict.fromkeys(["input", "grad_out", "grad_output"], sample)
    return dict.fromkeys(vectors, vector) | samples_by_name | dict(training=True, train=True)


_EXAMPLE = Example(_example, IMAGES)


@register(
    "native_batch_norm",
    "instance_norm",
    covers="1-D to 3-D, affine or not, running statistics, evaluation",
    example=_EXAMPLE,
)
def instance_norm(
    plan: Plan,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
    cudnn: bool = False,
) -> tuple[Tensor, ...]:
    dtype, compute = _check(plan, x, running_mean, running_variance, weight, bias), compute_type(x.dtype)
    shape, own_gpu_kernel = group_shape(x, x.shape[1]), plan.device.type != "cpu" and not cudnn
    y = plan.allocate(x.dtype, x.shape, x.strides if own_gpu_kernel else None)
    means, rstds = (plan.allocate(dtype, (shape.groups if training or own_gpu_kernel else 0,)) for _ in range(2))
    if training:
        running = None
        if running_mean and running_variance:
            # The schema does not say that these are written.
            write_in_place(plan, running_mean)
            write_in_place(plan, running_variance)
            correction = real(
                shape.spatial_size / (shape.spatial_size - 1) if shape.spatial_size > 1 else math.inf, compute
            )
            running = Running(
                as_vector(running_mean), as_vector(running_variance), momentum.passed_as(compute), correction
            )
        normalise_groups(plan, x, shape, weight, bias, eps, Statistics(means, rstds, running), y)
        return y, means, rstds

    require(running_mean is not None)
    assert running_mean and running_variance
    ones = (1,) * (len(x.shape) - 2)
    given = (running_mean, running_variance, weight, bias)
    sources = [
        vector.view(vector.shape + ones, vector.strides + ones) if vector else real(absent, compute)
        for vector, absent in zip(given, (0.0, 0.0, 1.0, 0.0), strict=True)
    ]
    map_elements(plan, _with_running_statistics, y, [x, *sources, eps], compute)
    if own_gpu_kernel:
        map_elements(plan, identity, means, [running_mean], compute)
        map_elements(plan, inverse_deviation, rstds, [running_variance, eps], compute)
    return y, means, rstds


@register(
    "native_batch_norm_backward",
    "instance_norm",
    backward=True,
    may_be_empty=("save_mean", "save_invstd"),
    example=_EXAMPLE,
)
def instance_norm_backward(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    means: Tensor | None,
    rstds: Tensor | None,
    training: bool,
    eps: Scalar,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    dtype, shape = _check(plan, x, running_mean, running_variance, weight), group_shape(x, x.shape[1])
    if training:
        require(means is not None and rstds is not None)
        assert means and rstds
        check_saved(grad, x, shape.groups, dtype, means, rstds)
    else:
        require(running_mean is not None)
        assert running_mean and running_variance
        check_saved(grad, x, shape.groups, dtype)
        means, rstds = running_mean, plan.allocate(compute_type(x.dtype), running_mean.shape)
        map_elements(plan, inverse_deviation, rstds, [running_variance, eps], rstds.dtype)
    like_bias = weight or Tensor(x.slot, means.dtype, (shape.groups,), (1,))
    d_x, d_weight, d_bias = allocate_gradients(plan, (x, weight, like_bias), output_mask)
    if any(output_mask):
        group_gradients(plan, grad, x, shape, weight, means, rstds, d_x, d_weight, d_bias, not training)
    return d_x, d_weight, d_bias


@register("cudnn_batch_norm", "instance_norm", example=_EXAMPLE)
def cudnn_instance_norm(plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    results = instance_norm(plan, x, weight, bias, *rest, cudnn=True)  # type: ignore[misc]
    require(bias is not None and weight.dtype == compute_type(x.dtype) and len(x.shape) <= 5)
    return *results, plan.allocate(torch.uint8, (0,))  # cuDNN reserves no memory for a contiguous input


@register("cudnn_batch_norm_backward", "instance_norm", backward=True, may_be_empty=("reserveSpace",), example=_EXAMPLE)
def cudnn_instance_norm_backward(
    plan: Plan,
    x: Tensor,
    grad: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    means: Tensor | None,
    rstds: Tensor | None,
    eps: Scalar,
    reserved: Tensor,
) -> tuple[Tensor | None, ...]:
    return instance_norm_backward(plan, grad, x, weight, None, None, means, rstds, True, eps, (True, True, True))
