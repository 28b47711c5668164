"""A graph whose sizes follow the data stops being planned, and no other does."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import xpu_extension
from tests.verify.compiler.against_eager import GRAPH, GROUP, assert_close, step
from xpu_extension import compile, explain
from xpu_extension._compiler import changing_sizes
from xpu_extension._compiler.changing_sizes import FOLLOWS_DATA


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(changing_sizes, "PATIENCE", 2)


@torch.compiler.disable
def positive(x):
    return x[x[:, 0] > 0]


def loss_of_positive(x):
    rows = positive(x * 2)
    return F.cross_entropy(rows.tanh(), torch.ones(len(rows), dtype=torch.int64, device=x.device))


def batch(device, rows, positives):
    x = torch.randn(rows, 4, device=device)
    x[:, 0] = torch.where(torch.arange(rows) < positives, 1, -1)
    return x.requires_grad_()


def runs_as_it_is(compiled, batches, device, eager=None):
    """For each batch, whether some graph did."""
    found = []
    for x in batches:
        with xpu_extension.use_open_triton(device=device.type, strict=True) as report:
            ours = step(compiled, x)
        assert report.hits[GROUP]
        found.append(bool(report.fallbacks[GRAPH, FOLLOWS_DATA]))
        if eager:
            assert_close(ours, step(eager, x))
    return found


def test_sizes_that_follow_the_data_end_the_planning(device):
    compiled, batches = compile(loss_of_positive), [batch(device, 12, count) for count in (2, 3, 5, 6, 7, 3)]
    assert runs_as_it_is(compiled, batches, device, loss_of_positive) == [False] * 3 + [True] * 3
    assert FOLLOWS_DATA in str(explain(compiled))


def test_a_small_graph_among_many_ends_it_at_once(device, monkeypatch):
    monkeypatch.setattr(changing_sizes, "MANY_GRAPHS", 2)
    batches = [batch(device, 12, count) for count in (2, 3)]
    assert runs_as_it_is(compile(loss_of_positive), batches, device, loss_of_positive) == [False, True]


@pytest.mark.parametrize(
    "sizes",
    [[(count + 6, count) for count in range(2, 8)], [(12, count) for count in (2, 3, 3, 5, 5, 6, 6, 7)]],
    ids=["new batch sizes", "sizes that come back"],
)
def test_other_changes_do_not(sizes, device):
    assert not any(runs_as_it_is(compile(loss_of_positive), [batch(device, *pair) for pair in sizes], device))


def test_a_graph_with_dropout_keeps_its_masks(device):
    compiled = compile(lambda x: F.dropout(positive(x * 2).tanh()))
    assert not any(runs_as_it_is(compiled, [batch(device, 12, count) for count in range(2, 8)], device))


def test_a_checkpoint_finds_the_same_graph_in_both_passes(device):
    def twice(function):
        return lambda x: sum(checkpoint(function, x * sign, use_reentrant=False) for sign in (1, -1))

    batches = [batch(device, 16, count) for count in range(2, 7)]
    assert not any(runs_as_it_is(twice(compile(loss_of_positive)), batches, device, twice(loss_of_positive)))


def test_an_error_in_a_graph_that_runs_as_it_is_leaves_no_mode_on(device, monkeypatch):
    def factored(x):
        rows = positive(x * 2)
        with torch.no_grad():
            return torch.linalg.inv(rows.T @ rows * rows[0, 1].clamp(min=0))

    monkeypatch.setattr(changing_sizes, "MANY_GRAPHS", 2)
    compiled, batches = compile(factored), [batch(device, 12, count).detach() for count in (8, 9, 10)]
    for x, scale in zip(batches, (1, 1, -1), strict=True):
        x[0, 1] = scale
    assert runs_as_it_is(compiled, batches[:2], device) == [False, True]
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(batches[2])
    assert torch.is_grad_enabled()
