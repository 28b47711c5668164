"""What the report counts, and what `strict` raises."""

import collections

import pytest
import torch
import torch.nn.functional as F

from xpu_extension import StrictError, is_enabled

pytestmark = pytest.mark.usefixtures("each_launcher")


def test_the_counters_are_live(block, x):
    with block() as report:
        hits, fallbacks = report.hits, report.fallbacks
        for calls in (1, 2, 3):
            x + x
            x[:0].sum()
            assert report.hits == {"add.Tensor": calls}
            assert report.fallbacks == {("sum.dim_IntList", "empty tensor"): calls}
    assert isinstance(hits, collections.Counter)
    assert isinstance(fallbacks, collections.Counter)


def test_friendly_names_give_the_forward_calls(block, x):
    leaf = x.clone().requires_grad_()
    with block() as report:
        torch.autograd.grad(F.layer_norm(leaf, (8,)), leaf, (x + x).add_(x))
    overloads = ["add.Tensor", "add_.Tensor", "native_layer_norm", "native_layer_norm_backward"]
    assert [report.hits[name] for name in ("add", "layer_norm", "sum")] == [2, 1, 0]
    assert dict(report.hits) == dict.fromkeys(overloads, 1)


def test_printing_gives_a_row_for_each_op_and_reason(block, x):
    with block() as report:
        for _ in range(17):
            x + x
        for _ in range(23):
            x[:0].sum()
    lines = str(report).splitlines()
    assert any("add.Tensor" in line and "17" in line for line in lines)
    assert any("sum.dim_IntList" in line and "23" in line for line in lines)
    assert any("empty tensor" in line for line in lines)


def test_an_empty_report_prints(block):
    with block() as report:
        pass
    assert str(report).strip()


def test_a_fallback_with_a_python_number_is_counted_once(block, device):
    z = torch.ones(8, dtype=torch.complex64, device=device)
    with block() as report:
        z + 1
    assert not report.hits
    assert report.fallbacks == {("add.Tensor", "complex dtype"): 1}


def test_strict_raises_on_an_unsupported_input_and_leaves_it_unchanged(block, device):
    z = torch.ones(8, dtype=torch.complex64, device=device)
    for _ in range(2):
        with pytest.raises(StrictError, match=r"add_\.Tensor.*complex dtype"), block(strict=True):
            z.add_(z)
    assert issubclass(StrictError, RuntimeError)
    assert z.tolist() == [1] * 8
    assert not is_enabled()


def test_strict_belongs_to_the_innermost_block(block, enable, device):
    z = torch.ones(8, dtype=torch.complex64, device=device)
    enable(strict=True)
    with block(strict=True), block():
        assert z.sum().item() == 8
    with block(strict=True, exclude=["sum"]):
        assert z.sum().item() == 8
    with pytest.raises(StrictError, match="complex dtype"):
        z.sum()


@pytest.mark.fp64
def test_strict_allows_transfers(block, device, x):
    with block(strict=True):
        round_trip = x.cpu().double().to(device)
    assert round_trip.tolist() == x.tolist()
