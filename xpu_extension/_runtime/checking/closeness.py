"""Telling a wrong result from one that was only rounded differently.

Most results are within a few units in the last place of PyTorch's. For the others the call is made in float64, and
again with its inputs moved by a rounding error. We may be several times as far from the first as PyTorch is, plus some
multiple of what separates the two: that much, cancellation can cost any correct kernel.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK = 2**24
"""Elements widened at a time, to bound the memory."""


class Distance(NamedTuple):
    """Relative to the larger of the element and the root mean square, over the elements that are finite in both."""

    largest: float
    typical: float


def distance(result: Tensor, reference: Tensor) -> Distance:
    pairs = list(zip(*(_real(side).reshape(-1).split(_CHUNK) for side in (result, reference)), strict=True))
    count = max(1, _real(reference).numel())
    size = math.hypot(*(float(exact.double().nan_to_num(0, 0, 0).norm()) for _, exact in pairs)) / math.sqrt(count)
    largest, norm = 0.0, 0.0
    for found, exact in pairs:
        if exact.numel():
            scale = exact.double().abs().clamp_min(max(size or 1.0, torch.finfo(result.dtype).tiny))
            errors = ((found.double() - exact).abs() / scale).where(found.isfinite() & exact.isfinite(), 0)
            largest, norm = max(largest, float(errors.max())), math.hypot(norm, float(errors.norm()))
    return Distance(largest, norm / math.sqrt(count))


def _real(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.float() if tensor.itemsize == 1 else tensor


def _same_specials(a: Tensor, b: Tensor) -> bool:
    a, b = _real(a), _real(b)
    return all(torch.equal(test(a), test(b)) for test in (torch.isnan, torch.isposinf, torch.isneginf))


def difference(ours: Tensor, native: Tensor, references: Callable[[], Sequence[Tensor]]) -> str | None:
    """What is wrong with `ours`. `references` gives the float64 result and then the moved ones, or none."""
    layouts = [f"{side.dtype} {tuple(side.shape)} strides {side.stride()} on {side.device}" for side in (ours, native)]
    if layouts[0] != layouts[1]:
        return f"is {layouts[0]}, where PyTorch's is {layouts[1]}"
    if not (ours.is_floating_point() or ours.is_complex()):
        differing = int((ours != native).sum())
        return f"differs in {differing} of {ours.numel()} elements" if differing else None
    ulp, apart, alike = torch.finfo(ours.dtype).eps, distance(ours, native), _same_specials(ours, native)
    if alike and apart.largest <= 4 * ulp and apart.typical <= ulp:
        return None
    exact, *moved = references() or [native]
    if not alike and not _same_specials(ours, exact.to(ours.dtype)):
        return "has NaN or infinity in other places than PyTorch's"
    our_error, native_error = distance(ours, exact), distance(native, exact)
    spread = [max(values) for values in zip(Distance(0, 0), *(distance(other, exact) for other in moved), strict=True)]
    slack = 1 if ours.itemsize < 4 else 4  # half precision is rounded once, from fp32
    if our_error.largest <= 5 * native_error.largest + 4 * slack * ulp + 32 * spread[0] and (
        our_error.typical <= 2 * native_error.typical + slack * ulp + 16 * spread[1]
    ):
        return None
    text = f"differs from PyTorch's by up to {apart.largest:.2g} (relative)"
    return (
        f"{text}; from float64 we are {our_error.largest:.2g} and PyTorch {native_error.largest:.2g}" if moved else text
    )
