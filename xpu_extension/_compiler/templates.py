"""A layer that repeats is traced once, forward and backward, into a template.

While AOTAutograd traces the rest, each call of the layer is one opaque op, and its backward another. `expand` then puts
a copy of the template in their place. So the graph is the one that tracing every layer gives, and fuses the same.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from .._compat import torch_joint
from .._compat.torch_compiler import storage_of
from .._compat.torch_symbols import hint_of
from .decompositions import DECOMPOSITIONS
from .pieces import example_of, storages_of, takes_offsets, tensors_of

_library = torch.library.Library("xpu_extension", "FRAGMENT")
_library.define("layer(int template, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_library.define("layer_backward(int template, Tensor token, Tensor[] gradients) -> Tensor[]")
_FORWARD, _BACKWARD = torch.ops.xpu_extension.layer.default, torch.ops.xpu_extension.layer_backward.default
_COPY = torch.ops.aten.copy.default

_templates: weakref.WeakValueDictionary[int, Template] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Unsuitable(Exception):
    """A template cannot stand for this call."""


def _like(example: Tensor) -> Tensor:
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)


@torch.library.register_fake(_FORWARD, lib=_library)
def _(template: int, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """The last is a token, by which the backward op names its forward."""
    return [*[_like(example_of(node)) for node in _templates[template].results], torch.empty(0, device="cpu")]


@torch.library.register_fake(_BACKWARD, lib=_library)
def _(template: int, token: Tensor, gradients: list[Tensor]) -> list[Tensor]:
    return [_like(example_of(node)) for node in _templates[template].joint.gradients.values()]


def are_new(results: Sequence[Tensor], given: Collection[int]) -> bool:
    """Whether each has all of a storage, which is neither another's nor one of those `given`."""
    return len(set(map(storage_of, results)).difference(given)) == len(results) and all(
        map(torch_joint.is_whole, results)
    )


class Template:
    def __init__(self, joint: torch_joint.Joint) -> None:
        self.joint, self.number = joint, next(_numbers)
        self.results = [*joint.outputs, *joint.changed.values()]
        self.given = set(storages_of(*joint.inputs, *joint.tangents.values()))
        if not are_new(list(map(example_of, self.results)), self.given):
            raise Unsuitable("a result is a view")
        read = set(storages_of(*[source for node in joint.backward for source in node.all_input_nodes]))
        ends = enumerate([*joint.inputs, *joint.outputs])
        self.saved = [at for at, node in ends if at not in joint.changed and read.intersection(storages_of(node))]
        """The inputs and outputs that must not change before the backward pass."""
        self.error: Exception | None = None
        _templates[self.number] = self


def _strides(tensor: Tensor) -> list[str]:
    return [str(stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if str(size) != "1"]


def _in_layout_of(example: Tensor, gradient: Tensor | None) -> Tensor:
    """The template's views of a gradient hold for those strides."""
    if gradient is None:
        raise Unsuitable("a result has no gradient")
    if _strides(gradient) != _strides(example):
        order = sorted(range(example.dim()), key=lambda dim: -hint_of(example.stride(dim), 0))
        gradient = gradient.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))
    if _strides(gradient) != _strides(example):
        raise Unsuitable("a gradient has other strides")
    return gradient


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, template: Template, *inputs: Any) -> tuple[Tensor, ...]:
        tensors = [one for one in inputs if isinstance(one, Tensor)]
        *results, token = _FORWARD(template.number, tensors, [one for one in inputs if not isinstance(one, Tensor)])
        ctx.template = template
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(token, *map([*inputs, *results].__getitem__, template.saved))
        ctx.mark_non_differentiable(*[one for at, one in enumerate(results) if at not in template.joint.tangents])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        joint, results = ctx.template.joint, {}
        try:
            token = ctx.saved_tensors[0]
            given = [_in_layout_of(example_of(node), gradients[at]) for at, node in joint.tangents.items()]
            results = dict(zip(joint.gradients, _BACKWARD(ctx.template.number, token, given), strict=True))
        except (Unsuitable, RuntimeError) as error:
            ctx.template.error = error  # for `expand` to raise, since autograd would print a warning
        return None, *map(results.get, range(len(joint.inputs)))


