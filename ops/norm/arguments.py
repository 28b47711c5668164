"""What the norms have in common in their arguments: checks, and examples."""

import math
from collections.abc import Sequence

import torch

from ..core.dtypes import HALVES, compute_type
from ..core.example import Arguments, MainInput
from ..core.plan import Plan, Tensor, Unsupported, require
from ..core.strides import copy_strides


def normalised_axis(x: Tensor, shape: Sequence[int]) -> int:
    axis = len(x.shape) - len(shape)
    require(len(shape) > 0 and axis >= 0 and x.shape[axis:] == shape)
    return axis


def parameter_dtype(
    plan: Plan, x: Tensor, shape: Sequence[int], parameters: Sequence[Tensor | None], may_be_fp32: bool
) -> torch.dtype:
    """Each parameter must have this shape. Their one dtype is the input's, or perhaps fp32 beside a half input."""
    require(isinstance(x, Tensor))
    dtype = None
    for parameter in parameters:
        if parameter:
            dtype = dtype or parameter.dtype
            require(parameter.shape == shape)
            require_dtype(parameter, dtype)
    plan.device.require_dtypes(x.dtype)
    require(x.dtype.is_floating_point)
    if dtype is not None and not (may_be_fp32 and dtype == torch.float32 and x.dtype in HALVES):
        require_dtype(x, dtype)
    return dtype or x.dtype


def require_dtype(tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise Unsupported("mixed dtypes")


def check_statistics(count: int, dtype: torch.dtype, *statistics: Tensor) -> None:
    for saved in statistics:
        require(isinstance(saved, Tensor) and saved.numel == count)
        require_dtype(saved, dtype)


def check_saved(grad: Tensor, x: Tensor, count: int, dtype: torch.dtype, *statistics: Tensor) -> None:
    require(grad.shape == x.shape)
    check_statistics(count, dtype, *statistics)
    require_dtype(grad, x.dtype)


def check_fused(plan: Plan, x: Tensor, width: int, *others: Tensor | None, dtype: torch.dtype) -> torch.dtype:
    """The norms behind `fuse` take any mix of dtypes that are computed alike. The `others` hold `width` values each."""
    dtypes = [x.dtype, dtype, *[other.dtype for other in others if other]]
    plan.device.require_dtypes(*dtypes)
    require(all([one.is_floating_point for one in dtypes]) and all([one.shape == (width,) for one in others if one]))
    if len(set(map(compute_type, dtypes))) > 1:
        raise Unsupported("mixed dtypes")
    return compute_type(x.dtype)


def fused_gradients(plan: Plan, x: Tensor, width: int, dtype: torch.dtype, output_mask: Sequence[bool]) -> list[Tensor]:
    """For x, laid out as it is, and for the weight and the bias, of this `dtype`. Those masked out are empty."""
    layouts = (x.dtype, x.shape, copy_strides(x)), (dtype, (width,), (1,)), (dtype, (width,), (1,))
    return [
        plan.allocate(*layout) if needed else plan.allocate(x.dtype, (0,))
        for layout, needed in zip(layouts, output_mask, strict=True)
    ]


def allocate_gradients(
    plan: Plan, sources: Sequence[Tensor | None], output_mask: Sequence[bool]
) -> list[Tensor | None]:
    """A contiguous gradient for each source that the mask asks for."""
    require(len(sources) == len(output_mask))
    gradients: list[Tensor | None] = []
    for source, needed in zip(sources, output_mask, strict=True):
        require(source is not None or not needed)
        gradients.append(plan.allocate(source.dtype, source.shape) if source and needed else None)
    return gradients


def row_example(x: MainInput) -> Arguments:
    parameter, statistic = x.like(x.shape[-1:]), x.statistic(*x.shape[:-1], 1)
    return dict(normalized_shape=x.shape[-1:], weight=parameter, bias=parameter, mean=statistic, rstd=statistic)


def group_example(x: MainInput) -> Arguments:
    samples, channels, spatial_size = x.as_images()
    groups = math.gcd(channels, 32)
    parameter, statistic = x.like((channels,)), x.like((samples, groups))
    sizes = dict(N=samples, C=channels, HxW=spatial_size, group=groups)
    return sizes | dict(weight=parameter, bias=parameter, mean=statistic, rstd=statistic)
