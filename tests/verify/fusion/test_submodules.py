"""A submodule may return anything and change anything, and still runs once."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.verify.fusion.compare import fused_ops
from tests.verify.fusion.modules import WIDTH, mlp_with, rows
from xpu_extension import fuse


class Tagged(Tensor):
    pass


def halved_if(test):
    def forward(self, x):
        gate, up = self.gate(x), self.up(x)
        y = self.down(F.silu(gate) * up)
        return y * 0.5 if test(self, up, y) else y

    return forward


def or_its_input(self, x):
    y = self.down(F.silu(self.gate(x)) * self.up(x))
    return x if y is None else y


SURPRISES = {
    "type": (halved_if(lambda self, up, y: type(up) is not Tensor), "up", lambda mlp, y: y.as_subclass(Tagged)),
    "instance": (halved_if(lambda self, up, y: isinstance(y, Tagged)), "down", lambda mlp, y: y.as_subclass(Tagged)),
    "dtype": (halved_if(lambda self, up, y: y.dtype != torch.float32), "down", lambda mlp, y: y.half()),
    "side effect": (halved_if(lambda self, up, y: self.halves), "up", lambda mlp, y: setattr(mlp, "halves", True)),
}


def check_same(module, x):
    """Each submodule runs as often as in the original, and leaves the input the same. Returns the second report."""
    calls = []
    for name in ("gate", "up", "down"):
        getattr(module, name).register_forward_pre_hook(lambda *args, name=name: calls.append(name))
    for enabled in (True, True, False):
        module.halves, given = False, x.clone()
        with fused_ops(x.device) as report:
            y = module(given) if enabled else type(module).forward(module, given)
        if enabled:
            ours, last = (y, given), report
            calls.append(torch.stack([y.sum(), given.sum()]).tolist())
    torch.testing.assert_close(ours, (y, given))
    assert calls[:3] == calls[4:7] == calls[8:] == ["gate", "up", "down"]
    assert calls[3] == pytest.approx(calls[7], rel=1e-3)
    return last


@pytest.mark.parametrize("name", SURPRISES)
def test_what_the_trace_did_not_foresee(name, device):
    forward, child, change = SURPRISES[name]
    module = mlp_with(forward).to(device)
    module.halves = False
    assert fuse(module)
    getattr(module, child).register_forward_hook(lambda _, __, y: change(module, y))
    report = check_same(module, rows(device))
    assert list(report.fallbacks) == [("fused_activation", "a submodule's result or side effect was not foreseen")]


def test_a_result_of_none(device):
    class Nothing(nn.Linear):
        def forward(self, x):
            return None

    module = mlp_with(or_its_input)
    module.down = Nothing(1, 1)
    assert fuse(module.to(device))
    assert check_same(module, rows(device)).fallbacks


def test_a_gate_that_is_the_input_which_up_overwrites(device):
    module = mlp_with(lambda self, x: self.down(F.silu(self.gate(x)) * self.up(x)))
    module.gate, module.up = nn.Identity(), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH))
    assert fuse(module.to(device))
    with torch.no_grad():
        assert check_same(module, rows(device)).fallbacks


def test_only_a_new_result_may_be_overwritten():
    module = mlp_with(lambda self, x: self.down(F.silu(self.gate(x), True) * self.up(x)))
    assert fuse(module)
    module.gate = nn.Identity()
    assert not fuse(module)


def test_random_numbers_are_never_drawn_twice():
    def forward(self, x):
        y = self.down(F.dropout(F.silu(self.gate(x)) * self.up(x), 0.5, self.training))
        return y.to(y.dtype)

    module = mlp_with(forward)
    assert "random numbers" in fuse(module).near_misses[0].reason
    assert fuse(module.eval())
