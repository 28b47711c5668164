"""Runs each op's `HUGE`."""

import pytest
import torch

from tests.verify.accuracy import assert_accurate
from tests.verify.compare import each
from tests.verify.huge_inputs import huge_rows
from tests.verify.op_rows import HugeNorm, rows
from tests.verify.reference import moved, widened

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_huge_test_at_a_time")]

NORMS = [row for row in rows("HUGE") if isinstance(row, HugeNorm)]


@each([row for row in rows("HUGE") if not isinstance(row, HugeNorm)])
def test_equals_native(case, block, device):
    args = case.build(device)
    with block(strict=True) as report:
        ours = case.call(*args)
    assert set(case.hits) <= set(report.hits)
    # Naming the result keeps pytest from formatting billions of elements on a failure.
    equal = torch.equal(ours, case.call(*args))
    assert equal


@pytest.mark.parametrize("norm", NORMS, ids=lambda norm: f"{norm.name}-{norm.forward}-{norm.width}")
def test_a_norm_is_right_in_the_first_and_last_rows(norm, block, device):
    _, both_passes, forward, width = norm

    def draw():
        x, ends, upstream = huge_rows(width, device)
        weight = torch.randn_like(x[0])
        with block(strict=True, exclude="index") as report:
            ours = both_passes(x, upstream, weight, ends)
        assert report.hits == {forward: 1, f"{forward}_backward": 1}
        small = x[ends], upstream[ends], weight
        return moved(ours), moved(both_passes(*small)), both_passes(*map(widened, small))

    assert_accurate(*draw(), redraw=draw)
