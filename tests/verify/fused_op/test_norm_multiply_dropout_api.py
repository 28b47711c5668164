"""What cases cannot say about norm_multiply_dropout: dropout, what it saves, errors, autocast and compilation."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import xpu_extension
from tests.verify.accuracy import assert_accurate
from tests.verify.compare import assert_identical, each, gradients
from tests.verify.fused_op.test_norm_multiply_dropout import BACKWARD, FORWARD, HITS, composed, fused
from tests.verify.inputs import FP32, TRANSPOSED, Input, replicate, short_name
from tests.verify.reference import moved, widened

RATIO = 0.3
SHAPE = (19, 100)
ONCE = dict.fromkeys(HITS, 1)
OPS = torch.ops.xpu_extension


def op(x, u, weight, bias, eps=1e-5, ratio=RATIO, training=True):
    return xpu_extension.norm_multiply_dropout(x, u, weight, bias, eps, ratio, training)


def nonzero(shape=SHAPE, dtype=float32, name="", *, u=None, bias=None, **options):
    """A case in which no product is zero, so that the zeros of the output are its mask."""
    u, bias = ({"mean": 8.0, **(given or {})} for given in (u, bias))
    return fused(f"{shape} {short_name(dtype)} {name}".strip(), shape, dtype, u=u, bias=bias, **options)


def leaves_and_upstream(device, shape=SHAPE, dtype=float32):
    *leaves, _, upstream = nonzero(shape, dtype).build(device)
    return leaves, upstream


def both_passes(function, leaves, upstream):
    y = function(*leaves)
    return y, gradients(y, leaves, upstream)


def check_dropout(case, device, run, baseline=composed):
    """`run(leaves, upstream)` gives the output and gradients of the composed expression under the mask that it drew."""

    def draw():
        *leaves, _, upstream = args = case.build(device)
        before = replicate(args)
        ours = run(leaves, upstream)
        assert_identical(args, before)
        kept = ours[0] != 0
        assert_rate(kept, 1 - RATIO)

        def masked(*leaves):
            return baseline(*leaves) * kept.to(leaves[0].device) * (1 / (1 - RATIO))

        return (
            moved(ours),
            moved(both_passes(masked, leaves, upstream)),
            both_passes(masked, *replicate((leaves, upstream), widen=True)),
        )

    assert_accurate(*draw(), redraw=draw)


def assert_rate(flags, rate, dim=None):
    """The share of true `flags` is within six standard deviations of `rate`."""
    counts = flags.sum(dim)
    draws = flags.numel() // counts.numel()
    assert float((widened(counts) / draws - rate).abs().max()) <= 6 * math.sqrt(rate * (1 - rate) / draws)


@pytest.fixture
def served(block):
    """A block for the fused op alone."""
    return functools.partial(block, include=[FORWARD], strict=True)


@pytest.fixture
def excluded(block):
    """A block in which the fused op runs as PyTorch's own ops, on a GPU too."""
    return functools.partial(block, include=[], exclude=[FORWARD])


@pytest.fixture
def draw_mask(served, device):
    def draw(shape=SHAPE, ratio=RATIO):
        x, bias = torch.zeros(shape, device=device), torch.ones(shape[-1], device=device)
        with served() as report:
            y = op(x, x + 1, bias, bias, ratio=ratio)
        assert report.hits == {FORWARD: 1}
        # Every product is 1, so a kept element is the scale itself.
        torch.testing.assert_close(y, (y != 0) * (1 / (1 - ratio)), rtol=2e-7, atol=0)
        return y != 0

    return draw


@each(
    [
        *(nonzero((5, 768), dtype) for dtype in (float32, bfloat16, float16)),
        *(nonzero(shape, edge=True) for shape in [(301, 7), SHAPE, (2, 33_001)]),
        nonzero((3, 5, 7, 40), bfloat16),
        nonzero((2, 5001), bfloat16, edge=True),
        nonzero((2, 8192), bfloat16),
        nonzero((5, 768), bfloat16, "fp32 parameters", weight=FP32, bias=FP32),
        nonzero(name="strided", x={"order": TRANSPOSED}, u={"steps": (1, 2)}, upstream={"order": TRANSPOSED}),
        nonzero((16384, 768), bfloat16, gpu=True),
        nonzero((1_000_003, 32), bfloat16, gpu=True),
    ]
)
def test_both_passes_apply_one_mask(case, block, device):
    def run(leaves, upstream):
        with block(strict=True) as report:
            results = both_passes(op, leaves, upstream)
        assert report.hits == ONCE
        return results

    check_dropout(case, device, run)


