"""Cross entropy with class indices, and its backward."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, int64

from tests.benchmark.case import DTYPES, Benchmark, Operand, bf16, fp32, training
from tests.benchmark.tuning import shapes
from tests.verify.accuracy import assert_accurate
from tests.verify.compare import Case
from tests.verify.inputs import CHANNELS_LAST, DENSE, FLOATS, INF, NAN, Input, meta, optional_leaf, short_name
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_classes, random_layout, random_parameter
from tests.verify.reference import moved, widened

FORWARD, BACKWARD = HITS = "cross_entropy", "cross_entropy_backward"
REDUCTIONS = ("mean", "sum", "none")
# Below 2**16 elements, narrow rows all take one plain kind of tile.
SMALL, SUBTILED, PEELED, WIDE = (19, 100), (1341, 49), (67, 1001), (3, 16_501)


def entropy(name, shape=SMALL, dtype=float32, *, x=DENSE, target=DENSE, weight=None, upstream=DENSE, **options):
    """Both passes, unless `x` takes no gradient. The four tensors are given as options for `Input`.

    Other `options` are marks, or go to `F.cross_entropy`.
    """
    marks = {mark: options.pop(mark, False) for mark in ("gpu", "edge")}
    classes, positions = (shape[1], (shape[0], *shape[2:])) if len(shape) > 1 else (shape[0], ())

    def call(x, target, weight, upstream):
        loss = F.cross_entropy(x, target, weight, **options)
        # The graph is kept, so that what it saves does not count as scratch memory.
        return loss, torch.autograd.grad(loss, x, upstream, retain_graph=True) if x.requires_grad else None

    logits = optional_leaf(shape, dtype, {"std": 2.0, **x})
    args = (
        logits,
        Input(**{"shape": positions, "dtype": int64, "classes": classes, **target}),
        None if weight is None else Input(**{"shape": (classes,), "dtype": dtype, "mean": 2.0, "std": 0.4, **weight}),
        Input(positions if options.get("reduction") == "none" else (), dtype, **upstream),
    )
    return Case(f"cross_entropy {name}", HITS if logits.grad else HITS[:1], call, args, **marks)


def sized(shape, dtype=float32, **options):
    return entropy(f"{shape} {short_name(dtype)}", shape, dtype, **options)


def ignoring(index=-100, rows=slice(None, None, 3)):
    """Options for a target that has `index` in `rows`."""
    return {"put": ((rows, index),)}


def logits_with(*put):
    """Options under which the last row is ignored, and the target of every other is class 5."""
    return {"x": {"put": put}, "target": {"put": ((..., 5), (-1, -100))}}


EVERYTHING = {"weight": DENSE, "label_smoothing": 0.1, "target": ignoring()}
NO_GRAD = {"grad": False}

WIDTHS = [
    *(sized((19, 1000), dtype) for dtype in (bfloat16, float16, float64)),
    *(sized(shape, edge=True) for shape in [(5, 1), (3, 8201), WIDE]),
    sized((33_001, 2)),
    sized(SUBTILED, **EVERYTHING),
    sized((1, 100)),
    sized((11, 5001), bfloat16, edge=True, **EVERYTHING),
    sized((2, 50_257), bfloat16, reduction="none"),
    sized((1, 2**18), bfloat16),
    entropy("first and last classes of odd rows", PEELED, target={"put": ((slice(4), 0), (slice(4, 8), 1000))}),
    entropy("first and last classes of wide rows", WIDE, target={"put": ((0, 16_500), (1, 0), (2, 16_500))}),
]

RANKS = [
    *(entropy(f"of one sample, {reduction}", (100,), reduction=reduction) for reduction in REDUCTIONS),
    entropy("of one sample with every option", (100,), weight=DENSE, label_smoothing=0.1),
    sized((3, 21, 35), edge=True, reduction="none"),
    sized((3, 5, 2, 3, 7), **EVERYTHING),
    sized((2, 5001, 3), reduction="sum"),
    sized((19, 100, 1, 1), reduction="none"),
]

OPTIONS = [
    *(
        entropy(
            f"{reduction}{', weighted' * weighted}, smoothing {smoothing}",
            target=ignoring(),
            weight=DENSE if weighted else None,
            reduction=reduction,
            label_smoothing=smoothing,
        )
        for reduction, weighted, smoothing in itertools.product(REDUCTIONS, (False, True), (0.0, 0.1))
    ),
    entropy("smoothing 1", label_smoothing=1.0),
    entropy("ignoring a class", target=ignoring(5), ignore_index=5),
    entropy("ignoring a class, with every option", **EVERYTHING | {"target": ignoring(0)}, ignore_index=0),
    entropy("ignoring an index past the classes", **EVERYTHING | {"target": ignoring(255)}, ignore_index=255),
    *(entropy(f"ignoring {i}", target=ignoring(i), ignore_index=i, edge=True) for i in (2**32 + 5, 5 - 2**32)),
    *(entropy(f"all ignored, {r}", target=ignoring(rows=...), reduction=r) for r in REDUCTIONS),
    entropy("all ignored, with every option", **EVERYTHING | {"target": ignoring(rows=...)}),
    entropy("classes of no weight", weight={"put": ((slice(50), 0.0),)}),
    entropy("no weight at all", weight={"put": ((..., 0.0),)}),
    entropy("wide with every option", WIDE, **EVERYTHING),
    entropy("without a gradient", x=NO_GRAD),
    entropy("wide without a gradient", WIDE, x=NO_GRAD, **EVERYTHING),
    entropy("of images without a gradient", (3, 21, 7, 9), x=NO_GRAD, reduction="none"),
]

LAYOUTS = [
    entropy("every second column", x={"steps": (1, 2)}, target={"steps": (2,), "offset": 1}, weight={"steps": (3,)}),
    entropy("expanded", x={"steps": (0, 1)}, target={"steps": (0,)}, upstream={"steps": (0,)}, reduction="none"),
    entropy("a padded vocabulary", (11, 1001), bfloat16, x={"pad": 23}, upstream={"steps": (2,)}, reduction="none"),
    entropy("sequences with the classes last", (3, 100, 17), x={"order": (0, 2, 1)}, target={"pad": 1}),
    entropy("wide sequences with the classes last", (2, 8201, 3), x={"order": (0, 2, 1)}),
    entropy("channels_last with a row for each thread", (2, 21, 40, 41), x={"order": CHANNELS_LAST}, **EVERYTHING),
    entropy(
        "channels_last",
        (2, 21, 7, 9),
        x={"order": CHANNELS_LAST},
        target={"order": (2, 0, 1)},
        upstream={"order": (1, 2, 0)},
        reduction="none",
    ),
]

# By row: masked after the target, before it, at it and throughout; inf; nan; nan where the row is ignored.
MASKED = ((0, slice(6, None)), -INF), ((1, slice(5)), -INF), ((2, 5), -INF), (3, -INF)
SPOILT = ((4, 50), INF), ((5, -1), NAN), ((-1, 7), NAN)

VALUES = [
    *(
        entropy(f"{shape} with {name}", shape, reduction="none", **options)
        for shapes, name, options in [
            ((SMALL, WIDE), "mean 10,000", {"x": {"mean": 1e4}}),
            ((SMALL, WIDE), "the lowest value", logits_with(((0, slice(6, None)), torch.finfo(float32).min))),
            ((SMALL, (8, WIDE[1])), "inf and nan", logits_with(*MASKED, *SPOILT)),
        ]
        for shape in shapes
    ),
    entropy("confident and right", reduction="none", **logits_with(((..., 5), 14.0))),
    entropy("the mean past an ignored row of nan", x={"put": ((0, NAN),)}, **EVERYTHING),
    entropy("smoothing with mean 10,000", x={"mean": 1e4}, label_smoothing=0.1, reduction="none"),
    entropy("smoothing over -inf", label_smoothing=0.1, reduction="none", **logits_with(((1, 9), -INF))),
    entropy("fp16 with a scaled loss", (19, 1000), float16, upstream={"mean": 1024.0}),
]

LARGE = [
    sized((512, 50_257), gpu=True, target=ignoring()),
    sized((256, 128_256), bfloat16, gpu=True),
    sized((4, 21, 256, 256), gpu=True, target=ignoring(255), ignore_index=255),
    *(
        entropy(f"of large images, {name}", (32, 21, 256, 256), bfloat16, x=layout, gpu=True)
        for name, layout in (("contiguous", DENSE), ("channels_last", {"order": CHANNELS_LAST}))
    ),
    entropy("large without a gradient", (512, 50_257), x=NO_GRAD, gpu=True),
]

CASES = WIDTHS + RANKS + OPTIONS + LAYOUTS + VALUES + LARGE


def overload_for(sample):
    """Probabilities for a target are left to the ops that PyTorch composes."""
    return "_log_softmax" if sample.args[0].is_floating_point() else FORWARD


OPINFO = [OpInfo("nn.functional.cross_entropy", overload_for, (float32,), thinned=True)]

OFFSETS = {"cross_entropy": lambda offset: entropy("", (3, 5001), bfloat16, x={"offset": offset})}

PLANNER_CALLS = [
    PlannerCall("cross entropy", lambda x, row: F.cross_entropy(x, meta(len(x), dtype=int64)), scratch=True)
]


def random_cross_entropy(rng):
    shape, reduction = random_classes(rng, 1), rng.choice(REDUCTIONS)
    options = {"reduction": reduction, "label_smoothing": rng.choice((0.0, 0.2)), "ignore_index": rng.choice((-100, 1))}
    layouts = {"x": random_layout(rng, len(shape)), "target": random_layout(rng, len(shape) - 1)}
    if reduction == "none":
        layouts["upstream"] = random_layout(rng, len(shape) - 1)
    # PyTorch's smoothed total overflows fp16.
    dtype = rng.choice([dtype for dtype in FLOATS if dtype != torch.float16])
    return entropy(str(options), shape, dtype, weight=random_parameter(rng), **layouts, **options)


RANDOM = {random_cross_entropy: 2}


def cross_entropy(x, target):
    return F.cross_entropy(x, target)


def cross_entropy_benchmarks(group: str, x: Operand) -> list[Benchmark]:
    def make(device, small=False):
        logits = x.make(device, small)
        return logits, torch.randint(logits.shape[1], logits[:, 0].shape, device=device)

    forward = Benchmark(f"cross_entropy {x}", group, make, cross_entropy, ("cross_entropy",), x.nbytes)
    return [forward, training(forward, "cross_entropy_backward", 3 * x.nbytes, scalar=True)]


BENCHMARKS = [
    *cross_entropy_benchmarks("model_ops", fp32(4096, 50257)),
    *cross_entropy_benchmarks("model_ops", bf16(4096, 128256)),
    cross_entropy_benchmarks("other", bf16(8192, 30522))[1],
    cross_entropy_benchmarks("other", fp32(32768, 1000))[1],
    *(cross_entropy_benchmarks("other", bf16(32, 21, 256, 256, layout=layout))[1] for layout in ("", "channels_last")),
]


def survey(rng):
    return [rng.choice(cross_entropy_benchmarks("", rng.choice([shapes.matrix(rng, 2**18), shapes.block(rng)])))]


def sweeps():
    from tests.benchmark.tuning import candidates
    from xpu_extension.ops.engines.pointwise import Tile
    from xpu_extension.ops.loss import cross_entropy_backward

    for x in fp32(4096, 50257), bf16(4096, 128256), bf16(8192, 30522):
        forward, both = cross_entropy_benchmarks("", x)
        vector = 16 // DTYPES[x.dtype].itemsize
        tiles = [Tile(1, threads * vectors * vector, threads) for threads in (128, 256) for vectors in (1, 2, 4)]
        yield candidates.stream_sweep(forward, whole=True)
        yield candidates.stream_sweep(both)
        yield candidates.Sweep(both, [(cross_entropy_backward, "gradient_tile")], tiles)


@pytest.mark.gpu
@pytest.mark.usefixtures("one_huge_test_at_a_time")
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
