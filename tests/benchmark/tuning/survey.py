"""Times random shapes of every op against eager, to find inputs that a heuristic serves badly.

Run `python -m tests.benchmark.tuning.survey`. It prints the cases from the worst to the best.
"""

import argparse
import random
import re

import torch

import xpu_extension
from tests.benchmark import timing
from tests.benchmark.tuning.sweep import compile_in_parallel, device_and_target
from tests.plans import variants_of
from tests.verify.op_rows import exports
from xpu_extension._base.progress import status
from xpu_extension.ops.core.plan import Decline


def draw_cases(seed, rounds):
    """Each file draws from a generator of its own, so that a new op changes no other's shapes."""
    for module, survey in exports("survey").items():
        rng = random.Random(f"{seed} {module.rpartition('.')[2]}")
        for _ in range(rounds):
            yield from survey(rng)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases' names")
    parser.add_argument("--rounds", type=int, default=16, help="cases of each kind (default: 16)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    device, target = device_and_target()
    served, variants = [], []
    for case in filter(lambda case: re.search(options.pattern, case.name), draw_cases(options.seed, options.rounds)):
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
