"""Attention masks that a graph builds from its sizes alone, and that turn out to be causal or to hide nothing.

Libraries look at a mask in eager and leave such a one out, but cannot look under a compiler. Without it attention skips
half of its work.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from .._compat.torch_api import bound_arguments, is_capturing, is_overload, schema_of, spread_arguments, without_modes
from .pieces import example_of, is_pure

_MASKS = "attn_bias", "attn_mask"
_HIDDEN_FROM_CUDNN = -65504.0
"""What PyTorch makes of a False for cuDNN."""


def _ancestry(node: Node) -> list[Node]:
    """In the graph's order, and so with the node last."""
    found, pending = {node}, [node]
    while pending:
        pending += (new := set(pending.pop().all_input_nodes) - found)
        found |= new
    return sorted(found)


def _value_of(node: Node) -> torch.Tensor:
    values: dict[Node, Any] = {}
    for one in _ancestry(node):
        op: Any = one.target
        values[one] = op(*map_arg(one.args, values.__getitem__), **map_arg(one.kwargs, values.__getitem__))
    return values[node]


def _causality(node: Node, is_for_cudnn: bool) -> bool | None:
    """True if it is the causal mask, and False if it adds nothing."""
    device_type = example_of(node).device.type
    if device_type == "meta" or is_capturing(device_type):
        return None
    with contextlib.suppress(RuntimeError), without_modes(), torch.autocast(device_type, enabled=False):
        mask = _value_of(node)
        if not mask.is_floating_point() or mask.dim() < 2:
            return None
        mask = mask[tuple([slice(None if stride else 1) for stride in mask.stride()[:-2]])]
        if not mask.any():
            return False
        hidden = mask <= (_HIDDEN_FROM_CUDNN if is_for_cudnn else torch.finfo(mask.dtype).min)
        seen = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
        return bool(torch.where(seen, mask == 0, hidden).all()) or None
    return None


def drop_known_masks(graph: Graph) -> None:
    """In both passes, if the graph has both."""
    constants: set[Node] = set()
    causality, dropped = functools.cache(_causality), set()
    for node in graph.nodes:
        op: Any = node.target
        if node.op == "call_function" and is_pure(op) and constants.issuperset(node.all_input_nodes):
            constants.add(node)
        if not is_overload(op) or not op.name().startswith("aten::_scaled_dot_product_"):
            continue
        names = [argument.name for argument in schema_of(op).arguments]
        given = dict(zip(names, bound_arguments(op, node.args, dict(node.kwargs)), strict=True))
        name = next((name for name in _MASKS if given.get(name) in constants), None)
        if name is None or given.get("is_causal") is not False:
            continue
        is_causal = causality(mask := given[name], "cudnn" in op.name())
        # Kernels differ on where the diagonal lies unless the mask is square.
        sides = *example_of(mask).shape[-2:], *[example_of(given[one]).shape[-2] for one in ("query", "key")]
        if is_causal is False or (is_causal and len(set(map(str, sides))) == 1):
            args, node.kwargs = spread_arguments(op, list((given | {name: None, "is_causal": is_causal}).values()))
            node.args = tuple(args)
            dropped.update(_ancestry(mask))
    for node in sorted(dropped, reverse=True):
        if not node.users:
            graph.erase_node(node)
