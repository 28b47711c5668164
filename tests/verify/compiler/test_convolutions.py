"""Convolutions for which cuDNN is called in another way."""

import pytest
import torch
import torch.nn.functional as F

from tests.verify.compiler.harness import check_function, planned_offline

# The filters' shape, the options, and whether the two change places.
CASES = {
    "same size": ((8, 72, 3, 3), {"padding": 1}, True),
    "no padding": ((8, 72, 3, 3), {}, True),
    "unlike axes": ((3, 65, 2, 3), {"padding": (1, 3), "dilation": (1, 2)}, True),
    "one number for both axes": ((8, 72, 3, 2), {"padding": [1], "dilation": [2], "stride": [1]}, True),
    "padding beyond the window": ((8, 72, 3, 3), {"padding": 3}, False),
    "strided": ((8, 72, 3, 3), {"stride": (1, 2)}, False),
    "grouped": ((8, 72, 3, 3), {"groups": 2}, False),
    "whole tiles": ((8, 128, 3, 3), {}, False),
    "1x1": ((8, 72, 1, 1), {}, False),
}


@pytest.mark.parametrize("trains_all", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_the_gradients_are_right(name, trains_all, device):
    filters, options, is_exchanged = CASES[name]

    def build():
        shapes = (2, filters[1] * options.get("groups", 1), 6, 7), filters, filters[:1]
        x, weight, bias = [torch.randn(shape).bfloat16().requires_grad_(trains_all) for shape in shapes]
        return [x, weight.requires_grad_(), bias]

    def convolved(x, weight, bias):
        return F.conv2d(x, weight, bias, **options)

    check_function(convolved, build, device)
    whole = planned_offline(convolved, build()).whole
    assert ("flip" in whole, whole.count("convolution_backward")) == (is_exchanged, 1 + (is_exchanged and trains_all))


@pytest.mark.parametrize(("width", "is_transposed"), [(1, True), (8, True), (24, False), (64, True)])
def test_groups_that_cudnn_would_pad_keep_their_layout(width, is_transposed, device):
    def convolved(x, weight):
        return F.conv2d(x, weight, groups=2)

    def build():
        return [
            torch.randn(shape).bfloat16().requires_grad_() for shape in ((2, 2 * width, 4, 5), (2 * width, width, 3, 3))
        ]

    check_function(convolved, build, device, is_fused=is_transposed)
    assert any(planned_offline(convolved, build()).forms) == is_transposed
