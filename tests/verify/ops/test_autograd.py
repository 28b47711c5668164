"""Gradients through the overrides, and across the edge of a block."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from tests.launchers import unregister
from tests.verify.accuracy import assert_accurate
from tests.verify.cases import activations, group_norm, instance_norm, rms_norm, softmax
from tests.verify.cases.layer_norm import BACKWARD, FORWARD
from tests.verify.compare import Case, assert_identical, check, each
from tests.verify.inputs import TRANSPOSED, Input, replicate, short_name
from tests.verify.reference import moved
from xpu_extension import use_open_triton


def leaf(*shape, dtype=torch.float64, **options):
    return Input(shape, dtype, grad=True, **options)


def layer_norm(x, weight=None, bias=None):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def rms(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-5)


def group(x, weight, bias):
    return F.group_norm(x, 2, weight, bias)


def instance(x, weight, bias=None):
    return F.instance_norm(x, weight=weight, bias=bias)


def cudnn_instance(x, weight, bias):
    """On a GPU, PyTorch sends it to cuDNN. The running statistics keep it off our shortcut."""
    return F.instance_norm(x, weight.detach().clone(), weight.detach().abs(), weight, bias)


def norm_args(dtype=torch.float32, shape=(67, 100), parameters=2):
    return leaf(*shape, dtype=dtype), *[leaf(shape[1], dtype=dtype)] * parameters, Input(shape, dtype)


DIVISOR = leaf(5, mean=3.0, std=0.3)
DIFFERENTIABLE = [
    Case("add", ("add.Tensor",), lambda a, b: torch.add(a, b, alpha=-0.3), (leaf(3, 5), leaf(5))),
    Case("add_", ("add_.Tensor",), lambda a, b: a.clone().add_(b, alpha=2), (leaf(3, 5), leaf(5))),
    Case("sub", ("sub.Tensor",), lambda a, b: torch.sub(a, b, alpha=-0.3), (leaf(3, 5), leaf(5))),
    Case("mul", ("mul.Tensor", "mul_.Tensor"), lambda a, b: (a * b).mul_(b), (leaf(3, 5), leaf(3, 5))),
    Case("div", ("div.Tensor", "div_.Tensor"), lambda a, b: (a / b).div_(b), (leaf(3, 5), DIVISOR)),
    Case("fill_", ("fill_.Tensor",), lambda a, b: a.clone()[1, 2].fill_(b), (leaf(3, 5), leaf())),
    Case("copy_", ("copy_",), lambda a, b: a.t().contiguous()[1:].copy_(b), (leaf(3, 5), leaf(3))),
    Case("cat", ("cat",), lambda a, b: torch.cat([a, b, a], 1), (leaf(3, 5), leaf(3, 2))),
    Case("roll", ("roll",), lambda x: x.roll(2, 1), (leaf(3, 5),)),
    *(Case(name, hits, call, (leaf(15),)) for name, (hits, call) in activations.ACTIVATIONS.items()),
    Case("silu_", ("silu_", "silu_backward"), lambda x: F.silu(x.clone(), inplace=True), (leaf(15),)),
    Case("powers", ("pow.Tensor_Scalar", "rsqrt", "neg"), lambda x: -(x**1.7).rsqrt(), (DIVISOR,)),
    Case("where", ("where.self",), lambda a, b: torch.where(a > b, a, b), (leaf(15), leaf(15))),
    *(Case(name, softmax.HITS[name], getattr(torch, name), (leaf(3, 5), 1)) for name in softmax.BOTH),
    Case("sum", ("sum.dim_IntList",), lambda x: x.sum(0), (leaf(3, 5, order=TRANSPOSED),)),
    Case("mean", ("mean.dim",), lambda x: x.mean(0), (leaf(3, 5, order=TRANSPOSED),)),
    Case("layer_norm", (FORWARD, BACKWARD), layer_norm, (leaf(3, 5), leaf(5), leaf(5))),
    Case("rms_norm", rms_norm.HITS, rms, (leaf(3, 5), leaf(5))),
    Case("group_norm", group_norm.HITS, group, (leaf(2, 6, 5), leaf(6), leaf(6))),
    Case("instance_norm", instance_norm.HITS, instance, (leaf(2, 3, 5), leaf(3))),
    Case("affine instance_norm", instance_norm.AFFINE_HITS, instance, (leaf(2, 3, 5), leaf(3), leaf(3))),
    Case("cuDNN instance_norm", instance_norm.CUDNN_HITS, cudnn_instance, (leaf(2, 3, 5), leaf(3), leaf(3)), gpu=True),
]


@each(DIFFERENTIABLE)
def test_first_and_second_derivatives(case, device):
    args = case.build(device)
    with use_open_triton(include=case.hits, device=device.type, strict=True) as report:
        assert gradcheck(case.call, args, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(case.call, args, fast_mode=True)
    assert set(case.hits) <= set(report.hits)


PLANES = (3, 6, 7, 9)
SAVING = [
    Case(f"{name} {short_name(dtype)}", hits, call, norm_args(dtype, shape, parameters))
    for name, hits, call, shape, parameters in [
        ("layer_norm", (FORWARD, BACKWARD), layer_norm, (67, 100), 2),
        ("rms_norm", rms_norm.HITS, rms, (67, 100), 1),
        ("softmax", softmax.HITS["softmax"], lambda x: x.softmax(1), (19, 100), 0),
        ("group_norm", group_norm.HITS, group, PLANES, 2),
        ("instance_norm", instance_norm.HITS, instance, PLANES, 1),
    ]
    for dtype in (torch.float32, torch.bfloat16)
] + [Case("cuDNN instance_norm", instance_norm.CUDNN_HITS, cudnn_instance, norm_args(shape=PLANES), gpu=True)]


@each(SAVING)
@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_one_pass_inside_a_block_and_the_other_outside(inside, case, device):
    overload = case.hits[inside == "backward"]
    if overload == rms_norm.BACKWARD and device.type == "cpu":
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

    case = Case("checkpoint", (FORWARD, BACKWARD), step, norm_args())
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
