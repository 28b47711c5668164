"""`linear_cross_entropy` against `cross_entropy(linear(...))`."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64
from torch.utils.checkpoint import checkpoint

from tests.verify.accuracy import assert_accurate
from tests.verify.compare import assert_identical, error_of
from tests.verify.inputs import short_name
from tests.verify.reference import moved
from xpu_extension import compile, linear_cross_entropy, use_open_triton
from xpu_extension._custom_ops.linear_cross_entropy import chunks

KERNEL, CLASSES, FEATURES = "linear_cross_entropy", 37, 8


def spelled_out(x, matrix, target, *, linear_bias=None, softcap=None, **options):
    logits = F.linear(x, matrix, linear_bias)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(logits.movedim(-1, int(logits.dim() > 1)), target, **options)


def arguments(device, leading=(2, 5), dtype=float32, classes=CLASSES, features=FEATURES):
    """The input, the matrix, the bias and the target, of which one is ignored if there are several."""
    shapes = (*leading, features), (classes, features), (classes,)
    target = torch.randint(classes, leading, device=device)
    target.view(-1)[1:2] = -100
    return *[torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes], target


def both_passes(function, x, matrix, bias, target, upstream=0.37, **options):
    loss = function(x, matrix, target, linear_bias=bias, **options)
    weights = upstream * torch.arange(loss.numel(), device=loss.device).cos().view(loss.shape)
    leaves = [one for one in (x, matrix, bias) if one is not None and one.requires_grad]
    return loss.detach(), *torch.autograd.grad(loss, leaves, weights.to(bfloat16).to(loss.dtype))


def in_float64(value):
    if not isinstance(value, torch.Tensor):
        return value
    wide = moved(value.detach()).double() if value.is_floating_point() else moved(value)
    return wide.requires_grad_(value.requires_grad)


def check(make, context=contextlib.nullcontext, **options):
    """Inside `context`, it is as accurate as PyTorch."""

    def draw():
        args = make()
        with context():
            ours = both_passes(linear_cross_entropy, *args, **options)
        wide = {name: in_float64(value) for name, value in options.items()}
        reference = both_passes(spelled_out, *map(in_float64, args), **wide)
        return moved(ours), moved(both_passes(spelled_out, *args, **options)), reference

    assert_accurate(*draw(), redraw=draw)


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in {"_CHUNK_BYTES": 1, "_CPU_CHUNK_BYTES": 1, "_FEWEST_ROWS": 4, "_FEWEST_CPU_ROWS": 4}.items():
        monkeypatch.setattr(chunks, name, value)


OPTIONS = {
    "mean": {},
    "sum": {"reduction": "sum"},
    "none": {"reduction": "none"},
    "smoothed": {"label_smoothing": 0.1},
    "capped at 1": {"softcap": 1},
    "everything": {"weight": True, "label_smoothing": 0.2, "softcap": 5.0},
    "everything for each token": {"weight": True, "label_smoothing": 0.2, "softcap": 5.0, "reduction": "none"},
}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("served", [True, False], ids=["kernels", "PyTorch's ops"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(options, served, device, block):
    args = arguments(device)
    options = options | ({"weight": torch.rand(CLASSES, device=device)} if "weight" in options else {})
    before = [one.detach().clone() for one in args]
    with block(served, strict=served) as report:
        ours = both_passes(linear_cross_entropy, *args, **options)
    torch.testing.assert_close(ours, both_passes(spelled_out, *args, **options), rtol=1e-5, atol=1e-5)
    assert report.hits[KERNEL] == served * 3 * (1 + (options.get("reduction") == "none"))
    assert_identical(args, before)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [float32, bfloat16, float16, float64], ids=short_name)
def test_is_as_accurate_as_one_product_over_many_chunks(dtype, reduction, device):
    check(lambda: arguments(device, (256,), dtype, 67, 32), reduction=reduction)


@pytest.mark.usefixtures("small_chunks")
def test_a_large_matrix_takes_two_chunks_in_place_of_a_sum_in_fp32(device, block, monkeypatch):
    monkeypatch.setattr(chunks, "_LARGE_MATRIX", 1)
    check(lambda: arguments(device, (128,), bfloat16, 256, 32))
    with block(include=KERNEL) as report:
        linear_cross_entropy(*(args := arguments(device, (24,), bfloat16))[:2], args[3])
    assert report.hits[KERNEL] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8192, 768, 50257), (4096, 2048, 131072)], ids=str)
def test_a_real_vocabulary(shape, device, one_huge_test_at_a_time):
    rows, features, classes = shape
    x, matrix, _, target = arguments(device, (rows,), bfloat16, classes, features)
    matrix.detach().mul_(2 * features**-0.5)
    ours = both_passes(linear_cross_entropy, x, matrix, None, target)
    assert_identical(ours, both_passes(linear_cross_entropy, x, matrix, None, target))
    wide = [one.detach().float().requires_grad_() for one in (x, matrix)]
    results = ours, both_passes(spelled_out, x, matrix, None, target), both_passes(spelled_out, *wide, None, target)
    assert_accurate(*[[loss, d_x, d_matrix[::16]] for loss, d_x, d_matrix in results])


@pytest.mark.parametrize("leading", [(), (1,), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_leading_dimensions(leading, reduction, device):
    check(lambda: arguments(device, leading), reduction=reduction)


def test_strided_arguments(device):
    def make():
        x, matrix, bias, target = arguments(device, (4, 3), classes=40)
        return x.transpose(0, 1), matrix.T.contiguous().T, bias.repeat_interleave(2)[::2], target.T

    check(make)


@pytest.mark.parametrize("input_dtype", [float32, bfloat16], ids=short_name)
def test_autocast_gives_each_gradient_in_its_tensors_dtype(input_dtype, device):
    x, *rest = arguments(device)
    x, weight = x.detach().to(input_dtype).requires_grad_(), torch.rand(CLASSES, device=device)
    with torch.autocast(device.type, bfloat16):
        ours, eager = [both_passes(one, x, *rest, weight=weight) for one in (linear_cross_entropy, spelled_out)]
    assert [one.dtype for one in ours] == [float32, input_dtype, float32, float32]
    torch.testing.assert_close(ours, eager, rtol=2**-6, atol=2**-8)


@pytest.mark.parametrize("weighted", [False, True])
def test_tiny_fp16_probabilities_survive_under_a_loss_scale(weighted, device, block):
    x = torch.ones(4, 8, dtype=float16, device=device)
    matrix = torch.zeros(16, 8, dtype=float16, device=device)
    matrix[0] = 15.4 / 8
    weight = torch.ones(16, device=device) if weighted else None
    with block(), torch.autocast(device.type, float16):
        loss = linear_cross_entropy(x, matrix.requires_grad_(), x.new_zeros(4, dtype=torch.int64), weight=weight)
        (32768 * loss).backward()
    probability = np.exp(-8 * matrix[0, 0].item())
    torch.testing.assert_close(matrix.grad[1:], torch.full_like(matrix[1:], 32768 * probability), rtol=2**-9, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_target_ignored(reduction, device):
    *leaves, target = arguments(device)
    options = {"reduction": reduction, "ignore_index": 3}
    ours, eager = [both_passes(one, *leaves, target.fill_(3), **options) for one in (linear_cross_entropy, spelled_out)]
    torch.testing.assert_close(ours, eager, equal_nan=True)
    assert not any(gradient.any() for gradient in ours[1:])


@pytest.mark.parametrize("frozen", [0, 1], ids=["input", "matrix"])
def test_a_gradient_that_nobody_wants_is_not_computed(frozen, device):
    x, matrix, _, target = args = arguments(device, classes=40)
    args[frozen].requires_grad_(False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ours = both_passes(linear_cross_entropy, x, matrix, None, target)
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == 2
    torch.testing.assert_close(ours, both_passes(spelled_out, x, matrix, None, target))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_only_a_chunk_of_the_logits_is_held(reduction, device, small_chunks):
    args = arguments(device, (64,), classes=512, features=4)
    both_passes(linear_cross_entropy, *args, reduction=reduction)  # cuBLAS takes its workspaces
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        both_passes(linear_cross_entropy, *args, reduction=reduction)
    sizes = [max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events()]
    assert 0 < max(sizes) <= 4 * 512 * 4


def test_a_second_backward_pass_gives_the_same(device):
    x, matrix, bias, target = arguments(device)
    loss = linear_cross_entropy(x, matrix, target, linear_bias=bias)
    first = torch.autograd.grad(3 * loss, (x, matrix, bias), retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    for gradient in first:
        gradient.zero_()
    assert_identical(torch.autograd.grad(3 * loss, (x, matrix, bias)), kept)


@pytest.mark.fp64
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivatives_with_a_tied_matrix(reduction, device):
    _, matrix, bias, target = arguments(device, (3,), float64, 5, 2)

    def loss(matrix, bias):
        return linear_cross_entropy(matrix[:3], matrix, target, linear_bias=bias, softcap=2, reduction=reduction)

    assert torch.autograd.gradcheck(loss, (matrix, bias), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(loss, (matrix, bias))


def checkpointed(*args, **kwargs):
    return checkpoint(linear_cross_entropy, *args, **kwargs, use_reentrant=False)


WRAPPERS = {
    "checkpoint": lambda: checkpointed,
    "compile": lambda: compile(lambda *args, **kwargs: linear_cross_entropy(*args, **kwargs)),
    "torch.compile": lambda: torch.compile(linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True),
}


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_inside(wrapper, reduction, device, block):
    args, options = arguments(device), {"reduction": reduction, "softcap": 3.0}
    with block() as report:
        ours = both_passes(wrapper(), *args, **options)
    torch.compiler.reset()
    torch.testing.assert_close(ours, both_passes(spelled_out, *args, **options))
    assert report.hits[KERNEL]


def test_under_torch_func(device):
    x, matrix, _, target = arguments(device)
    ours, eager = [
        torch.vmap(torch.func.grad(one, 1), (0, None, 0))(x, matrix, target)
        for one in (linear_cross_entropy, spelled_out)
    ]
    torch.testing.assert_close(ours, eager)


@pytest.mark.gpu
def test_a_gpu_needs_no_block(device):
    x, matrix, _, target = arguments(device)
    with torch.profiler.profile() as profile:
        linear_cross_entropy(x, matrix, target).item()
    assert any(event.name == "cross_entropy_in_place" for event in profile.events())


def test_what_else_pytorch_accepts(device):
    x, matrix, _, target = arguments(device)
    probabilities = torch.rand(2, 5, CLASSES, device=device)
    with use_open_triton(False):
        soft = linear_cross_entropy(x, matrix, probabilities)
        assert torch.allclose(soft, spelled_out(x, matrix, probabilities.movedim(-1, 1)))
        assert linear_cross_entropy(x[:0], matrix, target[:0], reduction="sum") == 0
        numbers = {"ignore_index": None, "label_smoothing": np.float32(0.25), "softcap": np.int64(3)}
        ours = linear_cross_entropy(x, matrix, target, **numbers)
    assert torch.allclose(ours, spelled_out(x, matrix, target, label_smoothing=0.25, softcap=3))


INVALID = {
    "features": lambda x, matrix, target: (x[..., 1:], matrix, target, {}),
    "dtypes": lambda x, matrix, target: (x.bfloat16(), matrix, target, {}),
    "target's shape": lambda x, matrix, target: (x, matrix, target.flatten(), {}),
    "target's dtype": lambda x, matrix, target: (x, matrix, target.int(), {}),
    "no tensor": lambda x, matrix, target: (x, matrix, target.tolist(), {}),
    "bias": lambda x, matrix, target: (x, matrix, target, {"linear_bias": matrix[1:, 0]}),
    "weight's shape": lambda x, matrix, target: (x, matrix, target, {"weight": x.new_ones(3)}),
    "weight's dtype": lambda x, matrix, target: (x, matrix, target, {"weight": x.new_ones(CLASSES).half()}),
    "weight's gradient": lambda x, matrix, target: (x, matrix, target, {"weight": matrix[:, 0]}),
    "reduction": lambda x, matrix, target: (x, matrix, target, {"reduction": "Mean"}),
    "smoothing": lambda x, matrix, target: (x, matrix, target, {"label_smoothing": 1.5}),
    "too large a class": lambda *args: (*[one.cpu() for one in args[:2]], torch.full((2, 5), CLASSES), {}),
    "a negative class": lambda *args: (*[one.cpu() for one in args[:2]], torch.full((2, 5), -1), {}),
}


@pytest.mark.parametrize("change", INVALID.values(), ids=INVALID)
def test_an_invalid_call_gets_pytorchs_error(change, device):
    x, matrix, _, target = arguments(device)
    *args, options = change(x, matrix, target)
    ours, eager = [error_of(lambda f=f: f(*args, **options), ()) for f in (linear_cross_entropy, spelled_out)]
    assert ours and ours == eager


@pytest.mark.parametrize(("softcap", "error"), [(0, ValueError), (float("nan"), ValueError), ("30", TypeError)])
def test_an_invalid_softcap(softcap, error, device):
    x, matrix, _, target = arguments(device)
    with pytest.raises(error, match="softcap must be"):
        linear_cross_entropy(x, matrix, target, softcap=softcap)
