"""Gradients through the overrides, and across the edge of a block."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from tests.verify.accuracy import assert_accurate
from tests.verify.cases.layer_norm import BACKWARD, FORWARD
from tests.verify.compare import Case, assert_identical, check, each
from tests.verify.inputs import TRANSPOSED, Input, replicate
from xpu_extension import use_open_triton


def leaf(*shape, dtype=torch.float64, **options):
    return Input(shape, dtype, grad=True, **options)


def layer_norm(x, weight=None, bias=None):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def norm_args(dtype=torch.float32):
    return leaf(67, 100, dtype=dtype), leaf(100, dtype=dtype), leaf(100, dtype=dtype), Input((67, 100), dtype)


DIFFERENTIABLE = [
    Case("add", ("add.Tensor",), lambda a, b: torch.add(a, b, alpha=-0.3), (leaf(3, 5), leaf(5))),
    Case("add_", ("add_.Tensor",), lambda a, b: a.clone().add_(b, alpha=2), (leaf(3, 5), leaf(5))),
    Case("sum", ("sum.dim_IntList",), lambda x: x.sum(0), (leaf(3, 5, order=TRANSPOSED),)),
    Case("layer_norm", (FORWARD, BACKWARD), layer_norm, (leaf(3, 5), leaf(5), leaf(5))),
]


@each(DIFFERENTIABLE)
def test_first_and_second_derivatives(case, device):
    args = case.build(device)
    with use_open_triton(device=device.type, strict=True) as report:
        assert gradcheck(case.call, args, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(case.call, args, fast_mode=True)
    assert set(case.hits) <= set(report.hits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inside", [FORWARD, BACKWARD])
def test_one_pass_inside_a_block_and_the_other_outside(inside, dtype, device):
    def run(args, served=None):
        *leaves, upstream = args
        with use_open_triton(served == FORWARD, device=device.type, strict=True) as forward_report:
            y = layer_norm(*leaves)
        with use_open_triton(served == BACKWARD, device=device.type, strict=True) as backward_report:
            gradients = torch.autograd.grad(y, leaves, upstream)
        assert forward_report.hits + backward_report.hits == ({served: 1} if served else {})
        return y, gradients

    def draw():
        args = [arg.build(device) for arg in norm_args(dtype)]
        return run(args, inside), run(args), run(replicate(args, widen=True))

    assert_accurate(*draw(), redraw=draw)


def test_backward_twice_gives_the_same_gradients(device):
    *leaves, upstream = (arg.build(device) for arg in norm_args())
    with use_open_triton(device=device.type, strict=True) as report:
        y = layer_norm(*leaves)
        first, second = (torch.autograd.grad(y, leaves, upstream, retain_graph=True) for _ in range(2))
    assert report.hits[BACKWARD] == 2
    assert_identical(first, second)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_inside_the_block(reentrant, device):
    def step(x, weight, bias, upstream):
        checkpoint(layer_norm, x, weight, bias, use_reentrant=reentrant).backward(upstream)
        return x.grad, weight.grad, bias.grad

    case = Case("checkpoint", (FORWARD, BACKWARD), step, norm_args())
    check(case, device)
    args = case.build(device)
    with use_open_triton(device=device.type) as report:
        step(*args)
    assert report.hits[FORWARD] == 2


def test_autograd_notices_an_in_place_add(device):
    y = leaf(8, dtype=torch.float32).build(device).exp()
    with use_open_triton(device=device.type, strict=True) as report:
        y.add_(1)
    assert report.hits["add_.Tensor"] == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
