"""Whatever is changed after `fuse`, and after a first call, takes effect."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

from tests.verify.fusion.compare import check_agrees, fused_ops, with_fused_copy
from tests.verify.fusion.modules import WIDTH, Layer, mlp_with, norm_with, rms, rows
from xpu_extension import fuse


class Settings:
    eps = 1e-3


EPS, ACTIVATION, SETTINGS, DEFAULTS = 1e-3, F.silu, Settings(), Settings()


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a, self.b = base, nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


class Int8Linear(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.register_buffer("weight", (base.weight.detach() * 512).to(torch.int8))

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype) / 512)


def doubles_result(module, args, result):
    return result * 2


CHANGES = {
    "eps": (lambda layer: setattr(layer.norm, "eps", 0.5), 2),
    "weight's values": (lambda layer: layer.norm.weight.data.mul_(2), 2),
    "weight": (lambda layer: setattr(layer.norm, "weight", nn.Parameter(torch.randn(WIDTH))), 2),
    "scalar weight": (lambda layer: setattr(layer.norm, "weight", nn.Parameter(torch.tensor(3.0))), 1),
    "pruning": (lambda layer: prune.l1_unstructured(layer.norm, "weight", 0.5), 2),
    "parametrization": (lambda layer: parametrize.register_parametrization(layer.norm, "weight", nn.Tanh()), 1),
    "lora": (lambda layer: setattr(layer.mlp, "gate", LoRA(layer.mlp.gate)), 2),
    "quantised": (lambda layer: setattr(layer.mlp, "up", Int8Linear(layer.mlp.up)), 2),
    "broadcast up": (lambda layer: setattr(layer.mlp, "up", nn.Linear(WIDTH, 1)), 1),
    "gelu": (lambda layer: setattr(layer.mlp, "act", nn.GELU()), 2),
    "softplus": (lambda layer: setattr(layer.mlp, "act", nn.Softplus()), 1),
    "activation's forward": (lambda layer: setattr(layer.mlp.act, "forward", torch.tanh), 1),
    "hook": (lambda layer: layer.norm.register_forward_hook(doubles_result), 2),
    "hook on a linear": (lambda layer: layer.mlp.gate.register_forward_hook(doubles_result), 2),
    "hook on the activation": (lambda layer: layer.mlp.act.register_forward_hook(doubles_result), 1),
    "pre-hook": (lambda layer: layer.mlp.act.register_forward_pre_hook(lambda module, args: args[0] + 1), 1),
    "backward hook": (lambda layer: layer.mlp.act.register_full_backward_hook(lambda _, d, __: (d[0] * 2,)), 1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model(name, device):
    change, still_fused = CHANGES[name]
    pair = with_fused_copy(Layer(), device)
    check_agrees(*pair, rows(device))
    for layer in pair:
        torch.manual_seed(1)
        change(layer)
        layer.to(device)
    with fused_ops(device) as report:
        pair[1](rows(device))
    assert report.hits.total() == still_fused
    check_agrees(*pair, rows(device))


def test_a_hook_on_every_module_sees_the_activation(device):
    _, fused = with_fused_copy(Layer(), device)
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)), fused_ops(device):
        fused(rows(device))
    assert seen.count(fused.mlp.act) == 1


@pytest.mark.parametrize(
    ("build", "owner", "name", "value"),
    [
        (lambda: norm_with(lambda self, x: rms(x, EPS)), sys.modules[__name__], "EPS", 0.5),
        (lambda: norm_with(lambda self, x: rms(x, SETTINGS.eps)), SETTINGS, "eps", 0.5),
        (lambda: norm_with(lambda self, x: rms(x, DEFAULTS.eps)), Settings, "eps", 0.5),
        (
            lambda: mlp_with(lambda self, x: ACTIVATION(self.gate(x)) * self.up(x)),
            sys.modules[__name__],
            "ACTIVATION",
            F.gelu,
        ),
    ],
    ids=["number", "attribute", "class attribute", "function"],
)
def test_a_change_to_a_global(build, owner, name, value, device, monkeypatch):
    pair = with_fused_copy(build(), device)
    assert check_agrees(*pair, rows(device))
    monkeypatch.setattr(owner, name, value)
    assert check_agrees(*pair, rows(device))


@pytest.mark.parametrize("through", ["closure", "method"])
def test_a_change_to_what_a_stored_function_reads(through, device):
    class Owner:
        def normalise(self, x):
            return rms(x, self.eps)

    owner, module = Owner(), norm_with(lambda self, x: self.function(x))
    owner.eps = 1e-3
    module.function = owner.normalise if through == "method" else lambda x: rms(x, owner.eps)
    fuse(module.to(device))
    x = rows(device)
    for owner.eps in (1e-3, 0.5):
        with fused_ops(device):
            torch.testing.assert_close(module(x), rms(x, owner.eps))


def test_a_change_to_the_class(device):
    pair = with_fused_copy(norm_with(lambda self, x: rms(x)), device)
    assert check_agrees(*pair, rows(device))
    type(pair[0]).forward = lambda self, x: x * 2
    assert not check_agrees(*pair, rows(device))
