"""act(gate) * up, where both come out of submodules or are the halves of one tensor, and act is SiLU or a GELU."""

from __future__ import annotations

from torch import Tensor

from ..._custom_ops.activation import activation
from ..tracer.graph import Unrecognised
from .activations import activation_in
from .algebra import atom
from .regions import Match, Region


def match(region: Region) -> Match | None:
    if "mul" not in region.ops or len(region.sources) != 2 or any(one.op == "input" for one in region.sources):
        return None
    found = activation_in(region.expression)
    (up,) = (source for source in region.sources if source is not found.source)
    if region.expression != found.expression * atom("value", up):
        raise Unrecognised("its formula is not act(gate) * up")
    # The kernel reads the gate later than the forward did, after any submodule that was given it too.
    if any(user not in region.nodes for source in region.sources for user in region.graph.users(source)):
        raise Unrecognised("its gate or its other half is used elsewhere too")
    dtype = region.result_dtype

    def run(gate: Tensor, up: Tensor) -> Tensor | None:
        return activation(gate, up, found.form, dtype) if gate.shape == up.shape else None

    return Match("gated_mlp", [found.source, up], run)
