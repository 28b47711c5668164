"""Tensors whose offsets do not fit in 32 bits. Each test stays under 20 GB."""

import filelock
import pytest
import torch

from tests.verify.accuracy import assert_accurate
from tests.verify.compare import Case, each

pytestmark = pytest.mark.gpu

WIDTH = 4096
ROWS = 2**31 // WIDTH + 72
ADD, ADD_, SUM = ("add.Tensor",), ("add_.Tensor",), ("sum.dim_IntList",)


@pytest.fixture(autouse=True)
def one_at_a_time(tmp_path_factory, device):
    if torch.get_device_module(device).get_device_properties(device).total_memory < 22 * 2**30:
        pytest.skip("needs a GPU with 22 GiB")
    # Parallel workers' temporary directories share a parent.
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "huge.lock"):
        yield
        torch.accelerator.empty_cache()


def small_integers(dtype):
    """-1, 0 and 1, whose sums are exact in any order."""
    return lambda device: [torch.empty(ROWS, WIDTH, dtype=dtype, device=device).random_(-1, 2)]


BYTES, HALVES = small_integers(torch.int8), small_integers(torch.bfloat16)


@each(
    [
        Case("add flat", ADD, lambda x: x.view(-1)[1:] + x.view(-1)[:-1], BYTES),
        Case("add bias", ADD, lambda x: x + x[-1], BYTES),
        Case("add transposed", ADD, lambda x: x + x.view(WIDTH, ROWS).t(), BYTES),
        Case("add with only the output huge", ADD, lambda x: x.view(-1)[:ROWS, None] + x[0], BYTES),
        Case("add of a few distant rows", ADD, lambda x: x[:: ROWS - 1] + 1, BYTES),
        Case("add_ strided", ADD_, lambda x: x.clone()[:, ::2].add_(x[:, 1::2]), BYTES),
        Case("sum rows", SUM, lambda x: x.sum(1, dtype=torch.float32), HALVES),
        Case("sum columns", SUM, lambda x: x.sum(0, dtype=torch.float32), HALVES),
        Case("sum everything", SUM, lambda x: x.sum(dtype=torch.float32), HALVES),
        Case("sum of a few distant rows", SUM, lambda x: x[:: ROWS - 1].sum(0), HALVES),
    ]
)
def test_equals_native(case, block, device):
    args = case.build(device)
    with block(strict=True) as report:
        ours = case.call(*args)
    assert set(case.hits) <= set(report.hits)
    # Naming the result keeps pytest from formatting billions of elements on a failure.
    equal = torch.equal(ours, case.call(*args))
    assert equal


@pytest.mark.parametrize("width", [WIDTH, 65_536])
def test_layer_norm_is_right_in_the_first_and_last_rows(width, block, device):
    rows = 2**31 // width + 72
    ends = torch.cat([torch.arange(128), torch.arange(rows - 128, rows)]).to(device)
    x = torch.randn(rows, width, dtype=torch.bfloat16, device=device)
    weight, upstream_ends = torch.randn_like(x[0]), torch.randn_like(x[ends])
    # With no gradient in between, the ends alone decide the parameters' gradients.
    upstream = torch.zeros_like(x).index_copy_(0, ends, upstream_ends)

    def both_passes(x, upstream, weight, kept=slice(None)):
        y, mean, rstd = torch.native_layer_norm(x, (width,), weight, weight, 1e-5)
        y = y[kept]
        x_gradient, *parameter_gradients = torch.ops.aten.native_layer_norm_backward(
            upstream, x, (width,), mean, rstd, weight, weight, (True, True, True)
        )
        return y, x_gradient[kept], *parameter_gradients

    with block(strict=True) as report:
        ours = both_passes(x, upstream, weight, ends)
    assert report.hits["native_layer_norm"] == report.hits["native_layer_norm_backward"] == 1
    small = x[ends], upstream_ends, weight
    del x, upstream
    assert_accurate(ours, both_passes(*small), both_passes(*(arg.double() for arg in small)))
