"""Random graphs through the back end, against eager and float64, forward and backward.

    python -m tests.verify.compiler.random_graphs --seeds 5000 --jobs 16

A seed is one graph: a program at one set of shapes. Each program is captured with dynamic shapes and run at ten
different sets, which share its capture and most of its kernels, so programs and graphs are counted apart. With
`--shapes 1` every graph is another program, with static shapes, at several times the cost.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import multiprocessing
import sys
import time
import traceback
import warnings
from collections import Counter

import torch

import xpu_extension
from tests.verify.compiler.graph_generator import evaluate, function_of, random_program, widened
from tests.verify.compiler.harness import assert_accurate_in_a_pool, assert_fused, compiled, side_by_side


def _aliases(tensors):
    """For each tensor, the first that has its storage, and how far apart the two start."""
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    firsts = [storages.index(storage) for storage in storages]
    return [(first, one.data_ptr() - tensors[first].data_ptr()) for one, first in zip(tensors, firsts, strict=True)]


def _draw(source, ours, inputs, device, seed):
    """(ours, native, reference) for each result, on the CPU."""
    torch.manual_seed(seed)
    storages = [one.storage() for one in inputs]
    native = evaluate(function_of(source), inputs, [one.to(device, copy=True) for one in storages], seed)
    on_device = [one.to(device, copy=True) for one in storages]
    with xpu_extension.use_open_triton(device=device.type) as report:
        found = evaluate(ours, inputs, on_device, seed)
    assert_fused(report)
    # Which gradients share their memory is up to autograd.
    outputs = len(native) - len(inputs) - sum(one.requires_grad for one in inputs)
    ours_aliases, native_aliases = [_aliases(side[-len(inputs) :] + side[:outputs]) for side in (found, native)]
    assert ours_aliases == native_aliases, f"aliases {ours_aliases}, native has {native_aliases}"
    reference = evaluate(function_of(source, in_float64=True), inputs, widened(storages), seed)
    return side_by_side(found, native, reference)


def check(source, runs, device, ours=None):
    """Assert that the program is compiled right at each of its sets of inputs."""
    ours = ours or compiled(function_of(source), dynamic=len(runs) > 1)
    for inputs in runs:
        assert_accurate_in_a_pool(functools.partial(_draw, source, ours, inputs, torch.device(device)))


def reproduction(source, runs, device):
    return "\n".join(
        [
            "import torch",
            "from tests.verify.compiler.graph_generator import Input",
            "from tests.verify.compiler.random_graphs import check",
            f'check("""\n{source}""", {runs}, "{device}")',
        ]
    )


def _work(seed, shapes, device):
    """In a worker. A parent that had looked for a GPU could not fork."""
    device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
    source, runs = random_program(seed, shapes)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "xpu_extension.* failed to build")
            check(source, runs, device)
    except Exception:
        cause = "".join(f"# {line}\n" for line in traceback.format_exc(-4).splitlines()[-30:])
        return str(device), f"# program {seed} failed\n{cause}{reproduction(source, runs, device)}\n"
    return str(device), None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5000, help="how many graphs")
    parser.add_argument("--shapes", type=int, default=10, help="the sets of shapes for each program")
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seconds", type=float, help="stop after this long")
    parser.add_argument("--device", help="default: the accelerator, else cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit += options.shapes
    counts, devices, start = Counter(), set(), time.monotonic()

    def tell():
        graphs, place = counts["programs"] * options.shapes, " and ".join(devices) or "no device"
        seconds = time.monotonic() - start
        print(f"# {graphs} graphs of {counts['programs']} programs on {place} in {seconds:.0f} s", end=": ")
        print(f"{counts['failed']} programs failed", flush=True)

    pool = concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork"))
    seeds = range(options.first, options.first + -(-options.seeds // options.shapes))
    futures = [pool.submit(_work, seed, options.shapes, options.device) for seed in seeds]
    try:
        with contextlib.suppress(concurrent.futures.TimeoutError):
            for future in concurrent.futures.as_completed(futures, options.seconds):
                device, failure = future.result()
                devices.add(device)
                counts.update(programs=1, failed=int(failure is not None))
                if failure:
                    print(failure, flush=True)
                if counts["programs"] % 50 == 0:
                    tell()
    finally:
        tell()
        for worker in multiprocessing.active_children():
            worker.kill()
        pool.shutdown()
    return int(counts["failed"] > 0 or not counts["programs"])


if __name__ == "__main__":
    sys.exit(main())
