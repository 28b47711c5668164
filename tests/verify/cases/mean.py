"""Cases for mean. Those of sum cover the layouts of the engine that they share."""

import torch
from torch import bfloat16, float16, float32, float64, int8

from tests.verify.cases.sum import INF, NAN, matrix
from tests.verify.compare import Case
from tests.verify.inputs import CHANNELS_LAST, FLOATS, Input, short_name

HITS = ("mean.dim",)


def mean(name, x, dim, keepdim=False, dtype=None, **marks):
    return Case(f"mean {name}", HITS, lambda x, dtype: x.mean(dim, keepdim, dtype=dtype), (x, dtype), **marks)


CASES = [
    *(mean(f"{short_name(dtype)} rows", matrix(dtype), 1) for dtype in FLOATS),
    *(
        mean(f"{short_name(source)} as {short_name(dtype)}", matrix(source), 1, dtype=dtype)
        for source, dtype in [(bfloat16, float32), (float32, float64), (int8, float32)]
    ),
    Case("mean with no arguments", HITS, torch.mean, (matrix(),)),
    *(mean(f"dim={dim}", matrix(), dim, keepdim=dim == -2) for dim in (None, [], (), -2, (1, 0))),
    *(mean(f"0-d dim={dim}", Input(()), dim) for dim in (None, -1)),
    mean("fp16 whose sum overflows", matrix(float16, mean=1000.0), 1),
    mean("fp16 of more terms than fp16 can count", Input((70_001,), float16, mean=1.0), 0, edge=True),
    mean("bf16 past 256 terms", Input((16384, 16), bfloat16, mean=1.0), 0),
    mean("long fp64", Input((70_001,), float64), 0),
    mean("nan and inf", matrix(put=(((1, 1), NAN), ((2, 2), INF), ((2, 3), -INF), ((4, 2), INF))), 1),
    mean("pixels, channels_last", Input((6, 10, 7, 9), order=CHANNELS_LAST), (2, 3), keepdim=True, edge=True),
    mean("every second column", matrix(steps=(1, 2)), 1),
    mean("expanded", matrix(steps=(0, 1)), 0),
    mean("large everything", Input((4096, 4097), mean=0.1), None, gpu=True),
    mean("large columns", Input((4096, 4096), bfloat16), 0, gpu=True),
]
