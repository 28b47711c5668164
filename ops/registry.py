"""Which planner serves which ATen overload, and the names that users select it by."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from .plan import Tensor

Planner = Callable[..., Tensor | tuple[Tensor | None, ...]]
"""Takes an empty `Plan` and the overload's arguments in schema order. Fills the plan in and returns the results."""

P = TypeVar("P", bound=Planner)


@dataclass(frozen=True)
class Op:
    overload: str
    planner: Planner
    names: tuple[str, ...]
    backward: bool
    keyed: tuple[str, ...]


OPS: dict[str, Op] = {}


def register(overload: str, *names: str, backward: bool = False, keyed: tuple[str, ...] = ()) -> Callable[[P], P]:
    """Serve `overload` with the decorated planner.

    `names` are what users call the op. A `backward` op is selected by those names but not counted under them.
    Scalar arguments listed in `keyed` reach the planner as values, and each value gets a plan of its own.
    """

    def add(planner: P) -> P:
        OPS[overload] = Op(overload, planner, names, backward, keyed)
        return planner

    return add
