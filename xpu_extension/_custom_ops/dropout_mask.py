"""The mask of a compiled graph's dropout, as a function of a seed, so that it is the same fused or op by op.

Eight neighbouring elements take one draw of Philox-4x32-7, keyed by the seed, on the counter (low word, high word,
0, 0) of their place. Each half of each word, low half first, keeps its element if it is at least ratio * 65536.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .define import define
from .philox import LOW_WORD, philox


def threshold_of(ratio: float) -> int:
    return round(ratio * 65536)


def _decomposed(seeds: Tensor, which: int, shape: Sequence[int], ratio: float) -> Tensor:
    count = math.prod(shape)
    place = torch.arange((count + 7) // 8, device=seeds.device)
    zero = torch.zeros_like(place)
    words = philox(seeds[which], (place & LOW_WORD, place >> 32, zero, zero))
    kept = [((word >> shift) & 0xFFFF) >= threshold_of(ratio) for word in words for shift in (0, 16)]
    return torch.stack(kept, 1).flatten()[:count].view(shape).clone()


dropout_mask = define(
    "dropout_mask(Tensor seeds, int which, SymInt[] shape, float ratio) -> Tensor",
    _decomposed,
    lambda seeds, which, shape, ratio: seeds.new_empty(shape, dtype=torch.bool),
).overload
