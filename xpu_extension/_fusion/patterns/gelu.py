"""Hand-written tanh-GELU and quick-GELU, as a module or between two submodules."""

from __future__ import annotations

from ..._custom_ops.activation import activation
from ..tracer.graph import Unrecognised
from .activations import activation_in
from .regions import Match, Region


def match(region: Region) -> Match | None:
    if not region.ops & {"tanh", "sigmoid"} or "mul" not in region.ops or len(region.sources) != 1:
        return None
    found = activation_in(region.expression)
    if found.name not in ("tanh_gelu", "quick_gelu") or region.expression != found.expression:
        raise Unrecognised("its formula is not that of tanh-GELU or quick-GELU")
    if found.source.op == "input" and not region.is_whole_module:
        raise Unrecognised("it is not an activation and nothing else")
    dtype = region.result_dtype
    return Match(found.name, [found.source], lambda x: activation(x, None, found.form, dtype))
