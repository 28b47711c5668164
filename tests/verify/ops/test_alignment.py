"""A plan made for aligned pointers is not replayed on misaligned ones."""

import pytest
from torch import bfloat16

from tests.verify.cases.add import add, add_
from tests.verify.cases.cat import cat
from tests.verify.cases.copy import copy
from tests.verify.cases.cross_entropy import entropy
from tests.verify.cases.group_norm import group
from tests.verify.cases.layer_norm import norm
from tests.verify.cases.norm_multiply_dropout import fused
from tests.verify.cases.rms_norm import rms
from tests.verify.cases.softmax import PLAIN, softmax
from tests.verify.cases.sum import total
from tests.verify.compare import check
from tests.verify.inputs import Input

pytestmark = pytest.mark.usefixtures("each_launcher")

SHAPE = (37, 768)
ALIGNED = Input(SHAPE, bfloat16)
AT_OFFSET = {
    "add": lambda offset: add("", ALIGNED, Input(SHAPE, bfloat16, offset=offset)),
    "add_": lambda offset: add_("", Input(SHAPE, bfloat16, offset=offset), ALIGNED),
    "copy_": lambda offset: copy("", Input(SHAPE, bfloat16, offset=offset), ALIGNED),
    "cat": lambda offset: cat("", 1, ALIGNED, Input(SHAPE, bfloat16, offset=offset)),
    "sum": lambda offset: total("", Input(SHAPE, bfloat16, offset=offset), 0),
    "softmax": lambda offset: softmax(PLAIN, "", (3, 5001), bfloat16, x={"offset": offset}),
    "cross_entropy": lambda offset: entropy("", (3, 5001), bfloat16, x={"offset": offset}),
    "layer_norm input": lambda offset: norm("", SHAPE, bfloat16, x={"offset": offset}),
    "layer_norm weight": lambda offset: norm("", SHAPE, bfloat16, weight={"offset": offset}),
    "rms_norm": lambda offset: rms("", SHAPE, bfloat16, x={"offset": offset}),
    "group_norm": lambda offset: group("", (2, 12, 8, 8), 3, bfloat16, x={"offset": offset}),
    "norm_multiply_dropout": lambda offset: fused("", SHAPE, bfloat16, u={"offset": offset}),
}


@pytest.mark.parametrize("operand", AT_OFFSET)
def test_one_shape_at_several_storage_offsets(operand, device):
    for offset in (0, 1, 4, 8):
        check(AT_OFFSET[operand](offset), device)
