"""What an op's schema promises its caller: which arguments are written, and what the results are."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._compat.torch_api import schema_of
from ...ops.core.plan import Decline

_NUMBERS = {"bool": bool, "int": int, "SymInt": int, "float": int | float, "number": int | float | complex}


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def items_of(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else (value,)


class Contract:
    """Its methods take a call's arguments in schema order."""

    def __init__(self, name: str, overload: Any) -> None:
        self.name, self._overload = name, overload
        schema = schema_of(overload)
        self._arguments, self.returns = schema.arguments, schema.returns
        self.names = [argument.name for argument in self._arguments]
        self.pointwise = torch.Tag.pointwise in overload.tags
        self.outs = [position for position, argument in enumerate(self._arguments) if argument.is_out]
        self.written = [position for position, argument in enumerate(self._arguments) if self._writes(argument)]
        """Positions of the arguments whose elements may change."""
        self.returned = [self._returned(result) for result in self.returns]
        """For each result, the position of the written argument that it is."""
        self._on_meta = functools.lru_cache(maxsize=256, typed=True)(self._run_on_meta)

    def _writes(self, argument: Any) -> bool:
        if argument.alias_info and argument.alias_info.is_write:
            return torch.Tag.inplace_view not in self._overload.tags
        # Batch norms update these without saying so.
        return argument.name in ("running_mean", "running_var") and "backward" not in self.name

    def _returned(self, result: Any) -> int | None:
        if not (result.alias_info and result.alias_info.is_write):
            return None
        aliases = [argument.alias_info and argument.alias_info.before_set for argument in self._arguments]
        return aliases.index(result.alias_info.before_set)

    def out_layouts(self, values: Sequence[Any]) -> list[tuple[torch.Tensor, Layout]]:
        """The `out=` tensors that PyTorch would resize, each with what it would become. Declines an invalid call."""
        expected = self._on_meta(*map(_layouts, values)) if self.outs else None
        if isinstance(expected, Exception):
            raise Decline("invalid call")
        if expected is None:
            return []
        pairs = [zip(items_of(values[at]), _listed(expected[0][at]), strict=True) for at in self.outs]
        return [(out, layout) for pair in pairs for out, layout in pair if out.shape != layout.shape]

    def checked(
        self, results: Any, arguments: Sequence[Any], values: Sequence[Any], tensor_type: type
    ) -> tuple[Any, ...]:
        """The results as a tuple, or a TypeError. `arguments` are the `values` as the planner or function got them."""
        count = len(self.returns)
        if count == 1:
            results = (results,)
        elif count == 0:
            written = [item for position in self.written for item in items_of(arguments[position])]
            if results is not None and not all(any(x is item for item in written) for x in items_of(results)):
                raise self.broken("must return nothing")
            return ()
        elif not isinstance(results, tuple | list) or len(results) != count:
            raise self.broken(f"must return {count} results")
        for index, (result, declared, position) in enumerate(zip(results, self.returns, self.returned, strict=True)):
            which = f" as result {index}" if count > 1 else ""
            if position is not None and result is not arguments[position]:
                raise self.broken(f"must return its argument {self.names[position]!r}{which}, having written to it")
            if _has_type(result, str(declared.type), tensor_type):
                continue
            if result is not None:
                raise self.broken(f"returned a {type(result).__name__}{which}, where a {declared.type} is due")
            if count == 1 or not self._may_omit(index, values):
                raise self.broken(f"returned None{which}. To pass a call on, raise Decline")
        return tuple(results)

    def broken(self, problem: str) -> TypeError:
        return TypeError(f"xpu_extension: your kernel for {self.name} {problem}")

    def _may_omit(self, index: int, values: Sequence[Any]) -> bool:
        """A schema does not say which results can be undefined."""
        for argument, mask in zip(self._arguments, values, strict=True):
            if str(argument.type) == "List[bool]" and index < len(mask) and not mask[index]:
                return True
        expected = self._on_meta(*map(_layouts, values))
        if not isinstance(expected, tuple):
            return True
        layout = expected[1][index]
        # A gradient is also undefined where its optional argument is absent.
        absent = "backward" in self.name and index > 0 and any(value is None for value in values)
        return absent or layout is None or (isinstance(layout, Layout) and 0 in layout.shape)

    def _run_on_meta(self, *layouts: Any) -> tuple[Any, Any] | Exception | None:
        """The layouts of the arguments after the call and of the results, PyTorch's error, or None if unknown."""
        values = [_meta(layout, empty=position in self.outs) for position, layout in enumerate(layouts)]
        args = [value for argument, value in zip(self._arguments, values, strict=True) if not argument.kwarg_only]
        try:
            results = self._overload(*args, **dict(zip(self.names[len(args) :], values[len(args) :], strict=True)))
        except Exception as error:
            needs_data = isinstance(error, NotImplementedError) or "meta" in str(error).lower()
            return None if needs_data else error.with_traceback(None)
        return _layouts(values), _layouts(results)


def _has_type(value: Any, declared: str, tensor_type: type) -> bool:
    outer, _, inner = declared.removesuffix("]").partition("[")
    if outer == "List":
        return isinstance(value, list | tuple) and all(_has_type(item, inner, tensor_type) for item in value)
    if outer == "Optional":
        return value is None or _has_type(value, inner, tensor_type)
    return isinstance(value, tensor_type if outer == "Tensor" else _NUMBERS.get(outer, object))


def _listed(layouts: Any) -> Sequence[Layout]:
    return (layouts,) if isinstance(layouts, Layout) else layouts


def _layouts(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_layouts, value))
    if isinstance(value, torch.Generator):
        return None
    return Layout(value.dtype, tuple(value.shape), value.stride()) if isinstance(value, torch.Tensor) else value


def _meta(value: Any, empty: bool) -> Any:
    if isinstance(value, Layout):
        shape, strides = ((0,), (1,)) if empty else value[1:]
        return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
    return [_meta(item, empty) for item in value] if isinstance(value, tuple) else value
