"""The back end for `torch.compile`: from Dynamo's graph, through AOTAutograd, to graphs that our plans run."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule

from .._compat import torch_compiler
from .._compat.torch_api import hide_from_dynamo
from .._custom_ops.dropout_mask import dropout_mask
from .._runtime import blocks
from .._runtime.backend import Unavailable, choose_backend
from .changing_sizes import FOLLOWS_DATA, SizeHistory
from .decompositions import DECOMPOSITIONS, share_seeds
from .deferring import Tail
from .graph import CompiledGraph, count_fallback
from .layers import outline_layers
from .lowering.rules import RULES
from .masks import drop_known_masks
from .pieces import takes_offsets
from .rewrites import rewritten
from .round_trips import drop_round_trips
from .saving import save_copies_of_changed_inputs, save_sources_of_extrema
from .subexpressions import drop_duplicates
from .templates import Layer, expand

aten = torch.ops.aten

_NO_DOUBLE_BACKWARD = (
    "xpu_extension: a compiled graph's backward pass cannot itself be differentiated (create_graph=True). Run that "
    'forward pass under torch.compiler.set_stance("force_eager"), or call xpu_extension.uncompile(model) first.'
)
_LARGE_GRAPH = 100
"""Nodes. The kernels of a smaller one are compiled before a process has started."""
_KEPT = aten.cat, aten.scatter_add, aten.index_add, dropout_mask.overloadpacket
_RECOMPUTED = [packet for packet in dict.fromkeys([op.overloadpacket for op in RULES]) if packet not in _KEPT]
"""What our groups fuse is cheap to compute again, and PyTorch's partitioner knows only some of those ops."""


class _Running(threading.local):
    """Of the compiled model or function that is now running on this thread."""

    def __init__(self) -> None:
        self.model: torch.nn.Module | None = None
        self.captures: dict[Capture, None] | None = None
        self.failures: dict[CodeType, torch_compiler.Failure] = {}
        """The frames that could not be captured in this call."""


running = _Running()


