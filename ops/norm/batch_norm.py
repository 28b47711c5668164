"""Batch norm: each channel is normalised over the samples and the spatial dimensions together.

PyTorch sends a call to cuDNN's ops or to its own, and runs instance norm as a batch norm of one sample that holds the
channels of all samples. Where a channel lies in long runs, it is a group for the group norm kernels. Otherwise it is
one or a few columns for the column engine.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..core.addressing import as_vector, dims_of
from ..core.dtypes import compute_type
from ..core.example import IMAGES, Arguments, Example, MainInput
from ..core.language import jit, tl
from ..core.overlap import write_in_place
from ..core.plan import Plan, Scalar, Tensor, contiguous_strides, real, require
from ..core.registry import register
from ..core.strides import channels_last_packing, copy_strides, lies_as, suggested_strides
from ..engines.moments import Running, Statistics, inverse_deviation
from ..engines.pointwise import identity, map_elements
from ..engines.row_map import map_rows
from .arguments import allocate_gradients, check_saved, parameter_dtype
from .kernels.column_kernels import Parameters
from .kernels.columns import ColumnNorm
from .kernels.group_backward import group_gradients
from .kernels.group_forward import normalise_groups
from .kernels.groups import GroupShape

_NAMES = "batch_norm", "instance_norm"


@jit
def _evaluated(
    x: tl.tensor, mean: tl.tensor, variance: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    return (x - mean) * (inverse_deviation(variance, eps) * weight) + bias


@jit
def _evaluated_gradient(grad: tl.tensor, variance: tl.tensor, weight: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return grad * (inverse_deviation(variance, eps) * weight)


@jit
def _saved_in_evaluation(mean: tl.tensor, variance: tl.tensor, eps: tl.tensor) -> tl.tuple:
    return mean, inverse_deviation(variance, eps)


def _as_groups(tensor: Tensor) -> Tensor:
    """(1, channels, samples, ...)."""
    (samples, channels, *rest), (sample, channel, *strides) = tensor.shape, tensor.strides
    return tensor.view((1, channels, samples, *rest), (0, channel, sample, *strides))


def _as_one_sample(tensor: Tensor) -> Tensor:
    return tensor.view((1, *tensor.shape), (0, *tensor.strides))


class _Columns(NamedTuple):
    view: Callable[[Tensor], Tensor]
    axis: int
    size: int

    def norm(self, plan: Plan, x: Tensor, grad: Tensor | None, weight: Tensor | None, bias: Any = None) -> ColumnNorm:
        parameters = Parameters(as_vector(weight), as_vector(bias), by_group=True)
        return ColumnNorm(plan, self.view(x), grad and self.view(grad), self.axis, self.size, parameters)


def _has_channels_innermost(tensor: Tensor) -> bool:
    others = [stride for dim, stride in enumerate(tensor.strides) if dim != 1 and tensor.shape[dim] > 1 and stride]
    return tensor.shape[1] > 1 and 0 < tensor.strides[1] < min(others, default=math.inf)


def _columns_of(x: Tensor) -> _Columns | None:
    """Short runs that hold no whole vectors are read faster across several channels at once."""
    if _has_channels_innermost(x):
        return _Columns(lambda tensor: _as_one_sample(tensor.with_last(1)), len(x.shape), 1)
    run = math.prod(x.shape[2:])
    is_awkward = run <= (256 if run % x.vector else 2 * x.vector) and math.lcm(run, x.vector) <= 1024
    return _Columns(_as_one_sample, 2, run) if is_awkward and x.shape[0] >= 8 and len(dims_of(x, 1)) == 1 else None


def _map_channels(plan: Plan, body: Any, out: Tensor, x: Tensor, eps: Scalar, *vectors: Tensor | float) -> None:
    """Launch `out = body(x, *vectors, eps)`, where each has a value for a channel or is one for all."""
    compute, by_rows = compute_type(x.dtype), not _has_channels_innermost(x) and not _has_channels_innermost(out)
    shape = x.shape[:2] if by_rows else x.shape
    constants = [
        one.view(shape, (0, *one.strides, *[0] * (len(shape) - 2))) if isinstance(one, Tensor) else real(one, compute)
        for one in vectors
    ]
    if by_rows:
        map_rows(plan, body, out, x, 2, [*constants, eps.passed_as(compute)])
    else:
        map_elements(plan, body, out, [x, *constants, eps], compute)


def _check(
    plan: Plan, x: Tensor, running_mean: Tensor | None, running_variance: Tensor | None, *parameters: Tensor | None
) -> torch.dtype:
    """Returns the dtype of the saved statistics."""
    require(len(x.shape) > 1 and (running_mean is None) == (running_variance is None))
    dtype = parameter_dtype(plan, x, x.shape[1:2], (*parameters, running_mean, running_variance), may_be_fp32=True)
    return dtype if plan.device.type == "cpu" else compute_type(x.dtype)


def _cpu_strides(x: Tensor, *others: Tensor | None) -> Sequence[int]:
    """PyTorch's fast kernels need every tensor packed, and take a layout that is both for contiguous."""
    plain, last = contiguous_strides(x.shape), channels_last_packing(x.shape)
    packed = all([lies_as(one, (1,)) for one in others if one])
    if packed and lies_as(x, plain):
        return plain
    return last if packed and last and lies_as(x, last) else suggested_strides(x, x.shape)


