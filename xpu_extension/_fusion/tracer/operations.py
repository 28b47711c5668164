"""The torch functions that a trace understands, each reduced to one spelling. Any other ends the trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch

from .graph import Node, Unrecognised

Parsed = tuple[str, tuple[Any, ...], dict[str, Any]]
"""The op, its operands and its options."""

VIEWS = ("view", "reshape", "unsqueeze", "squeeze", "getitem")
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
    return lambda input, inplace=False: (op, (input,), {"in_place": True} if inplace else {})


def _binary(op: str) -> Callable[..., Parsed]:
    return lambda input, other: (op, (input, other), {})


def _dropout(input: Node, p: float = 0.5, training: bool = True, inplace: bool = False) -> Parsed:
    return "dropout", (input,), {"random": bool(p and training)} | _unary("dropout")(input, inplace)[2]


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
    **{op: _reduction(op) for op in ("mean", "sum")},
    **{op: _variance(op) for op in ("var", "var_mean")},
    **{op: lambda input, *rest, **named: ("view", (input,), {}) for op in VIEWS},
    **{name: lambda input, *, _dtype=dtype: _to(input, _dtype) for name, dtype in _CASTS.items()},
    **dict.fromkeys(("to", "type", "type_as"), _to),
    "pow": lambda input, exponent: ("pow", (input, exponent), {}),
    "gelu": lambda input, approximate="none": ("gelu", (input,), {"approximate": approximate}),
    "tensor": lambda data, device=None: ("constant", (data,), {"devices": [torch.device(device)] if device else []}),
    "dropout": _dropout,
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
_ALIASES = {"truediv": "div", "true_divide": "div", "multiply": "mul"}


def _is_pytorchs(function: Any) -> bool:
    """A patch that came before this import is traced like any other function."""
    if type(function) is FunctionType:
        return function.__globals__["__name__"].startswith("torch.")
    return type(function) in (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)


_NAMES = [name + suffix for name in (*_PARSERS, *_ALIASES) for suffix in ("", "_")]
_OPERATORS = [f"__{prefix}{name}__" for name in ("add", "sub", "mul", "truediv") for prefix in ("", "r", "i")]
METHODS = {
    name: method
    for name in (*_NAMES, *_OPERATORS, "__neg__", "__pow__", "__ipow__", "__getitem__")
    if _is_pytorchs(method := getattr(torch.Tensor, name, None))
}
FUNCTIONS = {
    id(function): name
    for home in (torch.nn.functional, torch, torch.Tensor)
    for name in _NAMES
    # `torch.layer_norm` and its kin order their arguments unlike `F`'s.
    if _is_pytorchs(function := getattr(home, name, None)) and (home is torch.nn.functional or "_norm" not in name)
}


def parse(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Parsed:
    """A name that ends in an underscore overwrites its first operand."""
    base = name.removesuffix("_")
    try:
        op, operands, options = _PARSERS[_ALIASES.get(base, base)](*args, **kwargs)
    except TypeError:
        raise Unrecognised(f"it calls {name} with other arguments") from None
    if not all(operand is None or isinstance(operand, Node | int | float) for operand in operands):
        raise Unrecognised(f"it calls {name} with other arguments")
    return op, operands, {"in_place": name != base} | options
