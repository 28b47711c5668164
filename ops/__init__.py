"""Triton kernels and the planners that choose them. Importing this package registers every op in every folder."""

import importlib
import pkgutil

from .core import registry
from .core.registry import OPS

__all__ = ["OPS", "registry"]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
