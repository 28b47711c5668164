"""Telling a graph whose sizes follow the data, as after `nonzero`. Planning it for each size costs more than it gains.

The sign is a new size in a call of the model that began with known ones. A new batch size or length is no such sign,
since the call's first graph meets it too.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .._compat.torch_api import is_in_checkpoint
from .._runtime.signature import MAX_GRAPH_PLANS

FOLLOWS_DATA = "its sizes follow the data"

PATIENCE = 16
"""The new sizes that a graph is planned for, in the hope that they come back."""
MANY_GRAPHS, FEW_NODES = 16, 100
"""A small one among many gets no patience: it has little to gain, and together they would compile for many steps."""


class _Call(threading.local):
    began_as_before: bool | None = None
    """None until the outermost compiled model has run its first graph."""


call = _Call()


class SizeHistory:
    def __init__(self, module: GraphModule) -> None:
        examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        self._sizes = [index for index, example in enumerate(examples) if isinstance(example, torch.SymInt)]
        self._is_small = len(module.graph.nodes) < FEW_NODES
        self._seen: set[tuple[int, ...]] = set()
        self._balance = 0
        """Runs with new sizes that followed the data, less runs with known ones."""
        self.is_pinned = not self._sizes or any(module.children())  # a child may be a checkpoint
        """It must stay compiled."""
        self.follows_data = False

    def note(self, inputs: Sequence[Any], graphs_in_model: int) -> None:
        sizes = tuple(map(inputs.__getitem__, self._sizes))
        is_known = sizes in self._seen
        if not is_known and len(self._seen) < MAX_GRAPH_PLANS:
            self._seen.add(sizes)
        if call.began_as_before is None:
            call.began_as_before = is_known
        if self.is_pinned or self.follows_data:
            return
        if is_in_checkpoint():
            self.is_pinned = True  # both passes must save the same tensors
        elif is_known or call.began_as_before:
            self._balance += -1 if is_known else 1
            is_fragment = self._is_small and graphs_in_model >= MANY_GRAPHS
            self.follows_data = not is_known and (is_fragment or self._balance > PATIENCE)
