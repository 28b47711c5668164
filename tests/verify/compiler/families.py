"""Tiny models of the families in transformers and timm, compiled, against eager.

    python -m tests.verify.compiler.families [--device cuda] [--jobs 16] [--uses training ...] [FAMILY ...]

A family is a model type of transformers, or "timm/" and a module of timm. Without any, it runs all that it can build.
"""

import argparse
import copy
import functools
import multiprocessing
import signal
import time
import warnings
from collections import Counter
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tests.model_libraries import transformers
from tests.verify.compiler.against_eager import fusing
from tests.verify.compiler.tiny_models import BATCH, LENGTH, every_family, tiny
from xpu_extension import StrictError, compile, explain


class Use(NamedTuple):
    trains: bool = True
    autocast: bool = False
    shapes: tuple = ((BATCH, LENGTH),)


USES = {
    "training": Use(),
    "inference": Use(trains=False),
    "autocast": Use(autocast=True),
    "shapes": Use(shapes=((BATCH, LENGTH), (3, 11), (5, 6))),
}
# A model with complex ops cannot run in a strict block, so its fallbacks are held to these instead.
REASONS_WITH_COMPLEX_OPS = {
    "complex dtype",
    "lazily negated, conjugated or zero tensor",
    "empty tensor",
    "native is faster",
}


def _step(model, inputs, use, device):
    """The first two outputs, such as loss and logits, the gradients and the buffers, each as one vector."""
    with torch.set_grad_enabled(use.trains), torch.autocast(device.type, torch.bfloat16, enabled=use.autocast):
        output = model(**inputs)
    outputs = [one for one in tree_leaves(output) if isinstance(one, torch.Tensor) and one.is_floating_point()]
    outputs = [one for one in outputs if one.requires_grad == use.trains][:2]
    parts = [[one] for one in outputs]
    if use.trains:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        parts.append(torch.autograd.grad(outputs[0].float().sin().sum(), weights, materialize_grads=True))
    parts.append([*model.buffers(), outputs[0].new_ones(1)])
    return [torch.cat([one.detach().flatten().double().nan_to_num(1e6, 1, -1) for one in part]) for part in parts]


def _results(model, batches, use, device):
    torch.manual_seed(1)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        return [one for inputs in batches for one in _step(model.train(use.trains), inputs, use, device)]


def _nudged(model, by):
    model = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in filter(torch.is_floating_point, model.parameters()):
            parameter *= 1 + by * torch.randn_like(parameter)
    return model


class Trial:
    """Making one raises if the family cannot be built, or cannot be used so in eager."""

    def __init__(self, family, use, device):
        self.model, inputs = tiny(family, device)
        batches = [inputs(*shape) for shape in use.shapes]
        self.device, self.results = device, functools.partial(_results, batches=batches, use=use, device=device)
        # It may stray about as far as eager does when the weights' last bits change.
        last_bits, times = (2**-8, 3) if use.autocast else (2**-22, 10)
        nudged = [_nudged(self.model, last_bits) for _ in range(3)]
        self.expected = self.results(copy.deepcopy(self.model))
        self.allowed = [
            (2**-8 if use.autocast else 1e-5) * wanted.norm() + times * max((one - wanted).norm() for one in near)
            for wanted, *near in zip(self.expected, *map(self.results, nudged), strict=True)
        ]

    def _compiled_results(self, strict):
        self.compiled = compile(copy.deepcopy(self.model))
        with fusing(self.device, strict=strict) as report:
            results = self.results(self.compiled)
        assert strict or {reason for _, reason in report.fallbacks} <= REASONS_WITH_COMPLEX_OPS, str(report)
        return results

    def check(self):
        try:
            ours = self._compiled_results(strict=True)
        except StrictError as error:
            if "complex dtype" not in str(error):  # Triton has none, so PyTorch runs those ops between the groups
                raise
            ours = self._compiled_results(strict=False)
        for index, (got, wanted, allowed) in enumerate(zip(ours, self.expected, self.allowed, strict=True)):
            error = (got - wanted).norm()
            assert error <= allowed, f"result {index} is off by {error:.2g} of {wanted.norm():.2g}, over {allowed:.2g}"


class OutOfTime(BaseException):
    """No `Exception`, or it would be taken for a failure to capture."""


def _give_up(signal_number, frame):
    raise OutOfTime


def _verdict(family, use, device):
    try:
        trial = Trial(family, use, device)
    except Exception as error:
        return "not built", repr(error)
    try:
        trial.check()
    except Exception as error:
        return "FAILED", repr(error)
    explanation = explain(trial.compiled)
    return "passed", " ".join([str(explanation).splitlines()[0], *explanation.notes[:1]])


def _run(options, case):
    start = time.monotonic()
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(options.limit)
    try:
        verdict, details = _verdict(case[0], USES[case[1]], options.device)
    except OutOfTime:
        verdict, details = "too slow", ""
    signal.alarm(0)
    torch.compiler.reset()
    print(f"{verdict:<10}{case[0]:<32}{case[1]:<10}{time.monotonic() - start:4.0f} s  {details[:300]}", flush=True)
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--uses", nargs="+", choices=USES, default=USES)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--limit", type=int, default=300, help="seconds for one use of one family")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    cases = [(family, use) for use in options.uses for family in options.families or every_family()]
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=50) as pool:
        totals = Counter(pool.imap_unordered(functools.partial(_run, options), cases))
    print(dict(totals))
    return bool(totals["FAILED"] or not totals["passed"])


if __name__ == "__main__":
    raise SystemExit(main())
