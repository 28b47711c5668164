"""copy_, and clone, contiguous and to, which call it."""

import io
from copy import deepcopy

import pytest
import torch
from torch import bfloat16, complex64, float16, float32, float64, int8, int16, int32, int64, uint8

from tests.benchmark.case import (
    DTYPES,
    FEATURE_MAPS,
    HIDDEN,
    QUERIES,
    Benchmark,
    Operand,
    bf16,
    fp32,
    maker,
    with_constants,
)
from tests.benchmark.tuning import shapes
from tests.verify.compare import Case, check, check_declined, check_rejected, each
from tests.verify.huge_inputs import BYTES
from tests.verify.inputs import (
    CHANNELS_LAST,
    FLOATS,
    INF,
    INTEGERS,
    NAN,
    TRANSPOSED,
    Input,
    leaf,
    listed,
    matrix,
    short_name,
    vector,
)
from tests.verify.op_rows import OpInfo, PlannerCall
from tests.verify.random_inputs import random_input, random_operand, random_shape
from tests.verify.reference import skip_if_float64

pytestmark = pytest.mark.usefixtures("each_launcher")

HITS = ("copy_",)


def copy(name, target, source, **marks):
    return Case(f"copy_ {name}", HITS, torch.Tensor.copy_, (target, source), exact=True, **marks)


def copy_within(name, x, select):
    """copy_ between the two views of one tensor that `select` returns."""
    return through(name, lambda x: torch.Tensor.copy_(*select(x)), x)


def through(name, call, *args, **marks):
    return Case(f"copy_ {name}", HITS, call, args, exact=True, **marks)


def contiguous(name, x, **marks):
    return through(f"for contiguous, {name}", torch.Tensor.contiguous, x, **marks)


def cast(name, x, dtype, **marks):
    return through(f"{short_name(x.dtype)} to {short_name(dtype)} {name}".strip(), torch.Tensor.to, x, dtype, **marks)


def in_range(source, target):
    """Values that `target` holds, since C++ leaves the conversion of any other float to an integer undefined."""
    return vector(source, mean=64.0 if target == uint8 else 0.0, std=10.0, put=((0, 0),))


def awkward_floats(source, target):
    """Ties, the neighbours of ties, denormals, and both sides of overflow."""
    info = torch.finfo(target if target.is_floating_point else source)
    tie, past = 1 + info.eps / 2, info.max * (1 + info.eps / 4)
    values = [0.0, -0.0, tie, tie + info.eps, tie + 2**-23, tie + 2**-40, info.tiny / 4, info.tiny * info.eps / 2]
    values += [info.max, past, -past, 1e-40, 1e-300, 1e300, INF, -INF, NAN]

    def build(device):
        skip_if_float64(source)
        return torch.tensor(values, dtype=float64).to(source).repeat(61).to(device), target

    return Case(f"copy_ awkward {short_name(source)} to {short_name(target)}", HITS, torch.Tensor.to, build, exact=True)


def out_of_range(source, target):
    magnitudes = [0.5, 1.5, 127.5, 128, 200, 255.5, 256, 300, 32768, 40000, 65504, 2.0**31, 3e9, 2.0**32, 2.0**63, 1e30]
    values = [NAN, INF, -INF, *magnitudes, *(-magnitude for magnitude in magnitudes)]

    def build(device):
        skip_if_float64(source)
        return torch.tensor(values, dtype=float64).to(source).repeat(31).to(device), target

    name = f"copy_ {short_name(source)} out of the range of {short_name(target)}"
    return Case(name, HITS, torch.Tensor.to, build, exact=True, gpu=True)


# Half precision converts through fp32, so a few of its targets stand for the rest.
TO_INTEGERS = [
    *((source, target) for source in (float32, float64) for target in INTEGERS[:-1]),
    *((bfloat16, int64), (bfloat16, int8), (float16, uint8)),
]
BETWEEN_FLOATS_AND_TO_BOOL = [(a, b) for a in FLOATS for b in (*FLOATS, torch.bool) if a != b]

