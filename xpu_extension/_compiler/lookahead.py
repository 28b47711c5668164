"""Compiling the kernels of a backward graph while its forward graph waits for its own.

It has to guess that each gradient lies as the graph promises. A wrong guess costs only a kernel that nothing uses.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from .._compat.torch_symbols import Sizes
from .._runtime.selection import Selection
from ..ops.core.plan import Plan, Tensor
from ..ops.core.variant import Variant, split
from .pieces import Piece, example_of
from .planning import Planned, plan_piece


def _stand_in(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def _promised(node: Node, sizes: Sizes) -> Any:
    example = example_of(node)
    if isinstance(example, torch.Tensor):
        return _stand_in(example.dtype, sizes.shape(example), sizes.strides(example))
    return sizes.of(example)


def _saved(forward: Piece, values: Sequence[Any], plan: Plan, planned: Planned) -> dict[str, Any]:
    """What the forward pass can hand to the backward pass. The two graphs have the same names for it."""
    saved = {node.name: value for node, value in zip(forward.inputs, values, strict=True)}
    results: Any = plan.results[0]
    for node, output in zip(forward.outputs, planned.outputs, strict=True):
        result: Tensor | None = results[output.start] if type(output) is slice else None
        if result and -1 not in result.shape:
            offset = result.byte_offset // result.dtype.itemsize
            saved[node.name] = _stand_in(result.dtype, result.shape, result.strides, offset)
    return saved


def backward_variants(
    forward: Piece, backward: Sequence[Piece], values: Sequence[Any], selection: Selection, plan: Plan, planned: Planned
) -> Iterator[Variant]:
    """As far as they can be told. Sizes that depend on data cannot."""
    sizes = Sizes([example_of(node) for node in forward.inputs], values)
    for piece in backward:
        with contextlib.suppress(Exception):
            saved = _saved(forward, values, plan, planned)
            inputs = [saved[node.name] if node.name in saved else _promised(node, sizes) for node in piece.inputs]
            launches = plan_piece(piece, inputs, selection, device=plan.device)[0].launches
            yield from [split(launch)[0] for launch in launches]
