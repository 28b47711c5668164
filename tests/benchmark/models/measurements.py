"""The measurements of one model. Each needs a fresh process, and returns its entry in the results.

`cache` is a folder for compiled kernels. On CPU the models are the small ones, and the times mean nothing.
"""

import functools
import inspect
import os
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

import xpu_extension
from tests.benchmark.checks import counts, is_small, overrides
from tests.benchmark.models.agreement import SEED, disagreement
from tests.benchmark.models.patches import Patch
from tests.benchmark.models.steps import alternate, clock, use_caches
from tests.benchmark.models.zoo import MODELS
from xpu_extension._launchers.cpp_build import load_launcher

TRAINING_ROUNDS = 7
DECODING_ROUNDS = 15  # it is bound by the host, whose speed varies more than the device's
FUSED_OPS = {"fused_activation", "fused_norm", "channels_last_norm"}
CHANNELS_LAST_PATTERNS = {"group_norm", "instance_norm"}
LIGER_MODELS = ("llama", "decode")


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


def fused_run(name: str, device: str, cache: Path) -> dict:
    """`fuse` itself, then steady steps of the fused model in the block, in turns with the unfused one in eager."""
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    workload = _build(name, device)
    patch = Patch(*workload.model.modules())
    start = clock(device)
    fusions = xpu_extension.fuse(workload.model)
    entry = {"fuse_s": clock(device) - start, "fused_modules": len(fusions)}
    patch.set_aside()
    if not _changes_a_step(fusions, workload.model):
        return entry | {"unchanged": True}

    @contextmanager
    def block():
        with patch.applied(), overrides(device) as report:
            yield report

    first, report = _checked_first_step(workload, block, device)
    entry |= first | counts(report)
    if FUSED_OPS.isdisjoint(entry["hits"]):
        entry["error"] = "no fused op ran"
    return entry | _steady_steps(name, workload, block, device)


def liger_run(name: str, device: str) -> dict:
    """Steady steps of one of `LIGER_MODELS` under Liger's default patch, in turns with unpatched eager."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    workload = _build(name, device)
    patch = Patch(*workload.model.modules(), inspect.getmodule(type(workload.model)))
    apply_liger_kernel_to_llama(model=workload.model)
    patch.set_aside()
    entry, _ = _checked_first_step(workload, patch.applied, device)
    return entry | _steady_steps(name, workload, patch.applied, device)


def compiled_run(name: str, device: str, cache: Path) -> dict:
    """torch.compile's first step with the empty `cache`, then steady steps in turns with eager."""
    use_caches(cache)
    workload = _build(name, device)
    original = workload.model
    compiled = functools.cache(lambda: torch.compile(original))  # late, because its imports belong to the first step

    @contextmanager
    def block():
        workload.model = compiled()
        yield
        workload.model = original

    entry, _ = _checked_first_step(workload, block, device)
    return entry | _steady_steps(name, workload, block, device)


def _build(name, device):
    return MODELS[name].build(device, is_small(device))


def _changes_a_step(fusions, model):
    """Fused group and instance norms leave a contiguous input to their own forward."""
    channels_last = any(weight.dim() == 4 and not weight.is_contiguous() for weight in model.parameters())
    return any(channels_last or fused.pattern not in CHANNELS_LAST_PATTERNS for fused in fusions)


def _first_step(workload, block, device):
    torch.manual_seed(SEED)
    start = clock(device)
    with block() as report:
        result = workload.step()
        seconds = clock(device) - start
    return {"first_step_s": seconds}, result, report


def _checked_first_step(workload, block, device):
    entry, result, report = _first_step(workload, block, device)
    if error := disagreement(workload, result):
        entry["error"] = error
    return entry, report


def _our_first_step(name, device, cache):
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    cached = set(Path(cache).glob("*"))
    workload = _build(name, device)
    entry, report = _checked_first_step(workload, lambda: overrides(device), device)
    entry["new_cache_entries"] = len(set(Path(cache).glob("*")) - cached)
    if not report.hits:
        entry["error"] = "no Triton kernel ran"
    return entry | counts(report), workload


def _steady_steps(name, workload, block, device):
    trains = MODELS[name].trains
    rounds = 1 if is_small(device) else TRAINING_ROUNDS if trains else DECODING_ROUNDS
    return {"trains": trains} | alternate(workload, block, device, rounds)
