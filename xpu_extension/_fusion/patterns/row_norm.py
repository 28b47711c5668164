"""Hand-written RMS and layer norm: (x [- mean]) / sqrt(variance + eps) [* ([1 +] weight)] [+ bias], along one dim."""

from __future__ import annotations

import itertools
import math

from torch import Tensor

from ..._base.dtypes import widened
from ..._custom_ops.norms import row_norm
from ..tracer.graph import Node, Unrecognised
from .algebra import Expression, atom, number, standardised
from .regions import Match, Region

_NATIVE = {"layer_norm", "rms_norm"}


def match(region: Region) -> Match | None:
    if not region.ops & {"mean", "sum", "var", "var_mean", *_NATIVE} or len(region.nodes) == 1:
        return None
    expression, x = region.expression, region.sources[0]
    roots = expression.atoms("whole")
    means = roots[0][1].atoms("mean") if len(roots) == 1 else []
    parameters = expression.atoms("parameter")
    if not region.is_whole_module or len(means) != 1 or len(parameters) > 2 or len(region.root.shape) != len(x.shape):
        raise Unrecognised("it is not a norm and nothing else")
    dim, eps = means[0][2], roots[0][1].factor(number(1))
    if any(parameter[2] != dim or widened(parameter[1].dtype) != widened(x.dtype) for parameter in parameters):
        raise Unrecognised("a parameter lies along another dimension, or is in another precision")

    for centre, plus_one, (weight, bias) in itertools.product(
        (False, True), (False, True), itertools.permutations([*parameters, None, None][:2])
    ):
        y: Expression = standardised(atom("value", x), dim, centre, number(eps))
        y = y * (atom(*weight) + plus_one) if weight else y
        if expression == (y + atom(*bias) if bias else y):
            options = float(eps), region.root.dtype, len(x.shape) + dim, centre, plus_one
            return _matched(region, [x, weight and weight[1], bias and bias[1]], options)  # type: ignore[list-item]
    raise Unrecognised("its formula is not that of RMS norm or layer norm")


def _matched(region: Region, inputs: list[Node | None], options: tuple) -> Match:
    dim, centre = options[2:4]
    widths = {math.prod(node.shape) for node in inputs[1:] if node}
    widths |= {node.options["width"] for node in region.nodes if node.op in _NATIVE}
    native = bool(region.ops & _NATIVE)

    flat = all(len(node.shape) == 1 for node in inputs[1:] if node)

    def run(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
        # PyTorch's own norms return a contiguous tensor, where ours keeps the input's layout.
        if (widths and widths != {x.shape[dim]}) or (native and not x.is_contiguous()):
            return None
        if not flat:
            weight, bias = (one if one is None else one.reshape(-1) for one in (weight, bias))
        return row_norm(x, weight, bias, *options)

    return Match("layer_norm" if centre else "rms_norm", inputs, run)
