"""When padding a half-precision product repays its copies, and in how many chunks. The rates are an H100's."""

from __future__ import annotations

from ..core.addressing import cdiv
from ..core.plan import Device

LEAST_WORK = 2**31
"""Multiply-adds. No smaller product saves `_OVERHEAD`."""

_LEAST_INTERPRETED_WORK = 2**20
# Multiply-adds a second: with 16-byte rows, and the best that cuBLAS reaches with 4-byte and with 2-byte ones.
_ALIGNED, _EVEN, _ODD = 325e12, 130e12, 77e12
_BANDWIDTH = 2.7e12
_OVERHEAD = 30e-6
"""Seconds for starting the copies, on the host and the device together."""
_GDDR_SHARED_BYTES = 101376
_GDDR_PENALTY = 6
"""The cards with that much shared memory have a third of the bandwidth, and lose about half as much on odd rows."""

_CHUNK_BYTES = 2**28
_TILE_AREA = 128 * 256
"""Of cuBLAS's largest kernels."""


def pays(device: Device, m: int, k: int, n: int, odd: bool, copied: int) -> bool:
    """`copied` counts elements, and `odd` is whether some row is off by an odd number of them."""
    work = m * k * n
    if device.type == "cpu":
        # The interpreter is for checking, so small products have to reach the kernels.
        return work >= _LEAST_INTERPRETED_WORK
    floor = 2 * (m * k + k * n + m * n) / _BANDWIDTH
    saved = max(work / (_ODD if odd else _EVEN), floor) - max(work / _ALIGNED, floor)
    copies = 4 * copied / _BANDWIDTH * (_GDDR_PENALTY if device.shared_bytes == _GDDR_SHARED_BYTES else 1)
    return saved > copies + _OVERHEAD


def chunk_length(device: Device, length: int, across: int, copied: int) -> int:
    """How much to take at a time of the long side of a `length` by `across` result, for which `copied` are padded.

    A chunk keeps a tile for every multiprocessor. With fewer, cuBLAS idles or splits the sum, which rounds more often.
    """
    chunks = min(cdiv(2 * copied, _CHUNK_BYTES), length * across // (device.multiprocessors * _TILE_AREA))
    return cdiv(length, 256 * max(1, chunks)) * 256
