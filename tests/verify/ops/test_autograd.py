"""Gradients through the overrides, and across the edge of a block."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from tests.launchers import unregister
from tests.verify.accuracy import assert_accurate
from tests.verify.base_op.norm.test_layer_norm import BACKWARD, FORWARD, layer_norm
from tests.verify.compare import Case, assert_identical, check, each
from tests.verify.inputs import leaf, leaves_and_upstream, replicate
from tests.verify.op_rows import rows
from tests.verify.reference import moved
from xpu_extension import use_open_triton

SAVING = rows("SAVING")


@each(rows("GRADIENTS"))
def test_first_and_second_derivatives(case, device):
    args = case.build(device)
    with use_open_triton(include=case.hits, device=device.type, strict=True) as report:
        assert gradcheck(case.call, args, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(case.call, args, fast_mode=True)
    assert set(case.hits) <= set(report.hits)


@each(SAVING)
@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_one_pass_inside_a_block_and_the_other_outside(inside, case, device):
    overload = case.hits[inside == "backward"]
    if overload == "_fused_rms_norm_backward" and device.type == "cpu":
        overload = "sum.dim_IntList"  # PyTorch's CPU forward is composed of other ops, and so is its backward

    def run(args, served=None):
        *leaves, upstream = args
        options = {"include": [*case.hits, overload], "device": device.type, "strict": True}
        unregister()  # while the overrides are installed, even a CPU forward outside them saves for the fused backward
        with use_open_triton(served == "forward", **options) as forward_report:
            y = case.call(*leaves)
        with use_open_triton(served == "backward", **options) as backward_report:
            gradients = torch.autograd.grad(y, leaves, upstream)
        hits = forward_report.hits + backward_report.hits
        assert set(hits) == ({overload} if served else set())
        assert all(hits[name] <= 1 for name in case.hits)
        return y, gradients

    def draw():
        args = case.build(device)
        return moved((run(args, inside), run(args), run(replicate(args, widen=True))))

    assert_accurate(*draw(), redraw=draw)


@each(SAVING)
def test_backward_twice_gives_the_same_gradients(case, device):
    *leaves, upstream = case.build(device)
    with use_open_triton(device=device.type, strict=True) as report:
        y = case.call(*leaves)
        first, second = (torch.autograd.grad(y, leaves, upstream, retain_graph=True) for _ in range(2))
    assert report.hits[case.hits[1]] == 2
    assert_identical(first, second)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_inside_the_block(reentrant, device):
    def step(x, weight, bias, upstream):
        checkpoint(layer_norm, x, weight, bias, use_reentrant=reentrant).backward(upstream)
        return x.grad, weight.grad, bias.grad

    case = Case("checkpoint", (FORWARD, BACKWARD), step, leaves_and_upstream((67, 100), parameters=2))
    check(case, device)
    args = case.build(device)
    with use_open_triton(device=device.type) as report:
        step(*args)
    assert report.hits[FORWARD] == 2


@pytest.mark.parametrize(
    "overload", ["add_.Tensor", "sub_.Tensor", "mul_.Tensor", "div_.Tensor", "fill_.Scalar", "copy_"]
)
def test_autograd_notices_an_in_place_op(overload, device):
    y = leaf(8, dtype=torch.float32).build(device).exp()
    with use_open_triton(device=device.type, strict=True) as report:
        getattr(y.detach(), overload.partition(".")[0])(2)
    assert report.hits[overload] == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