def _gradient_strides(plan: Plan, x: Tensor, grad: Tensor, training: bool) -> Sequence[int]:
    """Which of PyTorch's kernels takes the call decides them."""
    plain, last, suggested = contiguous_strides(x.shape), channels_last_packing(x.shape), suggested_strides(x, x.shape)

    def is_last(tensor: Tensor) -> bool:
        return last is not None and lies_as(tensor, last)

    def kernel_for(tensor: Tensor) -> str:
        if lies_as(tensor, plain):
            return "channels_last" if tensor.strides[1] == 1 else "contiguous"
        return "channels_last" if len(x.shape) == 4 and is_last(tensor) else "general"

    if plan.device.type == "cpu":
        packed = all([lies_as(one, plain) or is_last(one) for one in (x, grad)])
        return _cpu_strides(x) if packed and suggested == suggested_strides(grad, x.shape) else suggested
    is_small = max(x.span, x.numel, grad.span) < 2**31
    uses_last = is_last(x) or kernel_for(x) == "channels_last"
    if not training or (is_small and not uses_last):
        return plain
    return x.strides if is_small and kernel_for(x) == kernel_for(grad) == "channels_last" else suggested


def _example(x: MainInput) -> Arguments:
    vector = x.statistic(x.as_images()[1])
    vectors = ["weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd", "save_var"]
    return dict.fromkeys(vectors, vector) | dict(training=True, train=True)


_EXAMPLE = Example(_example, IMAGES)


