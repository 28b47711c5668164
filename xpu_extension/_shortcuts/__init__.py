"""Shorter ways through composite ATen ops, where what PyTorch decomposes them into wastes launches or memory."""

from . import cross_entropy, instance_norm
from .routing import Shortcut

SHORTCUTS = [
    Shortcut("instance_norm", "affine_instance_norm", instance_norm.shortcut),
    Shortcut("cross_entropy_loss", "cross_entropy", cross_entropy.shortcut),
]
