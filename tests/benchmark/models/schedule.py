"""Takes each model's measurements in turn, and saves them as they come."""

import tempfile
import time
from pathlib import Path

from tests.benchmark.models.isolation import in_fresh_process
from tests.benchmark.models.measurements import (
    LIGER_MODELS,
    build_launcher,
    cold_start,
    compiled_run,
    eager_start,
    fused_run,
    liger_run,
    warm_run,
)
from tests.benchmark.models.zoo import MODELS
from tests.benchmark.results import MODEL_GROUP, Results


def measure_models(results: Results, names: list[str], seconds: float) -> bool:
    """Allow each measurement `seconds`. Tell whether all of ours and eager's count."""
    if results.card:
        in_fresh_process(build_launcher, seconds=seconds)  # if it fails, each block warns and does without

    def take(name, column, function, *args):
        start = time.monotonic()
        entry = in_fresh_process(function, name, results.device, *args, seconds=seconds)
        results.put(MODEL_GROUP, name, column, entry)
        print(f"{name}, {function.__name__}: {time.monotonic() - start:.0f} s {entry.get('error', '')}", flush=True)
        return "error" not in entry

    passed = True
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in names:
            cache = Path(folder, name)
            # The first process also reads PyTorch's libraries from disk, which must not count against eager.
            passed &= take(name, "cold", cold_start, cache)
            passed &= take(name, "native", eager_start)
            passed &= take(name, "ours", warm_run, cache)
            passed &= take(name, "fused", fused_run, cache)
            if results.card and "liger" in results.peers and name in LIGER_MODELS:
                take(name, "liger", liger_run)
        if results.card and "compile" in results.peers:
            for name in names:
                if MODELS[name].trains:
                    take(name, "compile", compiled_run, Path(folder, f"{name}-compiled"))
    return passed
