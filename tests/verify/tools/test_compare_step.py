"""`xpu_extension.compare`."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F

import xpu_extension
from xpu_extension._runtime.backend import Unavailable


@pytest.fixture
def compare(device):
    return functools.partial(xpu_extension.compare, device=device.type, repeats=1)


@pytest.mark.parametrize("inside", [False, True])
def test_the_sides_take_turns_and_the_runs_are_stated(inside, compare, block, x):
    sides = []

    def step():
        sides.append(xpu_extension.is_enabled())
        x + x

    with block() if inside else contextlib.nullcontext(xpu_extension.Report()) as outer:
        result = compare(step, repeats=2)
        assert xpu_extension.is_enabled() == inside
    assert sides == [False, True] * 5 and result.runs == 10 and "ran 10 times" in str(result)
    assert result.ops["add"].calls == 1 and not outer.hits
    assert result.speedup == result.native_ms / result.triton_ms
    assert str(result) == repr(result) and ("mean nothing" in str(result)) == x.is_cpu


def test_fallbacks_and_uncovered_ops(compare, x):
    z = x.to(torch.complex64)
    result = compare(lambda: (x + x, z + z, x @ x.T, x * x), exclude="mul")
    assert set(result.ops) == {"add"} and {"mm", "mul"} <= set(result.uncovered)
    add = result.ops["add"]
    assert (add.calls, add.fallbacks) == (1, {"complex dtype": 1}) and add.native_ms > 0 and add.triton_ms > 0
    assert list(result.uncovered.values()) == sorted(result.uncovered.values(), reverse=True)
    assert "complex dtype (1)" in str(result) and "not covered" in str(result)


@pytest.mark.parametrize("row", ["cross_entropy", "cross_entropy + log_softmax", "instance_norm", "batch_norm"])
def test_an_op_has_one_row_whatever_each_side_calls_it(row, compare, device):
    x, weight = torch.randn(2, 3, 4, device=device, requires_grad=True), torch.ones(3, device=device)
    target = torch.zeros(2, 4, dtype=torch.int64, device=device)
    forward = {
        "cross_entropy": lambda: F.cross_entropy(x, target),
        "cross_entropy + log_softmax": lambda: F.cross_entropy(x.log_softmax(1), target),
        "instance_norm": lambda: F.instance_norm(x, weight=weight, bias=weight),
        "batch_norm": lambda: F.batch_norm(x, None, None, weight, weight, training=True),
    }[row]
    grad = torch.ones_like(forward())
    result = compare(lambda: torch.autograd.grad(forward(), x, grad))
    op = result.ops[row]
    assert op.calls + sum(op.fallbacks.values()) >= 2 and op.native_ms > 0 and op.triton_ms > 0
    assert [name for name in result.ops if any(part in name for part in ("norm", "softmax", "entropy"))] == [row]


def test_what_a_report_counts_besides_ops_has_a_row(compare, device):
    model = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8)).to(device)
    xpu_extension.fuse(model, defer_logits=True)
    tokens = torch.arange(8, device=device)
    assert compare(lambda: model(tokens)).ops["deferred_logits"].calls == 1


def test_a_step_that_runs_nothing_says_so(compare):
    result = compare(lambda: None)
    assert not result.ops and "No call ran on Triton" in str(result)


def test_an_error_in_the_step_leaves_no_block_open(compare):
    with pytest.raises(ZeroDivisionError):
        compare(lambda: 1 / (not xpu_extension.is_enabled()))
    assert not xpu_extension.is_enabled()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"step": torch.ones(1)}, TypeError, "plain function"),
        ({"step": lambda: (yield)}, TypeError, "plain function"),
        ({"repeats": 0}, ValueError, "positive integer"),
        ({"include": "layernrom"}, ValueError, "Nearest: layer_norm"),
        ({"device": "gpu"}, ValueError, "device must be"),
    ],
)
def test_bad_input_is_refused_before_the_step_runs(options, error, message, compare):
    with pytest.raises(error, match=message):
        compare(**{"step": pytest.fail, **options})


def test_without_triton_there_is_nothing_to_compare(compare, monkeypatch):
    def unavailable(device):
        raise Unavailable("Triton cannot be imported")

    monkeypatch.setattr("xpu_extension._tools.compare.choose_backend", unavailable)
    with pytest.raises(RuntimeError, match="cannot be imported, so there is nothing to compare"):
        compare(pytest.fail)
