"""Two calls of one helper whose tuples differ only in how they nest. The compiler could confuse them."""

import re

import torch

from tests.verify.accuracy import assert_accurate
from xpu_extension._compat.triton_jobs import compile_variant
from xpu_extension._compat.triton_stages import triton_target
from xpu_extension.ops.core.addressing import offsets
from xpu_extension.ops.core.language import jit, tl
from xpu_extension.ops.core.plan import kind_of
from xpu_extension.ops.core.targets import TARGETS
from xpu_extension.ops.core.variant import Variant


@jit
def copy(source, target):
    indices = tl.arange(0, 4)[:, None], tl.arange(0, 8)[None, :]
    tl.store(target[0] + offsets(target, indices), tl.load(source[0] + offsets(source, indices)))


def test_each_call_divides_the_axis_that_has_two_dimensions():
    pointer, one = kind_of("*fp32", 1), (kind_of("i32", 1),)
    variant = Variant(copy, ((pointer, one * 3, one), (pointer, one, one * 3)), 1, True)
    code = compile_variant(variant, triton_target(TARGETS["sm_90"])).asm["ttir"]
    assert sorted(re.findall(r"arith\.remui .* tensor<(\w+)xi32>", code)) == ["1x8", "4x1"]


def test_layer_norms_backward_with_gaps_in_one_tensors_rows_and_the_others_columns(block, device):
    grad, x = torch.randn(3, 5, 6, 8, device=device)[..., :7], torch.randn(3, 6, 6, 7, device=device)[:, :5]

    def backward(grad, x):
        variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
        statistics, wanted = (mean, variance.rsqrt()), [True, False, False]
        return torch.ops.aten.native_layer_norm_backward(grad, x, [6, 7], *statistics, None, None, wanted)[0].cpu()

    with block(strict=True, include="layer_norm") as report:
        ours = backward(grad, x)
    assert report.hits["native_layer_norm_backward"] == 1
    assert_accurate(ours, backward(grad, x), backward(grad.double(), x.double()))