CASTS = [
    *(cast("", in_range(a, b), b) for a, b in BETWEEN_FLOATS_AND_TO_BOOL + TO_INTEGERS),
    *(
        cast("", vector(source, put=((0, 0),)), target)
        for source, targets in [
            (int64, (float32, bfloat16, int32, torch.bool)),
            (int32, (float64, int64)),
            (int16, (float16,)),
            (int8, (int64, uint8)),
            (uint8, (float32, int32)),
            (torch.bool, (bfloat16, int64)),
        ]
        for target in targets
    ),
    cast("with only high bits", listed([0, 2**8, 2**32, -(2**63)] * 5, int64), torch.bool),
    cast("beside ties", listed([2**24 + 1, 2**24 + 3, 2**60 + 2**36 + 1, 2**63 - 1] * 5, int64), float32),
    *(awkward_floats(a, b) for a, b in BETWEEN_FLOATS_AND_TO_BOOL),
    *(out_of_range(a, b) for a, b in TO_INTEGERS),
]

SOURCES = [
    copy("a number", vector(), 0.1),
    copy("a number that bf16 cannot hold", vector(bfloat16), 0.3),
    copy("a number into fp64", vector(float64), 2e300),
    copy("an integer past 2**53", vector(int64), 2**53 + 1),
    copy("a fraction into integers", vector(int32), -2.7),
    copy("a fraction into bool", vector(torch.bool), 0.5),
    copy("a 0-d tensor", vector(bfloat16), Input((), offset=1)),
    copy("0-d to 0-d", Input(()), Input(())),
    copy("a row", Input((37, 131)), Input((131,)), edge=True),
    copy("a column", Input((37, 131), bfloat16), Input((37, 1))),
    through("non-blocking", lambda a, b: a.copy_(b, non_blocking=True), vector(), vector()),
    through("for clone of windows", lambda x: x.unfold(0, 9, 2).clone(), vector()),
]

HEADS = (0, 2, 1, 3)
LAYOUTS = [
    *(
        through(f"for clone {short_name(dtype)}", torch.clone, vector(dtype))
        for dtype in (*FLOATS, int64, int8, torch.bool)
    ),
    copy("misaligned", vector(bfloat16, offset=1), vector(bfloat16, offset=3), edge=True),
    copy("into every second column", Input((37, 65), steps=(1, 2), offset=1), Input((37, 65)), edge=True),
    copy("into padded rows", Input((37, 64), bfloat16, pad=8), Input((37, 64), bfloat16, pad=3)),
    copy("into a transpose", Input((67, 131), order=TRANSPOSED), Input((67, 131))),
    copy("three orders", Input((5, 6, 7, 9), order=(3, 1, 0, 2)), Input((5, 6, 7, 9), float16, order=(2, 0, 3, 1))),
    contiguous("transposed", Input((67, 131), bfloat16, order=TRANSPOSED), edge=True),
    contiguous("transposed bool", Input((67, 131), torch.bool, order=TRANSPOSED)),
    contiguous("attention heads", Input((2, 3, 17, 32), bfloat16, order=HEADS)),
    contiguous("from channels_last", Input((2, 24, 7, 9), bfloat16, order=CHANNELS_LAST)),
    contiguous("from three channels last", Input((2, 3, 33, 35), uint8, order=CHANNELS_LAST), edge=True),
    contiguous("windows of an image", Input((2, 2, 2, 7, 7, 8), order=(0, 1, 3, 2, 4, 5))),
    contiguous("repeated heads", Input((2, 2, 3, 17, 16), bfloat16, steps=(1, 1, 0, 1, 1))),
    through("to channels_last", lambda x: x.to(memory_format=torch.channels_last), Input((2, 10, 7, 9))),
    through("for clone of a strided transpose", torch.clone, Input((37, 65), order=TRANSPOSED, steps=(2, 1))),
    through("for an assignment", lambda x, y: x.__setitem__(slice(3, 9), y) or x[3:9], Input((37, 65)), Input((65,))),
    copy_within("itself", vector(), lambda x: (x, x[:])),
    copy_within("one half to the other", Input((2, 1031)), lambda x: (x[0], x[1])),
    copy_within("odd columns to even", Input((37, 64)), lambda x: (x[:, ::2], x[:, 1::2])),
]

LARGE = [
    contiguous("large attention heads", Input((4, 32, 1024, 128), bfloat16, order=HEADS), gpu=True),
    contiguous("large from channels_last", Input((16, 256, 56, 56), bfloat16, order=CHANNELS_LAST), gpu=True),
    contiguous("many small matrices", Input((600, 24, 19), bfloat16, order=(0, 2, 1))),
    contiguous("14x14 planes", Input((2, 72, 14, 14), bfloat16, order=CHANNELS_LAST), edge=True),
    cast("large", Input((4096, 4097)), bfloat16, gpu=True),
]

