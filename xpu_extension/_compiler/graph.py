"""Running a captured ATen graph: by its plans where a launcher can, and otherwise op by op."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from .._base.errors import StrictError, describe, warn_once
from .._base.garbage import without_collections
from .._compat.torch_api import as_written, hide_from_dynamo, is_deterministic, without_modes
from .._compat.torch_symbols import Sizes
from .._dispatch.registration import launcher_for
from .._launchers.choice import GraphPlanner, GraphRunner, Launcher
from .._runtime import blocks
from .._runtime.backend import Unavailable, choose_backend
from .._runtime.blocks import Block
from .._runtime.refusal import COMPILING, Compiling
from .._runtime.selection import EVERY_OP
from ..ops.core.plan import Decline, Plan
from .chain import Chain, last_uses
from .checking import checked
from .lookahead import backward_variants
from .pieces import Piece, cut, example_of, results_of
from .planning import GRAPH, Planned, plan_piece
from .repeats import layers_of

Values = dict[Node, Any]

WHOLE_PLANS = 4
"""After so many, a piece is planned by layers. That is quicker, but takes Python between them at each run."""
_BY_LAYERS = Planned()

observers: list[Callable[[Piece, list[Any]], None]] = []
"""Each is told of every piece that runs, with its inputs."""


def count_fallback(block: Block, reason: str) -> None:
    if block.backend is not None:
        block.unfused[GRAPH, reason] += 1


def _run_node(node: Node, values: Values) -> Any:
    function: Any = node.target
    return function(*map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__))


def _as_promised(value: Any, example: Any, sizes: Sizes) -> Any:
    """Our forward may have saved a tensor, or an op returned one, in another layout than the graph's views expect."""
    if not isinstance(value, torch.Tensor) or not isinstance(example, torch.Tensor) or value.layout != torch.strided:
        return value
    shape, strides = sizes.shape(example), sizes.strides(example)
    if shape != value.shape or 0 in strides or value.numel() == 0:
        return value
    if all(
        [size == 1 or promised == real for size, promised, real in zip(shape, strides, value.stride(), strict=True)]
    ):
        return value
    return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device).copy_(value)


