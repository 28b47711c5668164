"""Times candidate tiles for the planners' heuristics: `python -m tests.benchmark.tuning.sweep [PATTERN]`.

A candidate stands in for one heuristic function. All are compiled in parallel, then timed one at a time.
"""

import argparse
import contextlib
import json
import multiprocessing
import re
import time
from pathlib import Path
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import xpu_extension
from tests.benchmark import timing
from tests.plans import H100, variants_of
from tests.verify.op_rows import exports
from xpu_extension._base.progress import status
from xpu_extension._compat.triton_jobs import compile_variant
from xpu_extension._launchers.choice import choose_launcher
from xpu_extension._runtime.backend import choose_backend, describe_device

SWEEPS = [sweep for sweeps in exports("sweeps").values() for sweep in sweeps()]
_variants = []


def standing_in(sweep, candidate):
    """None stands for the heuristic as it is."""
    stack = contextlib.ExitStack()
    if candidate is not None:
        for module, name in sweep.heuristics:
            stack.enter_context(mock.patch.object(module, name, lambda *args: sweep.answer(candidate, *args)))
    return stack


def device_and_target():
    """Those of the GPU, or without one an H100's."""
    if not torch.cuda.is_available():
        return H100, GPUTarget("cuda", 90, 32)
    return describe_device(torch.device("cuda", 0)), driver.active.get_current_target()


def compile_all(sweeps, device, target):
    variants = []
    for sweep in sweeps:
        args = sweep.case.make("meta")
        for candidate in (None, *sweep.candidates):
            with standing_in(sweep, candidate):
                variants += variants_of(sweep.case.ours, args, device)
    compile_in_parallel(variants, target)


def compile_in_parallel(variants, target):
    _variants[:] = [(variant, target) for variant in dict.fromkeys(variants)]
    with multiprocessing.get_context("fork").Pool() as pool, status("compiling kernels") as show:
        for done, _ in enumerate(pool.imap_unordered(_compile, range(len(_variants))), 1):
            show(f"{done} of {len(_variants)}")
    print(f"compiled {len(_variants)} kernels", flush=True)


def _compile(index):
    with contextlib.suppress(Exception):  # it fails again, with its message, when it is timed
        compile_variant(*_variants[index])


def measure(sweep, candidate, sets):
    for override in choose_launcher(choose_backend(None)).overrides.values():
        override.forget_plans()
    try:
        with standing_in(sweep, candidate), xpu_extension.use_open_triton(strict=True):
            return timing.device_time(sweep.case.ours, sets)
    except xpu_extension.StrictError:
        return float("inf")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the sweeps' names")
    parser.add_argument("--output", type=Path, help="append every time to this file, one JSON line for each sweep")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no sweep after this long")
    options = parser.parse_args()
    start = time.monotonic()
    sweeps = [sweep for sweep in SWEEPS if re.search(options.pattern, sweep.name)]
    compile_all(sweeps, *device_and_target())
    if not torch.cuda.is_available():
        print("no GPU: compiled for sm_90, timed nothing")
        return
    for number, sweep in enumerate(sweeps, 1):
        if (elapsed := time.monotonic() - start) > options.seconds:
            break
        floor, sets = timing.floor_time(sweep.case.bytes_moved), timing.rotating_sets(sweep.case.make, "cuda")
        with status(f"timing sweep {number} of {len(sweeps)}") as show:
            current, times = measure(sweep, None, sets), []
            for candidate in sweep.candidates:
                show(f"candidate {len(times) + 1}")
                times.append((round(measure(sweep, candidate, sets), 1), str(candidate)))
        times.sort()
        print(f"[{elapsed:.0f} s] {sweep.name}: floor {floor:.1f}, now {current:.1f}, best {times[0]}", flush=True)
        if options.output:
            with options.output.open("a") as file:
                print(json.dumps({"name": sweep.name, "floor": floor, "now": current, "times": times}), file=file)


if __name__ == "__main__":
    main()
