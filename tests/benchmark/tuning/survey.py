"""Times random shapes of every op against eager, to find inputs that a heuristic serves badly.

Run `python -m tests.benchmark.tuning.survey`. It prints the cases from the worst to the best.
"""

import argparse
import math
import random

import torch

import xpu_extension
from tests.benchmark import cases, model_cases, timing
from tests.benchmark.case import Operand
from tests.benchmark.tuning.sweep import compile_in_parallel, device_and_target
from tests.plans import variants_of
from xpu_extension._base.progress import status
from xpu_extension.ops.core.plan import Decline


def _size(rng, low, high):
    """Spread evenly over the octaves. Half are multiples of 8."""
    size = round(2 ** rng.uniform(math.log2(low), math.log2(high)))
    return -(-size // 8) * 8 if rng.random() < 0.5 else size


def _filled(rng, *inner, layout=""):
    """As many of `inner` as make 1 to 64 MB."""
    dtype = rng.choice(["bf16", "bf16", "fp32"])
    count = 2 ** rng.uniform(20, 26) / Operand(dtype, inner).nbytes
    return Operand(dtype, (max(1, round(count)), *inner), layout)


def _images(rng, layout=""):
    side = rng.choice([5, 7, 10, 13, 14, 19, 20, 24, 28, 33, 38, 40, 50, 56, 64, 75, 100])
    return _filled(rng, 32 * rng.choice([1, 2, 3, 4, 8, 10, 16, 32]), side, side, layout=layout)


def draw_cases(rng):
    """One case of each kind."""

    def matrix(high=2**16):
        return _filled(rng, _size(rng, 2, high))

    def block(layout=""):
        return _filled(rng, _size(rng, 2, 512), _size(rng, 2, 512), layout=layout)

    turned, images = block((0, 2, 1)), _images(rng, "channels_last")
    return [
        cases.layer_norm_case("", matrix()),
        cases.layer_norm_backward_case("", matrix()),
        *(cases.plane_norm_cases("", cases.group_norm, _images(rng))[both] for both in (0, 1)),
        cases.plane_norm_cases("", cases.instance_norm, _images(rng))[1],
        cases.sum_case("", block(), rng.choice([[0], [1], [2], [0, 1], [0, 2]])),
        cases.add_case("", Operand(images.dtype, images.shape), images),
        *(model_cases.softmax_cases("", matrix(2**18))[both] for both in (0, 1)),
        model_cases.softmax_cases("", block(), 1)[1],
        model_cases.cross_entropy_cases("", rng.choice([matrix(2**18), block()]))[rng.randrange(2)],
        model_cases.contiguous_case("", rng.choice([turned, block((1, 0, 2))])),
        model_cases.stack_case("", matrix(), rng.randint(2, 8)),
        model_cases.swap_case("", matrix(1024)),
        model_cases.roll_case("", block(), (rng.randint(1, 9),), (rng.randrange(3),)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16, help="cases of each kind (default: 16)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, (device, target) = random.Random(options.seed), device_and_target()
    served, variants = [], []
    for case in [case for _ in range(options.rounds) for case in draw_cases(rng)]:
        try:
            variants += variants_of(case.ours, case.make("meta"), device)
            served.append(case)
        except Decline as reason:
            print(f"declined, {reason}: {case.name}")
    compile_in_parallel(variants, target)
    if not torch.cuda.is_available():
        print("no GPU: compiled for sm_90, timed nothing")
        return
    rows = []
    with status("timing cases") as show:
        for case in served:
            show(f"{len(rows) + 1} of {len(served)}")
            sets = timing.rotating_sets(case.make, "cuda", total_bytes=2**27)
            native = timing.device_time(case.run, sets)
            with xpu_extension.use_open_triton(strict=True):
                ours = timing.device_time(case.ours, sets)
            rows.append((ours / native, ours, case.bytes_moved / ours / 1e6, case.name))
    for row in sorted(rows, reverse=True):
        print("{:5.2f} of eager's time {:8.1f} us {:5.2f} TB/s  {}".format(*row))


if __name__ == "__main__":
    main()
