"""Shorter ways through composite ATen ops, where what PyTorch decomposes them into wastes launches or memory."""

from . import instance_norm
from .routing import Shortcut

SHORTCUTS = [Shortcut("instance_norm", "affine_instance_norm", instance_norm.shortcut)]
