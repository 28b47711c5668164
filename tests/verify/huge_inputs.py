"""Tensors whose offsets do not fit in 32 bits, for an op's `HUGE`. A test on them stays under 20 GB."""

import torch

HUGE_WIDTH = 4096
HUGE_ROWS = 2**31 // HUGE_WIDTH + 72


def small_integers(dtype):
    """-1, 0 and 1, whose sums are exact in any order."""
    return lambda device: [torch.empty(HUGE_ROWS, HUGE_WIDTH, dtype=dtype, device=device).random_(-1, 2)]


BYTES, HALVES = small_integers(torch.int8), small_integers(torch.bfloat16)


def huge_rows(width, device):
    """An input, the indices of its first and last rows, and a gradient that is zero in between.

    The ends alone then decide the parameters' gradients.
    """
    rows = 2**31 // width + 72
    ends = torch.cat([torch.arange(128), torch.arange(rows - 128, rows)]).to(device)
    x = torch.randn(rows, width, dtype=torch.bfloat16, device=device)
    return x, ends, torch.zeros_like(x).index_copy_(0, ends, torch.randn_like(x[ends]))