@pytest.mark.parametrize("inside", HITS)
def test_one_pass_on_the_kernels_and_the_other_composed(inside, served, excluded, device):
    def run(leaves, upstream):
        with (served if inside == FORWARD else excluded)() as forward_report:
            y = op(*leaves)
        with (served if inside == BACKWARD else excluded)() as backward_report:
            results = y, gradients(y, leaves, upstream)
        assert forward_report.hits + backward_report.hits == {inside: 1}
        return results

    check_dropout(nonzero(), device, run)


def test_outside_any_block(served, excluded, device):
    leaves, upstream = leaves_and_upstream(device)
    torch.manual_seed(1)
    outside = both_passes(op, leaves, upstream)
    torch.manual_seed(1)
    with (excluded if device.type == "cpu" else served)():
        assert_identical(outside, both_passes(op, leaves, upstream))
    check_dropout(nonzero(), device, functools.partial(both_passes, op))


@pytest.mark.parametrize(
    "shape", [(301, 7), SHAPE, (5, 768), pytest.param((2, 33_001), marks=pytest.mark.gpu)], ids=str
)
def test_the_composed_reference_draws_the_same_mask(shape, served, excluded, device):
    leaves, _ = leaves_and_upstream(device, shape)
    masks = []
    for context, hits in [(served, {FORWARD: 1}), (excluded, {})]:
        torch.manual_seed(1)
        with context() as report:
            masks.append(op(*leaves) != 0)
        assert report.hits == hits
    assert torch.equal(*masks)


SAMPLES = [(64, 128), pytest.param((1024, 768), marks=pytest.mark.gpu)]


@pytest.mark.parametrize("shape", SAMPLES, ids=str)
@pytest.mark.parametrize("ratio", [0.01, 0.1, 0.9])
def test_keep_rate_and_scale(ratio, shape, draw_mask):
    assert_rate(draw_mask(shape, ratio), 1 - ratio)


@pytest.mark.parametrize("shape", SAMPLES, ids=str)
def test_rows_columns_and_calls_are_independent(shape, draw_mask):
    kept = draw_mask(shape, 0.5)
    for dim in (0, 1):
        assert_rate(kept, 0.5, dim)
    assert_rate(kept == draw_mask(shape, 0.5), 0.5)
    for signs in (2.0 * kept - 1, 2.0 * kept.T - 1):
        correlations = (signs @ signs.T / signs.shape[1]).fill_diagonal_(0)
        assert float(correlations.abs().max()) < 6 / math.sqrt(signs.shape[1])
    for shift in (1, 8, 32, shape[1] - 1, shape[1] + 1):
        assert_rate(kept == kept.roll(shift), 0.5)


def test_the_mask_follows_pytorchs_generator(draw_mask):
    def two_masks(seed):
        torch.manual_seed(seed)
        return torch.stack([draw_mask(), draw_mask()])

    first = two_masks(1)
    assert not torch.equal(*first)
    assert torch.equal(first, two_masks(1))
    assert not torch.equal(first, two_masks(2))


@pytest.mark.parametrize("options", [{"ratio": 0.0}, {"training": False}], ids=str)
def test_without_dropout_nothing_is_dropped_or_drawn(options, served, device):
    leaves, _ = leaves_and_upstream(device)
    torch.manual_seed(1)
    with served() as report:
        y = op(*leaves, **options)
    after = torch.rand(8, device=device)
    torch.manual_seed(1)
    assert report.hits == {FORWARD: 1}
    assert torch.equal(after, torch.rand(8, device=device))
    torch.testing.assert_close(y, composed(*leaves), rtol=1e-5, atol=1e-4)


