"""Cross entropy runs as one op on ordinary eager calls, and a program can tell it from PyTorch's by speed alone."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, int32, int64, uint8
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from tests.plans import plans_of
from tests.verify.accuracy import assert_accurate
from tests.verify.base_op.loss.test_cross_entropy import (
    BACKWARD,
    EVERYTHING,
    FORWARD,
    HITS,
    REDUCTIONS,
    SMALL,
    WIDE,
    entropy,
    ignoring,
)
from tests.verify.compare import Case, assert_identical, check, each, error_of
from tests.verify.dispatch.test_shortcuts import Watching, on_another_thread
from tests.verify.fresh_process import run_in_fresh_process
from tests.verify.inputs import DENSE, Input, replicate
from tests.verify.reference import moved

ROWS, CLASSES = SMALL
X, TARGET = Input(SMALL, grad=True), Input((ROWS,), int64, classes=CLASSES, **ignoring())
WEIGHT = Input((CLASSES,), mean=2.0, std=0.4)
ARGS = X, TARGET, WEIGHT
LOG_SOFTMAX = "_log_softmax"

loss_of = functools.partial(F.cross_entropy, label_smoothing=0.1)
OPTIONS = 1, -100, 0.1, float32  # the same, as the op takes them


def both_passes(x, target, weight=None, forward=loss_of):
    loss = forward(x, target, weight)
    return loss, torch.autograd.grad(loss.sum(), x)


def through(forward):
    return functools.partial(both_passes, forward=forward)


def overwriting_the_logits(x, target, weight):
    logits = x.clone()
    loss = loss_of(logits, target, weight)
    logits.zero_()
    return loss


def scaling_the_loss_in_place(x, target, weight):
    return F.cross_entropy(x, target, weight, reduction="none").mul_(0.5).sum().div_(4)


def checkpointed(*args):
    return checkpoint(loss_of, *args, use_reentrant=False)


def checkpointed_reentrantly(x, *rest):
    checkpoint(loss_of, x, *rest, use_reentrant=True).backward()
    return x.grad


def saving_copies(*args):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
        return loss_of(*args)


def as_a_module(x, target, weight):
    return torch.nn.CrossEntropyLoss(weight, reduction="sum")(x, target)


def autocast(dtype, **options):
    def forward(x, target, weight):
        with torch.autocast(x.device.type, dtype):
            return F.cross_entropy(x, target, weight, **options)

    return through(forward)


def half(dtype):
    return Input(SMALL, dtype, grad=True)


@each(
    [
        Case("no_grad", (FORWARD,), torch.no_grad()(loss_of), ARGS),
        Case("inference_mode", (FORWARD,), torch.inference_mode()(loss_of), ARGS),
        Case("a module", HITS, through(as_a_module), ARGS),
        Case("overwritten logits", HITS, through(overwriting_the_logits), ARGS),
        Case("a loss scaled in place", HITS, through(scaling_the_loss_in_place), ARGS),
        Case("reentrant checkpoint", HITS, checkpointed_reentrantly, ARGS),
        Case("autocast of bf16", HITS, autocast(bfloat16), (half(bfloat16), TARGET)),
        Case("autocast of fp16, unreduced", HITS, autocast(float16, reduction="none"), (half(float16), TARGET)),
        Case("autocast with fp32 weights", HITS, autocast(bfloat16), (half(bfloat16), TARGET, WEIGHT)),
        Case("autocast with smoothing", HITS, autocast(bfloat16, label_smoothing=0.1), (half(bfloat16), TARGET)),
        Case("autocast of fp32", HITS, autocast(bfloat16, label_smoothing=0.1), ARGS),
    ]
)
@pytest.mark.usefixtures("each_launcher")
def test_taken_under(case, device):
    check(case, device)


@pytest.mark.usefixtures("each_launcher")
def test_a_cached_plan_takes_each_calls_options(device):
    for smoothing, ignored in [(0.1, -100), (0.3, 5), (0.0, 5), (0.1, -100)]:
        check(entropy("", target=ignoring(ignored), label_smoothing=smoothing, ignore_index=ignored), device)


@pytest.mark.parametrize("shape", [(4096, 1000), (512, 50_257), (8, 21, 256, 256)], ids=str)
def test_no_buffer_but_the_log_probabilities_and_the_gradient_is_as_large_as_the_logits(shape):
    x = torch.empty(shape, device="meta")
    target = torch.empty(shape[:1] + shape[2:], dtype=int64, device="meta")

    def large_buffers(call):
        plans = plans_of(call, (x, target))
        assert plans
        return sum(buffer.numel >= x.numel() / 2 for plan in plans for buffer in plan.buffers)

    assert large_buffers(loss_of) == 0
    x.requires_grad_()
    assert large_buffers(torch.no_grad()(loss_of)) == 0
    assert large_buffers(both_passes) == 2


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_backward_twice_gives_the_same_gradient(reduction, block, device):
    x, target, weight, upstream = entropy("", reduction=reduction, **EVERYTHING).build(device)
    with block(strict=True) as report:
        loss = loss_of(x, target, weight, reduction=reduction)
        first, second = (torch.autograd.grad(loss, x, upstream, retain_graph=True)[0] for _ in range(2))
    assert report.hits[BACKWARD] == 2
    assert first.data_ptr() != second.data_ptr()
    assert_identical(first, second)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [(SMALL, float32, EVERYTHING), ((19, 1000), bfloat16, {}), ((3, 21, 35), float32, {}), ((100,), float32, {})],
    ids=["every option", "bf16", "images", "one sample"],
)
def test_backward_after_the_block(shape, dtype, options, reduction, block, device):
    def run(args, served=False):
        x, target, weight, upstream = args
        with block(served, include=HITS, strict=True) as report:
            loss = F.cross_entropy(x, target, weight, reduction=reduction, label_smoothing=smoothing)
        gradient = torch.autograd.grad(loss, x, upstream)
        assert dict(report.hits) == ({FORWARD: 1} if served else {})
        return loss, gradient

    def draw():
        args = entropy("", shape, dtype, reduction=reduction, **options).build(device)
        return moved((run(args, served=True), run(args), run(replicate(args, widen=True))))

    smoothing = options.get("label_smoothing", 0.0)
    assert_accurate(*draw(), redraw=draw)


def test_a_forward_pass_that_finds_no_kernel(block, device):
    def draw():
        args = [arg.build(device) for arg in ARGS]
        loss = torch.ops.xpu_extension.cross_entropy(*args, *OPTIONS, True)[0]
        with block(include=HITS, strict=True) as report:
            gradient = torch.autograd.grad(loss, args[0])
        assert dict(report.hits) == {BACKWARD: 1}
        return moved(((loss, gradient), both_passes(*args), both_passes(*replicate(args, widen=True))))

    assert_accurate(*draw(), redraw=draw)


def test_the_ops_pass_opcheck(block, device):
    x, target, weight = (arg.build(device).detach() for arg in ARGS)
    forward, backward = (getattr(torch.ops.xpu_extension, name).default for name in HITS)
    loss, log_p, total_weight = forward(x, target, weight, *OPTIONS, True)
    with block(include=HITS, strict=True) as report:
        for op, args in (
            (forward, (x, target, weight, *OPTIONS, True)),
            (forward, (x, target, weight, *OPTIONS, False)),
            (backward, (loss, log_p, target, weight, total_weight, *OPTIONS[:3])),
        ):
            assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
    assert set(report.hits) == set(HITS)


def test_shifted_labels_may_be_overwritten_before_backward(device):
    """PyTorch saves a contiguous copy of a strided target of two dimensions."""

    def step(x, labels):
        labels = labels.clone()
        loss = F.cross_entropy(x, labels[:, 1:])
        labels.zero_()
        return torch.autograd.grad(loss, x)

    check(Case("shifted", HITS, step, (Input((3, 21, 35), grad=True), Input((3, 36), int64, classes=21))), device)


@pytest.mark.parametrize("changed", [1, 2], ids=["target", "weight"])
def test_autograd_notices_a_change_in_place(changed, block, device):
    def step(*args):
        loss = F.cross_entropy(*args)
        args[changed].zero_()
        loss.backward()

    args = [arg.build(device) for arg in ARGS]
    with block(strict=True) as report:
        error = error_of(step, replicate(args))
    assert report.hits[FORWARD] == 1
    assert error and error == error_of(step, replicate(args))


@pytest.mark.parametrize(
    ("shape", "reduction", "options"),
    [
        ((5, 7), "mean", {"target": ignoring()}),
        ((5, 7), "mean", EVERYTHING),
        ((5, 7), "none", EVERYTHING),
        ((2, 7, 3), "sum", {"weight": DENSE}),
        ((7,), "mean", {}),
    ],
)
def test_first_and_second_derivatives(shape, reduction, options, block, device):
    x, target, weight, _ = entropy("", shape, float64, **options).build(device)

    def loss(x):
        return F.cross_entropy(
            x, target, weight, reduction=reduction, label_smoothing=options.get("label_smoothing", 0)
        )

    with block(include=HITS, strict=True) as report:
        assert gradcheck(loss, x, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(loss, x, fast_mode=True, check_batched_grad=True)
    assert set(report.hits) == set(HITS)


def penalised(forward):
    """A loss on the gradient, whose backward pass goes through both the first one and the loss."""

    def call(x, target, weight):
        loss = forward(x, target, weight)
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        return gradient, torch.autograd.grad(loss + 100 * gradient.square().sum(), x)

    return call


@pytest.mark.parametrize("forward", [loss_of, overwriting_the_logits], ids=["plain", "overwritten logits"])
@pytest.mark.fp64
def test_a_gradient_penalty(forward, block, device):
    args = replicate([arg.build(device) for arg in ARGS], widen=True)
    with block(include=HITS, strict=True) as report:
        ours = penalised(forward)(*args)
    assert report.hits[FORWARD]
    native = penalised(forward)(*args)
    assert_accurate(ours, native, native)


def under_a_mode(*args):
    with Watching():
        return both_passes(*args)


def compiled(*args):
    torch.compiler.reset()
    return both_passes(*args, torch.compile(lambda *args: loss_of(*args), backend="aot_eager", fullgraph=True))


def with_a_tangent(x, target, weight):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(loss_of(forward_ad.make_dual(x, x.detach().cos()), target, weight)))


STEPPING_ASIDE = {
    "mode": under_a_mode,
    "thread": functools.partial(on_another_thread, call=both_passes),
    "compile": compiled,
    "checkpoint": through(checkpointed),
    "hooks on saved tensors": through(saving_copies),
    "forward AD": with_a_tangent,
    "vmap": torch.vmap(F.cross_entropy, (0, 0, None)),
    "grad": torch.func.grad(loss_of),
    "gradients by sample": torch.vmap(
        torch.func.grad(functools.partial(F.cross_entropy, reduction="sum")), (0, 0, None)
    ),
    "jvp": lambda x, *rest: torch.func.jvp(lambda x: loss_of(x, *rest), (x,), (x.detach().cos(),)),
}


@pytest.mark.parametrize("name", STEPPING_ASIDE)
def test_not_taken_under(name, block, device):
    args = [arg.build(device) for arg in ARGS]
    with block(include=HITS, strict=True) as report:
        ours = STEPPING_ASIDE[name](*args)
    assert not report.hits
    torch.testing.assert_close(ours, STEPPING_ASIDE[name](*args), equal_nan=True)


@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_a_checkpoint_across_the_edge_of_a_block(inside, block, device):
    args = [arg.build(device) for arg in ARGS]
    with block(inside == "forward", strict=True) as forward_report:
        loss = checkpointed(*args)
    with block(inside == "backward", strict=True) as backward_report:
        gradient = torch.autograd.grad(loss, args[0])
    assert (forward_report.hits + backward_report.hits)[LOG_SOFTMAX] == 1
    torch.testing.assert_close((loss, gradient), both_passes(*args))


@pytest.mark.parametrize("options", [{"include": "add"}, {"exclude": "cross_entropy"}], ids=str)
def test_not_taken_unless_selected(options, block, device):
    x, target, _ = (arg.build(device) for arg in ARGS)
    with block(**options) as report:
        loss, _ = both_passes(x, target, forward=F.cross_entropy)
    assert not set(HITS) & set(report.hits)
    assert loss.grad_fn.name().startswith("NllLoss")


def call(name, x, target, weight=None, gpu=False, **options):
    return Case(name, (), functools.partial(F.cross_entropy, **options), (x, target, weight), gpu=gpu)


@each(
    [
        call("probabilities", X, Input(SMALL, mean=0.01, std=0.002)),
        call("smoothed probabilities", X, Input(SMALL, mean=0.01, std=0.002), WEIGHT, label_smoothing=0.1),
        call("uint8 targets", X, Input((ROWS,), uint8, classes=CLASSES)),
        call("one sample with a vector target", Input((CLASSES,)), Input((1,), int64, classes=CLASSES)),
        call("no rows", Input((0, CLASSES)), Input((0,), int64)),
        call("no pixels", Input((2, CLASSES, 0)), Input((2, 0), int64), reduction="none"),
        call("negative smoothing", X, TARGET, label_smoothing=-0.1),
    ]
)
def test_other_valid_calls_get_natives_result(case, block, device):
    args = case.build(device)
    with block(strict=True) as report:
        ours = case.call(*args)
    assert report.hits[LOG_SOFTMAX] or report.hits[FORWARD] or (LOG_SOFTMAX, "empty tensor") in report.fallbacks
    torch.testing.assert_close(ours, case.call(*args), equal_nan=True)


@each(
    [
        call("too few targets", X, Input((5,), int64, classes=CLASSES)),
        call("a matrix of targets", X, Input((ROWS, 1), int64, classes=CLASSES)),
        call("a 0-d target for a batch", X, Input((), int64, classes=CLASSES)),
        call("too few pixels", Input((3, 21, 35)), Input((3, 34), int64, classes=21)),
        call("int32 targets", X, Input((ROWS,), int32, classes=CLASSES)),
        call("float indices", X, Input((ROWS,), classes=CLASSES)),
        call("indices of the logits' shape", X, Input(SMALL, int64, classes=CLASSES)),
        call("integer logits", Input(SMALL, int64), TARGET),
        call("0-d logits", Input(()), Input((), int64, classes=1)),
        call("too few weights", X, TARGET, Input((5,))),
        call("a matrix of weights", X, TARGET, Input((1, CLASSES))),
        call("fp64 weights", X, TARGET, Input((CLASSES,), float64)),
        call("fp32 weights for bf16", half(bfloat16), TARGET, WEIGHT),
        call("weights that need a gradient", X, TARGET, Input((CLASSES,), grad=True)),
        call("smoothing past 1", X, TARGET, label_smoothing=1.5),
        call("targets on the CPU", X, Input((ROWS,), int64, classes=CLASSES, on_cpu=True), gpu=True),
        call("weights on the CPU", X, TARGET, Input((CLASSES,), on_cpu=True), gpu=True),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, block, device):
    args = case.build(device)
    with block(strict=True) as report:
        error = error_of(case.call, args)
    assert error and error == error_of(case.call, args)
    assert not report.hits[FORWARD]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("shape", [SMALL, (3, 21, 35), WIDE], ids=str)
@pytest.mark.parametrize("excess", [0, 2**32, None], ids=["the class count", "past 32 bits", "negative"])
def test_a_target_out_of_range_raises_on_the_cpu(excess, shape, reduction, block):
    index = -1 if excess is None else (excess or shape[1])
    case = entropy("", shape, target={"put": ((1, index),)}, reduction=reduction)
    args = case.build("cpu")
    with block(device="cpu", strict=True):
        error = error_of(case.call, args)
    assert error == error_of(case.call, args)
    assert error[0] is IndexError


@pytest.mark.gpu
@pytest.mark.parametrize(("index", "classes"), [(100, 100), (-1, 33_001)])
def test_a_target_out_of_range_trips_an_assert_on_the_gpu(index, classes):
    def script(index, classes):
        import os

        import pytest
        import torch
        import torch.nn.functional as F

        from xpu_extension import use_open_triton

        x, target = torch.randn(3, classes, device="cuda"), torch.tensor([0, -100, classes - 1], device="cuda")
        with use_open_triton(strict=True) as report:
            assert F.cross_entropy(x, target).isfinite()
            assert report.hits["cross_entropy"] == 1
            target[1] = index
            with pytest.raises(RuntimeError, match="device-side assert"):
                F.cross_entropy(x, target)
                torch.cuda.synchronize()
        os._exit(0)  # the assert has left nothing that could be shut down in order

    run_in_fresh_process(script, index, classes)


@pytest.mark.gpu
def test_each_pass_is_one_op_and_neither_pass_waits_for_the_gpu(block, device):
    x, target, weight, upstream = entropy("", **EVERYTHING).build(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with block(strict=True) as report:
            torch.autograd.grad(loss_of(x, target, weight), x, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert dict(report.hits) == dict.fromkeys(HITS, 1)
