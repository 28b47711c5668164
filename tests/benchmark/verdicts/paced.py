"""Runs the recipe named in its arguments, and stops its own process every few steps so that others can take a turn."""

import itertools
import os
import runpy
import signal
import sys
import time
from unittest import mock

import torch

import tests.model_libraries  # noqa: F401

FIRST_TURN = 3
"""Steps, which compile. They end before `--compare` times any."""
TURN = 10
"""Steps. The one that holds the pause is far too long, and hardly moves a median."""


def main() -> None:
    del sys.argv[0]
    steps, perf_counter = itertools.count(), time.perf_counter

    def clock() -> float:
        """A recipe reads it once before its first step, and once after each."""
        if sys._getframe(1).f_code.co_filename == sys.argv[0] and (step := next(steps)) % TURN == FIRST_TURN:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                if step == FIRST_TURN:
                    torch.cuda.empty_cache()  # every recipe waits on the device at this point
            os.kill(os.getpid(), signal.SIGSTOP)
        return perf_counter()

    with mock.patch.object(time, "perf_counter", clock):
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
