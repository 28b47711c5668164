"""Instance norm, which reaches the device as a batch norm of one sample."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, nn

from tests.benchmark.case import EPS, bf16, channel_norm_benchmarks, fp16, fp32
from tests.benchmark.tuning import shapes
from tests.verify.compare import Case, check_rejected, each, gradients, saving
from tests.verify.inputs import (
    CHANNELS_LAST,
    DENSE,
    FLOATS,
    FP32,
    FROZEN,
    NAN,
    Input,
    leaf,
    leaves_and_upstream,
    optional_leaf,
    short_name,
)
from tests.verify.op_rows import OpInfo
from tests.verify.random_inputs import random_batch
from tests.verify.reference import moved, widened
from xpu_extension import is_enabled

pytestmark = pytest.mark.usefixtures("each_launcher")

FORWARD, BACKWARD = HITS = "native_batch_norm", "native_batch_norm_backward"
CUDNN_FORWARD, CUDNN_BACKWARD = CUDNN_HITS = "cudnn_batch_norm", "cudnn_batch_norm_backward"
AFFINE_HITS = "affine_instance_norm", "affine_instance_norm_backward"
SMALL = (3, 6, 7, 9)


def running_statistics(channels, dtype=float32):
    return Input((channels,), dtype), Input((channels,), dtype, mean=2.0, std=0.2)


def instance(
    name,
    shape,
    dtype=float32,
    *,
    running=None,
    eps=1e-5,
    x=DENSE,
    weight=DENSE,
    bias=DENSE,
    upstream=DENSE,
    cudnn=False,
    **marks,
):
    """Both passes. `running` is None, "update" or "use", and the tensors are options for `Input`, or None.

    cuDNN is off unless the case is about it, so that the same overloads are reached on every device.
    """

    def call(x, weight, bias, running_mean, running_var, upstream):
        with torch.backends.cudnn.flags(enabled=cudnn):
            y = F.instance_norm(x, running_mean, running_var, weight, bias, running != "use", 0.3, eps)
        if not is_enabled():
            # PyTorch's own backward can misread the strided gradient of a single sample.
            upstream = upstream.contiguous()
        return y, running_mean, running_var, gradients(y, (x, weight, bias), upstream)

    weight, bias = (optional_leaf(shape[1:2], dtype, options) for options in (weight, bias))
    statistics = running_statistics(shape[1], weight.dtype if weight else dtype) if running else (None, None)
    args = (optional_leaf(shape, dtype, x), weight, bias, *statistics, Input(shape, dtype, **upstream))
    if weight and bias and not running:
        return Case(f"instance_norm {name}", AFFINE_HITS, call, args, **marks)
    if not cudnn:
        return Case(f"instance_norm {name}", HITS, call, args, **marks)
    # cuDNN has no backward for evaluation.
    hits = CUDNN_FORWARD, BACKWARD if running == "use" else CUDNN_BACKWARD
    return Case(f"instance_norm cuDNN {name}", hits, call, args, gpu=True, **marks)


def sized(shape, dtype=float32, **options):
    return instance(f"{shape} {short_name(dtype)}", shape, dtype, **options)


def saved(overload, dtype, training=True, **marks):
    """The forward op on its own, for the statistics that it saves and updates."""

    def call(x, weight, bias, *running):
        return getattr(torch, overload)(x, weight, bias, *running, training, 0.3, 0.1)[:3], running

    def cpu_call(x, weight, bias, *running):
        """The CPU has no cuDNN, and saves nothing in evaluation."""
        y, *statistics = torch.native_batch_norm(x, weight, bias, *running, training, 0.3, 0.1)
        return y, statistics if training else (running[0], (running[1] + 0.1).rsqrt()), running

    args = (Input((1, 18, 7, 9), dtype), Input((18,), dtype), Input((18,), dtype), *running_statistics(18, dtype))
    name = f"instance_norm {overload} {short_name(dtype)} training={training}"
    return Case(name, (overload,), call, args, cpu_call=cpu_call, **marks)


CASES = [
    *(sized(SMALL, dtype, running="update", edge=dtype == float32) for dtype in FLOATS),
    *(saved(FORWARD, dtype) for dtype in (float32, bfloat16)),
    saved(FORWARD, float32, training=False),
    *(instance(f"affine {short_name(dtype)}", SMALL, dtype, edge=dtype == float16) for dtype in FLOATS),
    instance("affine bf16 with fp32 parameters", SMALL, bfloat16, weight=FP32, bias=FP32),
    instance("affine with strided parameters", SMALL, weight={"steps": (2,)}, bias={"steps": (3,)}),
    instance("affine with a frozen weight", SMALL, weight=FROZEN),
    instance("affine with frozen parameters", SMALL, weight=FROZEN, bias=FROZEN),
    instance("affine gradient of a sum", SMALL, upstream={"steps": (0, 0, 0, 0)}),
    instance("affine large planes", (2, 2, 201, 203), edge=True),
    sized((5, 3, 100)),
    sized((2, 3, 3, 5, 7)),
    sized((301, 5, 3, 3), bfloat16, edge=True),
    sized((1, 2, 128, 128), bfloat16),
    sized((1, 2, 301, 303), running="update", edge=True),
    instance("weight only", SMALL, bias=None),
    # On a GPU, PyTorch cannot give the gradient of a bias that has no weight.
    instance("bias only", SMALL, weight=None, bias=FROZEN),
    instance("no parameters", SMALL, weight=None, bias=None),
    instance("frozen input", SMALL, x=FROZEN),
    instance("running statistics with eps 0.1", SMALL, running="update", eps=0.1),
    instance("evaluation", SMALL, running="use", eps=0.1, edge=True),
    instance("evaluation without parameters", SMALL, bfloat16, running="use", weight=None, bias=None),
    instance("evaluation of large planes", (1, 2, 301, 303), running="use"),
    instance("bf16 with fp32 parameters", SMALL, bfloat16, running="update", weight=FP32, bias=FP32),
    instance("channels_last", SMALL, x={"order": CHANNELS_LAST}, upstream={"order": CHANNELS_LAST}),
    instance("channels_last gradient of one sample", (1, 18, 7, 9), upstream={"order": CHANNELS_LAST}),
    instance("gradient of a sum", SMALL, running="use", upstream={"steps": (0, 0, 0, 0)}),
    instance("gradient of a sum over samples", (1, 18, 7, 9), upstream={"steps": (0, 0, 1, 2)}),
    instance("mean 100, deviation 0.01", (50, 12, 7, 9), x={"mean": 100.0, "std": 0.01}),
    instance("fp16 whose squares overflow", SMALL, float16, x={"std": 1000.0}),
    instance("nan in one plane", SMALL, running="update", x={"put": (((1, 4, 2, 3), NAN),)}),
    sized((16, 64, 128, 128), bfloat16, gpu=True),
    sized((1, 3, 2048, 2049), running="update", gpu=True),
    sized((2048, 64, 4, 4), float16, gpu=True),
    saved(CUDNN_FORWARD, float32, gpu=True),
    *(instance(f"running={running}", SMALL, running=running, cudnn=True) for running in ("update", "use")),
    instance("fp16 with fp32 parameters", SMALL, float16, running="update", weight=FP32, bias=FP32, cudnn=True),
    sized(SMALL, float64, running="update", cudnn=True),
    *(sized(shape, running="update", cudnn=True) for shape in [(6, 3, 100), (2, 3, 3, 5, 8), (4, 32, 256, 256)]),
    instance("affine against cuDNN", (4, 32, 256, 256), cudnn=True, gpu=True),
]

OPINFO = [OpInfo("nn.functional.instance_norm", "instance_norm", (bfloat16,))]


def instance_norm(x, weight, bias=None):
    return F.instance_norm(x, weight=weight, bias=bias, eps=EPS)


def cudnn_instance(x, weight, bias):
    """On a GPU, PyTorch sends it to cuDNN. The running statistics keep it off our shortcut."""
    return F.instance_norm(x, weight.detach().clone(), weight.detach().abs(), weight, bias)


GRADIENTS = [
    Case("instance_norm", HITS, instance_norm, (leaf(2, 3, 5), leaf(3))),
    Case("affine instance_norm", AFFINE_HITS, instance_norm, (leaf(2, 3, 5), leaf(3), leaf(3))),
    Case("cuDNN instance_norm", CUDNN_HITS, cudnn_instance, (leaf(2, 3, 5), leaf(3), leaf(3)), gpu=True),
]

SAVING = [
    *saving("instance_norm", HITS, instance_norm, SMALL, parameters=1),
    Case("cuDNN instance_norm", CUDNN_HITS, cudnn_instance, leaves_and_upstream(SMALL, parameters=2), gpu=True),
]


def random_instance_norm(rng):
    shape, options = random_batch(rng, rng.choice((2, 3, 8)))
    return instance("", shape, rng.choice(FLOATS), running=rng.choice((None, "update", "use")), **options)


RANDOM = {random_instance_norm: 3}

BENCHMARKS = [
    *channel_norm_benchmarks("norms", instance_norm, fp32(16, 64, 256, 256)),
    *channel_norm_benchmarks("norms", instance_norm, fp16(32, 256, 32, 32)),
    channel_norm_benchmarks("other", instance_norm, bf16(256, 2048, 7, 7))[1],
    channel_norm_benchmarks("other", instance_norm, fp32(2, 4, 160, 160, 160))[1],
]


def survey(rng):
    return [channel_norm_benchmarks("", instance_norm, shapes.images(rng))[1]]


def sweeps():
    from tests.benchmark.tuning import candidates

    yield from candidates.group_split_sweeps(*channel_norm_benchmarks("", instance_norm, fp32(16, 64, 256, 256)))
    for x in fp16(32, 256, 32, 32), bf16(256, 2048, 7, 7):
        yield from candidates.group_sweeps(*channel_norm_benchmarks("", instance_norm, x))


SAMPLE = (1, 6, 7, 9)


def call(name, x, weight=None, running=(None, None)):
    return Case(name, (FORWARD,), torch.native_batch_norm, (x, weight, None, *running, True, 0.1, 1e-5))


@each(
    [
        call("integers", Input(SAMPLE, torch.int32)),
        call("complex", Input(SAMPLE, torch.complex64)),
        call("fp64 weight on fp32", Input(SAMPLE), Input((6,), torch.float64)),
        Case("wrong weight size", (), F.batch_norm, (Input(SAMPLE), None, None, Input((5,)), None, True)),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_a_bias_without_a_weight_gets_its_gradient(block, device):
    x, upstream = Input(SMALL).build(device), Input(SMALL).build(device)
    bias = Input(SMALL[1:2], grad=True).build(device)
    with block(strict=True) as report:
        F.instance_norm(x, bias=bias).backward(upstream)
    assert all(report.hits[overload] == 1 for overload in HITS)
    torch.testing.assert_close(moved(bias.grad), widened(upstream).sum((0, 2, 3)).float())


def test_the_ordinary_module_trains_and_evaluates_like_native(block, device):
    native = nn.InstanceNorm2d(SMALL[1], affine=True, track_running_stats=True, device=device)
    ours = copy.deepcopy(native)
    *batches, upstream = (Input(SMALL, mean=1.0, std=2.0).build(device) for _ in range(4))

    def run(module):
        for x in batches[:2]:
            module(x).backward(upstream)
        return module.eval()(batches[2]), module.state_dict(), module.weight.grad, module.bias.grad

    with block(strict=True) as report:
        results = run(ours)
    assert [report.hits[overload] for overload in (CUDNN_HITS if device.type == "cuda" else HITS)] == [3, 2]
    assert not report.fallbacks
    torch.testing.assert_close(results, run(native), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [SMALL, (1, 2, 301, 303)], ids=str)
def test_running_variance_is_unbiased_stable_and_free_of_eps(shape, block, device):
    x, weight = Input(shape, mean=100.0, std=0.01).build(device), torch.ones(shape[1], device=device)
    planes = widened(x).flatten(2)
    expected = torch.stack([planes.mean((0, 2)), planes.var(2).mean(0)])
    running = torch.zeros(2, shape[1], device=device)
    for momentum in (0.25, 1.0):
        with block(strict=True) as report:
            F.instance_norm(x, *running, weight, weight, momentum=momentum, eps=0.1)
        assert report.hits[CUDNN_FORWARD if device.type == "cuda" else FORWARD] == 1
        torch.testing.assert_close(widened(running), momentum * expected, rtol=1e-3, atol=0)
