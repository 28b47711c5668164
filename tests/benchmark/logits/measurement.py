"""Ways to train without holding the logits. Each row and column needs a fresh process."""

import statistics
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import xpu_extension
from tests.benchmark.checks import is_small, overrides
from tests.benchmark.models.steps import clock, kernel_ms, measure_step, use_caches
from tests.benchmark.whole_steps.measurement import first_steps, release_memory
from tests.benchmark.whole_steps.steps import Step
from tests.benchmark.whole_steps.workloads import WORKLOADS

LAYERS = {
    "x".join(map(str, sizes)): sizes for sizes in ((8192, 1024, 151936), (8192, 4096, 128256), (16384, 768, 50257))
}
STEPS = "qwen3_sft", "llama_lora"
LONGEST, BUDGET_BYTES, LENGTH_STEP = "longest sequence", 16e9, 256
ROUNDS = 9


def _eager_loss(x, matrix, target):
    """As transformers has it: in fp32, and with the logits returned beside the loss."""
    loss = F.cross_entropy((logits := F.linear(x, matrix)).float(), target)
    loss.logits = logits
    return loss


def _liger_loss(x, matrix, target):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(matrix, x, target)


LOSSES = {"native": _eager_loss, "liger": _liger_loss, "ours": xpu_extension.linear_cross_entropy}


class OutputLayer(Step):
    """Forward and backward. The gradients' norms join the loss that is compared with eager's."""

    def __init__(self, loss, rows, features, classes):
        torch.manual_seed(0)
        tensors = torch.randn(rows, features), torch.randn(classes, features) * features**-0.5
        self.model = nn.ParameterList(tensor.bfloat16() for tensor in tensors)
        self.loss, self.target = loss, torch.randint(classes, (rows,))

    def step(self):
        self.model.zero_grad()
        (loss := self.loss(*self.model, self.target)).backward()
        return loss.detach()

    def figures(self):
        return [float(self.step()), *(float(parameter.grad.norm(dtype=torch.float32)) for parameter in self.model)]


def _with_liger(model):
    import liger_kernel.transformers

    inner = next(module for module in model.modules() if "lm_head" in dict(module.named_children()))
    getattr(liger_kernel.transformers, f"apply_liger_kernel_to_{inner.config.model_type}")(model=inner)


CHANGES = {
    "native": lambda model: None,
    "liger": _with_liger,
    "fused": lambda model: xpu_extension.fuse(model, defer_logits=True),
    "undeferred": lambda model: xpu_extension.compile(model, defer_logits=False),
    "compiled": xpu_extension.compile,
}


def measure(name: str, column: str, device: str, cache: Path) -> Iterator[dict]:
    """Yields twice, as a whole step's measurement does."""
    use_caches(cache)
    block, start, inputs = nullcontext, clock(device), 0
    if name in LAYERS:
        with torch.device(device):
            sizes = [size.bit_length() for size in LAYERS[name]] if is_small(device) else LAYERS[name]
            workload = OutputLayer(LOSSES[column], *sizes)
        inputs = sum(parameter.nbytes for parameter in workload.model)
        entry = {"losses": workload.figures(), "first_step_s": clock(device) - start}
        workload.model.zero_grad()
    else:
        workload = WORKLOADS[STEPS[0] if name == LONGEST else name].build(device, is_small(device))
        CHANGES[column](workload.model)
        block = nullcontext if column in ("native", "liger") else lambda: overrides(device)
        if name == LONGEST:
            with block():
                entry = {"tokens": longest_sequence(workload, device), "first_step_s": clock(device) - start}
            yield entry | {"is_complete": True}
            return
        entry = first_steps(workload, block, device, start)
    yield entry | {"held_bytes": release_memory(device)}
    with block():
        steps = [measure_step(workload, device) for _ in range(2 if is_small(device) else 1 + ROUNDS)][1:]
        entry = {key: statistics.median(step[key] for step in steps) for key in steps[0]}
        if not is_small(device):
            entry |= {"peak_bytes": entry["peak_bytes"] - inputs, "device_ms": kernel_ms(workload.step, device)}
    yield entry


def longest_sequence(workload, device):
    """The most tokens in one sequence whose step, with the optimizer's state, peaks within the budget.

    The peak is nearly linear in the length, so this follows the secant until the next length is too long.
    """

    def peak(length):
        tokens = torch.randint(workload.model.config.vocab_size, (1, length), device=device)
        torch._dynamo.maybe_mark_dynamic(tokens, 1)  # one capture for all lengths
        workload.losses = [lambda model: model(input_ids=tokens, labels=tokens, use_cache=False).loss]
        return measure_step(workload, device)["peak_bytes"]

    peak(2048)  # makes the optimizer's state
    peaks = {length: peak(length) for length in (2048, 3072)}
    while True:
        (short, low), (long, high) = sorted(peaks.items())[-2:]
        fitting = max(length for length in peaks if peaks[length] <= BUDGET_BYTES)
        too_long = min([length for length in peaks if length > fitting], default=2 * long)
        if too_long - fitting == LENGTH_STEP:
            return fitting
        guess = long + (BUDGET_BYTES - high) * (long - short) / max(high - low, 1)
        length = int(min(max(guess // LENGTH_STEP * LENGTH_STEP, fitting + LENGTH_STEP), too_long - LENGTH_STEP))
        peaks[length] = peak(length)
