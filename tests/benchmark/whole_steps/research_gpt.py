"""A GPT as research code has it: the norms, the rotary embedding and the activation are plain functions."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.benchmark.whole_steps.steps import ADAMW, Training

HEAD_SIZE, SOFTCAP = 64, 30


def _norm(x):
    return F.rms_norm(x, x.shape[-1:])


def _rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos + second * sin, second * cos - first * sin], -1).type_as(x)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.projection = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.shares = nn.Parameter(torch.tensor([1.0, 0.1]))

    def forward(self, x, embedded, cos, sin):
        x = self.shares[0] * x + self.shares[1] * embedded
        query, key, value = self.qkv(_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(2)
        query, key = _rotate(_norm(query), cos, sin), _rotate(_norm(key), cos, sin)
        attended = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (query, key, value)), is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.relu(self.up(_norm(x))).square())


class GPT(nn.Module):
    """Gives its loss on predicting each next token."""

    def __init__(self, vocabulary, width, layers, length):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))
        frequencies = 1e-4 ** torch.linspace(0, 1, HEAD_SIZE // 2)
        self.register_buffer("angles", torch.arange(length)[:, None, None] * frequencies)

    def forward(self, tokens):
        x = embedded = _norm(self.embedding(tokens))
        cos, sin = self.angles.cos(), self.angles.sin()
        for layer in self.layers:
            x = layer(x, embedded, cos, sin)
        logits = SOFTCAP * torch.tanh(self.head(_norm(x)).float() / SOFTCAP)
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


def research_gpt(small):
    vocabulary, width, layers, batch, length = (67, HEAD_SIZE, 1, 1, 8) if small else (50304, 768, 12, 8, 1024)
    tokens = torch.randint(vocabulary, (batch, length))
    return Training(GPT(vocabulary, width, layers, length), lambda model: model(tokens), optimizer=ADAMW, clip=True)
