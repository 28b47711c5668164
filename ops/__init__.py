"""Triton kernels and the planners that choose them. Importing this package registers every op."""

from . import (  # noqa: F401
    activations,
    affine_instance_norm,
    arithmetic,
    cat,
    copy,
    cross_entropy,
    cross_entropy_backward,
    division,
    fill,
    group_norm,
    instance_norm,
    layer_norm,
    norm_multiply_dropout,
    powers,
    rms_norm,
    roll,
    softmax,
    sums,
    where,
)
from .registry import OPS

__all__ = ["OPS"]
