"""The torch functions that a trace understands, each reduced to one spelling. Any other ends the trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .graph import Node, Unrecognised

Parsed = tuple[str, tuple[Any, ...], dict[str, Any]]
"""The op, its operands and its options."""

VIEWS = ("view", "reshape", "unsqueeze", "squeeze", "__getitem__")
PRODUCTS = ("linear", "addmm")
"""Autocast rounds their operands to half precision."""
AUTOCAST_NAMES = {
    "pow": "pow.Tensor_Scalar",
    "square": "pow.Tensor_Scalar",
    "reciprocal": "reciprocal",
    "rsqrt": "rsqrt",
    "sum": "sum.dim_IntList",
    "layer_norm": "layer_norm",
    "rms_norm": "rms_norm",
    "group_norm": "group_norm",
}
"""The ATen op, for those that autocast may run in fp32."""
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}


def _unary(op: str) -> Callable[..., Parsed]:
    return lambda input, inplace=False: (op, (input,), {})


def _binary(op: str, swapped: bool = False) -> Callable[..., Parsed]:
    return lambda input, other: (op, (other, input) if swapped else (input, other), {})


def _one_dim(x: Node, dim: Any, keepdim: bool) -> int:
    """Counted from the end."""
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    if len(dims) != 1 or not isinstance(dims[0], int) or not keepdim:
        raise Unrecognised("it reduces over several dimensions, or without keepdim")
    return range(-len(x.shape), 0)[dims[0]]


def _reduction(op: str) -> Callable[..., Parsed]:
    def parse(
        input: Node, dim: Any = None, keepdim: bool = False, *, keepdims: bool = False, axis: Any = None
    ) -> Parsed:
        return op, (input,), {"dim": _one_dim(input, axis if dim is None else dim, keepdim or keepdims)}

    return parse


def _variance(op: str) -> Callable[..., Parsed]:
    def parse(
        input: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
    ) -> Parsed:
        if unbiased if correction is None else correction:
            raise Unrecognised("its variance is the unbiased one")
        return op, (input,), {"dim": _one_dim(input, dim, keepdim)}

    return parse


def _to(input: Node, *args: Any, **kwargs: Any) -> Parsed:
    targets = [target for target in (*args, *kwargs.values()) if target is not None]
    dtypes: list[Any] = [target.dtype if isinstance(target, Node) else target for target in targets]
    devices = [torch.device(dtypes.pop(0))] if dtypes and isinstance(dtypes[0], str | torch.device) else []
    if len(dtypes) > 1 or not all(isinstance(dtype, torch.dtype) and dtype.is_floating_point for dtype in dtypes):
        raise Unrecognised("it converts to something other than a float")
    return "cast", (input,), {"dtype": dtypes[0] if dtypes else input.dtype, "devices": devices}


def _row_norm(op: str, x: Node, shape: Any, weight: Any, bias: Any, eps: Any) -> Parsed:
    if not isinstance(shape, list | tuple) or len(shape) != 1 or eps is None:
        raise Unrecognised("it normalises over several dimensions, or with PyTorch's choice of eps")
    return op, (x, weight, bias), {"eps": eps, "width": shape[0]}


def _instance_norm(
    input: Node,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Parsed:
    if running_mean is not None or running_var is not None or not use_input_stats:
        raise Unrecognised("it keeps running statistics")
    return "instance_norm", (input, weight, bias), {"eps": eps, "groups": None}


_PARSERS: dict[str, Callable[..., Parsed]] = {
    **{
        op: _unary(op)
        for op in ("neg", "square", "sqrt", "rsqrt", "reciprocal", "tanh", "sigmoid", "erf", "silu", "relu")
    },
    **{op: _binary(op) for op in ("add", "sub", "mul", "div")},
    **{f"r{op}": _binary(op, swapped=True) for op in ("add", "sub", "mul", "div")},
    **{op: _reduction(op) for op in ("mean", "sum")},
    **{op: _variance(op) for op in ("var", "var_mean")},
    **{op: lambda input, *rest, **named: ("view", (input,), {}) for op in VIEWS},
    **{name: lambda input, dtype=dtype: _to(input, dtype) for name, dtype in _CASTS.items()},
    **dict.fromkeys(("to", "type", "type_as"), _to),
    "pow": lambda input, exponent: ("pow", (input, exponent), {}),
    "gelu": lambda input, approximate="none": ("gelu", (input,), {"approximate": approximate}),
    "tensor": lambda data, device=None: ("constant", (data,), {}),
    "dropout": lambda input, *rest, **named: ("dropout", (input,), {}),
    "chunk": lambda input, chunks, dim=0: ("chunk", (input,), {"chunks": chunks}),
    "linear": lambda input, weight, bias=None: ("linear", (input, weight, bias), {}),
    "addmm": lambda input, mat1, mat2: ("addmm", (mat1, mat2, input), {}),
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: _row_norm(
        "layer_norm", input, normalized_shape, weight, bias, eps
    ),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: _row_norm(
        "rms_norm", input, normalized_shape, weight, None, eps
    ),
    "group_norm": lambda input, num_groups, weight=None, bias=None, eps=1e-5: (
        ("group_norm", (input, weight, bias), {"eps": eps, "groups": num_groups})
    ),
    "instance_norm": _instance_norm,
}
_ALIASES = {"truediv": "div", "rtruediv": "rdiv", "itruediv": "idiv", "true_divide": "div", "multiply": "mul"}


def parse(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Parsed, bool]:
    """Also tells whether the call overwrites its first operand."""
    given = getattr(function, "__name__", repr(function))
    name = given if given in VIEWS else _ALIASES.get(given.strip("_"), given.strip("_"))
    in_place = given.endswith("_") and not given.endswith("__")
    if name not in _PARSERS and given.startswith("__i"):
        name, in_place = name[1:], True
    if name not in _PARSERS or not _is_pytorchs(function, given):
        raise Unrecognised(f"it calls {given}")
    try:
        return _PARSERS[name](*args, **kwargs), in_place or bool(kwargs.get("inplace"))
    except TypeError:
        raise Unrecognised(f"it calls {given} with other arguments") from None


def _is_pytorchs(function: Callable[..., Any], name: str) -> bool:
    """A name alone proves nothing. `torch.instance_norm` and its kin order their arguments unlike `F`'s."""
    homes: tuple[Any, ...] = (
        (torch.nn.functional,) if name.endswith("_norm") else (torch.nn.functional, torch, torch.Tensor)
    )
    if any(getattr(home, name, None) is function for home in homes):
        return True
    owner = getattr(function, "__objclass__", None)
    return (owner is not None and issubclass(torch.Tensor, owner)) or function in (
        torch.Tensor.__pow__,
        torch.Tensor.__ipow__,
    )
