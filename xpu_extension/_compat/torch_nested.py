"""The structure of a jagged tensor, which PyTorch keeps private."""

from typing import Any

import torch


def ragged_dim(jagged: Any) -> int:
    return jagged._ragged_idx


def jagged_like(jagged: Any, values: torch.Tensor) -> torch.Tensor:
    """It keeps the bounds on the lengths, without which attention would wait for the device to find them."""
    # The public wrapper logs a warning about FX tracing.
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths as nest

    bounds = jagged._maybe_min_seqlen, jagged._maybe_max_seqlen
    return nest(values, jagged.offsets(), jagged.lengths(), ragged_dim(jagged), *bounds)
