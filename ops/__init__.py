"""Triton kernels and the planners that choose them. Importing this package registers every op."""

from . import (  # noqa: F401
    activations,
    affine_instance_norm,
    arithmetic,
    cat,
    channels_last_norm,
    copy,
    cross_entropy,
    cross_entropy_backward,
    division,
    fill,
    fused_activation,
    fused_norm,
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
