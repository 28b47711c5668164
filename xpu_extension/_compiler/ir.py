"""What a graph is lowered to, for one set of shapes: buffers, and the steps that fill them.

A value between two steps is no buffer but an expression, whose leaves say where in some buffer each element comes
from. A view only changes those places, so it is never a step.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..ops.core.plan import Plan, Tensor
from ..ops.engines.fused import Reduction
from .access import Access


@dataclass(eq=False, slots=True)
class Buffer:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    origin: Node | None = None
    aligned: bool = True
    storage: Buffer | None = None
    """The buffer whose memory it overwrites or is a view of."""
    is_opaque: bool = False
    """No kernel can read it: it is empty, of another dtype or on another device. Calls pass it on as it comes."""

    @property
    def root(self) -> Buffer:
        return self.storage.root if self.storage else self


class Kind(enum.Enum):
    LOAD = enum.auto()
    """Of the buffer in `data`. Its arguments are indices, or else one condition outside which nothing is read."""
    POSITION = enum.auto()
    """The access's own offset."""
    NUMBER = enum.auto()
    CAST = enum.auto()
    """If `data` is true the program asked for it, and it starts from its argument as that would have been stored."""
    APPLY = enum.auto()
    """The `Function` in `data`."""


class Function(NamedTuple):
    """As the pointwise engine takes it."""

    function: Any
    common: torch.dtype | None = None
    """What the arguments are converted to. None leaves them as they are."""
    inner: Any = None
    is_step: bool = False
    """Its result jumps, so it must see its arguments as they would have been stored."""
    work: int = 1
    """More than 1 unless it takes only an instruction or two."""


class Lookup(NamedTuple):
    """The dimension that an index selects along."""

    size: int
    stride: int
    wraps: bool


@dataclass(eq=False, slots=True)
class Expression:
    kind: Kind
    dtype: torch.dtype
    data: Any = None
    arguments: tuple[Expression, ...] = ()
    access: Access | None = None
    lookups: tuple[Lookup, ...] = ()
    origin: Node | None = None
    _parts: list[Expression] | None = None

    def walk(self) -> list[Expression]:
        """Each part once, arguments first."""
        if self._parts is None:
            self._parts = [*dict.fromkeys([part for argument in self.arguments for part in argument.walk()])]
        return [*self._parts, self]

    def moved(self, move: Callable[[Access], Access | None]) -> Expression | None:
        """With every access changed. None if one cannot be."""
        new: dict[Expression, Expression] = {}
        for part in self.walk():
            access = part.access and move(part.access)
            if part.access and not access:
                return None
            arguments = tuple([new[argument] for argument in part.arguments])
            is_same = access == part.access and arguments == part.arguments
            new[part] = (
                part
                if is_same
                else Expression(part.kind, part.dtype, part.data, arguments, access, part.lookups, part.origin)
            )
        return new[self]


class Value(NamedTuple):
    expression: Expression
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.expression.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def stored(self) -> Access | None:
        """Where it lies in its buffer, if it needs no computing."""
        part = self.expression
        return part.access if part.kind is Kind.LOAD and not part.arguments else None


class View(NamedTuple):
    """A tensor, as a call takes it and as a graph returns it."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


@dataclass(eq=False, slots=True)
class Loop:
    """Computes `value` on `count` elements, and writes it to the places that `target`, a load, would read.

    With a `reduction`, the target is broadcast along what is reduced. With lookups, values are added to it.
    """

    value: Expression
    target: Expression
    count: int
    order: int
    reduction: Reduction | None = None
    in_registers: bool = False
    """The reduction is whole within its group, and does not go through partial results."""
    partials: tuple[Buffer, ...] = ()
    """What it writes instead of its target, once its group is known."""
    spread: Buffer | None = None
    """With moments, the sum of squared deviations. The target is the mean."""
    after: list[Buffer] = field(default_factory=list)
    """These must be complete first, though it does not load them."""

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.partials or (self.target.data, *([self.spread] if self.spread else ()))

    @property
    def reads(self) -> list[Buffer]:
        return [part.data for part in self.parts() if part.kind is Kind.LOAD and part is not self.target] + self.after

    def parts(self) -> list[Expression]:
        return [*dict.fromkeys([*self.value.walk(), *self.target.walk()])]


Bind = Callable[[View], Tensor]


@dataclass(eq=False, slots=True)
class Extern:
    """An op that stays whole: a call of the dispatcher, or the launches of one of our planners."""

    node: Node
    emit: Callable[[Plan, Bind], Any] | None
    """Adds it to the plan, and returns a tensor for each of `writes`. None only waits for the parts of one buffer."""
    reads: list[Buffer]
    writes: list[Buffer]
    order: int
    served: str | None = None
    """The overload, if its planner is ours."""
    casts: Sequence[Node] = ()
    """If it is a batch of casts, their nodes."""


Step = Loop | Extern


def load(buffer: Buffer, access: Access) -> Expression:
    return Expression(Kind.LOAD, buffer.dtype, buffer, access=access)


def number(value: float, dtype: torch.dtype) -> Expression:
    return Expression(Kind.NUMBER, dtype, value)


def apply(function: Any, dtype: torch.dtype, *arguments: Expression) -> Expression:
    """A function of the compiler's own, on arguments that already have the right dtypes."""
    return Expression(Kind.APPLY, dtype, Function(function), arguments)


def cast(expression: Expression, dtype: torch.dtype, is_written: bool = False) -> Expression:
    return expression if expression.dtype == dtype else Expression(Kind.CAST, dtype, is_written, (expression,))
