"""Passing settings to the Python processes that a program starts, through the environment that they inherit."""

import json
import os
from collections.abc import Callable
from typing import Any

from .sitecustomize import VARIABLE


def pass_on(settings: dict[str, Any]) -> Callable[[], None]:
    """Returns a function that puts the environment back."""
    before = {name: os.environ.get(name) for name in (VARIABLE, "PYTHONPATH")}
    folder, search_path = os.path.dirname(__file__), before["PYTHONPATH"]
    others = [entry for entry in search_path.split(os.pathsep) if entry != folder] if search_path else []
    os.environ.update({VARIABLE: json.dumps(settings), "PYTHONPATH": os.pathsep.join([folder, *others])})

    def restore() -> None:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    return restore


def inherited() -> dict[str, Any] | None:
    return json.loads(os.environ.get(VARIABLE) or "null")
