"""Cases for roll."""

import torch
from torch import bfloat16, float64, int8

from tests.verify.compare import Case
from tests.verify.inputs import CHANNELS_LAST, TRANSPOSED, Input, short_name

HITS = ("roll",)
MATRIX = Input((37, 131))


def roll(name, x, shifts, dims=(), **marks):
    return Case(f"roll {name}", HITS, torch.roll, (x, shifts, dims), exact=True, **marks)


SHIFTS = [
    *(
        roll(f"columns by {shift}", MATRIX, shift, 1, edge=shift == 1)
        for shift in (0, 1, -1, 130, 131, -400, 2**40 + 3)
    ),
    *(roll(short_name(dtype), Input((37, 131), dtype), 5, -1) for dtype in (float64, int8, torch.bool)),
    *(roll(f"aligned columns by {shift}", Input((37, 64), bfloat16), shift, 1) for shift in (8, 3)),
    roll("rows", MATRIX, 5, 0),
    roll("both dims", MATRIX, (5, -7), (-1, 0)),
    roll("a repeated dim", MATRIX, (5, 2, 130), (1, 0, -1)),
    roll("shifts that cancel", MATRIX, (5, -5), (1, 1)),
    roll("shifted windows", Input((2, 14, 14, 24), bfloat16), (-3, -3), (1, 2), edge=True),
    roll("every dim", Input((4, 5, 6, 7)), (1, 2, 3, 4), (0, 1, 2, 3)),
    roll("a dim of one", Input((37, 1, 131)), (3, 4), (1, 2)),
    roll("flattened", MATRIX, 200),
    roll("0-d", Input(()), 3),
]

LAYOUTS = [
    roll("transposed", Input((67, 131), order=TRANSPOSED), (5, 7), (0, 1), edge=True),
    roll("flattened transpose", Input((67, 131), order=TRANSPOSED), -200),
    roll("every second column", Input((37, 65), steps=(1, 2), offset=1), 5, 1),
    roll("flattened padded rows", Input((37, 64), bfloat16, pad=8), 8),
    roll("expanded", Input((37, 65), steps=(0, 1)), (3, 5), (0, 1)),
    roll("channels_last", Input((2, 10, 7, 9), order=CHANNELS_LAST), (2, 3), (2, 3)),
    roll("channels_last by nothing", Input((2, 10, 7, 9), order=CHANNELS_LAST), 0, 1),
    roll("large shifted windows", Input((32, 56, 56, 96), bfloat16), (-3, -3), (1, 2), gpu=True),
    roll("large and odd", Input((4001, 4099)), 1, 1, gpu=True),
]

CASES = SHIFTS + LAYOUTS
