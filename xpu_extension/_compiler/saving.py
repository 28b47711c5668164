"""What the backward pass must not compute again, whatever PyTorch's partitioner finds cheapest."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, GraphModule

from .._compat.torch_compiler import save_always, storage_of
from .lowering.graph import base_of
from .pieces import example_of

aten = torch.ops.aten

_EXTREMA = aten.amax.default, aten.amin.default, aten.max.default, aten.min.default


def save_sources_of_extrema(joint: Graph) -> None:
    """Their gradient looks for the elements that equal them, and a recomputed one may differ in its last bit."""
    for comparison in joint.find_nodes(op="call_function", target=aten.eq.Tensor):
        for node in map(base_of, comparison.all_input_nodes):
            if node.target in _EXTREMA:
                save_always(base_of(node.all_input_nodes[0]))


def save_copies_of_changed_inputs(forward: GraphModule, visible: int) -> None:
    """The partitioner saves an input that the graph goes on to overwrite. Results from `visible` on are saved."""
    graph = forward.graph
    results: list[Any] = list(graph.output_node().args[0])  # type: ignore[arg-type]
    for overwrite in graph.find_nodes(op="call_function", target=aten.copy_.default):
        storage = storage_of(example_of(overwrite.args[0]))
        for place, node in enumerate(results[visible:], visible):
            example = example_of(node)
            is_strided = isinstance(example, torch.Tensor) and example.layout == torch.strided
            if is_strided and node < overwrite and storage_of(example) == storage:
                with graph.inserting_before(overwrite), example.fake_mode:
                    results[place] = graph.call_function(aten.clone.default, (node,))
                    results[place].meta["val"] = example.clone()
    graph.output_node().args = (tuple(results),)
    forward.recompile()
