"""A first step on a machine that has built neither the C++ launcher nor any kernel. Each needs a fresh process."""

import os
import signal
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

import torch

import xpu_extension
from tests.benchmark.checks import is_small
from tests.benchmark.models.isolation import in_fresh_process
from tests.benchmark.models.steps import clock, use_caches
from tests.benchmark.models.zoo import MODELS
from tests.benchmark.results import COLD_GROUP, Results
from tests.benchmark.whole_steps.workloads import WORKLOADS
from xpu_extension._launchers import choice

ROWS = {"gpt2": MODELS["gpt2"], "llama": MODELS["llama"], "resnet50": WORKLOADS["resnet50"]}
# A model's first process also reads PyTorch's libraries from disk, which must not count against eager.
COLUMNS = "ours", "background", "native"


def start_cold(name: str, column: str, device: str, cache: Path) -> dict:
    use_caches(cache)
    os.environ["XPU_EXTENSION_CACHE_DIR"] = str(cache / "launcher")
    workload = ROWS[name].build(device, is_small(device))
    options = {"device": torch.device(device).type, "background": column == "background"}
    start = clock(device)
    with nullcontext() if column == "native" else xpu_extension.use_open_triton(**options) as report:
        entry = {"entering_s": clock(device) - start}
        workload.step()
        entry["first_step_s"] = clock(device) - start
        if report is None:
            return entry
        waiting = 0
        while waiting < (waiting := sum(n for (_, reason), n in report.fallbacks.items() if reason == "compiling")):
            workload.step()
            entry["served_s"] = clock(device) - start
    if not is_small(device) and (build := choice.background_build()):
        with suppress(ProcessLookupError):
            os.killpg(build._process.pid, signal.SIGKILL)  # it would slow the next measurement
    return entry if report.hits else {"error": "no Triton kernel ran"}


def measure_cold_starts(results: Results, seconds: float) -> bool:
    """One at a time. Tell whether all count."""
    for name in ROWS:
        for column in COLUMNS:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
                entry = in_fresh_process(start_cold, name, column, results.device, Path(cache), seconds=seconds)
            results.put(COLD_GROUP, name, column, entry)
    return not any("error" in entry for row in results.groups[COLD_GROUP].values() for entry in row.values())
