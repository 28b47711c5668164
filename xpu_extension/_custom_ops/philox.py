"""Philox-4x32-7 in ATen ops, with the bits of `tl.philox`."""

from collections.abc import Sequence

from torch import Tensor

LOW_WORD = 2**32 - 1
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(seed: Tensor, counter: Sequence[Tensor]) -> Sequence[Tensor]:
    """On 32-bit words held in int64, whose wrapping product has the right bits."""
    a, b, c, d = counter
    for step in range(7):
        low_key, high_key = seed + (step * _KEY_STEPS[0]), (seed >> 32) + step * _KEY_STEPS[1]
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (
            word & LOW_WORD for word in ((second >> 32) ^ b ^ low_key, second, (first >> 32) ^ d ^ high_key, first)
        )
    return a, b, c, d
