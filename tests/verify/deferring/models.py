"""A tiny language model, and how its deferring copy is held to it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from xpu_extension import compile, fuse, use_open_triton

DEFERRED, KERNEL, CLASSES = "deferred_logits", "linear_cross_entropy", 19


def next_token_loss(logits, tokens):
    return F.cross_entropy(logits[:, :-1].float().reshape(-1, CLASSES), tokens[:, 1:].flatten())


class Model(nn.Module):
    """Gives its logits, or with `labels` its loss and its logits."""

    def __init__(self, tied=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, 4), nn.Linear(4, CLASSES)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, labels=None):
        logits = self.head(self.embedding(tokens).sin())
        return logits if labels is None else (next_token_loss(logits, labels), logits)


def fused(model):
    fuse(model, defer_logits=True)
    return model


def compiled(model):
    return compile(model, defer_logits=True)


def tokens_on(device, length=4):
    return torch.randint(CLASSES, (2, length), device=device)


def reasons(report):
    """Why logits were computed."""
    return {reason for name, reason in report.fallbacks if name == DEFERRED}


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def compare(program, device, model=None, change=fused, tolerance=1e-5, serves=False):
    """`program(model, tokens)` gives the same results and gradients on a changed copy. Returns that run's report.

    Unless the block `serves` the loss's kernel, it only counts, which saves the interpreter's time.
    """
    model, tokens = (model or Model()).to(device), tokens_on(device)
    ours = change(copy.deepcopy(model))
    idle = {"include": []} | ({} if serves or device.type != "cpu" else {"exclude": KERNEL})
    with use_open_triton(device=device.type, **idle) as report:
        results = program(ours, tokens)
    expected = program(model, tokens), gradients(model)
    torch.testing.assert_close((results, gradients(ours)), expected, rtol=tolerance, atol=tolerance)
    return report
