"""A layer that repeats is traced once, and the graph is the one that tracing every layer gives."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import xpu_extension
from tests.verify.compiler import harness
from tests.verify.compiler.against_eager import assert_close, check, rows, step, with_compiled_copy
from xpu_extension._compiler import capture, layers, templates


class Layer(nn.Module):
    def __init__(self, body, index):
        super().__init__()
        self.body, self.index, self.linear, self.norm = body, index, nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        return self.body(self, x)


class Stack(nn.Module):
    def __init__(self, body, between=lambda x: x):
        super().__init__()
        self.layers, self.between = nn.ModuleList(Layer(body, index) for index in range(3)), between

    def forward(self, x):
        x = x + 1
        for layer in self.layers:
            x = self.between(layer(x))
        return x


@pytest.fixture
def traces(monkeypatch):
    """Of the latest capture: how many layers came from templates, and the ops of its graphs."""
    monkeypatch.setattr(layers, "FEWEST_SPARED", 1)
    found = {}

    def expand(module):
        found["copies"] = len(module.graph.find_nodes(op="call_function", target=templates._FORWARD))
        found["ops"] = Counter()
        templates.expand(module)

    def compiled_graph(module, role, *others, real=capture.CompiledGraph):
        found["ops"].update((role, node.target) for node in module.graph.nodes if node.op == "call_function")
        return real(module, role, *others)

    monkeypatch.setattr(capture, "expand", expand)
    monkeypatch.setattr(capture, "CompiledGraph", compiled_graph)
    return found


def gated(self, x):
    return self.linear(x).tanh() * x


def without_gradient(self, x):
    with torch.no_grad():
        scale = self.linear(x).sigmoid()
    return self.linear(x) * scale


def in_fp32(self, x):
    with torch.autocast(x.device.type, enabled=False):
        return self.linear(x.float()) * x


def switches_gradients_off(self, x):
    torch.set_grad_enabled(False)
    return x * 2


def switched_on(x):
    torch.set_grad_enabled(True)
    return x + 1


def compare(model, device, *args):
    eager, compiled = with_compiled_copy(model, device)
    with xpu_extension.use_open_triton(False):
        assert_close(step(compiled, *args), step(eager, *args))
    assert not compiled.forward.captured.uncaptured


COPIED = {
    "plain": Stack(gated),
    "running statistics": Stack(lambda self, x: F.relu(self.norm(self.linear(x)) + x, inplace=True)),
    "checkpoint": Stack(lambda self, x: checkpoint(gated, self, x, use_reentrant=False)),
    "part without a gradient": Stack(without_gradient),
    "leaves gradients off": Stack(switches_gradients_off, switched_on),
    "constant": Stack(lambda self, x: gated(self, x) * torch.tensor([1.0, 2] * 4, device=x.device)),
    "output changed later": Stack(gated, lambda x: x.mul_(2)),
    "takes a slice": Stack(lambda self, x: gated(self, x) + x[-1], lambda x: torch.cat([x * 2, x])[3:7]),
    "two outputs": Stack(lambda self, x: (gated(self, x), x > 0), lambda pair: pair[0] * pair[1]),
}


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("name", COPIED)
def test_the_graph_is_that_of_tracing_every_layer(name, trains, traces, device, monkeypatch):
    x = rows(device)
    with torch.set_grad_enabled(trains):
        compare(copy.deepcopy(COPIED[name]), device, x)
        copies, ops = traces["copies"], traces["ops"]
        torch.compiler.reset()
        monkeypatch.setattr(capture, "outline_layers", lambda module: [])
        compare(copy.deepcopy(COPIED[name]), device, x)
    assert copies >= 2 and not traces["copies"]
    assert ops == traces["ops"]


TRACED_EACH = {
    "other numbers": Stack(lambda self, x: (x * [0.0, -0.0, 0][self.index]).signbit() + x),
    "returns a view": Stack(lambda self, x: x.sin_().t()),
    "changes its input": Stack(lambda self, x: x.mul_(2) + 1),
    "returns two views": Stack(lambda self, x: (y := x * 2, y[0]), lambda pair: pair[0].add_(1) * pair[1]),
    "an output without a gradient": Stack(lambda self, x: (x.sin(), x.cos()), lambda pair: pair[0] * pair[1].detach()),
    "changes a shape in place": Stack(lambda self, x: x.t_() * 2),
}


@pytest.mark.parametrize("name", TRACED_EACH)
def test_what_a_template_cannot_stand_for(name, traces, device):
    compare(copy.deepcopy(TRACED_EACH[name]), device, rows(device))
    assert traces["copies"] == 0


@pytest.mark.parametrize(
    "body", [lambda self, x: x.as_strided((4, 8), (8, 1), 0).sin(), lambda self, x: x[1:].mul_(2).sum(0) + x]
)
def test_a_slice_whose_place_matters(body, traces, device):
    with torch.no_grad():
        compare(Stack(body, lambda x: torch.cat([x * 2, x, x])[3:7]), device, rows(device))
    assert traces["copies"] <= 1  # the first layer takes a whole tensor


@pytest.mark.parametrize("between", [lambda x: x.t().contiguous().t(), lambda x: x.sum(0).expand(4, 8) + 1])
def test_a_gradient_in_another_layout(between, traces, device):
    compare(Stack(lambda self, x: (x.reshape(-1).sin() * 2).view(4, 8), between), device, rows(device))
    assert traces["copies"] == 3


@pytest.mark.filterwarnings("ignore:Error detected in ExpBackward")
def test_a_changed_output_that_backward_needs_is_eagers_error(traces, device):
    model = xpu_extension.compile(Stack(lambda self, x: (x * 2).exp(), lambda x: x.add_(1)).to(device))
    with pytest.warns(RuntimeWarning, match="could not be captured"):
        y = model(rows(device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_each_layer_draws_its_own_dropout_mask(traces, device):
    model = xpu_extension.compile(Stack(lambda self, x: F.dropout(x * 1, 0.5)).to(device))
    x = torch.ones(64, 64, device=device, requires_grad=True)
    with xpu_extension.use_open_triton(False):
        (y := model(x)).sum().backward()
    assert traces["copies"] == 3 and 0.1 < (y != 0).float().mean() < 0.15
    assert torch.equal(y, 2 * x.grad)


def test_a_part_in_fp32_has_its_gradient_in_fp32(traces, device):
    eager, compiled = with_compiled_copy(Stack(in_fp32), device)
    x, gradients = rows(device), []
    for model in (compiled, eager):
        with xpu_extension.use_open_triton(False):
            with torch.autocast(device.type, torch.bfloat16):
                y = model(x)
            gradients += torch.autograd.grad(y.sum(), x)
    assert traces["copies"] == 3
    assert_close(*gradients)


def test_changing_sizes(traces, device):
    eager, compiled = with_compiled_copy(Stack(lambda self, x: gated(self, x.view(x.shape[0], -1))), device)
    for height in (4, 5, 6):
        check(eager, compiled, device, rows(device, height, 8))
        assert traces["copies"] == 3
    assert len(compiled.forward.captured.captures) == 2


@pytest.mark.parametrize(
    "pick",
    [
        lambda y, index: y * y[index.nonzero()[:, 0]].sum(0),
        lambda y, index: y.index_fill(0, index, y.mean()),  # its backward pass calls `unique`
    ],
)
@pytest.mark.usefixtures("traces")
def test_layers_with_sizes_that_follow_the_data(pick, device):
    class Picking(Layer):
        def forward(self, x, index):
            return pick(gated(self, x), index)

    stack = nn.ModuleList(Picking(None, index) for index in range(4)).to(device)

    def picked(x, first, second):
        for layer, index in zip(stack, (first, first, second, second), strict=True):
            x = layer(x, index)
        return x

    given = rows(device), *[torch.tensor(index, device=device) for index in ([0, 0, 2], [1, 2, 3])]
    with xpu_extension.use_open_triton(False):
        assert_close(step(harness.compiled(picked), *given), step(picked, *given))
