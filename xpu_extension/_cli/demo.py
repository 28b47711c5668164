"""Train a small transformer on PyTorch, in a block, and compiled."""

import argparse
import copy
import statistics
import time
from typing import NamedTuple

import torch
from torch import nn

from .._compiler.api import compile, explain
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


class _Run(NamedTuple):
    losses: list[float]
    first_seconds: float
    median_seconds: float
    """Of a step. The median leaves compilation out."""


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


def _train(model: nn.Module, tokens: torch.Tensor, steps: int) -> _Run:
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
    return _Run(losses, seconds[0], statistics.median(seconds))


def _print_losses(runs: dict[str, _Run]) -> None:
    print("step" + "".join(f"{name + ' loss':>14}" for name in runs))
    for step, losses in enumerate(zip(*(run.losses for run in runs.values()), strict=True), 1):
        print(f"{step:>4}" + "".join(f"{loss:>14.6f}" for loss in losses))


def _print_times(runs: dict[str, _Run]) -> None:
    print(f"\n{'':<8}{'first step':>12}{'median step':>13}{'speed-up':>10}")
    for name, run in runs.items():
        speedup = runs["PyTorch"].median_seconds / run.median_seconds
        print(f"{name:<8}{run.first_seconds:>10.1f} s{run.median_seconds * 1e3:>10.1f} ms{speedup:>9.2f}x")
    print("\nA first step waits for any kernel that is not in the cache yet.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if the runs disagree."


def main(options: argparse.Namespace) -> int:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    interpreted = device.type == "cpu"
    size = _IN_INTERPRETER if interpreted else _ON_ACCELERATOR
    where = "the CPU, in Triton's interpreter" if interpreted else torch.get_device_module(device).get_device_name()
    print(f"Training a {size.layers}-layer transformer for {size.steps} steps, three ways, on {where}.\n", flush=True)

    torch.manual_seed(0)
    model = _transformer(size).to(device, size.dtype)
    tokens = torch.randint(_VOCABULARY, (size.batch, size.length), device=device)
    runs = {"PyTorch": _train(copy.deepcopy(model), tokens, size.steps)}

    with use_open_triton(device=device) as report:
        runs["block"] = _train(copy.deepcopy(model), tokens, size.steps)
    print(f"In a block, `with use_open_triton():`\n\n{report}\n", flush=True)
    if not report.hits:
        print("No Triton kernel ran, so there is nothing to compare.")
        return 0

    with use_open_triton(device=device):  # for the loss and the optimizer, which are outside the model
        runs["compile"] = _train(compile(model), tokens, size.steps)
    print(f"After `compile(model)`:\n\n{explain(model)}\n")

    _print_losses(runs)
    native = runs["PyTorch"].losses
    gaps = [
        abs(loss / expected - 1) for run in runs.values() for loss, expected in zip(run.losses, native, strict=True)
    ]
    agree = all(gap <= size.tolerance for gap in gaps)
    print(f"\nThe losses {'agree' if agree else 'DISAGREE'}: the largest relative difference is {max(gaps):.1e}.")
    if interpreted:
        print("There is no GPU here, so no speed-up to show: the interpreter is for checking.")
    else:
        _print_times(runs)
    return 0 if agree else 1
