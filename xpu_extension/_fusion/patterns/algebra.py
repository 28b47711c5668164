"""What a piece of a graph computes, in a form that does not depend on how it was spelt.

An expression is a sum of products of atoms, with exact coefficients. Casts and in-place updates vanish, and brackets
are multiplied out, so that `0.5 * x * (1 + t)` and `x * (t + 1) / 2` come out equal.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from ..tracer.graph import Graph, Node, Unrecognised

Atom = tuple[Any, ...]
"""("value", node), ("parameter", node, dim), ("mean", expression, dim), or (function, expression). As a function,
"whole" is the identity: it keeps a sum together under a power."""
Product = frozenset[tuple[Atom, Fraction]]

_MOST_TERMS = 64


@dataclass(frozen=True)
class Expression:
    terms: frozenset[tuple[Product, Fraction]]

    def __add__(self, other: Expression | float) -> Expression:
        return _collected([*self.terms, *_lifted(other).terms])

    def __sub__(self, other: Expression | float) -> Expression:
        return self + _lifted(other) * -1

    def __mul__(self, other: Expression | float) -> Expression:
        if not _lifted(other).terms or not self.terms:
            raise Unrecognised("it multiplies by zero")
        return _collected((_times(a, b), i * j) for a, i in self.terms for b, j in _lifted(other).terms)

    def __pow__(self, exponent: float) -> Expression:
        if self.constant is not None and exponent != -1:
            return number(math.pow(self.constant, exponent))
        if exponent in range(1, 5):
            return self if exponent == 1 else self * self ** (exponent - 1)
        if exponent == -1 and len(self.terms) == 1:
            ((product, factor),) = self.terms
            return Expression(frozenset([(frozenset((one, -power) for one, power in product), 1 / factor)]))
        return atom("whole", self, power=Fraction(exponent))

    @property
    def constant(self) -> float | None:
        return None if any(product for product, _ in self.terms) else float(self.factor(number(1)))

    def factor(self, term: Expression) -> Fraction:
        """The coefficient of that single product."""
        ((product, _),) = term.terms
        return dict(self.terms).get(product, Fraction(0))

    def atoms(self, *kinds: str) -> list[Atom]:
        return list({one: None for product, _ in self.terms for one, _ in product if one[0] in kinds})


def number(value: float | Fraction) -> Expression:
    if not math.isfinite(value):
        raise Unrecognised("it computes with infinity or NaN")
    return Expression(frozenset([(frozenset(), Fraction(value))] if value else []))


def atom(*parts: Any, power: Fraction = Fraction(1)) -> Expression:
    return Expression(frozenset([(frozenset([(parts, power)]), Fraction(1))]))


def _lifted(value: Expression | float) -> Expression:
    return value if isinstance(value, Expression) else number(value)


def _collected(terms: Iterable[tuple[Product, Fraction]]) -> Expression:
    totals: dict[Product, Fraction] = {}
    for product, factor in terms:
        totals[product] = totals.get(product, Fraction(0)) + factor
    # What cancels on paper need not in floating point: adding and taking away 1e8 is a way to round.
    if not all(totals.values()) or len(totals) > _MOST_TERMS:
        raise Unrecognised("its formula is another")
    return Expression(frozenset(totals.items()))


def _times(a: Product, b: Product) -> Product:
    powers = dict(a)
    for one, power in b:
        if powers.get(one, 0) * power < 0:
            raise Unrecognised("its formula is another")
        powers[one] = powers.get(one, 0) + power
    return frozenset(powers.items())


def deviation(x: Expression, dim: int) -> Expression:
    return x - atom("mean", x, dim)


def standardised(x: Expression, dim: int, centre: bool, eps: Expression | float) -> Expression:
    x = deviation(x, dim) if centre else x
    return x * (atom("mean", x**2, dim) + eps) ** -0.5


_POWERS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}
_FUNCTIONS = ("tanh", "sigmoid", "erf")
ALGEBRAIC = {
    *("add", "sub", "mul", "div", "neg", "pow", "cast", "constant", "view", "silu", "gelu", *_POWERS, *_FUNCTIONS),
    *("mean", "sum", "var", "var_mean", "moment", "layer_norm", "rms_norm"),
}


def is_fixed(node: Node) -> bool:
    """Whether it comes from attributes and constants alone."""
    return all(ancestor.op in ("attribute", *ALGEBRAIC) for ancestor in node.ancestry())


def expression_of(node: Any, graph: Graph, dim: int | None = None) -> Expression:
    """`dim` is where the values lie that are being read from attributes, counted from the end."""
    if not isinstance(node, Node):
        return number(node)
    if is_fixed(node):
        long = [index for index, size in enumerate(node.shape, -len(node.shape)) if size != 1]
        if len(long) > 1 or "dim" in node.options or node.op.endswith("_norm"):
            raise Unrecognised("a parameter is not one value for each channel")
        dim = dim or (long or [-1])[0]
        if node.op == "view" and math.prod(node.shape) != math.prod(node.operands[0].shape):
            raise Unrecognised("it uses a part of a parameter")
    if node.op == "attribute":
        return atom("parameter", node, dim)
    if node.op not in ALGEBRAIC:
        return atom("value", node)
    if node.op == "view" and dim is None:
        raise Unrecognised("it reshapes its input")
    if node.op == "moment":
        x, along = expression_of(node.operands[0].operands[0], graph), node.operands[0].options["dim"]
        return atom("mean", x if node.options["index"] else deviation(x, along) ** 2, along)
    return _applied(node, graph, *[None if one is None else expression_of(one, graph, dim) for one in node.operands])


def _applied(node: Node, graph: Graph, x: Any, *rest: Any) -> Expression:
    op, dim = node.op, node.options.get("dim", -1)
    if op in ("cast", "view", "constant"):
        return x
    if op in ("add", "sub"):
        return x + rest[0] if op == "add" else x - rest[0]
    if op in ("mul", "div"):
        return x * (rest[0] if op == "mul" else rest[0] ** -1)
    if op in _POWERS or (op == "pow" and not isinstance(node.operands[1], Node)):
        return x ** (_POWERS.get(op) or node.operands[1])
    if op in _FUNCTIONS:
        return atom(op, x)
    if op == "neg":
        return x * -1
    if op == "silu":
        return x * atom("sigmoid", x)
    if op == "gelu" and node.options["approximate"] == "tanh":
        return x * 0.5 * (atom("tanh", (x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    if op == "gelu" and node.options["approximate"] == "none":
        return x * 0.5 * (atom("erf", x * math.sqrt(0.5)) + 1)
    if op in ("mean", "var"):
        return atom("mean", x if op == "mean" else deviation(x, dim) ** 2, dim)
    if op == "sum" and node.operands[0].shape == graph.nodes[0].shape:
        return atom("mean", x, dim) * graph.size(dim)
    if op in ("layer_norm", "rms_norm"):
        y = standardised(x, -1, op == "layer_norm", node.options["eps"])
        y = y if rest[0] is None else y * rest[0]
        return y if rest[1] is None else y + rest[1]
    raise Unrecognised("its formula is another")
