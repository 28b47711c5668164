"""The kinds of whole step. Each has a `model`, which may be replaced, as by its compiled version."""

import functools
import importlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn

from tests.benchmark.checks import is_small
from tests.benchmark.models.agreement import token_losses

ADAMW = functools.partial(torch.optim.AdamW, lr=1e-5)
FUSED_ADAMW = functools.partial(ADAMW, fused=True)
SGD = functools.partial(torch.optim.SGD, lr=1e-4, momentum=0.9, weight_decay=1e-4)


def library(name: str):
    """Imported by the workload that needs it, so that a missing one costs no other."""
    with suppress(ImportError):
        import tests.model_libraries  # noqa: F401
    return importlib.import_module(name)


class Step:
    model: nn.Module

    def step(self) -> torch.Tensor:
        raise NotImplementedError

    def loss_of(self, result: torch.Tensor) -> float:
        """What is compared with eager's, from a step's result. Call it outside any block."""
        return float(result)


class Training(Step):
    """Forward, backward, clipping if asked for, and the optimizer, once for each of `losses`."""

    def __init__(self, model, *losses: Callable[[nn.Module], torch.Tensor], optimizer, autocast=True, clip=False):
        self.model, self.losses, self.clip = model.train(), losses, clip
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = optimizer(self.parameters)
        self.device = self.parameters[0].device
        self.autocast = autocast and not is_small(self.device)  # a CPU may have to emulate bf16

    def step(self):
        return functools.reduce(torch.add, map(self._update, self.losses))

    def restart(self, weights: dict):
        self.model.load_state_dict(weights)
        self.optimizer.state.clear()

    def _update(self, loss_of_model):
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            loss = loss_of_model(self.model)
        loss.backward()
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach().clone()  # a CUDA graph overwrites its earlier results


@dataclass
class Inference(Step):
    """One forward pass. The mean magnitude of its output stands in for a loss."""

    model: nn.Module
    output: Callable[[nn.Module], torch.Tensor]

    @torch.no_grad()
    def step(self):
        return self.output(self.model)

    def loss_of(self, result):
        return float(result.float().abs().mean())


@dataclass
class Sampling(Step):
    """Draws `tokens` new tokens. Rounding can change a draw, so the loss is eager's on whichever were drawn."""

    model: nn.Module
    prompt: torch.Tensor
    tokens: int

    def __post_init__(self):
        self.mask = torch.ones_like(self.prompt)

    def step(self):
        lengths = {"min_new_tokens": self.tokens, "max_new_tokens": self.tokens}
        return self.model.generate(
            self.prompt, attention_mask=self.mask, do_sample=True, top_p=0.9, top_k=50, pad_token_id=0, **lengths
        )

    def loss_of(self, result):
        return float(token_losses(self, result[:, -self.tokens :])[0])