CASES = CASTS + SOURCES + LAYOUTS + LARGE

OPINFO = [OpInfo("clone", "copy_", (float32,), exact=True, thinned=True)]

GRADIENTS = [Case("copy_", ("copy_",), lambda a, b: a.t().contiguous()[1:].copy_(b), (leaf(3, 5), leaf(3)))]

HUGE = [
    Case("transposing copy", ("copy_",), lambda x: x.t().contiguous(), BYTES),
    Case("cast", ("copy_",), lambda x: x.bfloat16(), BYTES),
]

OFFSETS = {"copy_": lambda offset: copy("", Input((37, 768), bfloat16, offset=offset), Input((37, 768), bfloat16))}

PLANNER_CALLS = [PlannerCall("transposing copy", lambda x, row: x.t().clone(memory_format=torch.contiguous_format))]


def random_copy(rng):
    shape = random_shape(rng)
    source, target = rng.choices(FLOATS + INTEGERS, k=2)
    # A float that does not fit an integer has no defined value.
    if rng.random() < 0.4 or (source.is_floating_point and target == torch.uint8):
        target = source
    return copy("", random_input(rng, shape, target, expand=False), random_operand(rng, shape, source))


RANDOM = {random_copy: 2}


def make_contiguous(x):
    return x.contiguous()


def to_dtype(x, dtype):
    return x.to(dtype)


def contiguous_benchmark(group: str, x: Operand) -> Benchmark:
    return Benchmark(f"contiguous {x}", group, maker(x), make_contiguous, ("copy_",), 2 * x.nbytes)


def cast_benchmark(group: str, x: Operand, dtype: str) -> Benchmark:
    moved = x.nbytes + Operand(dtype, x.shape).nbytes
    return Benchmark(
        f"cast {x} to {dtype}", group, with_constants(maker(x), DTYPES[dtype]), to_dtype, ("copy_",), moved
    )


BENCHMARKS = [
    contiguous_benchmark("model_ops", bf16(*QUERIES.shape, layout=(0, 2, 1, 3))),
    contiguous_benchmark("model_ops", bf16(*FEATURE_MAPS.shape, layout="channels_last")),
    cast_benchmark("model_ops", fp32(*QUERIES.shape), "bf16"),
    contiguous_benchmark("other", bf16(128, 1024, 14, 14, layout="channels_last")),
    contiguous_benchmark("other", fp32(128, 3, 224, 224, layout="channels_last")),
    contiguous_benchmark("other", bf16(32768, 19, 24, layout=(0, 2, 1))),
    cast_benchmark("other", HIDDEN, "fp32"),
]


def survey(rng):
    return [contiguous_benchmark("", shapes.block(rng, rng.choice([(0, 2, 1), (1, 0, 2)])))]


def sweeps():
    from tests.benchmark.tuning import candidates

    for case in BENCHMARKS:
        if case.name.startswith(("cast", "contiguous bf16 8x")):
            yield candidates.linear_sweep(case)
    for layout in ("channels_last", (0, 2, 3, 1)):
        for shape in [(128, 128, 56, 56), (128, 512, 28, 28), (128, 1024, 14, 14), (256, 2048, 7, 7)]:
            yield candidates.transposing_sweep(contiguous_benchmark("", bf16(*shape, layout=layout)))


WORDS = {float16: int16, bfloat16: int16, float32: int32, float64: int64}
FP8 = torch.float8_e5m2


def check_nan_bits(case, dtype, block, device):
    word = WORDS[dtype]
    exponent = torch.tensor(float("inf"), dtype=dtype).view(word).item()

    def random_nans(x):
        words = Input(x.shape, word, order=x.dim_order()).build(device)
        return words.bitwise_or_(exponent).view(dtype)

    args = [random_nans(arg) if isinstance(arg, torch.Tensor) else arg for arg in case.build(device)]
    with block(strict=True) as report:
        ours = case.call(*args)
    assert report.hits == dict.fromkeys(case.hits, 1)
    as_words = [arg.view(word) if isinstance(arg, torch.Tensor) else arg for arg in args]
    assert torch.equal(ours.view(word), case.call(*as_words))