@register(
    "native_batch_norm",
    *_NAMES,
    covers="1-D to 3-D, any layout, training and evaluation. Instance norm calls it, so either name selects both",
    example=_EXAMPLE,
)
def batch_norm(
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
    channels, count, columns = x.shape[1], x.numel // x.shape[1], _columns_of(x)
    own_gpu_kernel = plan.device.type != "cpu" and not cudnn
    if plan.device.type == "cpu":
        strides = _cpu_strides(x, weight, bias, running_mean, running_variance)
    else:
        strides = suggested_strides(x, x.shape) if cudnn else copy_strides(x)
    y = plan.allocate(x.dtype, x.shape, strides)
    means, rstds = (plan.allocate(dtype, (channels if training or own_gpu_kernel else 0,)) for _ in range(2))
    if training:
        running = None
        if running_mean and running_variance:
            # The schema does not say that these are written.
            write_in_place(plan, running_mean)
            write_in_place(plan, running_variance)
            unbiased = real(count / (count - 1) if count > 1 else math.inf, compute)
            running = Running(
                as_vector(running_mean), as_vector(running_variance), momentum.passed_as(compute), unbiased
            )
        statistics = Statistics(means, rstds, running)
        if columns:
            columns.norm(plan, x, None, weight, bias).forward(eps, statistics, columns.view(y))
        else:
            shape = GroupShape(1, channels, 1, count)
            normalise_groups(plan, _as_groups(x), shape, weight, bias, eps, statistics, _as_groups(y))
        return y, means, rstds

    require(running_mean is not None)
    assert running_mean and running_variance
    if columns:
        columns.norm(plan, x, None, weight, bias).evaluate(running_mean, running_variance, eps, columns.view(y))
    else:
        _map_channels(plan, _evaluated, y, x, eps, running_mean, running_variance, weight or 1.0, bias or 0.0)
    if own_gpu_kernel:
        map_elements(plan, _saved_in_evaluation, [means, rstds], [running_mean, running_variance, eps], compute)
    return y, means, rstds


@register(
    "native_batch_norm_backward", *_NAMES, backward=True, may_be_empty=("save_mean", "save_invstd"), example=_EXAMPLE
)
def batch_norm_backward(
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
    cudnn: bool = False,
) -> tuple[Tensor | None, ...]:
    dtype, compute = _check(plan, x, running_mean, running_variance, weight), compute_type(x.dtype)
    channels, columns = x.shape[1], _columns_of(x)
    means, rstds = (means, rstds) if training else (running_mean, running_variance)
    require(means is not None and rstds is not None and len(output_mask) == 3)
    assert means and rstds
    check_saved(grad, x, channels, dtype, *((means, rstds) if training else ()))
    strides = suggested_strides(x, x.shape) if cudnn else _gradient_strides(plan, x, grad, training)
    d_x = unwritten = plan.allocate(x.dtype, x.shape, strides) if output_mask[0] else None
    like_bias = weight or Tensor(x.slot, means.dtype, (channels,), (1,))
    d_weight, d_bias = allocate_gradients(plan, (weight, like_bias), output_mask[1:])
    if not training:
        if d_x and (columns or not (d_weight or d_bias)):
            _map_channels(plan, _evaluated_gradient, d_x, grad, eps, rstds, weight or 1.0)
            unwritten = None
        if d_weight or d_bias:
            variances, rstds = rstds, plan.allocate(compute, (channels,))
            map_elements(plan, inverse_deviation, rstds, [variances, eps], compute)
    if unwritten or d_weight or d_bias:
        grad = _readable_beside(plan, grad, x)
        if columns:
            columns.norm(plan, x, grad, weight).backward(
                means, rstds, unwritten and columns.view(unwritten), d_weight, d_bias
            )
        else:
            shape, target = GroupShape(1, channels, 1, x.numel // channels), unwritten and _as_groups(unwritten)
            group_gradients(
                plan,
                _as_groups(grad),
                _as_groups(x),
                shape,
                weight,
                means,
                rstds,
                target,
                d_weight,
                d_bias,
                not training,
            )
    return d_x, d_weight, d_bias


def _readable_beside(plan: Plan, grad: Tensor, x: Tensor) -> Tensor:
    """A copy in the input's layout, if each load would otherwise use a sliver of what it fetches."""
    if 0 in grad.strides or grad.numel < 2**16 or _has_channels_innermost(grad) == _has_channels_innermost(x):
        return grad
    copy = plan.allocate(grad.dtype, x.shape, copy_strides(x))
    map_elements(plan, identity, copy, [grad], grad.dtype)
    return copy


def _require_cudnn_call(x: Tensor, weight: Tensor) -> None:
    require(weight.dtype == compute_type(x.dtype) and len(x.shape) <= 5 and lies_as(x, suggested_strides(x, x.shape)))


@register("cudnn_batch_norm", *_NAMES, example=_EXAMPLE)
def cudnn_batch_norm(plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    results = batch_norm(plan, x, weight, bias, *rest, cudnn=True)  # type: ignore[misc]
    _require_cudnn_call(x, weight)
    require(bias is not None)
    return *results, plan.allocate(torch.uint8, (0,))  # cuDNN reserves memory only for a fused activation


@register("cudnn_batch_norm_backward", *_NAMES, backward=True, may_be_empty=("reserveSpace",), example=_EXAMPLE)
def cudnn_batch_norm_backward(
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
    _require_cudnn_call(x, weight)
    return batch_norm_backward(plan, grad, x, weight, None, None, means, rstds, True, eps, (True,) * 3, cudnn=True)
