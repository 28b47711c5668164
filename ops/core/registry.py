"""Which planner serves which ATen overload, and the names that users select it by."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .example import Example
from .plan import Result
from .screen import Screen

Planner = Callable[..., Result | tuple[Result, ...]]
"""Takes an empty `Plan` and the overload's arguments in schema order. Fills the plan in and returns the results."""

P = TypeVar("P", bound=Planner)


@dataclass(frozen=True)
class Op:
    overload: str
    planner: Planner
    names: tuple[str, ...]
    """What users call the op."""
    covers: str = ""
    """Its row in the docs. One of the overloads that share their first name says it for all."""
    example: Example = Example()  # noqa: RUF009
    backward: bool = False
    """Selected by those names, but not counted under them."""
    keyed: tuple[str, ...] = ()
    """Scalar arguments that reach the planner as values. Each value gets a plan of its own."""
    may_be_empty: tuple[str, ...] = ()
    """Tensor arguments that do not send the call to PyTorch by being empty."""
    screen: Screen | None = None
    """PyTorch's kernel is the rule for this op. A call that is screened out or declined counts as no fallback."""
    decomposition: Callable[..., Any] | None = None
    """A kernel composed of ATen ops, for devices on which PyTorch has none."""
    namespace: str = "aten"
    standalone: bool = False
    """Users call it by name and so ask for our kernel. On a GPU it needs no block."""
    function: Callable[..., Any] | None = None
    """A user's plain function, which is called in place of any plan."""
    device_type: str | None = None
    """The only one that it is served on."""
    registered_by: str | None = None
    """The module of a user's kernel."""
    replaces: "Op | None" = None
    """The built-in op that a user's has taken the place of."""


OPS: dict[str, Op] = {}


def op_for(overload: str, device_type: str) -> Op | None:
    op = OPS.get(overload)
    return op.replaces if op and op.device_type not in (None, device_type) else op


def register(overload: str, *names: str, **options: Any) -> Callable[[P], P]:
    """Serve `overload` with the decorated planner. The options are the fields of `Op`."""

    def add(planner: P) -> P:
        if overload in OPS:
            raise ValueError(f"{overload} already has a planner")
        OPS[overload] = Op(overload, planner, names, **options)
        return planner

    return add


def register_with_in_place(overload: str, *names: str, **options: Any) -> Callable[[P], P]:
    """Serve `add.Tensor` and `add_.Tensor`, say, with a planner that takes `in_place`."""
    in_place = _in_place_form(overload)

    def add(planner: P) -> P:
        register(in_place, *names, in_place.partition(".")[0], **options)(functools.partial(planner, in_place=True))
        return register(overload, *names, **options)(planner)

    return add


def _in_place_form(overload: str) -> str:
    """ATen's names are irregular: `floor_divide` has `floor_divide_.Tensor`, and `pow.Tensor_Scalar` `pow_.Scalar`."""
    packet, _, variant = overload.partition(".")
    for form in (variant or "default", variant.removeprefix("Tensor_") or "Tensor"):
        if hasattr(getattr(torch.ops.aten, f"{packet}_", None), form):
            return f"{packet}_.{form}".removesuffix(".default")
    raise ValueError(f"{overload} has no in-place form")
