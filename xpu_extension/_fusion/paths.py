"""Dotted paths from a module to its attributes, and reading them quickly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .._private.torch_api import store_of


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def reader(module: nn.Module, *paths: str) -> Callable[[nn.Module], Any]:
    """As `operator.attrgetter`, but straight to where the module keeps each one now, and so several times faster.

    It raises KeyError for a parameter, buffer or submodule that has since moved.
    """
    return _compiled(", ".join([_source(module, path) for path in paths]))


def _source(owner: Any, path: str) -> str:
    source = "module"
    for name in path.split("."):
        store = store_of(owner, name) if isinstance(owner, nn.Module) else None
        source = f"{source}.{store}[{name!r}]" if store else f"getattr({source}, {name!r})"
        owner = getattr(owner, name, None)
    return source


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> Callable[[nn.Module], Any]:
    return eval(compile(f"lambda module: ({source})", "<xpu_extension paths>", "eval"))
