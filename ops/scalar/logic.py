"""Comparisons, logic, and operations on bits. A bool reaches them as the int8 0 or 1."""

from __future__ import annotations

from ..core.language import jit, tl


@jit
def equal(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a == b


@jit
def not_equal(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a != b


@jit
def less(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a < b


@jit
def less_or_equal(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a <= b


@jit
def greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a > b


@jit
def greater_or_equal(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a >= b


@jit
def is_nan(x: tl.tensor) -> tl.tensor:
    return x != x


@jit
def is_positive_infinity(x: tl.tensor) -> tl.tensor:
    return x == float("inf")


@jit
def is_negative_infinity(x: tl.tensor) -> tl.tensor:
    return x == float("-inf")


@jit
def choose(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition != 0, a, b)


@jit
def logical_and(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) & (b != 0)


@jit
def logical_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) | (b != 0)


@jit
def logical_xor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) ^ (b != 0)


@jit
def logical_not(x: tl.tensor) -> tl.tensor:
    return x == 0


@jit
def bitwise_and(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a & b


@jit
def bitwise_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@jit
def bitwise_xor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a ^ b


@jit
def bitwise_not(x: tl.tensor) -> tl.tensor:
    """The interpreter cannot invert an unsigned integer."""
    return x ^ 255 if x.dtype.is_uint8() else ~x


@jit
def shift_left(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A count that is negative or too large shifts every bit out."""
    return tl.where((count < 0) | (count >= x.dtype.primitive_bitwidth), 0, x << count)


@jit
def shift_right(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where((count < 0) | (count >= x.dtype.primitive_bitwidth), -(x < 0).to(x.dtype), x >> count)
