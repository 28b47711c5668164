"""From a piece of a graph and the metadata of its inputs to one plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._base.errors import describe
from .._compat.torch_api import is_overload
from .._compat.torch_symbols import Sizes
from .._runtime.backend import describe_device
from .._runtime.report import Outcome
from .._runtime.selection import EVERY_OP, Selection
from .._runtime.signature import has_memory
from ..ops import OPS
from ..ops.core.plan import VECTOR_BYTES, Decline, Device, Plan, Tensor
from ..ops.core.variant import Variant, split
from ..ops.movement.multi_copy import multi_copy
from . import scheduling
from .batching import with_casts_batched
from .codegen import Body
from .grouping import Group, grouped, side_by_side
from .ir import Buffer, Extern, Loop, Value, View
from .lowering.graph import Lowering, producer_of
from .pieces import Piece, example_of
from .reuse import reuse_memory
from .tiling import Tiling, finish, tiling_of

GRAPH, GROUP = "compiled_graph", "fused_group"
"""Their names in a report."""

_SERVED_AS = {"_to_copy": "copy_", "clone": "copy_", "convert_element_type": "copy_"}
_SERVED_AS |= dict.fromkeys(
    ("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"), "native_batch_norm"
)


class Fused(NamedTuple):
    """A group, as `explain` tells of it."""

    form: str
    nodes: list[Node]
    body: str
    finishes: bool
    """It reduces the partial results of another."""


@dataclass
class Planned:
    """What is known of a plan besides its steps."""

    outputs: list[Any] = field(default_factory=list)
    """A number, None, or the index of a result, as a slice."""
    groups: list[Fused] = field(default_factory=list)
    whole: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The ops that were not fused, by (op, how it runs)."""
    counts: Counter[Outcome] = field(default_factory=Counter)
    """What each run adds to a report."""
    refusal: str = "graph failed to build"
    """Why there is no plan, if there is none."""
    jobs: Sequence[Future[Any]] = ()
    """The compilations that it lacks."""
    failure: str | None = None
    """Why some group runs op by op."""
    observed: list[Node] = field(default_factory=list)
    """For a check, the nodes whose values follow the plan's own results."""
    numbers: dict[Node, Any] = field(default_factory=dict)


def _served_as(op: Any) -> list[str]:
    """An overload that has no kernel of its own, as `add.Scalar` and `sum.default`, follows the others of its op."""
    name = _SERVED_AS.get(name := op.name().partition("::")[2], name)
    siblings = [f"{op.overloadpacket.__name__}.{overload}" for overload in op.overloadpacket.overloads()]
    return [name] if name in OPS else [sibling for sibling in siblings if sibling in OPS]


def _is_selected(node: Node, selection: Selection) -> bool:
    """Excluding an op also leaves alone what it was decomposed into."""
    ops = [op for op in (node.target, node.meta.get("original_aten")) if is_overload(op)]
    return all([any(map(selection.__contains__, names)) for op in ops if (names := _served_as(op))])


