"""Lowering a piece of a graph, node by node, for one set of shapes."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from ..._compat.torch_api import bound_arguments
from ..._compat.torch_symbols import Sizes
from ...ops.core.plan import Device
from ..access import strided
from ..ir import Buffer, Loop, Value, View, cast, load
from ..pieces import NUMBERS, Piece, example_of, is_overwrite, tensors_of
from ..program import Program, is_worth_storing, lies_as
from . import externs, in_place
from .externs import each
from .planners import registered
from .rules import RULES, Context
from .views import VIEWS


class Demand(enum.IntEnum):
    """Why a value has to be in memory. The highest decides its layout."""

    ANY_LAYOUT = 1
    PROMISED = 2
    CHANNELS_LAST = 3
    EXACT = 4


def producer_of(node: Node) -> Node:
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def base_of(node: Node) -> Node:
    while node.op == "call_function" and producer_of(node).target in VIEWS:
        node = producer_of(node).all_input_nodes[0]
    return node


def _takes_any_layout(overload: Any) -> bool:
    op = registered(overload)
    return op is not None and not op.screen and not op.registered_by


@functools.lru_cache(maxsize=256)
def demands_of(piece: Piece) -> tuple[dict[Node, Demand], frozenset[Node]]:
    """On the bases of views, so that those stay views. Also the nodes that need memory of their own."""
    wanted = [(node, Demand.EXACT if node in piece.exact else Demand.ANY_LAYOUT) for node in piece.outputs]
    for node in piece.nodes:
        op: Any = node.target
        if op in RULES or op is operator.getitem or is_overwrite(node) or isinstance(example_of(node), NUMBERS):
            continue
        for source in node.all_input_nodes:
            if op.is_view:
                wanted.append((source, Demand.EXACT))
            elif source is base_of(source) and any(
                [externs.runs_channels_last(node, one.dtype, one.shape) for one in tensors_of(source)]
            ):
                wanted.append((source, Demand.CHANNELS_LAST))
            elif op not in externs.CONVOLUTIONS:
                wanted.append((source, Demand.ANY_LAYOUT if _takes_any_layout(op) else Demand.PROMISED))
    demands = {base_of(node): demand for node, demand in sorted(wanted, key=operator.itemgetter(1))}
    return demands, frozenset(map(base_of, piece.outputs))


class Lowering:
    def __init__(self, piece: Piece, device: Device, sizes: Sizes, may_fuse: Callable[[Node], bool]) -> None:
        self.piece, self.device, self.sizes, self.may_fuse = piece, device, sizes, may_fuse
        self.program = Program()
        self.values: dict[Node, Any] = {}
        """A `Value`, a number, None, or a list of those."""
        self.overwrites: list[Loop] = []
        self._demands, self._returned = demands_of(piece)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """From a `Buffer` or a number for each input, to a `View` or a number for each output."""
        self.values = dict(zip(self.piece.inputs, each(Buffer, externs.value_in, inputs), strict=True))
        program, updates = self.program, list[tuple[Value, Value]]()
        for node in self.piece.nodes:
            program.node = node
            if is_overwrite(node):
                updates += self._update(*[self.values[source] for source in node.all_input_nodes])
            elif isinstance(example_of(node), NUMBERS):
                self.values[node] = self.sizes.of(example_of(node))
            else:
                value = self._lowered(node)
                self.values[node] = self._settled(node, value) if type(value) is Value else value
        outputs = [self._argument(node, node in self.piece.exact) for node in self.piece.outputs]
        for target, source in updates:
            old, access = target.expression.data, target.stored
            assert access
            new = Buffer(old.dtype, old.shape, old.strides, storage=old)
            self.overwrites.append(program.loop(source.expression, load(new, access), source.numel))
        return outputs

    def _update(self, target: Value, source: Value) -> Iterator[tuple[Value, Value]]:
        """Through a buffer, since the new value may need old ones. That buffer vanishes where the two fuse."""
        is_done = source.stored and source.expression.data.storage is target.expression.data
        if target.numel and not (is_done and source.stored == target.stored):
            expression = cast(self.program.broadcast(source, target.shape), target.dtype)
            yield target, self.program.stored(Value(expression, target.shape))

    def _lowered(self, node: Node) -> Any:
        op: Any = node.target
        if op is operator.getitem:
            return self.values[producer_of(node)][node.args[1]]
        arguments = self._arguments(node, self.values.__getitem__)
        given = [self.values[source] for source in node.all_input_nodes if type(self.values[source]) is Value]
        results = tensors_of(node)
        is_plain = all(map(self._is_plain, results)) and not any([_is_opaque(value) for value in given])
        if is_plain and results and (op in VIEWS or self.may_fuse(node)):
            context = Context(self.program, self.device, op, results[0].dtype, self.sizes.shape(results[0]))
            if op in RULES and (value := RULES[op](context, *arguments)) is not None:
                return value
            if (
                self._demands.get(node) is not Demand.EXACT
                and node not in self._returned
                and in_place.may_overwrite(node)
            ):
                arguments = self._arguments(node, lambda source: self._argument(source, False))
                return in_place.overwritten(self.program, op, arguments)
            if registered(op):
                arguments = self._arguments(node, lambda source: self._argument(source, not _takes_any_layout(op)))
                if values := externs.planned(self.program, self.device, op, arguments):
                    return values if isinstance(example_of(node), list | tuple) else values[0]
        return self._called(node, op)

    def _called(self, node: Node, op: Any) -> Any:
        def is_last(example: Any) -> bool:
            is_better = externs.runs_channels_last(node, example.dtype, example.shape) and self.may_fuse(node)
            return is_better and not (self.device.type == "cpu" and externs.skips_pixels(node))

        def argument(source: Node) -> Any:
            value = self.values[source]
            if type(value) is Value and not _is_opaque(value) and is_last(value):
                return self._view(source, externs.channels_last(value.shape))
            return self._argument(source, True)

        def buffer(example: torch.Tensor) -> Buffer:
            shape = self.sizes.shape(example)
            strides = externs.channels_last(shape) if is_last(example) else self.sizes.strides(example)
            is_state = example is not tensors[0] and externs.differs_from_its_fake(op, shape)
            return Buffer(example.dtype, shape, strides, node, is_opaque=is_state or not self._is_plain(example))

        example, tensors = example_of(node), tensors_of(node)
        results = _flattened(example)
        is_flat = isinstance(example, list | tuple) and not any([isinstance(one, list | tuple) for one in example])
        used = [user.args[1] for user in node.users] if is_flat else None
        buffers = [
            buffer(one) if one is not None and (used is None or place in used) else None
            for place, one in enumerate(results)
            if not isinstance(one, NUMBERS)
        ]
        values = iter(externs.call(self.program, op, self._arguments(node, argument), buffers))

        def shaped(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return list(map(shaped, item))
            return self.sizes.of(item) if isinstance(item, NUMBERS) else next(values)

        return shaped(example)

    def _arguments(self, node: Node, convert: Callable[[Node], Any]) -> list[Any]:
        return bound_arguments(node.target, map_arg(node.args, convert), dict(map_arg(node.kwargs, convert)))

    def _argument(self, node: Node, is_promised: bool) -> Any:
        value = self.values[node]
        if type(value) is not Value:
            return value
        if _is_opaque(value):
            return View(value.expression.data, value.shape, ())
        return self._view(node, self.sizes.strides(example_of(node)) if is_promised else None)

    def _view(self, node: Node, strides: Sequence[int] | None) -> View:
        """A copy that this takes is the node's own work, and not its user's."""
        user, self.program.node = self.program.node, node
        view, self.program.node = self.program.view_of(self.values[node], strides), user
        return view

    def _is_plain(self, example: torch.Tensor) -> bool:
        is_ordinary = example.layout == torch.strided and not example.is_neg() and example.device == self.piece.place
        return is_ordinary and example.dtype in self.device.dtypes and 0 not in self.sizes.shape(example)

    def _settled(self, node: Node, value: Value) -> Value:
        """Stored, if its users need that or would otherwise repeat too much."""
        demand, program = self._demands.get(node), self.program
        if _is_opaque(value) or (demand is None and not is_worth_storing(value, len(node.users))):
            return value
        strides = self.sizes.strides(example_of(node)) if demand in (Demand.EXACT, Demand.PROMISED) else None
        is_own = node not in self._returned or (
            value.stored and value.expression.data.origin in (node, producer_of(node))
        )
        if (
            value.stored
            and is_own
            and (demand is not Demand.EXACT or lies_as(value.stored, value.shape, strides or ()))
        ):
            return value
        if strides and strided(value.shape, strides).broadcasts:
            return program.laid_out(value, strides)
        return program.stored(value, externs.channels_last(value.shape) if demand is Demand.CHANNELS_LAST else strides)


def _is_opaque(value: Value) -> bool:
    return value.stored is not None and value.expression.data.is_opaque


def _flattened(example: Any) -> list[Any]:
    return [leaf for item in example for leaf in _flattened(item)] if isinstance(example, list | tuple) else [example]
