"""What the resizing ops share: PyTorch's checks, the result's strides, and their registration for each rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ..core.example import Arguments, Example, MainInput
from ..core.plan import Decline, Plan, Tensor, require
from ..core.registry import Planner, register
from ..core.strides import suggested_strides
from ..engines.window import require_floats, with_rank

Factors = Sequence[float | None]
Resizing = tuple[int, int, float | None]
"""One dimension's size, its new size, and its scale factor if it has one."""

_SHAPES = {1: (32, 64, 1024), 2: (32, 64, 32, 32), 3: (8, 32, 16, 16, 16)}


def resizings(shape: Sequence[int], sizes: Sequence[int], factors: Factors) -> list[Resizing]:
    require(len(shape) - 2 == len(sizes) == len(factors) and min(*shape, *sizes) > 0)
    dims = []
    for size, resized, given in zip(shape[2:], sizes, factors, strict=True):
        factor = given if given and given > 0 else None
        # Some of PyTorch's kernels ignore a factor that leaves the size as it is, and some do not.
        if factor and (factor != 1 if size == resized else not math.isclose(size * factor, resized, abs_tol=1)):
            raise Decline("scale factor disagrees with the sizes")
        dims.append((size, resized, factor))
    return dims


def allocate_resized(plan: Plan, x: Tensor, sizes: Sequence[int]) -> Tensor:
    require_floats(plan, x.dtype)
    shape = (*x.shape[:2], *sizes)
    return plan.allocate(x.dtype, shape, suggested_strides(x, shape))


def allocate_gradient(plan: Plan, grad: Tensor, sizes: Sequence[int], shape: Sequence[int], contiguous: bool) -> Tensor:
    require_floats(plan, grad.dtype)
    require(grad.shape == (*shape[:2], *sizes))
    return plan.allocate(grad.dtype, shape, None if contiguous else suggested_strides(grad, shape))


def register_resizing(overload: str, rank: int, forward: Planner, backward: Planner, name: str, covers: str) -> None:
    def doubling(main: MainInput) -> Arguments:
        x = with_rank(main, rank + 2)
        sizes = [2 * size for size in x.shape[2:]]
        grad = x.like((*x.shape[:2], *sizes))
        return dict(self=x.like(), grad_output=grad, output_size=sizes, input_size=list(x.shape))

    keyed = "scales", "scales_d", "scales_h", "scales_w"
    options: dict[str, Any] = dict(keyed=keyed, example=Example(doubling, _SHAPES[rank]))
    register(overload, name, "interpolate", covers=covers, **options)(forward)
    register(f"{overload}_backward", name, "interpolate", backward=True, **options)(backward)
