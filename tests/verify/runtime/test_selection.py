"""Lists of ops, as people type them."""

import pytest
import torch
import torch.nn.functional as F

from xpu_extension import registered_ops
from xpu_extension._runtime.selection import registered_name, select

SPELLINGS = {
    "add": ["ADD", " add ", "aten::add", "aten.add", "torch.add", "torch.ops.aten.add", "Tensor.add", "torch.add()"],
    "add_": ["torch.Tensor.add_", "aten::add_"],
    "add.Tensor": ["add.tensor", "aten::add.Tensor"],
    "gelu": ["GELU", "F.gelu", "torch.nn.functional.gelu", "aten.gelu.default"],
    "layer_norm": ["LayerNorm", "nn.LayerNorm", "torch.nn.LayerNorm", "layernorm", "layer-norm", "layer norm"],
    "batch_norm": ["BatchNorm2d"],
    "max_pool2d": ["MaxPool2d"],
    "cross_entropy": ["nn.CrossEntropyLoss", "aten::cross_entropy_loss"],
    "interpolate": ["nn.Upsample"],
    "_softmax": ["aten::_softmax"],
    "vector_norm": ["torch.linalg.vector_norm"],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_name_can_be_spelt_in_many_ways(name):
    assert {select(typed, None) for typed in SPELLINGS[name]} == {select(name, None)}


def test_no_two_names_differ_only_in_spelling():
    assert [registered_name(name.upper()) for name in registered_ops()] == registered_ops()


@pytest.mark.parametrize(
    "typed", ["add,sum", "Add, torch.sum,", "add sum", "add;\nsum", "['add', 'sum']", ["add, sum"], ["add", "", "SUM"]]
)
def test_a_list_can_be_one_text(typed):
    assert select(typed, None) == select(["add", "sum"], None)
    assert select(None, typed) == select(None, ["add", "sum"])


def test_a_blank_list_excludes_nothing():
    assert select(None, " ") == select(None, None)


@pytest.mark.parametrize(
    ("typed", "error", "message"),
    [
        ("add, nn.LayerNrom", ValueError, "unknown op 'nn.LayerNrom'. Nearest: layer_norm"),
        ("MaxPool3d", ValueError, "Nearest: max_pool"),
        ("torch.", ValueError, "unknown op 'torch.'"),
        (" , ", ValueError, "names no op"),
        (torch.add, TypeError, "as text"),
    ],
)
def test_what_names_no_op_is_refused(typed, error, message):
    with pytest.raises(error, match=message):
        select(typed, None)


def test_the_report_takes_the_same_names(block, x):
    with block(include="LayerNorm, torch.sum") as report:
        F.layer_norm(x + x, (8,))[:0].sum()
    assert [report.hits[name] for name in ("nn.LayerNorm", "aten::native_layer_norm", "add", "absent")] == [1, 1, 0, 0]
    assert [report.fallbacks["torch.sum", reason] for reason in ("empty tensor", "complex dtype")] == [1, 0]
