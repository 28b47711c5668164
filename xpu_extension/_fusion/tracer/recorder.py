"""The tensors of a traced forward, and the graph that its torch calls make. No kernel runs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..._base.dtypes import widened
from ..._compat.torch_api import autocasts, without_modes
from .graph import Graph, Node, Unrecognised
from .objects import Object, wrap
from .operations import AUTOCAST_NAMES, METHODS, PRODUCTS, parse
from .proxy import Target, is_plain, target_of
from .sizes import Size

if TYPE_CHECKING:
    from .trace import Trace

_MOST_NODES = 200


class TracedTensor(Target):
    label = "a tensor"

    def __init__(self, recorder: Recorder, node: Node, stored: Object | None = None) -> None:
        super().__init__()
        self.recorder, self.node, self.stored = recorder, node, stored
        if stored:
            self.value, self.source = stored.value, stored.source
            recorder.trace.cleanup.callback(vars(self).clear)

    def attribute(self, name: str) -> Any:
        recorder, node = self.recorder, self.node
        if name in METHODS:
            recorder.require_unpatched(name)
            return functools.partial(recorder.record, name, name, self.proxy)
        if self.stored and (name in ("__class__", "device") or not hasattr(torch.Tensor, name)):
            return self.stored.attribute(name)
        readers: dict[str, Callable[[], Any]] = {
            "dtype": lambda: recorder.inspected(node).dtype,
            "is_floating_point": lambda: lambda: recorder.inspected(node).dtype.is_floating_point,
            "device": lambda: recorder.device_of(node),
            "__class__": lambda: recorder.class_of(node),
            "shape": lambda: recorder.shape_of(node),
            "size": lambda: lambda dim=slice(None): recorder.shape_of(node)[dim],
            "ndim": lambda: recorder.rank_of(node),
            "dim": lambda: lambda: recorder.rank_of(node),
        }
        if name not in readers:
            raise Unrecognised(f"it uses Tensor.{name}")
        return readers[name]()

    def special(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if f"__{name}__" not in METHODS:
            return super().special(name, args, kwargs)
        self.recorder.require_unpatched(f"__{name}__")
        if name.startswith("r"):
            return self.recorder.record(name[1:], getattr(operator, name[1:]), *args, self.proxy)
        op = f"{name[1:]}_" if name.startswith("i") else name
        return self.recorder.record(op, getattr(operator, name), self.proxy, *args)


class Recorder:
    def __init__(self, trace: Trace, graph: Graph, knows_shape: bool) -> None:
        self.trace, self.graph, self._knows_shape = trace, graph, knows_shape
        self.owner, self.autocast, self.gave_sizes = 0, graph.context.autocast, False
        self._stored: dict[tuple[str, int], Any] = {}

    def add(self, node: Node, stored: Object | None = None) -> Any:
        """The proxy that stands for the node."""
        if len(self.graph.nodes) > _MOST_NODES:
            raise Unrecognised("its forward is too long")
        self.graph.nodes.append(node)
        return TracedTensor(self, node, stored).proxy

    def stored(self, tensor: Object) -> Any:
        guards, value, source = self.graph.guards, tensor.value, tensor.source
        key = source, len(guards.stages)
        if key not in self._stored:
            guards.require(f"type({source}) is {guards.name(type(value))}")
            guards.require(f"{source}.dtype is {guards.name(value.dtype)}")
            guards.require(f"{source}.shape == {tuple(value.shape)}")
            node = Node("attribute", value.dtype, tuple(value.shape), options={"device": value.device}, source=source)
            self._stored[key] = self.add(node, tensor)
        return self._stored[key]

    def require_unpatched(self, name: str) -> None:
        if getattr(torch.Tensor, name) is not METHODS[name]:
            raise Unrecognised(f"Tensor.{name} was replaced")
        guards = self.graph.guards
        guards.require(f"{guards.name(torch.Tensor)}.{name} is {guards.name(METHODS[name])}", stage=0)

    @contextlib.contextmanager
    def autocast_off(self, device_type: str, dtype: Any = None, enabled: bool = True) -> Iterator[None]:
        if enabled:
            raise Unrecognised("it turns autocast on")
        before = self.autocast
        self.autocast = None if device_type == self.graph.context.device.type else before
        yield
        self.autocast = before

    def require_callers_autocast(self, label: str) -> None:
        if self.autocast != self.graph.context.autocast:
            raise Unrecognised(f"it calls {label} with autocast turned off")

    def inspected(self, node: Node) -> Node:
        """What a submodule returns is a guess, which has to be checked once the forward has looked at it."""
        for ancestor in node.ancestry():
            ancestor.options["inspected"] = True
        return node

    def device_of(self, node: Node) -> torch.device:
        device, guards = self.graph.context.device, self.graph.guards
        for ancestor in self.inspected(node).ancestry():
            if ancestor.op == "attribute":
                guards.require(f"{ancestor.source}.device == {guards.name(ancestor.options['device'])}")
            if ancestor.op == "constant" or ancestor.options.get("device", device) != device:
                raise Unrecognised("it may use several devices")
        return device

    def class_of(self, node: Node) -> Any:
        if any(ancestor.op == "attribute" for ancestor in self.inspected(node).ancestry()):
            raise Unrecognised("it tests the class of a tensor that comes from a parameter")
        return wrap(self.trace, torch.Tensor, self.graph.guards.name(torch.Tensor), "Tensor")

    def rank_of(self, node: Node) -> int:
        if not self._knows_shape:
            raise Unrecognised("it reads the rank of a submodule's result")
        return len(node.shape if node.op == "input" else self.shape_of(node))

    def shape_of(self, node: Node) -> tuple[Any, ...]:
        ancestry, x = list(node.ancestry()), self.graph.nodes[0]
        if any(ancestor.op in ("child", "part") for ancestor in ancestry):
            raise Unrecognised("it reads the shape of a submodule's result")
        if x not in ancestry:
            return torch.Size(node.shape)
        guards, self.gave_sizes = self.graph.guards if self._knows_shape else None, True
        sizes = tuple(Size(guards, f"x.shape[{dim}]", size).proxy for dim, size in enumerate(x.shape))
        if all(ancestor.op in ("input", "cast") for ancestor in ancestry):
            return sizes
        torch.Size(sizes)  # any of the input's sizes may lie behind this shape, and are now guarded
        return torch.Size(node.shape)

    def _argument(self, value: Any, keeps_sizes: bool) -> Any:
        target = target_of(value)
        if isinstance(target, TracedTensor):
            return target.node
        if isinstance(target, Size):
            return target if keeps_sizes else int(value)
        if type(target.value if isinstance(target, Object) else value) in (list, tuple):
            items = tuple(self._argument(item, keeps_sizes) for item in value)
            if any(type(item) is Node for item in items):
                raise Unrecognised("it passes a list of tensors")
            return items if type(value) is tuple else list(items)
        if type(value) is slice:
            return slice(*self._argument((value.start, value.stop, value.step), False))
        if not is_plain(value):
            raise Unrecognised(f"it passes {target.label if target else type(value).__name__} to PyTorch")
        return value

    def record(self, name: str, function: Any, /, *given: Any, **keywords: Any) -> Any:
        """`function` makes the call again. A string is the name of a method."""
        args = [self._argument(value, name in ("view", "reshape")) for value in given]
        kwargs = {key: self._argument(value, False) for key, value in keywords.items()}
        op, operands, options = parse(name, args, kwargs)
        others = [one for one in (*args[1:], *kwargs.values()) if type(one) is Node] if op == "cast" else []
        if {*options.get("devices", ()), *map(self.device_of, others)} - {self.graph.context.device}:
            raise Unrecognised("it moves a tensor to another device")
        options["autocast"] = self.autocast
        shape = _view_shape(function, args, kwargs) if op == "view" else _shape(op, operands, options)
        node = Node(
            op, self._dtype(op, operands, options), tuple(shape), operands, options, (function, tuple(args), kwargs)
        )
        node.owner = self.owner
        if options["in_place"]:
            self._require_own(operands[0])
            node.dtype = operands[0].dtype
            self.add(node)
            target_of(given[0]).node = node
            return given[0]
        tensor = self.add(node)
        if op in ("chunk", "var_mean"):
            return tuple(self.add(_part(node, index)) for index in range(options.get("chunks", 2)))
        return tensor

    def _dtype(self, op: str, operands: Sequence[Any], options: dict[str, Any]) -> torch.dtype:
        if op == "constant":
            self.graph.guards.require_same(
                f"{self.graph.guards.name(torch.get_default_dtype)}()", torch.get_default_dtype()
            )
        if op in ("cast", "constant"):
            return options.get("dtype", torch.get_default_dtype())
        nodes = [operand for operand in operands if isinstance(operand, Node)]
        if not all(node.dtype.is_floating_point for node in nodes):
            raise Unrecognised("it computes with integers")
        dtype = nodes[0].dtype
        if op in ("add", "sub", "mul", "div"):
            dtypes = [node.dtype for node in nodes if node.shape] or [node.dtype for node in nodes]
            dtype = torch.promote_types(dtypes[0], dtypes[-1])
        # PyTorch divides a number by a tensor through the reciprocal.
        rule = AUTOCAST_NAMES.get("reciprocal" if op == "div" and not isinstance(operands[0], Node) else op)
        if options["autocast"] and rule and autocasts(rule, self.graph.context.device.type):
            return widened(dtype)
        return options["autocast"] if options["autocast"] and op in PRODUCTS and dtype != torch.float64 else dtype

    def _require_own(self, node: Node) -> None:
        """Only a tensor that nothing else can see may be overwritten."""
        shared = node.op in ("input", "attribute") or any(map(_is_alias, (node, *self.graph.users(node))))
        if shared or (node.op == "child" and not self.trace.returns_new_tensor(node)):
            raise Unrecognised("it overwrites a tensor that is not its own")


def _is_alias(node: Node) -> bool:
    if node.op == "cast":
        return bool(node.dtype == node.operands[0].dtype)
    return node.op in ("view", "chunk", "part", "dropout") and not node.options.get("in_place")


def _part(whole: Node, index: int) -> Node:
    op = "part" if whole.op == "chunk" else "moment"
    return Node(
        op,
        whole.dtype,
        whole.shape,
        (whole,),
        {"index": index},
        (operator.getitem, (whole, index), {}),
        owner=whole.owner,
    )


def _view_shape(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[int]:
    def example(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(example, value))
        return value.example if type(value) is Size else value

    with without_modes():
        x = torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
        call = getattr(torch.Tensor, function) if type(function) is str else function
        view = call(x, *map(example, args[1:]), **kwargs)
        if view.dtype != x.dtype or view.untyped_storage() is not x.untyped_storage():
            raise Unrecognised("it picks elements by their indices, or reinterprets their bits")
        return view.shape


def _shape(op: str, operands: Sequence[Any], options: dict[str, Any]) -> Sequence[int]:
    shapes = [operand.shape for operand in operands if isinstance(operand, Node)]
    if "dim" in options:
        return [1 if dim == options["dim"] else size for dim, size in enumerate(shapes[0], -len(shapes[0]))]
    if op in PRODUCTS:
        return *shapes[0][:-1], shapes[1][0 if op == "linear" else 1]
    if op.endswith("_norm"):
        return shapes[0]
    return [max(sizes) for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)][::-1]
