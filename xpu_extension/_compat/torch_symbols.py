"""PyTorch's symbolic sizes, and their values in one call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_OF_SIZES = "sym_size", "sym_stride", "sym_numel"


def _numbers_in(example: Any) -> Iterator[Any]:
    """Those of a tensor are its sizes and then its strides."""
    if not isinstance(example, torch.Tensor):
        yield example
    else:
        yield from example.shape
        yield from example.stride() if example.layout == torch.strided else ()


def free_in(example: Any) -> set[Any]:
    numbers = [number for leaf in tree_leaves(example) for number in _numbers_in(leaf)]
    return {symbol for number in numbers if isinstance(number, _SYMBOLIC) for symbol in number.node.expr.free_symbols}


def is_data_dependent(node: Node) -> bool:
    """Whether only running it tells a size or a number, as with `nonzero`.

    PyTorch marks such a node, unless it has seen the same op on the same tensor before.
    """
    if node.meta.get("unbacked_bindings"):
        return True
    unbacked = set(free_unbacked_symbols(list(free_in(node.meta.get("val")))))
    return bool(unbacked) and not unbacked <= free_in([source.meta.get("val") for source in node.all_input_nodes])


def _symbol_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, _SYMBOLIC) and number.node.expr.is_Symbol else None


def bound_by(example: Any) -> list[Any]:
    """The symbols whose values can be read off the real thing."""
    return [symbol for number in _numbers_in(example) if (symbol := _symbol_of(number)) is not None]


def is_arithmetic(function: Any) -> bool:
    """Whether a node that gives a number only computes it from sizes, so that its symbolic value says it all."""
    if isinstance(function, torch._ops.OpOverload):
        return function.overloadpacket.__name__ in _OF_SIZES
    return not isinstance(function, torch._ops.OperatorBase)


def hint_of(size: Any, default: int) -> int:
    """Its value in the call that is being captured. Asking adds no guard."""
    hint = size.node.hint if isinstance(size, _SYMBOLIC) else size
    return default if hint is None else int(hint)


def is_zero(size: Any) -> bool:
    """In every call. A size of 0 is never left symbolic unless it depends on data."""
    return not isinstance(size, _SYMBOLIC) and size == 0


class Sizes:
    def __init__(self, examples: Sequence[Any], values: Sequence[Any]) -> None:
        """A stride binds a symbol only where no size does, since we choose some layouts ourselves."""
        self._known: dict[Any, Any] = {}
        self._shapes: dict[torch.Tensor, tuple[int, ...]] = {}
        pairs = list(zip(examples, values, strict=True))
        tensors = [
            pair
            for pair in pairs
            if all([isinstance(one, torch.Tensor) and one.layout == torch.strided for one in pair])
        ]
        sizes = [pair for example, value in tensors for pair in zip(example.shape, value.shape, strict=False)]
        strides = [pair for example, value in tensors for pair in zip(example.stride(), value.stride(), strict=False)]
        numbers = [*strides, *sizes, *pairs]
        self._bindings = {
            symbol: sympy.sympify(value) for number, value in numbers if (symbol := _symbol_of(number)) is not None
        }

    def of(self, number: Any) -> Any:
        if not isinstance(number, _SYMBOLIC):
            return number
        if (expression := number.node._expr) not in self._known:
            self._known[expression] = number.node.pytype(sympy.sympify(number.node.expr.xreplace(self._bindings)))
        return self._known[expression]

    def shape(self, example: torch.Tensor) -> tuple[int, ...]:
        if (shape := self._shapes.get(example)) is None:
            shape = self._shapes[example] = tuple(map(self.of, example.shape))
        return shape

    def strides(self, example: torch.Tensor) -> tuple[int, ...]:
        return tuple(map(self.of, example.stride())) if example.layout == torch.strided else ()
