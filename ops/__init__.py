"""Triton kernels and the planners that choose them. Importing this package registers every op."""

from . import arithmetic, division, fill, layer_norm, sums  # noqa: F401
from .registry import OPS

__all__ = ["OPS"]
