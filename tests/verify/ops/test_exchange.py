"""The splits of a row give the same bits whether they wait for each other or not."""

from unittest import mock

import pytest
import torch

from tests import launchers
from tests.verify.base_op.loss.test_cross_entropy import EVERYTHING, entropy
from tests.verify.base_op.norm.test_group_norm import group
from tests.verify.base_op.norm.test_layer_norm import norm
from tests.verify.base_op.softmax.test_softmax import LOG, PLAIN, softmax
from tests.verify.compare import assert_identical, check, each
from xpu_extension.ops.engines import split_rows

WIDE = [
    group("wide groups", (1, 6, 101, 103), 2),
    norm("wide rows", (2, 33_001), weight=None, bias=None),
    norm("rows that are transposed into the output first", (8, 33_000), x={"order": (1, 0)}, weight=None, bias=None),
    softmax(PLAIN, "wide rows", (2, 16_501)),
    entropy("wide rows", (2, 16_501), **EVERYTHING),
    softmax(LOG, "more pieces than run at once", (301, 50_257), gpu=True),
    softmax(PLAIN, "a row of the most pieces", (2, 4_200_001), gpu=True),
    group("more pieces than run at once", (24, 64, 128, 128), 4, torch.bfloat16, gpu=True),
    norm("the backward of many wide rows", (1001, 20_000), gpu=True),
    norm("many rows transposed into the output first", (200, 300_000), x={"order": (1, 0)}, gpu=True),
]


@each(WIDE)
def test_matches_native(case, device):
    check(case, device)


@each(WIDE)
def test_the_spin_limit_changes_no_bit(case, block, device):
    args, results = case.build(device), []
    for readings in (1, 3) if device.type == "cpu" else (1, 1, 1, 3, 10_000):
        with (
            mock.patch.object(split_rows, "spin_limit", return_value=readings) as spin_limit,
            launchers.using(launchers.new_launcher("python", device.type)),
            block(strict=True),
        ):
            results.append(case.call(*args))
        assert spin_limit.called
        assert_identical(results[-1], results[0])


@pytest.mark.parametrize(
    ("name", "width", "call"),
    [("layer_norm", 70_000, lambda x: torch.layer_norm(x, x.shape[1:])), ("softmax", 16_501, lambda x: x.softmax(1))],
    ids=["layer_norm", "softmax"],
)
@pytest.mark.parametrize(("dtype", "word"), [(torch.float32, torch.int32), (torch.float64, torch.int64)], ids=str)
def test_a_nan_that_looks_like_not_ready_spoils_its_own_row_alone(dtype, word, name, width, call, block, device):
    x = torch.randn(2, width, dtype=dtype, device=device)
    x.view(word)[0] = split_rows.NOT_READY
    with block(strict=True) as report:
        y = call(x)
    assert report.hits[name] == 1
    torch.testing.assert_close(y, call(x), equal_nan=True)
