"""Tracing one part of a graph with AOTAutograd, while AOTAutograd is tracing the whole."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._functorch._aot_autograd import descriptors
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, tracing
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from .torch_symbols import is_data_dependent

_PASS, _CHECKPOINT = "partitioner_tag", "ac_graph_id"


class Joint(NamedTuple):
    """A graph of both passes, in which no op changes an argument."""

    module: GraphModule
    inputs: list[Node]
    forward: list[Node]
    outputs: list[Node]
    changed: dict[int, Node]
    """The new value of each input that the forward pass changes."""
    tangents: dict[int, Node]
    """The gradient of each output that has one."""
    backward: list[Node]
    gradients: dict[int, Node]
    """By input."""


class _Traced(Exception):
    pass


def _stop(*arguments: Any, **options: Any) -> NoReturn:
    raise _Traced(arguments[0])


def has_offset(example: Tensor) -> bool:
    return not statically_known_true(example.storage_offset() == 0)


def is_whole(example: Tensor) -> bool:
    return not has_offset(example) and is_non_overlapping_and_dense_or_false(example)


def kind_of_call(inputs: Sequence[Any]) -> str | None:
    """All that a trace depends on. None unless AOTAutograd is tracing, with ordinary tensors."""
    tensors = [one for one in inputs if not isinstance(one, torch.SymInt)]
    if not tensors or not all([type(one) is FunctionalTensor for one in tensors]):
        return None
    if any([one.is_conj() or one.is_neg() for one in tensors]):
        return None
    layouts = [(one.shape, one.stride(), one.dtype, one.device, one.requires_grad, has_offset(one)) for one in tensors]
    places = sorted({"cpu", *[one.device.type for one in tensors]} - {"meta"})
    autocast = [torch.is_autocast_enabled(place) and torch.get_autocast_dtype(place) for place in places]
    sizes = [one for one in inputs if isinstance(one, torch.SymInt)]
    return str((layouts, sizes, autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled()))


def run_traced(module: GraphModule, inputs: Sequence[Any]) -> Any:
    """A checkpoint marks the nodes that it records only under an interpreter."""
    return Interpreter(module).run(*inputs) if get_proxy_mode() else module.forward(*inputs)


def traced(module: GraphModule, inputs: Sequence[Any], decompositions: dict[Any, Callable[..., Any]]) -> Joint | None:
    """None if it fails, does more than a `Joint` tells, or would be recorded into the graph of the whole."""
    if get_proxy_mode():
        return None
    fake_mode = TracingContext.get().fake_mode
    layouts = [(one.shape, one.stride(), one.dtype, one.device) if isinstance(one, Tensor) else None for one in inputs]
    with contextlib.suppress(Exception), _disable_current_modes(), tracing(TracingContext(fake_mode)):
        with fake_mode or contextlib.nullcontext():
            fakes = [
                torch.empty_strided(*own[:2], dtype=own[2], device=own[3], requires_grad=one.requires_grad)
                if own
                else one
                for one, own in zip(inputs, layouts, strict=True)
            ]
        try:
            aot_module_simplified(module, fakes, _stop, _stop, _stop, decompositions)
        except _Traced as end:
            return _joint_of(end.args[0], fakes)
    return None


def _joint_of(module: GraphModule, fakes: Sequence[Any]) -> Joint | None:
    graph = module.graph
    nodes = [node for node in graph.nodes if node.op in ("call_function", "get_attr")]
    first = next((at for at, node in enumerate(nodes) if node.meta.get(_PASS) == "is_backward"), len(nodes))
    joint = Joint(module, [], nodes[:first], [], {}, {}, nodes[first:], {})
    for node in graph.find_nodes(op="placeholder"):
        match node.meta["desc"]:
            case descriptors.PlainAOTInput():
                joint.inputs.append(node)
            case descriptors.TangentAOTInput(descriptors.PlainAOTOutput(at)):
                joint.tangents[at] = node
            case _:
                return None
    results: Any = graph.output_node().args[0]
    for node, role in zip(results, graph.output_node().meta["desc"], strict=True):
        match role:
            case _ if node is None:
                pass
            case descriptors.PlainAOTOutput():
                joint.outputs.append(node)
            case descriptors.InputMutationAOTOutput(descriptors.PlainAOTInput(at)) if not fakes[at].requires_grad:
                joint.changed[at] = node
            case descriptors.GradAOTOutput(descriptors.PlainAOTInput(at)):
                joint.gradients[at] = node
            case _:
                return None
    return None if any(map(is_data_dependent, nodes)) or len(joint.inputs) != len(fakes) else joint


def adopt(node: Node, beside: Node, call: Node) -> None:
    """A copy of a template's node belongs to the pass of the node beside it, and to a checkpoint of that call's own."""
    node.meta.pop(_PASS, None)
    node.meta |= {_PASS: beside.meta[_PASS]} if _PASS in beside.meta else {}
    if _CHECKPOINT in node.meta:
        node.meta[_CHECKPOINT] = call.name, node.meta[_CHECKPOINT]


def number_checkpoints(graph: Graph) -> None:
    """The partitioner saves what passes from one to a later one."""
    numbers: dict[Any, int] = {}
    for node in graph.nodes:
        if _CHECKPOINT in node.meta:
            node.meta[_CHECKPOINT] = numbers.setdefault(node.meta[_CHECKPOINT], len(numbers))
