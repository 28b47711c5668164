"""What the case table cannot say about instance norm: errors, batch norm, the modules and running statistics."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.verify.cases.instance_norm import CUDNN_FORWARD, CUDNN_HITS, FORWARD, HITS, SMALL, instance
from tests.verify.compare import Case, check_declined, check_rejected, each
from tests.verify.inputs import CHANNELS_LAST, Input
from tests.verify.reference import moved, widened

pytestmark = pytest.mark.usefixtures("each_launcher")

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


@each(
    [
        instance("of several samples", SMALL, running="update", function=F.batch_norm),
        instance("in evaluation", SMALL, running="use", function=F.batch_norm),
        instance("of rank 2", (1, 6), running="use", function=F.batch_norm),
        instance("channels_last", SAMPLE, x={"order": CHANNELS_LAST}, function=F.batch_norm),
        instance("of several samples", SMALL, running="update", function=F.batch_norm, cudnn=True),
    ]
)
def test_batch_norm_is_left_to_pytorch(case, device):
    check_declined(case, device, "batch norm")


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
