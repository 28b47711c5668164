"""What Dynamo notes on the nodes of its graph, and which of them are more than a computation."""

from __future__ import annotations

from typing import Any

import torch
from torch.amp import autocast_mode
from torch.fx import Node

_VALUES = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, tuple, list
_KNOWN_MODES = autocast_mode._enter_autocast, autocast_mode._exit_autocast, torch._C._set_grad_enabled
_HARMLESS = torch._C._log_api_usage_once, torch._assert


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def modules_of(node: Node) -> tuple[str, ...]:
    """A name for each call of a module that the node is part of, the outermost first. A change of mode has none."""
    return () if node.target in _KNOWN_MODES else tuple(node.meta.get("nn_module_stack", ()))


def changes_unknown_mode(node: Node) -> bool:
    """It neither takes nor gives a value, and is not about autocast or gradients."""
    has_value = any([isinstance(example_of(one), _VALUES) for one in (node, *node.all_input_nodes)])
    return node.op.startswith("call_") and not has_value and node.target not in (*_KNOWN_MODES, *_HARMLESS)


def _changes_metadata(node: Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "").partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and not name.endswith("__") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name in ("requires_grad_", "register_hook") or any([torch.Tag.inplace_view in op.tags for op in overloads])


def can_be_traced_apart(node: Node) -> bool:
    """It changes no more than a tensor's values, and no number comes of it that only the data or the call can tell."""
    if not node.op.startswith("call_"):
        return True
    is_late = node.meta.get("unbacked_bindings") or isinstance(example_of(node), torch.SymFloat)
    return not (node.op == "call_module" or is_late or changes_unknown_mode(node) or _changes_metadata(node))