def _described(value: Any, node: Node, sizes: Sizes, place: torch.device, device: Device) -> Any:
    """A meta tensor may stand in for one that does not exist yet."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or (value.device == place and value.numel() and not has_memory(value)):
        raise Decline("an input that is sparse or has no memory")
    example, shape = example_of(node), tuple(value.shape)
    is_promised = isinstance(example, torch.Tensor) and (example.dtype, sizes.shape(example)) == (value.dtype, shape)
    is_there = (example.device if is_promised and value.is_meta else value.device) == place
    is_plain = is_there and value.dtype in device.dtypes and value.numel() > 0 and not value.is_neg()
    aligned = value.data_ptr() % VECTOR_BYTES == 0
    return Buffer(value.dtype, shape, value.stride(), aligned=aligned, is_opaque=not (is_plain and is_promised))


def _arranged(lowering: Lowering, outputs: Collection[Buffer], device: Device) -> tuple[list[Any], dict[Group, Tiling]]:
    """The groups and externs in the order in which they run."""
    program, ends = lowering.program, {*outputs, *[loop.target.data for loop in lowering.overwrites]}
    steps = scheduling.needed(program.steps, ends)
    scheduling.order_overwrites(steps, lowering.overwrites)
    nodes: list[Any] = [Group.of(step) if isinstance(step, Loop) else step for step in steps]
    tilings: dict[Group, Tiling] = {}
    while True:
        ordered, nodes, program.steps = scheduling.scheduled(grouped(nodes), ends), [], []
        for node in ordered:
            nodes.append(node)
            if isinstance(node, Group) and node not in tilings:
                tilings[node] = tiling = tiling_of(node, device)
                if tiling.space and tiling.space.down:
                    start = len(program.steps)
                    finish(node, tiling, program)
                    nodes[-1] = final = Group(node.accesses, node.count)
                    tilings[final], final.is_final = tiling, True
                    loops: Any = program.steps[start:]
                    for loop in loops:
                        loop.order = node.order
                    nodes += side_by_side(grouped(list(map(Group.of, loops))), final.writes)
        if not program.steps:
            return with_casts_batched(nodes), tilings


def _origins(group: Group) -> list[Node]:
    nodes = [part.origin for loop in group.accesses for part in loop.parts()]
    nodes += [loop.target.data.origin for loop in group.accesses]
    return sorted({producer_of(node) for node in nodes if node and node.op == "call_function"})


class _Writer:
    """Writes the steps into a plan."""

    def __init__(self, inputs: Sequence[Buffer], device: Device) -> None:
        self.plan = Plan(device, len(inputs))
        self.tensors = {
            one: Tensor(slot, one.dtype, one.shape, one.strides, one.aligned) for slot, one in enumerate(inputs)
        }
        self.plan.sources, self.plan.owns_inputs = list(self.tensors.values()), True

    def tensor_of(self, buffer: Buffer) -> Tensor:
        if buffer not in self.tensors:
            shared = buffer.storage and self.tensor_of(buffer.storage).view(buffer.shape, buffer.strides)
            self.tensors[buffer] = shared or self.plan.allocate(buffer.dtype, buffer.shape, buffer.strides)
        return self.tensors[buffer]

    def bind(self, view: View) -> Tensor:
        tensor = self.tensor_of(view.buffer)
        return tensor if view.buffer.is_opaque else tensor.view(view.shape, view.strides, view.offset)


def plan_piece(
    piece: Piece,
    values: Sequence[Any],
    selection: Selection,
    checks: bool = False,
    device: Device | None = None,
    background: bool = False,
    expected: Callable[[Plan, Planned], Iterable[Variant]] = lambda plan, planned: (),
) -> tuple[Plan, Planned]:
    """Raises `Decline` or `Compiling`. The kernels are compiled too, unless a `device` is given.

    If it has to wait for them, the ones that are `expected` next are started meanwhile.
    """
    sizes = Sizes([example_of(node) for node in piece.inputs], values)
    described = device or describe_device(piece.place)
    inputs = [_described(*pair, sizes, piece.place, described) for pair in zip(values, piece.inputs, strict=True)]
    unfused = {node for node in piece.nodes if selection != EVERY_OP and not _is_selected(node, selection)}
    failures: list[str] = []
    while True:
        lowering = Lowering(piece, described, sizes, lambda node: node not in unfused)
        plan, planned, owners, failed = _plan(lowering, inputs, checks)
        if device is None:
            from .._launchers.kernels import failures_of  # a graph also runs without Triton

            variants = [split(launch)[0] for launch in plan.launches]
            errors = failures_of(variants, piece.place, background, expected(plan, planned))
            failed |= {nodes: error for nodes, error in zip(owners, errors, strict=True) if error}
        if not failed:
            planned.failure = failures[0] if failures else None
            planned.counts += Counter({(GROUP, "kernel failed to build"): len(failures)})
            return plan, planned
        for nodes, error in failed.items():
            if unfused.issuperset(nodes):
                raise error
            failures.append(describe(error))
        unfused.update(*failed)


def _plan(
    lowering: Lowering, inputs: Sequence[Any], checks: bool
) -> tuple[Plan, Planned, list[tuple[Node, ...]], dict[tuple[Node, ...], Exception]]:
    """Also returns the nodes behind each launch, and those of each group that could not be written."""
    outputs, planned, failed = lowering.run(inputs), Planned(), {}
    views = [output for output in outputs if type(output) is View]
    stored = {view.buffer for view in views}
    nodes, tilings = _arranged(lowering, stored, lowering.device)
    for node in nodes:
        loaded = [part.data for part, _ in node.loads] if isinstance(node, Group) else node.reads
        stored.update([buffer for buffer in loaded if buffer not in node.writes])
        stored.update([one for buffer in node.writes if buffer.storage for one in (buffer, buffer.storage)])
    if not checks:
        reuse_memory(nodes, {view.buffer for view in views}, stored)
    partials = {buffer for group in tilings for loop in group.accesses for buffer in loop.partials}
    writer = _Writer([one for one in inputs if type(one) is Buffer], lowering.device)
    owners: list[tuple[Node, ...]] = []
    for node in nodes:
        if isinstance(node, Extern):
            if node.emit is None:
                continue
            writer.tensors |= zip(node.writes, node.emit(writer.plan, writer.bind), strict=False)
            origins = [*node.casts] or [node.node]
            if node.casts:
                planned.groups.append(Fused("map", origins, multi_copy.src, finishes=False))
                planned.counts[GROUP] += 1
            else:
                planned.whole[str(node.node.target), "on our own kernel" if node.served else "left to PyTorch"] += 1
                planned.counts.update([node.served] if node.served else [])
        else:
            origins = _origins(node)
            try:
                (body := Body(node, tilings[node], stored, writer.tensor_of)).launch(writer.plan)
            except Exception as error:
                failed[tuple(origins)] = error
                continue
            finishes = any([buffer in partials for buffer in node.reads])
            is_indirect = any([part.lookups for own in node.accesses.values() for part in own])
            planned.groups.append(
                Fused("indirect" if is_indirect else tilings[node].form, origins, body.text, finishes)
            )
            planned.counts.update([] if finishes else [GROUP])
        owners += [tuple(origins)] * (len(writer.plan.launches) - len(owners))
    places = iter(range(len(views)))
    planned.outputs = [slice(place := next(places), place) if type(one) is View else one for one in outputs]
    planned.counts[GRAPH] = 1
    if checks:
        views += _observed(lowering, writer, planned)
    writer.plan.results = ([*map(writer.bind, views)],)
    writer.plan.atomics = False  # deterministic mode has plans of its own
    return writer.plan, planned, owners, failed


def _observed(lowering: Lowering, writer: _Writer, planned: Planned) -> list[View]:
    """Every node's value that is in memory."""
    views = []
    for node in lowering.piece.nodes:
        value = lowering.values.get(node)
        if type(value) is not Value:
            planned.numbers |= {} if isinstance(value, list) else {node: value}
        elif value.stored and (buffer := value.expression.data) in writer.tensors:
            view = View(buffer, value.shape, ()) if buffer.is_opaque else lowering.program.view_of(value)
            if buffer.origin in (node, producer_of(node)) and view.buffer is buffer:
                planned.observed.append(node)
                views.append(view)
    return views
