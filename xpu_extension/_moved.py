"""The modules that pickles of the first release name, and where their contents are now."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_HOMES = {
    "_api": "_dispatch.api",
    "_checking": "_runtime.checking",
    "_checking.findings": "_runtime.checking.findings",
    "_compare": "_tools.compare",
    "_comparison": "_tools.comparison",
    "_fused": "_custom_ops",
    "_fused.gating": "_custom_ops.norm_multiply_dropout.api",
    "_report": "_runtime.report",
    "_selection": "_runtime.selection",
    "ops.plan": "extend",
    "ops.pointwise": "extend",
}


def _find(home: str, name: str) -> Any:
    # Tools probe every module for names such as `__file__`, which must not load Triton.
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__package__}.{home}"), name)


for _old, _home in _HOMES.items():
    _alias = sys.modules[f"{__package__}.{_old}"] = ModuleType(f"{__package__}.{_old}")
    vars(_alias)["__getattr__"] = functools.partial(_find, _home)
