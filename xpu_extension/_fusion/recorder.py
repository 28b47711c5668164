"""Recording the torch calls of a forward that runs on meta tensors. No kernel runs, not even a meta one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._dtypes import widened
from .._private.torch_api import autocasts, without_torch_function
from .graph import Graph, Node, Unrecognised
from .operations import AUTOCAST_NAMES, PRODUCTS, parse
from .purity import trusted

_MOST_NODES = 200
_UNSHAPED = ("child", "part")
"""What their results look like is only a guess."""


class _Sizes(tuple[int, ...]):
    """The input's shape, which notes the entries that are read."""

    graph: Graph

    def __getitem__(self, index: Any) -> Any:
        dims = range(len(self))[index]
        return self.graph.size(dims) if isinstance(dims, int) else tuple(map(self.graph.size, dims))

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    def __eq__(self, other: object) -> bool:
        return self[:] == other

    def __ne__(self, other: object) -> bool:
        return self[:] != other

    def __add__(self, other: Any) -> Any:
        return self[:] + other

    def __radd__(self, other: Any) -> Any:
        return other + self[:]

    __hash__ = __contains__ = __lt__ = __le__ = __gt__ = __ge__ = __mul__ = count = index = None  # type: ignore[assignment]


class Recorder(TorchFunctionMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph, self.path = graph, ""
        self._nodes: dict[int, Node] = {}
        self._tensors: list[Tensor] = []

    def add(self, node: Node, tensor: Tensor | None = None) -> Tensor:
        """The tensor that stands for the node from now on."""
        if len(self.graph.nodes) > _MOST_NODES:
            raise Unrecognised("its forward is too long")
        if tensor is None:
            with without_torch_function():
                tensor = torch.empty(node.shape, dtype=node.dtype, device="meta")
        self.graph.nodes.append(node)
        self._tensors.append(tensor)
        self._nodes[id(tensor)] = node
        return tensor

    def node_of(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            if any(isinstance(item, Tensor) for item in value):
                raise Unrecognised("it passes a list of tensors")
            return type(value)(value) if type(value) is not _Sizes else value[:]
        if isinstance(value, Tensor) and id(value) not in self._nodes:
            raise Unrecognised("it uses a tensor that is not the module's")
        return self._nodes[id(value)] if isinstance(value, Tensor) else value

    def autocast(self) -> torch.dtype | None:
        """As it stands at this point of the forward."""
        device_type = self.graph.context.device.type
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None

    @trusted
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with without_torch_function():  # a submodule's recorder lies inside its parent's
            return self._record(function, args, kwargs or {})

    def _record(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        given = tuple(map(self.node_of, args)), {key: self.node_of(value) for key, value in kwargs.items()}
        if name in ("dtype", "device", "shape", "size", "ndim", "dim", "is_floating_point"):
            return self._read(name, *given[0], **given[1])
        (op, operands, options), in_place = parse(function, *given)
        if torch.is_grad_enabled() != self.graph.context.grad_enabled:
            raise Unrecognised("it changes the gradient mode")
        if not all(operand is None or isinstance(operand, Node | int | float) for operand in operands):
            raise Unrecognised(f"it calls {name} with other arguments")
        if any(device != self.graph.context.device for device in options.get("devices", ())):
            raise Unrecognised("it moves a tensor to another device")
        shape = function(*args, **kwargs).shape if op == "view" else _shape(op, operands, options)
        options["autocast"] = self.autocast()
        node = Node(
            op, self._dtype(op, operands, options), tuple(shape), operands, options, (function, *given), self.path
        )
        if in_place:
            self._require_own(operands[0])
            node.dtype, node.options["in_place"] = operands[0].dtype, True
            return self.add(node, args[0])
        tensor = self.add(node)
        if op in ("chunk", "var_mean"):
            return tuple(self.add(_part(node, index)) for index in range(options.get("chunks", 2)))
        return tensor

    def _read(self, name: str, node: Node, dim: int | None = None) -> Any:
        ancestry = list(node.ancestry())
        if name in ("dtype", "is_floating_point"):
            for ancestor in ancestry:
                ancestor.options["dtype_read"] = True
            return node.dtype if name == "dtype" else node.dtype.is_floating_point
        if name == "device":
            return self.graph.context.device
        if any(ancestor.op in _UNSHAPED for ancestor in ancestry):
            raise Unrecognised("it reads the shape of a submodule's result")
        if name in ("ndim", "dim"):
            return len(node.shape)
        sizes: tuple[int, ...] = node.shape
        if self.graph.nodes[0] in ancestry:
            sizes = _Sizes(self.graph.nodes[0].shape)
            sizes.graph = self.graph
            if any(ancestor.op not in ("input", "cast") for ancestor in ancestry):
                sizes = sizes[:] and node.shape  # any of the input's sizes may lie behind this one
        return sizes if dim is None else sizes[dim]

    def _dtype(self, op: str, operands: Sequence[Any], options: dict[str, Any]) -> torch.dtype:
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
        aliases = [user for user in self.graph.users(node) if _is_alias(user)]
        if node.op in ("input", "attribute") or _is_alias(node) or aliases:
            raise Unrecognised("it overwrites a tensor that is not its own")


def _is_alias(node: Node) -> bool:
    if node.op == "cast":
        return bool(node.dtype == node.operands[0].dtype)
    return node.op in ("view", "chunk", "part", "dropout") and not node.options.get("in_place")


def _part(whole: Node, index: int) -> Node:
    op = "part" if whole.op == "chunk" else "moment"
    pick: Callable[..., Any] = tuple.__getitem__
    return Node(op, whole.dtype, whole.shape, (whole,), {"index": index}, (pick, (whole, index), {}), whole.path)


def _shape(op: str, operands: Sequence[Any], options: dict[str, Any]) -> Sequence[int]:
    shapes = [operand.shape for operand in operands if isinstance(operand, Node)]
    if "dim" in options:
        return [1 if dim == options["dim"] else size for dim, size in enumerate(shapes[0], -len(shapes[0]))]
    if op in PRODUCTS:
        return *shapes[0][:-1], shapes[1][0 if op == "linear" else 1]
    if op.endswith("_norm"):
        return shapes[0]
    return [max(sizes) for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)][::-1]
