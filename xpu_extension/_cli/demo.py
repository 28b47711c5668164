"""Train a small transformer with and without the overrides."""

import argparse
import copy
import statistics
import time
from typing import NamedTuple

import torch
from torch import nn

from .._dispatch.api import use_open_triton


class _Size(NamedTuple):
    batch: int
    length: int
    width: int
    layers: int
    steps: int
    dtype: torch.dtype
    tolerance: float
    """The relative difference in loss that rounding in `dtype` can explain."""


_ON_ACCELERATOR = _Size(batch=128, length=512, width=256, layers=4, steps=12, dtype=torch.bfloat16, tolerance=2e-2)
_IN_INTERPRETER = _Size(batch=2, length=8, width=32, layers=2, steps=3, dtype=torch.float32, tolerance=1e-4)
_VOCABULARY = 64


def _transformer(size: _Size) -> nn.Module:
    heads = max(1, size.width // 64)
    layers = [
        nn.TransformerEncoderLayer(size.width, heads, 4 * size.width, dropout=0, batch_first=True, norm_first=True)
        for _ in range(size.layers)
    ]
    head = nn.LayerNorm(size.width), nn.Linear(size.width, _VOCABULARY)
    return nn.Sequential(nn.Embedding(_VOCABULARY, size.width), *layers, *head)


def _train(model: nn.Module, tokens: torch.Tensor, steps: int) -> tuple[list[float], float]:
    """Returns each step's loss and the median step time, which leaves compilation out."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    targets = ((tokens + 1) % _VOCABULARY).flatten()
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if the two runs disagree."


def main(options: argparse.Namespace) -> int:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    interpreted = device.type == "cpu"
    size = _IN_INTERPRETER if interpreted else _ON_ACCELERATOR
    where = "the CPU, in Triton's interpreter" if interpreted else torch.get_device_module(device).get_device_name()
    print(f"Training a {size.layers}-layer transformer for {size.steps} steps, both ways, on {where}.\n", flush=True)

    torch.manual_seed(0)
    model = _transformer(size).to(device, size.dtype)
    tokens = torch.randint(_VOCABULARY, (size.batch, size.length), device=device)
    native_losses, native_seconds = _train(copy.deepcopy(model), tokens, size.steps)
    with use_open_triton(device=device) as report:
        losses, seconds = _train(model, tokens, size.steps)

    print(report, "\n\nstep  PyTorch loss  Triton loss")
    pairs = list(zip(native_losses, losses, strict=True))
    for step, (native, ours) in enumerate(pairs, 1):
        print(f"{step:>4}  {native:>12.6f}  {ours:>11.6f}")
    if not report.hits:
        print("\nNo Triton kernel ran, so there is nothing to compare.")
        return 0
    differences = [abs(ours - native) / native for native, ours in pairs]
    agree = all(difference <= size.tolerance for difference in differences)
    print(
        f"\nThe losses {'agree' if agree else 'DISAGREE'}: the largest relative difference is {max(differences):.1e}."
    )
    if interpreted:
        print("There is no GPU here, so no speed-up to show: the interpreter is for checking.")
    else:
        times = f"{native_seconds * 1e3:.1f} ms on PyTorch and {seconds * 1e3:.1f} ms on Triton"
        print(f"A step takes {times}: a speed-up of {native_seconds / seconds:.2f}x.")
    return 0 if agree else 1