@each([through("clone", torch.clone, matrix()), contiguous("transposed", Input((67, 131), order=TRANSPOSED))])
@pytest.mark.parametrize("dtype", WORDS, ids=str)
def test_every_bit_of_a_nan_is_kept(dtype, case, block, device):
    check_nan_bits(case, dtype, block, device)


@each(
    [
        copy("shapes that do not broadcast", Input((3, 4)), Input((5,))),
        copy("that would grow", Input((4,)), Input((3, 4))),
        copy("that would gain a dim", Input((4,)), Input((1, 4))),
        copy("into an expanded tensor", Input((3, 4), steps=(0, 1)), Input((3, 4))),
        copy_within("shifted by one", vector(), lambda x: (x[1:], x[:-1])),
        copy_within("its transpose", Input((8, 8)), lambda x: (x, x.t())),
        copy_within("its own row", Input((8, 8)), lambda x: (x, x[0])),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


DECLINED = {
    "empty tensor": [
        copy("empty", Input((3, 0)), Input((3, 0), float64)),
        copy("into nothing", Input((0, 4)), Input((4,))),
    ],
    "complex dtype": [
        through("complex", torch.clone, vector(complex64)),
        cast("", vector(), complex64),
    ],
    "unsupported dtype": [
        cast("", vector(), FP8),
        cast("", vector(FP8), bfloat16),
    ],
    "lazily negated, conjugated or zero tensor": [
        through("from a negated view", lambda a, b: a.copy_(b._neg_view()), vector(), vector()),
        through("into a negated view", lambda a, b: [a._neg_view().copy_(b), a][1], vector(), vector()),
        through("from a conjugate", lambda a, b: a.copy_(b.conj()), vector(complex64), vector(complex64)),
    ],
    "tensors on different devices": [
        copy("from the host", vector(), vector(on_cpu=True), gpu=True),
        copy("to the host", vector(on_cpu=True), vector(), gpu=True),
        copy("from a 0-d host tensor", vector(), Input((), on_cpu=True), gpu=True),
        copy("to a 0-d host tensor", Input((), on_cpu=True), Input(()), gpu=True),
    ],
    "output overlaps an input": [copy_within("between strided rows", Input((8, 8)), lambda x: (x[:4, ::2], x[:4, :4]))],
}
REASONS = {case.name: reason for reason, cases in DECLINED.items() for case in cases}


@each([case for cases in DECLINED.values() for case in cases])
def test_falls_back_even_when_strict(case, device):
    check_declined(case, device, REASONS[case.name], strict=True)


def test_a_cached_plan_checks_each_calls_overlap(device):
    x = Input((128,))
    check(copy_within("apart", x, lambda x: (x[:64], x[64:])), device)
    check_rejected(copy_within("overlapping", x, lambda x: (x[:64], x[32:96])), device)


def test_a_cached_plan_takes_each_calls_number(device):
    for number in (1, 0, 0.5, -2.5, True):
        check(copy("a number", vector(), number), device)


@pytest.mark.fp64
def test_sparse_tensors_get_natives_result(block, device):
    dense = torch.eye(5, device=device)
    with block():
        sparse = dense.to_sparse()
        results = sparse.clone().to_dense(), sparse.double().to_dense(), torch.cat([sparse, sparse]).to_dense()[5:]
    assert all(torch.equal(result.float(), dense) for result in results)


def test_a_module_is_copied_saved_and_loaded_even_when_strict(block, device):
    module, file = torch.nn.BatchNorm1d(1031, device=device), io.BytesIO()
    torch.nn.init.normal_(module.weight)
    with block(strict=True) as report:
        torch.save(deepcopy(module).state_dict(), file)
        loaded = torch.nn.BatchNorm1d(1031, device=device)
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert report.hits["copy_"]
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_pinned_tensor_goes_both_ways_without_blocking(block, device):
    there, back = torch.randn(1031).pin_memory(), torch.empty(1031).pin_memory()
    with block(strict=True) as report:
        back.copy_(there.to(device, non_blocking=True), non_blocking=True)
    torch.accelerator.synchronize()
    assert report.fallbacks == {("copy_", "tensors on different devices"): 2}
    assert torch.equal(back, there)
