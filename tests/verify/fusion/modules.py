"""Small modules to fuse. A stored model in test_copies.py refers to `LlamaRMSNorm` here by name."""

import math

import torch
from torch import nn

WIDTH = 64
EPS = 1e-3
"""Large enough to show where it is added."""
ROOT_TWO_OVER_PI = math.sqrt(2 / math.pi)


def rms(x, eps=EPS, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(ROOT_TWO_OVER_PI * (x + cubic * torch.pow(x, 3.0))))


class LlamaRMSNorm(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(width)), EPS

    def forward(self, hidden):
        return self.weight * rms(hidden.float(), self.eps).to(hidden.dtype)


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = LlamaRMSNorm(), GatedMLP()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def norm_with(forward):
    """Every one has the same class name, which must count for nothing."""
    module = type("LlamaRMSNorm", (LlamaRMSNorm,), {"forward": forward})()
    module.bias = nn.Parameter(torch.randn(WIDTH))
    return module


def mlp_with(forward):
    module = type("GatedMLP", (GatedMLP,), {"forward": forward})()
    module.both = nn.Linear(WIDTH, 2 * WIDTH)
    return module


def randomised(module):
    """Weights of one and biases of zero would hide a mix-up."""
    for parameter in module.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) * 0.2
    return module


def rows(device, dtype=torch.float32):
    return (torch.randn(2, 8, WIDTH) + 0.5).to(device, dtype)


def images(device, dtype=torch.float32, memory_format=torch.channels_last):
    return (torch.randn(2, WIDTH, 4, 4) + 0.5).to(device, dtype, memory_format=memory_format)
