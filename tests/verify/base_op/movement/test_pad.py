"""Constant, reflection and replication padding."""

import torch
import torch.nn.functional as F
from torch import bfloat16, complex64, float16, float32, float64, int8, int64

from tests.benchmark.case import bf16
from tests.verify import windows
from tests.verify.compare import Case, check_declined, check_rejected, each
from tests.verify.huge_inputs import BYTES
from tests.verify.inputs import INF, TRANSPOSED, Input, leaf
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.windows import LAST
from xpu_extension import is_enabled

CONSTANT = "constant_pad_nd"
STEMS = {"reflect": "reflection_pad", "replicate": "replication_pad"}
SHAPE = (2, 3, 5, 6)


def passes(mode, rank=2):
    return (CONSTANT,) * 2 if mode == "constant" else (f"{STEMS[mode]}{rank}d", f"{STEMS[mode]}{rank}d_backward")


def padding(mode, pads, value=None):
    return lambda x: F.pad(x, pads, mode, value)


def pad(name, mode, x, pads, **options):
    forward, backward = passes(mode, len(pads) // 2)
    return windows.both_passes(f"{mode} pad {name}", forward, padding(mode, pads), x, backward=backward, **options)


def constant(name, x, pads, value=0):
    return Case(f"constant pad {name}", (CONSTANT,), torch.constant_pad_nd, (x, pads, value), exact=True)


CASES = [
    *(
        case
        for mode in ("constant", *STEMS)
        for case in (
            pad("by 1", mode, Input(SHAPE, bfloat16), (1, 1, 1, 1)),
            pad("channels_last", mode, Input((2, 8, 4, 3), **LAST), (2, 2, 0, 3), edge=True),
            pad("that crops too", mode, Input((3, 5, 6), float64), (-2, 3, 1, -1), upstream={"steps": (1, 2, 0)}),
            pad("1-D", mode, Input((2, 3, 9), float16, steps=(1, 1, 2), offset=1), (4, 0)),
            pad("3-D", mode, Input((1, 2, 3, 2, 4)), (1, 0, 1, 1, 0, 2)),
            pad("of large images", mode, Input((4, 32, 255, 256), bfloat16), (3, 3, 3, 3), gpu=True),
        )
    ),
    pad("of one element", "replicate", Input((2, 3, 1, 1)), (2, 9, 1, 0)),
    Case("reflect pad of integers", passes("reflect")[:1], padding("reflect", (1, 2, 0, 0)), (Input(SHAPE, int64),)),
    constant("with -inf", Input((5, 7), float16), (0, 3), -INF),
    constant("with a rounded value", Input((5, 7), bfloat16), (1, 1), 0.1),
    constant("of labels", Input((5, 7), int64), (0, 1), -100),
    constant("of bytes with a float", Input((37,), int8), (3, 4), 2.7),
    constant("of a mask", Input((5, 7), torch.bool), (1, 0), True),
    constant("of every dim", Input((2, 3, 2, 4)), (1, 0, 0, 1, 1, 1, 2, 0), 1e30),
    constant("of rows", Input((2, 5, 16), bfloat16), (0, 0, 2, 1)),
    constant("that only crops a transpose", Input((5, 7), order=TRANSPOSED), (-1, -2)),
    constant("that crops all of the input", Input((3, 4)), (-4, 2), 5),
    constant("by nothing", Input(()), ()),
]

OPINFO = [
    OpInfo(
        "nn.functional.pad reflect",
        lambda sample: passes("reflect", len(sample.args[0]) // 2)[0],
        (float32,),
        exact=True,
        thinned=True,
    )
]
GRADIENTS = [
    Case(f"{mode} pad", passes(mode, 1), padding(mode, (2, 1)), (leaf(1, 2, 3),)) for mode in ("constant", *STEMS)
]
OFFSETS = {"constant pad": lambda offset: constant("", Input((3, 16), bfloat16, offset=offset), (0, 0, 1, 1))}


def reflected(x):
    """PyTorch's own kernel refuses offsets past 32 bits."""
    return F.pad(x if is_enabled() else x.contiguous(), (1, 1, 1, 1), "reflect")


HUGE = [
    Case("constant pad", (CONSTANT,), padding("constant", (3, 1, 0, 2), 7), BYTES),
    windows.far_apart("reflect pad", "reflection_pad2d", reflected),
]
PLANNER_CALLS = [PlannerCall("constant pad", lambda x, row: F.pad(x, (0, 3)))]


def random_pad(rng):
    x, upstream = windows.random_images(rng)
    pads = rng.choices((-1, 0, 1, 2), k=4)
    return pad(f"by {pads} of {x}", rng.choice(("constant", *STEMS)), x, pads, upstream=upstream)


RANDOM = {random_pad: 1}


def benchmark(group, mode, x, width):
    forward, backward = passes(mode)
    name, run = f"{mode} pad {width}", padding(mode, (width,) * 4)
    return windows.window_benchmark(name, group, forward, run, x, lambda n: n + 2 * width, backward)


BENCHMARKS = [
    benchmark("conv", "reflect", bf16(16, 64, 256, 256), 1),
    benchmark("other", "constant", bf16(64, 128, 56, 56, layout="channels_last"), 1),
]


def survey(rng):
    from tests.benchmark.tuning import shapes

    # CUDA's reflection and replication give contiguous results, whatever the input.
    return [
        benchmark("", "constant", windows.random_batch(rng), rng.randint(1, 4)),
        benchmark("", rng.choice(list(STEMS)), shapes.images(rng), rng.randint(1, 4)),
    ]


def sweeps():
    forward, backward = [(2, 4, 256), (2, 8, 256), (2, 16, 128), (1, 16, 128)], [(2, 4, 128), (1, 8, 128), (1, 16, 128)]
    yield windows.window_sweep(BENCHMARKS[0], {1: forward, 2: [*backward, (2, 8, 64)]})


@each(
    [
        constant("of odd length", Input(SHAPE), (1, 1, 1)),
        constant("of too many dims", Input((3,)), (1, 1, 1, 1)),
        constant("that crops too much", Input((3, 4)), (-5, 3)),
        constant("with a value out of range", Input((3,), int8), (1, 1), 300),
        Case("a reflection past the end", passes("reflect")[:1], padding("reflect", (6, 0, 0, 0)), (Input(SHAPE),)),
        Case("a negative size", passes("replicate", 1)[:1], padding("replicate", (-4, -4)), (Input((2, 3, 6)),)),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_complex_padding_falls_back_even_when_strict(device):
    case = Case("", passes("reflect", 1)[:1], padding("reflect", (1, 1)), (Input((2, 4), complex64),))
    check_declined(case, device, "complex dtype", strict=True)
