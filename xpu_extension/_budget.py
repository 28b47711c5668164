"""Limits on the interpreter when nobody asked for it, so that a program without a GPU never appears to hang."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from ._launchers.replay import Replay

MAX_ELEMENTS = 2**18
BLOCK_SECONDS = 10.0
PROCESS_SECONDS = 30.0


class Budget:
    """The time that one block has spent in the interpreter."""

    spent_in_process = 0.0

    def __init__(self) -> None:
        self.spent = 0.0

    def refusal(self, replay: Replay, inputs: list[Any]) -> str | None:
        sizes = [value.numel() for value in inputs if isinstance(value, torch.Tensor)]
        if max(replay.largest_buffer, *sizes) > MAX_ELEMENTS:
            return "too large for the interpreter"
        if self.spent >= BLOCK_SECONDS or Budget.spent_in_process >= PROCESS_SECONDS:
            return "interpreter time budget spent"
        return None

    def run(self, replay: Replay, inputs: list[Any], words: list[Any]) -> Any:
        start = time.perf_counter()
        try:
            return replay.run(inputs, words)
        finally:
            seconds = time.perf_counter() - start
            self.spent += seconds
            Budget.spent_in_process += seconds
