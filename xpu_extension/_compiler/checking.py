"""`check=True` for a compiled graph: each value that a group stored, against its ATen ops on the same inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from .._launchers.choice import GraphRunner
from .._runtime import blocks
from .._runtime.checking import Checker
from .._runtime.checking.checker import CHANGES, Change, copied, undisturbed
from .._runtime.checking.closeness import difference
from .._runtime.checking.findings import Mismatch, describe_arguments
from .lowering.graph import producer_of
from .pieces import Piece
from .planning import GROUP, Fused, Planned

aten = torch.ops.aten

_RESHAPES = aten.view.default, aten._unsafe_view.default


def _reference(node: Node, known: dict[Node, Any], change: Change | None = None) -> Any:
    """The node's value by PyTorch's kernels, from the nearest known ones."""

    @functools.cache
    def value_of(source: Node) -> Any:
        if source is not node and source in known:
            return copied(known[source], change)
        function: Any = aten.reshape.default if source.target in _RESHAPES else source.target
        arguments, keywords = map_arg((source.args, source.kwargs), value_of)

        def widened(item: Any) -> Any:
            return copied(item, change) if isinstance(item, torch.dtype) else item

        return function(*map(widened, arguments), **{key: widened(item) for key, item in keywords.items()})

    return _dense(value_of(node))


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format)


def _first_mismatch(planned: Planned, known: dict[Node, Any]) -> tuple[Fused, Node, str] | None:
    groups = {node: group for group in planned.groups for node in group.nodes}
    for node in planned.observed:
        if group := groups.get(producer_of(node)):
            references: Callable[[], Sequence[torch.Tensor]] = lambda: [_reference(node, known, one) for one in CHANGES]  # noqa: B023, E731
            if problem := difference(_dense(known[node]), _reference(node, known), references):
                return group, node, problem
    return None


def checked(runner: GraphRunner, inputs: list[Any], piece: Piece, checker: Checker) -> tuple[Any, Any]:
    """Run the piece as `runner` does."""
    device_type = piece.place.type
    if checker.skips_capture(device_type):
        return runner(inputs)
    with blocks.turned_off(), undisturbed(device_type):
        known = {
            node: copied(value) if isinstance(value, torch.Tensor) and value.numel() else value
            for node, value in zip(piece.inputs, inputs, strict=True)
        }
    planned, results = runner(inputs)
    if results is not None:
        known |= planned.numbers | dict(zip(planned.observed[::-1], results[::-1], strict=False))
        with blocks.turned_off(), undisturbed(device_type):
            found = _first_mismatch(planned, known)
        mismatch = None
        if found:
            group, node, problem = found
            ops = ", ".join(dict.fromkeys([str(one.target) for one in group.nodes]))
            error = f"the result of {producer_of(node).target} {problem}"
            mismatch = Mismatch(GROUP, f"{ops} -> {describe_arguments([known[node]])}", error, "")
        checker.record(len(planned.groups), mismatch)
    return planned, results
