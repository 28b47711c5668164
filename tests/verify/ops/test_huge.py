"""Tensors whose offsets do not fit in 32 bits. Each test stays under 20 GB."""

import filelock
import pytest
import torch
import torch.nn.functional as F

from tests.verify.accuracy import assert_accurate
from tests.verify.cases import norm_multiply_dropout as fused
from tests.verify.compare import Case, each
from tests.verify.reference import moved, widened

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
        Case("mul by a row", ("mul.Tensor",), lambda x: x * x[-1], BYTES),
        Case("fill_ flat", ("fill_.Scalar",), lambda x: x.clone().fill_(5), BYTES),
        Case("zero_ strided", ("zero_",), lambda x: x.clone()[:, ::2].zero_(), BYTES),
        Case("transposing copy", ("copy_",), lambda x: x.t().contiguous(), BYTES),
        Case("cast", ("copy_",), lambda x: x.bfloat16(), BYTES),
        Case("cat of swapped halves", ("cat",), lambda x: torch.cat(x.chunk(2, 1)[::-1], 1), BYTES),
        Case("cat with only the output huge", ("cat",), lambda x: torch.cat([x[: ROWS // 2], x[ROWS // 2 :]]), BYTES),
        Case("roll of rows and columns", ("roll",), lambda x: x.roll((3, -16), (0, 1)), BYTES),
        Case("roll flattened", ("roll",), lambda x: x.roll(WIDTH), BYTES),
        Case("mean rows", ("mean.dim",), lambda x: x.mean(1, dtype=torch.float32), HALVES),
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


def layer_norm(x, upstream, weight, kept=slice(None)):
    y, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, weight, 1e-5)
    y = y[kept]
    x_gradient, *parameter_gradients = torch.ops.aten.native_layer_norm_backward(
        upstream, x, weight.shape, mean, rstd, weight, weight, (True, True, True)
    )
    return y, x_gradient[kept], *parameter_gradients


def rms_norm(x, upstream, weight, kept=slice(None)):
    if x.is_cpu:  # a reference, and PyTorch has no backward kernel there
        y = F.rms_norm(x.requires_grad_(), weight.shape, weight.requires_grad_(), 1e-5)
        return y, *torch.autograd.grad(y, (x, weight), upstream)
    y, rstd = torch.ops.aten._fused_rms_norm(x, weight.shape, weight, 1e-5)
    y = y[kept]
    x_gradient, weight_gradient = torch.ops.aten._fused_rms_norm_backward(
        upstream, x, weight.shape, rstd, weight, (True, True)
    )
    return y, x_gradient[kept], weight_gradient


def group_norm(x, upstream, weight, kept=slice(None)):
    """Each row is a sample of 16 channels in 4 groups."""
    sizes, weight = (len(x), 16, x.shape[1] // 16, 4), weight[:16]
    x, upstream = x.view(sizes[:3]), upstream.view(sizes[:3])
    y, mean, rstd = torch.native_group_norm(x, weight, weight, *sizes, 1e-5)
    y = y[kept]
    x_gradient, *parameter_gradients = torch.ops.aten.native_group_norm_backward(
        upstream, x, mean, rstd, weight, *sizes, (True, True, True)
    )
    return y, x_gradient[kept], *parameter_gradients


def huge_rows(width, device):
    """An input, the indices of its first and last rows, and a gradient that is zero in between.

    The ends alone then decide the parameters' gradients.
    """
    rows = 2**31 // width + 72
    ends = torch.cat([torch.arange(128), torch.arange(rows - 128, rows)]).to(device)
    x = torch.randn(rows, width, dtype=torch.bfloat16, device=device)
    return x, ends, torch.zeros_like(x).index_copy_(0, ends, torch.randn_like(x[ends]))


@pytest.mark.parametrize(
    ("both_passes", "forward", "width"),
    [
        (layer_norm, "native_layer_norm", WIDTH),
        (layer_norm, "native_layer_norm", 65_536),
        (rms_norm, "_fused_rms_norm", WIDTH),
        (group_norm, "native_group_norm", WIDTH),
        (group_norm, "native_group_norm", 2**18),
    ],
)
def test_a_norm_is_right_in_the_first_and_last_rows(both_passes, forward, width, block, device):
    def draw():
        x, ends, upstream = huge_rows(width, device)
        weight = torch.randn_like(x[0])
        with block(strict=True) as report:
            ours = both_passes(x, upstream, weight, ends)
        assert report.hits == {forward: 1, f"{forward}_backward": 1}
        small = x[ends], upstream[ends], weight
        return moved(ours), moved(both_passes(*small)), both_passes(*map(widened, small))

    assert_accurate(*draw(), redraw=draw)


@pytest.mark.parametrize(("op", "width"), [("softmax", WIDTH), ("log_softmax", 50_257)])
def test_softmax_is_right_in_the_first_and_last_rows(op, width, block, device):
    def both_passes(x, upstream):
        y = getattr(x, op)(1)
        return y, getattr(torch, f"_{op}_backward_data")(upstream, y, 1, x.dtype)

    x, ends, upstream = huge_rows(width, device)
    with block(strict=True) as report:
        ours = [result[ends] for result in both_passes(x, upstream)]
    assert report.hits == {f"_{op}": 1, f"_{op}_backward_data": 1}
    x, upstream = x[ends], upstream[ends]
    assert_accurate(moved(ours), moved(both_passes(x, upstream)), both_passes(widened(x), widened(upstream)))


def test_cross_entropy_is_right_in_the_first_and_last_rows(block, device):
    def both_passes(x, target, upstream):
        losses = F.cross_entropy(x.requires_grad_(), target, reduction="none")
        return losses, *torch.autograd.grad(losses, x, upstream)

    rows, classes = 18_423, 131_072
    x = torch.randn(rows, classes, dtype=torch.bfloat16, device=device)
    target, upstream = torch.randint(classes, (rows,), device=device), torch.randn_like(x[:, 0])
    ends = torch.arange(-128, 128, device=device) % rows
    with block(include="cross_entropy", strict=True) as report:
        ours = [result[ends] for result in both_passes(x, target, upstream)]
    assert report.hits == {"cross_entropy": 1, "cross_entropy_backward": 1}
    x, target, upstream = x.detach()[ends], target[ends], upstream[ends]
    reference = both_passes(widened(x.detach()), moved(target), widened(upstream))
    assert_accurate(moved(ours), moved(both_passes(x, target, upstream)), reference)


def test_norm_multiply_dropout_is_right_in_the_first_and_last_rows(block, device):
    ops, ratio = torch.ops.xpu_extension, 0.25
    x, ends, upstream = huge_rows(WIDTH, device)
    # No product is zero, so the zeros of the output are its mask. To save memory x is its own gate.
    x.uniform_(1, 3)
    weight, bias = torch.empty_like(x[0]).uniform_(-1, 1), torch.empty_like(x[0]).uniform_(3, 4)
    seed = torch.tensor([7], device=device)
    with block(strict=True) as report:
        y, mean, rstd, mask = ops.norm_multiply_dropout(x, x, weight, bias, seed, 1e-5, ratio, x.dtype)
        y = y[ends]
        gradients = ops.norm_multiply_dropout_backward(
            upstream, x, x, weight, bias, mean, rstd, mask, ratio, [True] * 4
        )
    assert report.hits == dict.fromkeys(fused.HITS, 1)
    ours = y, (gradients[0][ends], gradients[1][ends], *gradients[2:])
    small = x[ends], x[ends], weight, bias, upstream[ends]
    del x, upstream, gradients

    kept = y != 0
    assert float(kept[128:].float().mean()) == pytest.approx(1 - ratio, abs=0.005)
    assert len(kept.unique(dim=0)) == len(kept)

    def composed(convert):
        *leaves, upstream = map(convert, small)
        y = fused.composed(*(leaf.requires_grad_() for leaf in leaves)) * kept.to(upstream.device) / (1 - ratio)
        return y, torch.autograd.grad(y, leaves, upstream)

    assert_accurate(moved(ours), moved(composed(torch.clone)), composed(widened))
