"""Limits on the interpreter when nobody asked for it, so that a program without a GPU never appears to hang."""

import time
from collections.abc import Callable, Sequence
from typing import Any

MAX_ELEMENTS = 2**18
BLOCK_SECONDS = 10.0
PROCESS_SECONDS = 30.0


class Budget:
    """The time that one block has spent in the interpreter."""

    spent_in_process = 0.0

    def __init__(self) -> None:
        self.spent = 0.0

    def run(self, replay: Callable[..., Any], elements: int, arguments: Sequence[Any]) -> Any:
        """The replay's result, or the reason not to run it."""
        if elements > MAX_ELEMENTS:
            return "too large for the interpreter"
        if self.spent >= BLOCK_SECONDS or Budget.spent_in_process >= PROCESS_SECONDS:
            return "interpreter time budget spent"
        start = time.perf_counter()
        try:
            return replay(*arguments)
        finally:
            seconds = time.perf_counter() - start
            self.spent += seconds
            Budget.spent_in_process += seconds
