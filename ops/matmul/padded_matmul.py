"""`mm` and `addmm` whose rows are no multiple of 16 bytes, for which cuBLAS has only slow kernels.

A side that is contiguous in either factor or in the result is rounded up. Each matrix that has such a side, or whose
rows start off a boundary, gets a padded copy, and PyTorch multiplies those. The padding is zero in both factors, so it
adds nothing to a sum. The result's long side goes in chunks, which bounds the copies' memory and splits no sum.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ..core.dtypes import HALVES
from ..core.example import Arguments, Example, MainInput
from ..core.plan import Decline, Plan, Scalar, Tensor, real, require
from ..core.registry import register
from ..core.screen import Screen
from ..engines.pointwise import identity, map_elements
from . import costs
from .realign import realign

aten = torch.ops.aten
_VECTOR = 8


def _rounded(size: int) -> int:
    return size + -size % _VECTOR


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.view(matrix.shape[::-1], matrix.strides[::-1])


def _by_columns(matrix: Tensor) -> bool:
    return matrix.strides[0] == 1 and matrix.strides[1] != 1


def _row_bits(matrix: Tensor) -> int:
    """The bits that are set in the length or the offset of any row that cuBLAS would see, in elements."""
    rows = _transposed(matrix) if _by_columns(matrix) else matrix
    if rows.strides[1] != 1 or rows.strides[0] < rows.shape[1]:
        return rows.shape[1]  # PyTorch makes it contiguous
    # An unaligned address may still be even.
    return rows.shape[1] | rows.strides[0] | (0 if rows.aligned else 2)


def _fits(matrix: Tensor, shape: tuple[int, ...]) -> bool:
    return matrix.shape == shape and _row_bits(matrix) % _VECTOR == 0


def _padded(plan: Plan, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The matrix itself if it will do, or else a copy in the same order, with zeros up to `shape`."""
    if _fits(matrix, shape):
        return matrix
    if _by_columns(matrix):
        return _transposed(_padded(plan, _transposed(matrix), shape[::-1]))
    copy = plan.allocate(matrix.dtype, shape)
    if matrix.strides[1] == 1:
        realign(plan, copy, matrix)
        return copy
    for dim, size in enumerate(matrix.shape):
        if size < shape[dim]:
            zero = real(0, torch.float32)
            map_elements(plan, identity, copy.narrow(dim, size, shape[dim] - size), [zero], torch.float32)
    map_elements(plan, identity, copy.view(matrix.shape, copy.strides), [matrix], torch.float32)
    return copy


def _multiply(plan: Plan, out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None, **scales: Any) -> None:
    """`a` and `b` are padded already, and `addend` has the shape of `out`."""
    shape = a.shape[0], b.shape[1]
    product = out if _fits(out, shape) else plan.allocate(out.dtype, shape)
    if addend is None:
        plan.call(aten.mm.out, a, b, out=product)
    else:
        if addend.strides == (0, 1):
            # As a vector, a bias is added by cuBLAS's own kernel.
            row = addend.view((1, out.shape[1]), (_rounded(out.shape[1]), 1))
            addend = _padded(plan, row, (1, shape[1])).view(shape[1:], (1,))
        elif product is not out:
            map_elements(plan, identity, product.view(out.shape, product.strides), [addend], torch.float32)
            addend = product
        plan.call(aten.addmm.out, addend, a, b, out=product, **scales)
    if product is not out:
        realign(plan, out, product.view(out.shape, product.strides))


def _broadcast(addend: Tensor, shape: tuple[int, int]) -> Tensor:
    require(len(addend.shape) <= 2)
    dims = [(1, 0), (1, 0), *zip(addend.shape, addend.strides, strict=True)][-2:]
    require(all([size in (1, wanted) for (size, _), wanted in zip(dims, shape, strict=True)]))
    return addend.view(shape, [stride if size > 1 else 0 for size, stride in dims])


def _product(plan: Plan, a: Tensor, b: Tensor, addend: Tensor | None = None, **scales: Any) -> Tensor:
    tensors = [a, b] if addend is None else [a, b, addend]
    require(all([isinstance(tensor, Tensor) and tensor.dtype == a.dtype for tensor in tensors]))
    require(len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0])
    (m, k), n = a.shape, b.shape[1]
    addend = addend and _broadcast(addend, (m, n))
    out = plan.allocate(a.dtype, (m, n))

    depth = _rounded(k) if not _by_columns(a) or _by_columns(b) else k

    def shapes(rows: int, columns: int) -> list[tuple[int, int]]:
        rows, columns = _rounded(rows) if _by_columns(a) else rows, _rounded(columns)
        return [(rows, depth), (depth, columns), (rows, columns)]

    whole = shapes(m, n)
    copied = [0 if _fits(matrix, shape) else matrix.numel for matrix, shape in zip((a, b, out), whole, strict=True)]
    odd = (_row_bits(a) | _row_bits(b) | n) % 2 == 1
    if a.dtype not in HALVES or not any(copied) or not costs.pays(plan.device, m, k, n, odd, sum(copied)):
        raise Decline("native is faster")
    plan.needs_spare_memory = True

    # The factor that has the long side is cut with the result, and every chunk uses the whole of the other.
    dim, factors = int(n > m), [a, b]
    factors[1 - dim] = _padded(plan, factors[1 - dim], whole[1 - dim])
    cut, length = factors[dim], out.shape[dim]
    step = costs.chunk_length(plan.device, length, out.shape[1 - dim], copied[dim] + copied[2])
    for start in range(0, length, step):
        span = dim, start, min(step, length - start)
        part = out.narrow(*span)
        factors[dim] = _padded(plan, cut.narrow(*span), shapes(*part.shape)[dim])
        _multiply(plan, part, factors[0], factors[1], addend and addend.narrow(*span), **scales)
    return out


def _head(x: MainInput, first: str) -> Arguments:
    """A language model's, whose vocabulary is odd."""
    rows, width, classes = math.prod(x.shape[:-1]), x.shape[-1], 50257
    return {"self": x.like((classes,)), first: x.like((rows, width)), "mat2": x.like((classes, width)).t()}


def _options(first: str, position: int) -> dict[str, Any]:
    example = Example(functools.partial(_head, first=first))
    return {"screen": Screen(position, tuple(HALVES), costs.LEAST_WORK), "example": example}


@register(
    "mm",
    "padded_matmul",
    covers="Large fp16 and bf16 products with rows that are no multiple of 16 bytes. Any other is no fallback",
    **_options("self", 0),
)
def mm(plan: Plan, a: Tensor, b: Tensor) -> Tensor:
    return _product(plan, a, b)


@register("addmm", "padded_matmul", **_options("mat1", 1))
def addmm(plan: Plan, addend: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    return _product(plan, a, b, addend, beta=beta, alpha=alpha)