def _holds_at_offsets(joint: torch_joint.Joint, inputs: Sequence[Any]) -> bool:
    """It was traced on tensors that start where their storage does."""
    slices = {at for at, one in enumerate(inputs) if isinstance(one, Tensor) and torch_joint.has_offset(one)}
    return not slices or (slices.isdisjoint(joint.changed) and not takes_offsets(joint.module.graph))


class Layer:
    """The target of a node in Dynamo's graph. Without a template it runs its module."""

    __name__ = "layer"

    def __init__(self, module: GraphModule, has_overlap: bool) -> None:
        """`has_overlap` tells that some inputs share their memory."""
        self._module, self._has_overlap = module, has_overlap
        self.templates: dict[str, Template | None] | None = {}
        """By the kind of call. None turns them off."""

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        if (template := self._template_for(inputs)) is None:
            return torch_joint.run_traced(self._module, inputs)
        results, count = _Opaque.apply(template, *inputs), len(template.joint.outputs)
        for at, value in zip(template.joint.changed, results[count:], strict=True):
            inputs[at].copy_(value)
        return results[:count]

    def _template_for(self, inputs: Sequence[Any]) -> Template | None:
        if self.templates is None or (key := torch_joint.kind_of_call(inputs)) is None:
            return None
        if key not in self.templates:
            self.templates[key] = None
            joint = torch_joint.traced(self._module, inputs, DECOMPOSITIONS)
            if joint and not (joint.changed and self._has_overlap) and _holds_at_offsets(joint, inputs):
                with contextlib.suppress(Unsuitable):
                    self.templates[key] = Template(joint)
        return self.templates[key]


def _copy(nodes: Sequence[Node], values: dict[Node, Node], template: Template, opaque: Node, call: Node) -> None:
    """In front of the `opaque` op. A view of an input gets an example of its own, which shares that input's memory."""
    graph = opaque.graph
    with graph.inserting_before(opaque):
        for node in nodes:
            # Not `node_copy`, which for a name that is taken tries each number from the first.
            arguments = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = new = graph.create_node(node.op, node.target, *arguments)
            new.meta = dict(node.meta)
            torch_joint.adopt(new, opaque, call)
            if node.op == "get_attr":
                new.target = f"layer_{template.number}_{node.target}"
                setattr(graph.owning_module, new.target, getattr(template.joint.module, str(node.target)))
            elif template.given.intersection(storages_of(node)):
                op: Callable[..., Any] = node.target  # type: ignore[assignment]
                with tensors_of(node)[0].fake_mode:  # type: ignore[attr-defined]
                    new.meta["val"] = op(*map_arg(new.args, example_of), **map_arg(new.kwargs, example_of))


def expand(module: GraphModule) -> None:
    """Replace the opaque ops in a graph of AOTAutograd's."""
    graph = module.graph
    calls: dict[Node, dict[Node, Node]] = {}
    """For each forward op, the copies of its template's nodes."""
    opaques = [node for node in graph.nodes if node.target in (_FORWARD, _BACKWARD)]
    for opaque in opaques:
        arguments: Any = opaque.args
        template = _templates[arguments[0]]
        if template.error:
            raise template.error
        joint = template.joint
        if opaque.target is _FORWARD:
            tensors, sizes = map(iter, arguments[1:])
            values = {node: next(tensors if tensors_of(node) else sizes) for node in joint.inputs}
            calls[opaque] = values
            _copy(joint.forward, values, template, opaque, opaque)
            results = template.results
        else:
            call = arguments[1]
            while call not in calls:
                call = call.args[0]
            values = calls[call]
            values |= zip(joint.tangents.values(), arguments[2], strict=True)
            _copy(joint.backward, values, template, opaque, call)
            results = list(joint.gradients.values())
        for user in list(opaque.users):
            assert user.target is operator.getitem
            if (at := user.args[1]) in range(len(results)):
                is_new_value = opaque.target is _FORWARD and at >= len(joint.outputs)
                for old in [user, *[one for one in user.users if is_new_value and one.target is _COPY]]:
                    old.replace_all_uses_with(values[results[at]])
    if opaques:
        graph.eliminate_dead_code()
        torch_joint.number_checkpoints(graph)
