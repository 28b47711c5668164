"""Cases for copy_, and for clone, contiguous and to, which call it."""

import torch
from torch import bfloat16, float16, float32, float64, int8, int16, int32, int64, uint8

from tests.verify.cases.add import INF, NAN, vector
from tests.verify.compare import Case
from tests.verify.inputs import CHANNELS_LAST, FLOATS, INTEGERS, TRANSPOSED, Input, listed, short_name
from tests.verify.reference import skip_if_float64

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