def test_ratio_1_gives_zeros(served, device):
    leaves, upstream = leaves_and_upstream(device)
    with served() as report:
        y, results = both_passes(functools.partial(op, ratio=1.0), leaves, upstream)
    assert report.hits == ONCE
    assert not any(tensor.any() for tensor in (y, *results))


@pytest.mark.parametrize("shape", [(0, 100), (3, 0, 100)], ids=str)
def test_no_rows(shape, served, device):
    leaves, upstream = leaves_and_upstream(device, shape)
    with served():
        y, results = both_passes(op, leaves, upstream)
    assert_identical((y, results), [torch.zeros_like(tensor) for tensor in (upstream, *leaves)])


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_the_same_mask(reentrant, served, device):
    def run(leaves, upstream):
        with served() as report:
            y = checkpoint(op, *leaves, use_reentrant=reentrant)
            y.backward(upstream)
        assert report.hits == {FORWARD: 2, BACKWARD: 1}
        return y, [leaf.grad for leaf in leaves]

    check_dropout(nonzero(), device, run)


def test_backward_twice_gives_the_same_gradients(served, device):
    leaves, upstream = leaves_and_upstream(device)
    with served() as report:
        y = op(*leaves)
        first, second = (torch.autograd.grad(y, leaves, upstream, retain_graph=True) for _ in range(2))
    assert report.hits[BACKWARD] == 2
    assert_identical(first, second)


@pytest.mark.gpu
def test_graph_replays_draw_different_masks(served, device):
    static, static_upstream = leaves_and_upstream(device)
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph), served() as report:
        results = both_passes(op, static, static_upstream)
    assert report.hits == ONCE

    @torch.no_grad()
    def replay(leaves, upstream):
        for target, source in zip((*static, static_upstream), (*leaves, upstream), strict=True):
            target.copy_(source)
        graph.replay()
        masks.append(results[0] != 0)
        return results[0].clone(), [gradient.clone() for gradient in results[1]]

    for _ in range(2):
        check_dropout(nonzero(), device, replay)
    assert not torch.equal(masks[0], masks[-1])


