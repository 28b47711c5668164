"""Child processes, so that a crash, a hang or a broken CUDA context costs one case and not the run."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from tests.benchmark.results import Results

ROOT = Path(__file__).resolve().parents[2]
WORKER = [sys.executable, "-m", "tests.benchmark.worker"]
RESTART = 75  # the exit status of a child that cannot use its GPU any more
CASE_SECONDS = 60
MAX_SHARDS = 11  # each one pays for an import and a CUDA context; odd, to spread alternating forward and backward rows


def warm_caches(columns: list[str], path: Path, seconds: float):
    """Compile the columns' kernels in parallel. What fails here fails again, with its reason, when it is timed."""
    shards = min(max((os.cpu_count() or 1) // len(columns), 1), MAX_SHARDS)
    deadline = time.monotonic() + seconds
    children = [
        subprocess.Popen(
            [*WORKER, column, str(path), "--warm", str(shard), str(shards)],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for column in columns
        for shard in range(shards)
    ]
    try:
        with suppress(subprocess.TimeoutExpired):
            for child in children:
                child.wait(max(deadline - time.monotonic(), 0))
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.wait()


def fill_in(column: str, command: list[str], path: Path, seconds: float) -> bool:
    """Run a command that adds to the results, again after each case that kills it. Tell whether it passed."""
    deadline = time.monotonic() + seconds
    results, passed = Results.load(path), True
    while True:
        before = results.count()
        try:
            status = subprocess.run(command, check=False, cwd=ROOT, timeout=deadline - time.monotonic()).returncode
        except subprocess.TimeoutExpired:
            status = None
        results = Results.load(path)
        if status is None or (status != 0 and results.count() == before):
            reason = f"stopped after {seconds:.0f} s" if status is None else f"exit status {status}"
            results.failures.setdefault(column, reason)
            results.save()
            return False
        if status >= 0 and status != RESTART:
            return passed and status == 0
        passed = False


@contextmanager
def fatal_if_stuck():
    """End this process if the block hangs, even inside the driver."""
    signal.alarm(CASE_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def device_works(device) -> bool:
    """False after an illegal access, or after a failed capture that left the random generator unusable."""
    try:
        torch.randn(1, device=device).item()
    except RuntimeError:
        return False
    return True
