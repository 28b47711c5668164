"""The guards and checks of a user's plan, for a plain function. It has no plan, so they run at each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._compat.aten_table import storage_id
from ...ops.core.overlap import apart_from, require_distinct_elements
from ...ops.core.plan import Decline, Tensor
from ..refusal import OVERLAP
from .contract import Contract, items_of


def prepare_writes(contract: Contract, values: Sequence[Any]) -> None:
    """Raises `Decline` unless the function can write to its arguments without a thought."""
    resized = contract.out_layouts(values)
    if any(out.numel() for out, _ in resized):
        raise Decline("out= of another shape")
    for out, layout in resized:
        out.resize_(layout.shape).as_strided_(layout.shape, layout.strides)
    _require_apart(contract, values)


def _require_apart(contract: Contract, values: Sequence[Any]) -> None:
    """In order of address, so that long lists are not compared pair by pair."""
    # Taking the address gives a copy-on-write tensor memory of its own.
    tensors = [
        (item.data_ptr(), position in contract.written, Tensor(0, item.dtype, item.shape, item.stride()))
        for position, value in enumerate(values)
        for item in _tensors(value)
        if item.numel()
    ]
    reaching: list[tuple[int, bool, Tensor]] = []
    for entry in sorted(tensors, key=lambda entry: entry[0]):
        if entry[1]:
            require_distinct_elements(entry[2])
        reaching = [other for other in reaching if other[0] + other[2].span * other[2].dtype.itemsize > entry[0]]
        for other in reaching:
            (start, written, target), (address, _, source) = (entry, other) if entry[1] else (other, entry)
            # A function may take several passes, so even the same elements are not safe to share.
            if written and (address == start or not _interleave(target, source, address - start)):
                raise Decline(OVERLAP)
        reaching.append(entry)


def _interleave(target: Tensor, other: Tensor, distance: int) -> bool:
    guard = apart_from(target, other)
    return guard.gap_low <= distance % guard.period <= guard.gap_high


def checked_result(contract: Contract, result: Any, values: Sequence[Any]) -> Any:
    """The result as the dispatcher takes it, or a TypeError that names the op."""
    results = contract.checked(result, values, values, torch.Tensor)
    # The unsafe views hide their aliasing from the schema.
    if "unsafe" not in contract.name:
        owners = {storage_id(item): at for at, value in enumerate(values) for item in _tensors(value)}
        for value, declared in zip(results, contract.returns, strict=True):
            for item in () if declared.alias_info else _tensors(value):
                if item.numel() and (at := owners.get(storage_id(item))) is not None:
                    raise contract.broken(f"returned the memory of {contract.names[at]!r}, where a new tensor is due")
    return results if len(results) > 1 else results[0] if results else None


def _tensors(value: Any) -> list[torch.Tensor]:
    return [item for item in items_of(value) if isinstance(item, torch.Tensor) and item.layout is torch.strided]