@pytest.mark.parametrize(("ratio", "mask_bytes"), [(0.0, 0), (RATIO, 768 // 8)])
def test_forward_saves_the_inputs_the_statistics_and_one_bit_an_element(ratio, mask_bytes, served, device):
    leaves, _ = leaves_and_upstream(device, (5, 768), bfloat16)
    saved = []
    with served() as report, torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        op(*leaves, ratio=ratio)
    assert report.hits == {FORWARD: 1}
    inputs = {leaf.data_ptr() for leaf in leaves}
    extra = sum(tensor.untyped_storage().nbytes() for tensor in saved if tensor.data_ptr() not in inputs)
    assert extra == 5 * (2 * float32.itemsize + mask_bytes)


@pytest.mark.parametrize("ratio", [0.0, RATIO])
def test_first_and_second_derivatives(ratio, served, device):
    def function(*leaves):
        torch.manual_seed(1)
        return op(*leaves, ratio=ratio)

    leaves, _ = leaves_and_upstream(device, (3, 5), float64)
    with served() as report:
        assert gradcheck(function, leaves, fast_mode=True)
        assert gradgradcheck(function, leaves, fast_mode=True)
    assert set(report.hits) == set(HITS)


@pytest.mark.parametrize(("x_dtype", "u_dtype"), [(bfloat16, bfloat16), (float32, bfloat16)], ids=str)
def test_autocast_gives_the_dtypes_of_the_composed_expression(x_dtype, u_dtype, served, device):
    autocast = torch.autocast(device.type, bfloat16)

    @autocast
    def baseline(x, u, weight, bias):
        return F.layer_norm(x, weight.shape, weight, bias) * u

    def run(leaves, upstream):
        with served() as report:
            results = both_passes(autocast(op), leaves, upstream)
        assert report.hits == ONCE
        return results

    case = nonzero((5, 768), bfloat16, x={"dtype": x_dtype}, u={"dtype": u_dtype}, weight=FP32, bias=FP32)
    check_dropout(case, device, run, baseline)


def test_the_module(served, device):
    module = xpu_extension.NormMultiplyDropout(100, eps=0.1, dropout_ratio=RATIO, device=device, dtype=float32)
    torch.testing.assert_close(module.state_dict(), torch.nn.LayerNorm(100, device=device).state_dict())
    (x, u, *_), _ = leaves_and_upstream(device)
    with served() as report:
        trained, evaluated = module(x, u), module.eval()(x, u)
    assert report.hits == {FORWARD: 2}
    assert_rate(trained != 0, 1 - RATIO)
    expected = composed(x, u, module.weight, module.bias, 0.1)
    torch.testing.assert_close(evaluated, expected)
    torch.testing.assert_close(trained, expected * (trained != 0) / (1 - RATIO))


@pytest.mark.parametrize("ratio", [0.0, RATIO])
def test_opcheck(ratio, served, device):
    leaves, upstream = leaves_and_upstream(device)
    seed = torch.tensor([7], device=device) if ratio else None
    inputs = [leaf.detach() for leaf in leaves]
    with served() as report:
        torch.library.opcheck(OPS.norm_multiply_dropout.default, (*leaves, seed, 1e-5, ratio, float32))
        _, mean, rstd, mask = OPS.norm_multiply_dropout(*inputs, seed, 1e-5, ratio, float32)
        args = (upstream, *inputs, mean, rstd, mask if ratio else None, ratio, [True, False, True, True])
        torch.library.opcheck(OPS.norm_multiply_dropout_backward.default, args)
    assert set(report.hits) == set(HITS)
    assert mask.dtype == torch.uint8
    assert mask.shape == (19, 16) if ratio else mask.numel() == 0


def test_compiles_once_into_one_graph_for_any_number_of_rows(served, device):
    import torch._dynamo

    torch._dynamo.reset()
    compiled = torch.compile(
        op, fullgraph=True, dynamic=True, backend="aot_eager" if device.type == "cpu" else "inductor"
    )

    def run(leaves, upstream):
        with served() as report:
            results = both_passes(compiled, leaves, upstream)
        assert report.hits == ONCE
        return results

    check_dropout(nonzero(), device, run)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_dropout(nonzero((23, 100)), device, run)


ROWS, ROW = Input((4, 8)), Input((8,))


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("x", [1.0], TypeError),
        ("x", Input((4, 8), torch.int32), TypeError),
        ("x", Input((4, 8), torch.complex64), TypeError),
        ("x", Input(()), ValueError),
        ("u", None, TypeError),
        ("u", Input((4, 8), bfloat16), TypeError),
        ("u", Input((4, 7)), ValueError),
        ("u", ROW, ValueError),
        pytest.param("u", Input((4, 8), on_cpu=True), ValueError, marks=pytest.mark.gpu),
        ("weight", 1.0, TypeError),
        ("weight", Input((8,), float64), TypeError),
        ("weight", Input((7,)), ValueError),
        ("weight", Input((1, 8)), ValueError),
        ("bias", Input((8,), bfloat16), TypeError),
        ("bias", Input((9,)), ValueError),
        pytest.param("bias", Input((8,), on_cpu=True), ValueError, marks=pytest.mark.gpu),
        ("eps", -1.0, ValueError),
        ("eps", "small", TypeError),
        *(("dropout_ratio", ratio, ValueError) for ratio in (-0.1, 1.1, math.nan)),
        ("dropout_ratio", "half", TypeError),
    ],
)
def test_a_wrong_argument_is_named(argument, value, error, device):
    arguments = {"x": ROWS, "u": ROWS, "weight": ROW, "bias": ROW, argument: value}
    arguments = {name: given.build(device) if isinstance(given, Input) else given for name, given in arguments.items()}
    with pytest.raises(error, match=rf"\b{argument}\b"):
        xpu_extension.norm_multiply_dropout(**arguments)


def test_the_module_rejects_a_wrong_ratio():
    with pytest.raises(ValueError, match="dropout_ratio"):
        xpu_extension.NormMultiplyDropout(8, dropout_ratio=1.5)
