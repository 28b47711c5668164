"""After a few shapes, a graph is planned for one of its equal layers, and computes what it did as a whole."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.verify.compiler.against_eager import GRAPH, assert_close, check, fusing, rows, step, with_compiled_copy
from xpu_extension import compile
from xpu_extension._compiler import graph, repeats

DEPTH = 8


@pytest.fixture
def planned(monkeypatch):
    """The size of each piece that is planned. Every shape goes by layers."""
    sizes, plan_piece = [], graph.plan_piece
    monkeypatch.setattr(graph, "WHOLE_PLANS", 0)
    monkeypatch.setattr(repeats, "FEWEST_NODES", 0)
    monkeypatch.setattr(graph, "plan_piece", lambda one, *rest: sizes.append(len(one.nodes)) or plan_piece(one, *rest))
    return sizes


class Stack(nn.Module):
    def __init__(self, ratio=0.0, scales=(0.5,) * DEPTH):
        super().__init__()
        self.ratio, self.scales = ratio, scales
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in scales)

    def forward(self, x):
        shift, states = x.cos(), []
        for layer, scale in zip(self.layers, self.scales, strict=True):
            states.append(x := F.dropout(layer(x).tanh(), self.ratio) * scale + shift)
        return x, states[3], states[3].T


@pytest.mark.usefixtures("each_launcher")
def test_equal_layers_share_a_plan(planned, device):
    eager, model = with_compiled_copy(Stack(), device)
    for count in (3, 4, 5):
        planned.clear()
        report = check(eager, model, device, rows(device, count, 8))
        assert len(planned) <= 8 < 2 * (DEPTH - 2) <= report.hits[GRAPH]


def test_the_first_shapes_are_planned_whole(planned, device, monkeypatch):
    monkeypatch.setattr(graph, "WHOLE_PLANS", 1)
    eager, model = with_compiled_copy(Stack(), device)
    runs = [check(eager, model, device, rows(device, count, 8)).hits[GRAPH] for count in (3, 4, 5, 4)]
    assert [count == 2 for count in runs] == [True, True, False, True]


@pytest.mark.parametrize("odd", [0.25, 1], ids=["a number", "a type"])
def test_a_layer_that_differs_has_its_own(odd, planned, device):
    scales = (1.0,) * DEPTH + (odd,) + (1.0,) * DEPTH
    assert check(*with_compiled_copy(Stack(scales=scales), device), device, rows(device)).hits[GRAPH] > DEPTH


def test_results_that_share_memory_still_do(planned, device):
    with fusing(device), torch.no_grad():
        _, state, transposed = compile(Stack().to(device))(rows(device))
    assert len(planned) > 1
    assert (transposed.data_ptr(), transposed.stride()) == (state.data_ptr(), state.stride()[::-1])


def test_dropout_draws_the_masks_of_the_whole(planned, device, monkeypatch):
    model, x, results = Stack(0.5).to(device), rows(device), []
    for whole_plans in (0, 1):
        monkeypatch.setattr(graph, "WHOLE_PLANS", whole_plans)
        torch.compiler.reset()
        torch.manual_seed(0)
        with fusing(device) as report:
            results.append(step(compile(model), x))
        assert (report.hits[GRAPH] == 2) == bool(whole_plans)
    assert_close(*results)


def test_a_cache_with_a_length_for_each_layer(planned, device):
    def decode(x, weights, caches):
        grown = []
        for weight, cache in zip(weights, caches, strict=True):
            grown.append(torch.cat([cache, x @ weight]))
            x = x + grown[-1].tanh().mean(0)
        return x, grown

    compiled, weights = compile(decode), [torch.randn(8, 8, device=device) / 4 for _ in range(DEPTH)]
    x = torch.randn(1, 8, device=device)
    for lengths in ([2] * DEPTH, range(3, 3 + DEPTH), [4] * DEPTH):
        planned.clear()
        check(decode, compiled, device, x, weights, [torch.randn(count, 8, device=device) for count in lengths])
    assert 0 < len(planned) <= 3
