"""`softmax` and `log_softmax` along any dimension, forward and backward. The results are contiguous."""

import functools

import torch

from ..core.plan import Plan, Tensor, require
from ..core.registry import register
from .row_kernel import softmax_rows


def _checked_dim(plan: Plan, x: Tensor, dim: int) -> int:
    plan.device.require_dtypes(x.dtype)
    rank = max(1, len(x.shape))
    require(x.dtype.is_floating_point and -rank <= dim < rank)
    return dim % rank


def _widens(plan: Plan, narrow: torch.dtype) -> bool:
    """Whether PyTorch's kernel can take this dtype and give fp32."""
    return narrow == torch.float16 and plan.device.type != "cpu"


def forward(plan: Plan, x: Tensor, dim: int, half_to_float: bool, log: bool) -> Tensor:
    dim = _checked_dim(plan, x, dim)
    require(not half_to_float or _widens(plan, x.dtype))
    y = plan.allocate(torch.float32 if half_to_float else x.dtype, x.shape)
    softmax_rows(plan, x, None, y, dim, log)
    return y


def backward(plan: Plan, grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype, log: bool) -> Tensor:
    require(isinstance(grad, Tensor) and isinstance(y, Tensor) and (grad.shape, grad.dtype) == (y.shape, y.dtype))
    dim = _checked_dim(plan, grad, dim)
    require(input_dtype == grad.dtype or (grad.dtype == torch.float32 and _widens(plan, input_dtype)))
    d_x = plan.allocate(input_dtype, grad.shape)
    softmax_rows(plan, grad, y, d_x, dim, log)
    return d_x


for _name, _log in (("softmax", False), ("log_softmax", True)):
    register(f"_{_name}", _name, covers="Any dimension and width, `half_to_float`")(
        functools.partial(forward, log=_log)
    )
    register(f"_{_name}_backward_data", _name, backward=True)(functools.partial(backward, log=_log))
