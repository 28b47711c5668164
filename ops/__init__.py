"""Triton kernels and the planners that choose them. Importing this package registers every op."""

from . import (  # noqa: F401
    affine_instance_norm,
    arithmetic,
    division,
    fill,
    group_norm,
    instance_norm,
    layer_norm,
    norm_multiply_dropout,
    rms_norm,
    sums,
)
from .registry import OPS

__all__ = ["OPS"]
