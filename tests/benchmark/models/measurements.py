"""The measurements of one model. Each needs a fresh process, and returns its entry in the results.

`cache` is a folder for compiled kernels. On CPU the models are the small ones, and the times mean nothing.
"""

import functools
import os
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from tests.benchmark.checks import is_small, overrides
from tests.benchmark.models.agreement import SEED, disagreement
from tests.benchmark.models.steps import alternate, clock
from tests.benchmark.models.zoo import MODELS
from xpu_extension._launchers.cpp_build import load_launcher

TRAINING_ROUNDS = 7
DECODING_ROUNDS = 15  # it is bound by the host, whose speed varies more than the device's


def build_launcher() -> dict:
    """Once for a machine, so it is no part of a model's first step."""
    return {"path": load_launcher().__file__}


def eager_start(name: str, device: str) -> dict:
    """Eager's first step."""
    return _first_step(_build(name, device), nullcontext, device)[0]


def cold_start(name: str, device: str, cache: Path) -> dict:
    """Our first step, which fills the empty `cache`."""
    return _our_first_step(name, device, cache)[0]


def warm_run(name: str, device: str, cache: Path) -> dict:
    """Our first step with the `cache` that `cold_start` filled, then steady steps in turns with eager."""
    entry, workload = _our_first_step(name, device, cache)
    return entry | _steady_steps(name, workload, lambda: overrides(device), device)


def compiled_run(name: str, device: str, cache: Path) -> dict:
    """torch.compile's first step with the empty `cache`, then steady steps in turns with eager."""
    os.environ.update(TRITON_CACHE_DIR=str(Path(cache, "triton")), TORCHINDUCTOR_CACHE_DIR=str(Path(cache, "inductor")))
    workload = _build(name, device)
    original = workload.model
    compiled = functools.cache(lambda: torch.compile(original))  # late, because its imports belong to the first step

    @contextmanager
    def block():
        workload.model = compiled()
        yield
        workload.model = original

    entry, result, _ = _first_step(workload, block, device)
    if error := disagreement(workload, result):
        entry["error"] = error
    return entry | _steady_steps(name, workload, block, device)


def _build(name, device):
    return MODELS[name].build(device, is_small(device))


def _first_step(workload, block, device):
    torch.manual_seed(SEED)
    start = clock(device)
    with block() as report:
        result = workload.step()
        seconds = clock(device) - start
    return {"first_step_s": seconds}, result, report


def _our_first_step(name, device, cache):
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    cached = set(Path(cache).glob("*"))
    workload = _build(name, device)
    entry, result, report = _first_step(workload, lambda: overrides(device), device)
    entry["new_cache_entries"] = len(set(Path(cache).glob("*")) - cached)
    entry["hits"] = dict(report.hits)
    entry["fallbacks"] = {f"{overload}: {reason}": calls for (overload, reason), calls in report.fallbacks.items()}
    error = disagreement(workload, result) if report.hits else "no Triton kernel ran"
    if error:
        entry["error"] = error
    return entry, workload


def _steady_steps(name, workload, block, device):
    trains = MODELS[name].trains
    rounds = 1 if is_small(device) else TRAINING_ROUNDS if trains else DECODING_ROUNDS
    return {"trains": trains} | alternate(workload, block, device, rounds)
