"""Keys for values that Python calls equal and a kernel does not."""

import struct
from typing import Any

_PLAIN = frozenset([int, bool, str, type(None)])
_bits = struct.Struct("dd").pack


def exact(value: Any) -> tuple[Any, ...]:
    """1, 1.0 and True differ, as do 0.0 and -0.0, and a NaN equals itself."""
    kind = type(value)
    if kind in _PLAIN or (kind is float and (value > 0 or value < 0)):
        return kind, value
    if isinstance(value, float | complex):
        return kind, _bits(value.real, value.imag)
    if isinstance(value, tuple | list):
        return kind, *map(exact, value)
    return kind, value, repr(value)  # it may wrap a number, as `tl.constexpr` does