def _refuse_double_backward(gradients: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(_NO_DOUBLE_BACKWARD)


def _accelerators_of(inputs: Sequence[Any]) -> set[str]:
    return {value.device.type for value in inputs if isinstance(value, torch.Tensor)} - {"cpu", "meta"}


def _expect_kernels(module: GraphModule, inputs: Sequence[Any]) -> None:
    """The processes that will compile a large graph's kernels start while AOTAutograd traces it."""
    if (places := _accelerators_of(inputs)) and len(module.graph.nodes) >= _LARGE_GRAPH:
        with contextlib.suppress(Unavailable):
            choose_backend(places.pop())
            from .._compat.triton_worker import start_workers

            start_workers()


class Capture:
    """One graph of Dynamo's, between two graph breaks."""

    def __init__(self, module: GraphModule, example_inputs: Sequence[Any], defer_logits: bool | None) -> None:
        self.name, self.ends_with = torch_compiler.frame_name(), torch_compiler.graph_break_of(module)
        self.graphs: list[CompiledGraph] = []
        _expect_kernels(module, example_inputs)
        self._visible: int | None = None
        self.sizes = SizeHistory(module)
        self.tail = Tail(module, defer_logits, running.model)
        layers = outline_layers(rewritten(module))
        self._eager = module.forward
        self._takes_offsets = False
        self._compiled, self._mutated, restrided = self._through_autograd(module, example_inputs, layers)
        self._unsliced = self._mutated if self._takes_offsets else restrided
        """These must fill their storage. A graph counts offsets in that, but applies them to a copy of the input."""
        self._tensors = [index for index, value in enumerate(example_inputs) if isinstance(value, torch.Tensor)]
        self._device_type = next(iter(_accelerators_of(example_inputs)), "cpu")

    def _through_autograd(self, module: GraphModule, inputs: Sequence[Any], layers: Sequence[Layer]) -> Any:
        """If a template cannot stand for some call, or the graph has an error, every layer is traced."""
        arguments = module, inputs, self._compile, self._partition, DECOMPOSITIONS
        if layers:
            try:
                return torch_compiler.through_autograd(*arguments)
            except Exception:
                self.graphs.clear()
            finally:
                for layer in layers:
                    layer.templates = None
        return torch_compiler.through_autograd(*arguments)

    def _partition(self, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        expand(joint)
        drop_known_masks(joint.graph)
        share_seeds(joint.graph)
        drop_duplicates(joint.graph)
        save_sources_of_extrema(joint.graph)
        self._visible = num_fwd_outputs
        graphs = torch_compiler.partition(joint, inputs, _RECOMPUTED, num_fwd_outputs=num_fwd_outputs, **options)
        save_copies_of_changed_inputs(graphs[0], num_fwd_outputs)
        return graphs

    def _compile(self, role: str, module: GraphModule) -> CompiledGraph:
        if role == "inference":
            expand(module)
            drop_known_masks(module.graph)
            share_seeds(module.graph)
        drop_round_trips(module.graph)
        self._takes_offsets |= takes_offsets(module.graph)
        # Eager draws other masks, and a reentrant checkpoint's second pass runs another graph than its first.
        self.sizes.is_pinned |= bool(module.graph.find_nodes(op="call_function", target=dropout_mask))
        self.graphs.append(CompiledGraph(module, role, self._visible if role == "forward" else None))
        if role == "backward" and (forward := self.graphs[0].runners):
            forward[-1].backward = [runner.piece for runner in self.graphs[-1].runners]
        return self.graphs[-1]

    @hide_from_dynamo
    def run(self, *inputs: Any) -> Any:
        if running.captures is not None:
            running.captures[self] = None
            self.sizes.note(inputs, len(running.captures))
        grad_enabled = torch.is_grad_enabled()
        return self.tail.run(self._run_graph(inputs), inputs, grad_enabled)

    def _run_graph(self, inputs: Sequence[Any]) -> Any:
        if self.sizes.follows_data:
            return self._as_written(inputs, FOLLOWS_DATA)
        if self._compiled is None or (self._mutated and self._overlaps(inputs)):
            return self._as_written(inputs, "a changed input overlaps another")
        if self._unsliced and any([_is_slice(inputs[index]) for index in self._unsliced]):
            return self._as_written(inputs, "it takes a view of a changed slice")
        outputs = self._compiled(*inputs)
        if self._visible is not None and (node := torch_compiler.backward_node_of(outputs)):
            node.register_prehook(_refuse_double_backward)
        return outputs

    def _as_written(self, inputs: Sequence[Any], reason: str) -> Any:
        count_fallback(blocks.current(), reason)
        with torch_compiler.restoring_modes_on_error(self._device_type):
            return self._eager(*inputs)

    def _overlaps(self, inputs: Sequence[Any]) -> bool:
        """The graph takes changed inputs to be apart from all others, and no guard of Dynamo's says that they are."""
        storages = list(map(torch.Tensor.untyped_storage, map(inputs.__getitem__, self._tensors)))
        if len(set(storages)) == len(storages):
            return False
        sharing = defaultdict(list)
        for index, storage in zip(self._tensors, storages, strict=True):
            sharing[storage].append(index)
        return any(
            index != other and _meet(inputs[index], inputs[other])
            for index in self._mutated
            for other in sharing[inputs[index].untyped_storage()]
        )


def _is_slice(tensor: torch.Tensor) -> bool:
    return tensor.nbytes != tensor.untyped_storage().nbytes()


def _meet(a: torch.Tensor, b: torch.Tensor) -> bool:
    def ends(tensor: torch.Tensor) -> tuple[int, int]:
        span = 1 + sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
        start = int(tensor.storage_offset())
        return start * tensor.itemsize, (start + span) * tensor.itemsize

    return ends(a)[0] < ends(b)[1] and ends(b)[0] < ends(a)[1]


def open_triton(module: GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """`torch.compile(..., backend="open_triton")`."""
    if given := [name for name, value in options.items() if value not in (None, "default", {})]:
        raise TypeError(f"the open_triton back end takes no {' or '.join(given)}")
    return backend_for(False)(module, example_inputs)


@functools.cache
def backend_for(defer_logits: bool | None) -> Callable[..., Any]:
    """Dynamo keeps apart the graphs of different back ends."""

    def open_triton(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        with blocks.turned_off():
            return Capture(module, example_inputs, defer_logits).run

    return open_triton
