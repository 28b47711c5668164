"""The measurement of one workload in one column. It needs a fresh process."""

import copy
import functools
import gc
import statistics
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

import xpu_extension
from tests.benchmark.checks import counts, is_small, overrides
from tests.benchmark.models.agreement import SEED
from tests.benchmark.models.patches import Patch
from tests.benchmark.models.steps import alternate, clock, eager, kernel_ms, use_caches
from tests.benchmark.whole_steps.workloads import WORKLOADS

CHECKED_STEPS = 3  # the later losses depend on the backward pass and the optimizer
FEWEST_ROUNDS, MOST_ROUNDS, TIMED_MS = 5, 41, 800  # short steps are the noisiest, and can afford more rounds


def measure(name: str, column: str, device: str, cache: Path) -> Iterator[dict]:
    """Yields twice: after the first steps, which may share the machine, and after the timing, which may not."""
    use_caches(cache)
    workload = WORKLOADS[name].build(device, is_small(device))
    seeds = range(SEED + 1, SEED + WORKLOADS[name].seeds)
    weights = copy.deepcopy(workload.model.state_dict()) if seeds else None
    start = clock(device)
    block = _BLOCKS[column](workload, device)
    if block is None:
        yield {"unchanged": True}
        return
    entry = first_steps(workload, block, device, start)
    others = [_losses_from(weights, seed, workload, block) for seed in seeds]
    entry["losses"] = [statistics.fmean(step) for step in zip(entry["losses"], *others, strict=True)]
    del weights
    if column != "native":
        with eager():
            workload.step()  # it has libraries to load too
    yield entry | {"held_bytes": release_memory(device)}
    yield _steady_steps(workload, block, device)


def _changed_by(change, workload, device):
    patch = Patch(*workload.model.modules())
    is_changed = change(workload.model) != []
    patch.set_aside()

    @contextmanager
    def block():
        with patch.applied(), overrides(device) as report:
            yield report

    return block if is_changed else None


def _torch_compiled(workload, device, **options):
    original, compiled = workload.model, torch.compile(workload.model, **options)

    @contextmanager
    def block():
        workload.model = compiled
        yield
        workload.model = original

    return block


# Each gives the function that opens its column's block, or None if the step would be that of "ours".
_BLOCKS = {
    "native": lambda workload, device: nullcontext,
    "ours": lambda workload, device: lambda: overrides(device),
    "fused": functools.partial(_changed_by, xpu_extension.fuse),
    "compiled": functools.partial(_changed_by, xpu_extension.compile),
    "compile": _torch_compiled,
    "graphs": functools.partial(_torch_compiled, mode="reduce-overhead"),
}


def first_steps(workload, block, device, start):
    torch.manual_seed(SEED)
    with block() as report:
        results = [workload.step().cpu()]  # a CUDA graph overwrites its earlier results
        entry = {"first_step_s": clock(device) - start}
        results += [workload.step().cpu() for _ in range(CHECKED_STEPS - 1)]
    entry["losses"] = [workload.loss_of(result.to(device)) for result in results]
    if report is None:
        return entry
    return entry | counts(report) | ({} if report.hits else {"error": "no Triton kernel ran"})


def _losses_from(weights, seed, workload, block):
    workload.restart(weights)
    torch.manual_seed(seed)
    with block():
        results = [workload.step() for _ in range(CHECKED_STEPS)]
    return [workload.loss_of(result) for result in results]


def release_memory(device):
    """Leave the device to the other processes, and give the bytes that this one keeps."""
    if is_small(device):
        return 0
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def _steady_steps(workload, block, device):
    warm_up = alternate(workload, block, device, rounds=1)  # fills the allocator's cache again
    if is_small(device):
        return warm_up
    rounds = round(TIMED_MS / (2 * min(warm_up["step_ms"], warm_up["eager_step_ms"])))
    entry = alternate(workload, block, device, min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS))
    with block():  # last, because launches stay slower once the profiler has run
        return entry | {"device_ms": kernel_ms(workload.step, device)}
