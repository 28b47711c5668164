"""Ops of our own: their schemas, decompositions and gradients. Importing this package defines them all."""

from . import activation, cross_entropy, instance_norm, norms  # noqa: F401
from .linear_cross_entropy import op as _linear_cross_entropy  # noqa: F401
from .norm_multiply_dropout import op  # noqa: F401
