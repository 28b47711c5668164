"""Triton kernels and the planners that choose them. Importing this package registers every op."""

from . import arithmetic, layer_norm, sums
from .registry import OPS

__all__ = ["OPS", "arithmetic", "layer_norm", "sums"]
