"""Recognising an activation inside an expression, for the patterns that hold one."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..._custom_ops.activation import Form
from ..tracer.graph import Node, Unrecognised
from .algebra import Expression, atom

_TANH_GELU = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
_CLOSE = 1e-5
"""Models spell their constants to 6 digits or more. The kernel is given the module's own."""


class Activation(NamedTuple):
    name: str
    source: Node
    form: Form
    expression: Expression


def activation_in(expression: Expression) -> Activation:
    """The one that the expression's only function belongs to. The caller compares the rest."""
    functions = expression.atoms("tanh", "sigmoid", "erf")
    values = functions[0][1].atoms("value") if len(functions) == 1 else []
    if len(values) != 1:
        raise Unrecognised("its activation is neither SiLU nor a GELU")
    (function, argument), source, x = functions[0], values[0][1], atom(*values[0])
    a, b = argument.factor(x), argument.factor(x**3)
    if not a or len(argument.terms) != 1 + bool(b):
        raise Unrecognised("its activation is neither SiLU nor a GELU")
    whole = x * (atom(function, argument) if function == "sigmoid" else (atom(function, argument) + 1) * 0.5)
    if function == "erf":
        if not b and math.isclose(
            a, math.sqrt(0.5), rel_tol=torch.finfo(torch.promote_types(source.dtype, torch.float32)).eps * 2
        ):
            return Activation("gelu", source, Form("normal"), whole)
    else:
        # 1 + tanh(u) = 2 sigmoid(2 u)
        constants = [float(one) * (2 if function == "tanh" else 1) for one in (a, b)]
        for name, usual in (("silu", (1, 0)), ("quick_gelu", (1.702, 0)), ("tanh_gelu", _TANH_GELU)):
            if all(math.isclose(*pair, rel_tol=_CLOSE) for pair in zip(constants, usual, strict=True)):
                return Activation(name, source, Form("cubic" if b else "linear", *constants), whole)
    raise Unrecognised("its activation has other constants than SiLU and the GELUs")