class PieceRunner:
    def __init__(self, piece: Piece, is_layer: bool = False) -> None:
        self.piece, self._device_type = piece, piece.place.type
        self.last: Planned | str | None = None
        """How it last ran: by that plan, op by op for that reason, or not at all."""
        self.backward: Sequence[Piece] = ()
        """For the last piece of a forward graph."""
        self._runners: dict[tuple[Any, ...], GraphRunner] = {}
        self._plans_made, self._is_layer = 0, is_layer
        self._freed = last_uses([node.all_input_nodes for node in piece.nodes], piece.outputs)

    def __call__(self, inputs: list[Any]) -> Sequence[Any]:
        """Empties `inputs`, so that each can be freed after its last use."""
        for observer in observers:
            observer(self.piece, inputs)
        return self._run(inputs)

    def _run(self, inputs: list[Any]) -> Sequence[Any]:
        block = blocks.current()
        launcher = self._launcher(block)
        if isinstance(launcher, str):
            return self._op_by_op(inputs, block, launcher)
        selection = EVERY_OP if block.backend is None else block.overloads
        key = launcher, selection, is_deterministic(), block.checker is not None, block.strict, block.background
        runner = self._runners.get(key) or self._runners.setdefault(key, launcher.graph_runner(self._planner(key)))
        planned, results = checked(runner, inputs, self.piece, block.checker) if block.checker else runner(inputs)
        if planned is None:
            return self._op_by_op(inputs, block, "an input is no plain tensor")
        if planned is _BY_LAYERS and self._by_layers:
            return self._by_layers(inputs)
        if planned.jobs:
            if not all([job.done() for job in planned.jobs]):
                with blocks.turned_off():  # or each op would compile a kernel of its own
                    return self._op_by_op(inputs, block, COMPILING)
            self._runners.pop(key, None)
            return self._run(inputs)
        if results is None:
            if block.strict and planned.failure:
                raise StrictError(f"xpu_extension: a compiled graph failed to build. {planned.failure}")
            return self._op_by_op(inputs, block, planned.refusal)
        self.last = planned
        if block.backend is not None:
            for outcome, count in planned.counts.items():
                block.unfused[outcome] += count
        if len(results) == len(planned.outputs) and not block.checker:
            return results
        return [results[output.start] if type(output) is slice else output for output in planned.outputs]

    @functools.cached_property
    def _by_layers(self) -> Chain | None:
        if self._is_layer or (layers := layers_of(self.piece)) is None:
            return None
        runner_of = functools.cache(PieceRunner)
        links = [(runner_of(first, True)._run, part.inputs, part.outputs) for part, first in layers.parts]
        return Chain(layers.inputs, links, layers.outputs)

    def _launcher(self, block: Block) -> Launcher | str:
        """Or the reason why there is none."""
        if block.backend is None and not blocks.is_default(block):
            return "turned off"
        try:
            backend = choose_backend(self._device_type)
        except Unavailable as cause:
            warn_once(cause.consequence)
            return "no usable device"
        if backend.interpreted and (block.backend is not backend or block.budget):
            return 'on the CPU, outside a device="cpu" block'
        return launcher_for(backend, block.strict)

    def _planner(self, key: tuple[Any, ...]) -> GraphPlanner:
        _, selection, _, checks, strict, background = key

        @hide_from_dynamo
        def plan(values: list[Any]) -> tuple[Planned, Plan | None, torch.device]:
            place = self.piece.place
            expected = functools.partial(backward_variants, self.piece, self.backward, values, selection)
            try:
                with without_modes(), blocks.turned_off(), as_written(place.type), without_collections():
                    if self._plans_made >= WHOLE_PLANS and self._by_layers:
                        return _BY_LAYERS, None, place
                    plan, planned = plan_piece(self.piece, values, selection, checks, None, background, expected)
            except Decline as reason:
                return Planned(refusal=str(reason)), None, place
            except Compiling as awaited:
                return Planned(refusal=COMPILING, jobs=awaited.jobs), None, place
            except Exception as error:
                plan, planned = None, Planned(failure=describe(error))
            if planned.failure and strict:
                return planned, None, place
            if planned.failure:
                what = "a fused group" if plan else "a compiled graph"
                warn_once(f"{what} failed to build, so it runs op by op. {planned.failure}", planned.failure)
            self._plans_made += 1
            return planned, plan, place

        return plan

    def _op_by_op(self, inputs: list[Any], block: Block, reason: str) -> list[Any]:
        self.last, piece = reason, self.piece
        count_fallback(block, reason)
        examples = [example_of(node) for node in piece.inputs]
        sizes = Sizes(examples, inputs)
        values = {
            node: _as_promised(value, example, sizes)
            for node, value, example in zip(piece.inputs, inputs, examples, strict=True)
        }
        inputs.clear()
        with torch.autocast(piece.place.type, enabled=False):
            for node, freed in zip(piece.nodes, self._freed, strict=True):
                values[node] = _as_promised(_run_node(node, values), example_of(node), sizes)
                for source in freed:
                    del values[source]
        return [values[node] for node in piece.outputs]


def _node_runner(node: Node) -> Callable[[list[Any]], Sequence[Any]]:
    sources = node.all_input_nodes
    return lambda inputs: [_run_node(node, dict(zip(sources, inputs, strict=True)))]


class CompiledGraph:
    """What AOTAutograd calls, with a list of inputs that is ours to empty."""

    def __init__(self, module: GraphModule, role: str, visible: int | None = None) -> None:
        """The graph's results from number `visible` on are saved for the backward pass."""
        graph, self.role = module.graph, role
        self.parts = [PieceRunner(part) if isinstance(part, Piece) else part for part in cut(graph, visible)]
        returned = results_of(graph)
        constants = {node: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
        constants |= {place: one for place, one in enumerate(returned) if not isinstance(one, Node)}
        results = [one if isinstance(one, Node) else place for place, one in enumerate(returned)]
        self._constants = list(constants.values())

        parts = [
            (_node_runner(part), part.all_input_nodes, [part])
            if isinstance(part, Node)
            else (part, part.piece.inputs, part.piece.outputs)
            for part in self.parts
        ]
        self._chain = Chain([*graph.find_nodes(op="placeholder"), *constants], parts, results)

    @property
    def runners(self) -> list[PieceRunner]:
        return [part for part in self.parts if isinstance(part, PieceRunner)]

    @hide_from_dynamo
    def __call__(self, inputs: list[Any]) -> list[Any]:
        inputs += self._constants
        return self._chain(inputs)
