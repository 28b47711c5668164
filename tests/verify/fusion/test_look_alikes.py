"""What computes anything else is left alone, always or for those calls in which it does."""

import contextvars
import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.verify.fusion.compare import check_agrees, fused_ops, step, with_fused_copy
from tests.verify.fusion.modules import WIDTH, mlp_with, norm_with, rms, rows, tanh_gelu
from xpu_extension import fuse

SEEN, CALLS, TICKETS = [], 0, itertools.count()
SCALE = contextvars.ContextVar("scale", default=1)


def mean_square(x, dim=-1):
    return x.pow(2).mean(dim, keepdim=True)


def counts_on_self(self, x):
    self.calls += 1
    return x * torch.rsqrt(mean_square(x) + self.eps)


def appends_to_own_list(self, x):
    self.seen.append(1)
    return x * torch.rsqrt(mean_square(x) + self.eps)


def appends_to_global_list(self, x):
    SEEN.append(1)
    return x * torch.rsqrt(mean_square(x) + self.eps)


def counts_in_global(self, x):
    global CALLS
    CALLS += 1
    return x * torch.rsqrt(mean_square(x) + self.eps)


def takes_a_ticket(self, x):
    next(TICKETS)
    return x * torch.rsqrt(mean_square(x) + self.eps)


NORMS = {
    "eps outside the root": lambda self, x: x / (mean_square(x).sqrt() + self.eps) * self.weight,
    "unbiased": lambda self, x: (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + self.eps).rsqrt(),
    "variance, not centred": lambda self, x: x * (x.var(-1, unbiased=False, keepdim=True) + self.eps).rsqrt(),
    "another axis": lambda self, x: rms(x, dim=0) * self.weight,
    "two axes": lambda self, x: rms(x - x.mean(0, keepdim=True)) * self.weight,
    "sum": lambda self, x: x * (x.pow(2).sum(-1, keepdim=True) + self.eps).rsqrt() * self.weight,
    "2 + weight": lambda self, x: rms(x) * (2 + self.weight),
    "extra scale": lambda self, x: rms(x) * self.weight * 1.0001,
    "residual": lambda self, x: rms(x) * self.weight + x,
    "clamp": lambda self, x: x * torch.rsqrt(mean_square(x).clamp(min=self.eps)) * self.weight,
    "clamp out of reach": lambda self, x: (x * torch.rsqrt(mean_square(x) + self.eps)).clamp(-1e4, 1e4),
    "detach": lambda self, x: x * torch.rsqrt(mean_square(x).detach() + self.eps) * self.weight,
    "rounds to half": lambda self, x: rms(x).half().float() * self.weight,
    "rounds by adding": lambda self, x: rms(x) + 4096 - 4096,
    "data branch": lambda self, x: x * torch.rsqrt(mean_square(x) + self.eps) if x.abs().max() < 1e4 else x,
    "noise": lambda self, x: x * torch.rsqrt(mean_square(x) + self.eps) + torch.randn_like(x),
    "python randomness": lambda self, x: x * torch.rsqrt(mean_square(x) + self.eps) if random.random() < 2 else x,
    "context variable": lambda self, x: x * torch.rsqrt(mean_square(x) + self.eps) * SCALE.get(),
    "another cubic": lambda self, x: tanh_gelu(x, 0.0447),
    "another slope": lambda self, x: x * torch.sigmoid(1.7 * x),
    "gelu plus one": lambda self, x: tanh_gelu(x) + 1,
}
MLPS = {
    "sigmoid gate": lambda self, x: self.down(torch.sigmoid(self.gate(x)) * self.up(x)),
    "up + 1": lambda self, x: self.down(F.silu(self.gate(x)) * (self.up(x) + 1)),
    "two activations": lambda self, x: self.down(F.silu(self.gate(x)) * F.silu(self.up(x))),
    "scaled": lambda self, x: self.down(F.silu(self.gate(x)) * self.up(x) * 0.5),
}


@pytest.mark.parametrize("name", [*NORMS, *MLPS])
def test_left_alone_with_a_reason(name, device):
    module = (norm_with(NORMS[name]) if name in NORMS else mlp_with(MLPS[name])).to(device)
    fused, x = copy.deepcopy(module), rows(device)
    found = fuse(fused)
    assert not found
    assert [bool(miss.reason) for miss in found.near_misses] == [True]
    torch.manual_seed(1)
    with fused_ops(device) as report:
        ours = step(fused, x)
    torch.manual_seed(1)
    torch.testing.assert_close(ours, step(module, x), rtol=0, atol=0)
    assert not report.hits


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (counts_on_self, lambda module: module.calls),
        (appends_to_own_list, lambda module: len(module.seen)),
        (appends_to_global_list, lambda module: len(SEEN)),
        (counts_in_global, lambda module: CALLS),
        (takes_a_ticket, lambda module: int(repr(TICKETS).strip("count()"))),
    ],
)
def test_side_effects_happen_once_a_call_and_not_in_fuse(forward, count, device):
    module = norm_with(forward).to(device)
    module.calls, module.seen = 0, []
    before, found = count(module), fuse(module)
    assert (len(found), len(found.near_misses), count(module)) == (0, 1, before)
    with fused_ops(device):
        module(module(rows(device)))
    assert count(module) == before + 2


@pytest.mark.parametrize(
    ("is_usual", "other"),
    [
        (lambda x: x.shape[0] == 2, lambda x: x[:1]),
        (lambda x: x.size(0) > 1, lambda x: x[:1]),
        (lambda x: x.dim() == 3, lambda x: x[0]),
        (lambda x: x.dtype == torch.float32, lambda x: x.bfloat16()),
    ],
    ids=["shape", "size", "rank", "dtype"],
)
def test_a_branch_on_the_input_is_taken_at_each_call(is_usual, other, device):
    module, fused = with_fused_copy(norm_with(lambda self, x: rms(x) if is_usual(x) else rms(x) * 2), device)
    for _ in range(2):
        assert check_agrees(module, fused, rows(device))
        assert not check_agrees(module, fused, other(rows(device)))


def test_a_branch_on_the_training_flag(device):
    module, fused = with_fused_copy(norm_with(lambda self, x: rms(x) if self.training else rms(x) * 2), device)
    for training in (True, False, True):
        assert bool(check_agrees(module.train(training), fused.train(training), rows(device))) == training


def test_dropout_draws_the_same_numbers(device):
    module = mlp_with(lambda self, x: F.dropout(F.silu(self.gate(x)) * self.up(x), 0.5, self.training))
    x, results = rows(device), []
    for one in with_fused_copy(module, device):
        torch.manual_seed(1)
        with fused_ops(device):
            results.append(one(x))
    torch.testing.assert_close(*results)


def test_a_submodule_that_returns_a_tuple(device):
    class WithExtra(nn.Linear):
        def forward(self, x):
            return super().forward(x), None

    def forward(self, x):
        gate = self.gate(x)
        return F.silu(gate[0] if isinstance(gate, tuple) else gate) * self.up(x)

    module = mlp_with(forward)
    module.gate = WithExtra(WIDTH, WIDTH)
    assert not check_agrees(*with_fused_copy(module, device), rows(device))


def test_instance_norm_with_running_statistics():
    found = fuse(nn.InstanceNorm2d(WIDTH, track_running_stats=True))
    assert not found
