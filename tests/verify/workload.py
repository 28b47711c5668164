"""One small call of each kind of kernel, for tests of the layer that runs them."""

import torch

from tests.verify.accuracy import assert_accurate
from tests.verify.inputs import Input
from tests.verify.reference import moved, widened

HITS = {"add.Tensor": 1, "native_layer_norm": 1, "native_layer_norm_backward": 1, "sum.dim_IntList": 1}


def make_args(device, rows=9):
    return Input((rows, 100)).build(device), Input((rows, 100)).build(device), Input((100,)).build(device)


def run(x, upstream, weight):
    y, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, weight, 1e-5)
    gradients = torch.ops.aten.native_layer_norm_backward(
        upstream, x, weight.shape, mean, rstd, weight, weight, (True, True, True)
    )
    return x + weight, y, *gradients, x.sum(0)


def assert_right(results, args):
    """Call with the overrides off."""
    assert_accurate(moved(results), moved(run(*args)), run(*map(widened, args)))
