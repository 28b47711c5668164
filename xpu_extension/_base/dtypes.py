"""The floating dtypes, for code that must not import the kernels, since those bring in Triton."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)


def widened(dtype: torch.dtype) -> torch.dtype:
    """What arithmetic on it is done in."""
    return torch.float32 if dtype in HALVES else dtype
