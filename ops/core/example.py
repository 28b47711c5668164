"""What an op says of its typical call, which `dump` compiles.

Most of a call follows from the schema: a tensor has the chosen shape and dtype, and anything else has its default or a
plain value of its type. An op's `Example` gives the exceptions, as meta tensors and numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]
Arguments = dict[str, Any]

MATRIX, IMAGES = (4096, 1024), (32, 64, 32, 32)


class NoTypicalCall(Exception):
    """The message says what is missing."""


class MainInput(NamedTuple):
    """The op's main tensor, from which the others are derived."""

    shape: Shape
    dtype: torch.dtype

    def like(self, shape: Shape | None = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(self.shape if shape is None else shape, dtype=dtype or self.dtype, device="meta")

    def statistic(self, *shape: int) -> torch.Tensor:
        return self.like(shape, torch.promote_types(self.dtype, torch.float32))

    def as_images(self) -> tuple[int, int, int]:
        """Samples, channels and spatial size."""
        if len(self.shape) < 2:
            raise NoTypicalCall("its shape needs a batch and a channel dimension")
        return self.shape[0], self.shape[1], math.prod(self.shape[2:])


class Example(NamedTuple):
    arguments: Callable[[MainInput], Arguments] = lambda x: {}
    """By name. It may give more than the schema has, so that a forward and its backward can share it."""
    shape: Shape = MATRIX
