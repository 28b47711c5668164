"""Cases for cat, and for stack, which calls it."""

import torch
from torch import bfloat16, float16, float32, float64, int8, int64, uint8

from tests.verify.compare import Case
from tests.verify.inputs import CHANNELS_LAST, TRANSPOSED, Input, short_name

HITS = ("cat",)
LEGACY_EMPTY = Input((0,))


def cat(name, dim, *pieces, join=torch.cat, **marks):
    return Case(f"{join.__name__} {name}", HITS, lambda *pieces: join(pieces, dim), pieces, exact=True, **marks)


def cat_within(name, dim, x, select, **marks):
    """cat of the views of one tensor that `select` returns."""
    return Case(f"cat {name}", HITS, lambda x: torch.cat(select(x), dim), (x,), exact=True, **marks)


def columns(*widths, dtype=float32, **options):
    return [Input((37, width), dtype, **options) for width in widths]


def image(channels, size=(7, 9), order=CHANNELS_LAST, **options):
    return Input((2, channels, *size), order=order, **options)


def swapped_halves(x):
    return x.chunk(2, -1)[::-1]


DTYPES = [
    *(cat(short_name(dtype), 1, *columns(33, 70, dtype=dtype)) for dtype in (float32, bfloat16, float64, torch.bool)),
    *(
        cat(f"{short_name(a)} and {short_name(b)}", 1, *columns(33, dtype=a), *columns(70, dtype=b))
        for a, b in [(float16, bfloat16), (int64, bfloat16), (uint8, int8), (torch.bool, int64)]
    ),
    cat("promoted by an empty piece", 1, *columns(33, dtype=bfloat16), Input((37, 0))),
    cat("promoted by a legacy empty piece", 1, LEGACY_EMPTY, *columns(33, dtype=bfloat16)),
]

PIECES = [
    cat("one piece", 0, Input((37, 33))),
    cat("vectors", 0, Input((1031,)), Input((1,)), Input((4097,)), edge=True),
    cat("rows", -2, Input((5, 64), bfloat16), Input((37, 64), bfloat16)),
    cat("a cache and one token", 2, Input((2, 3, 17, 16), bfloat16), Input((2, 3, 1, 16), bfloat16)),
    cat("aligned pieces after an odd one", 1, *columns(3, 64, 64, dtype=bfloat16), edge=True),
    cat("aligned pieces before an odd one", 1, *columns(64, 64, 3, dtype=bfloat16)),
    cat("five pieces", 1, *columns(3, 33, 5, 70, 9)),
    cat("eight pieces", 1, *columns(3, 33, 5, 70, 9, 7, 131, 11)),
    cat("empty pieces", 1, *columns(0, 33, 0, 70, 0)),
    cat("legacy empty pieces", -1, LEGACY_EMPTY, *columns(33), LEGACY_EMPTY, *columns(70)),
    cat_within("one tensor twice", 1, Input((37, 33)), lambda x: (x, x)),
    cat_within("swapped halves", -1, Input((2, 3, 17, 32), bfloat16, order=(0, 2, 1, 3)), swapped_halves),
    cat("first", 0, *columns(33, 33), join=torch.stack),
    cat("last", -1, *columns(33, 33), join=torch.stack, edge=True),
    cat("of 0-d tensors", 0, *[Input(())] * 3, join=torch.stack),
]

LAYOUTS = [
    cat("misaligned", 1, *columns(64, dtype=bfloat16, offset=1), *columns(64, dtype=bfloat16, pad=3), edge=True),
    cat("strided and expanded", 1, *columns(33, steps=(2, 3)), *columns(70, steps=(0, 1)), *columns(5, steps=(1, 0))),
    cat("one piece transposed", 1, *columns(33), *columns(131, order=TRANSPOSED), edge=True),
    cat("all transposed", 0, *columns(131, 131, order=TRANSPOSED)),
    cat("a class token", 1, Input((3, 1, 48), steps=(0, 1, 1)), Input((3, 49, 48), order=(0, 2, 1))),
    cat("channels_last", 1, image(10), image(3)),
    cat("channels_last along the height", 2, image(10), image(10)),
    cat("channels_last and contiguous", 1, image(10), image(3, order=None)),
    cat("channels_last with gaps", 1, image(10, pad=2), image(3)),
    cat("channels_last and one channel", 1, image(10), image(1)),
    cat("channels_last of one pixel", 1, image(10, (1, 1)), image(3, (1, 1))),
    cat("channels_last and an empty piece", 1, image(10), image(0), image(3)),
    cat("channels_last and a legacy empty piece", 1, image(10), LEGACY_EMPTY, image(3)),
    cat("channels_last_3d", 1, *(image(channels, (3, 4, 5), (0, 2, 3, 4, 1)) for channels in (10, 3))),
]

LARGE = [
    cat_within("large swapped halves", -1, Input((4, 1024, 32, 128), bfloat16), swapped_halves, gpu=True),
    cat("large channels_last", 1, *(Input((16, c, 56, 56), float16, order=CHANNELS_LAST) for c in (256, 32)), gpu=True),
]

CASES = DTYPES + PIECES + LAYOUTS + LARGE
