"""Serving an ATen op with a kernel of your own, for a new op or in place of a built-in one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ._dispatch.overloads import require_plannable, resolve_overload
from ._dispatch.registration import replace_op
from ._runtime.backend import device_type
from ._runtime.extending.elementwise import elementwise
from ._runtime.selection import plain_name
from .ops import OPS
from .ops.core.plan import Decline, Number, Plan, Scalar, Tensor, Unsupported
from .ops.core.plan import integer as _integer
from .ops.core.registry import Op

__all__ = [
    "Decline",
    "Plan",
    "Scalar",
    "Tensor",
    "Unsupported",
    "elementwise",
    "function",
    "integer",
    "planner",
    "unregister",
]

F = TypeVar("F", bound=Callable[..., Any])


def planner(overload: str, *, keyed: Sequence[str] = (), device: str | torch.device | None = None) -> Callable[[F], F]:
    """Serve `overload` with the decorated planner, which runs once for each kind of call.

    It takes an empty `Plan` and the op's arguments in schema order, and returns the results.

    Args:
        overload: Such as "softshrink" or "add.Tensor".
        keyed: Scalar arguments that the planner gets as values, with a plan for each value.
        device: The only type of device to serve it on.
    """
    name, keyed = resolve_overload(overload), (keyed,) if isinstance(keyed, str) else tuple(keyed)
    require_plannable(name, keyed)
    return _decorator(name, device_type(device), lambda chosen: {"planner": chosen, "keyed": keyed})


def function(overload: str, *, device: str | torch.device | None = None) -> Callable[[F], F]:
    """Serve `overload` with the decorated function, which takes the op's arguments and returns its results.

    Args:
        overload: Such as "softshrink" or "add.Tensor".
        device: The only type of device to serve it on.
    """
    name = resolve_overload(overload)
    return _decorator(name, device_type(device), lambda chosen: {"planner": _no_plan, "function": chosen})


def unregister(overload: str) -> None:
    """Give `overload` back to the built-in kernel, or else to PyTorch."""
    op = OPS.get(plain_name(str(overload)))
    if op is None or op.registered_by is None:
        raise ValueError(f"no kernel of yours is registered for {overload!r}")
    replace_op(op.overload, op.replaces)


def integer(value: int, divisor: int = 1) -> Number:
    """A run-time size or stride. The compiler is told if `divisor` divides it, which is what allows vector loads."""
    # These are cached, and a 4.0 would be found by every later planner that asks for 4.
    if value != int(value):
        raise TypeError(f"integer takes a whole number, not {value!r}")
    return _integer(int(value), int(divisor))


def _no_plan(*arguments: Any) -> Tensor:
    raise Decline("a plain function has no plan")


def _decorator(name: str, device: str | None, fields: Callable[[Any], dict[str, Any]]) -> Callable[[F], F]:
    def add(chosen: F) -> F:
        if not callable(chosen):
            raise TypeError(f"a kernel for {name} must be callable, not {chosen!r}")
        known = OPS.get(name)
        built_in = known.replaces if known and known.registered_by else known
        module = getattr(chosen, "__module__", None) or "your module"
        op = Op(name, names=(name.partition(".")[0],), device_type=device, registered_by=module, **fields(chosen))
        if built_in:
            inherited = {field: getattr(built_in, field) for field in ("names", "example", "backward", "decomposition")}
            op = dataclasses.replace(op, replaces=built_in, **inherited)
        replace_op(name, op)
        return chosen

    return add
