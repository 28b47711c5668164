"""dropout(layer_norm(x) * u), as an epilogue of the row-norm kernels.

With y the norm's result, k the mask and s = 1 / (1 - ratio), the gradients of u and y are grad * k * s * y and
grad * k * s * u.

Each byte of the mask covers 8 columns, lowest bit first, and a row is padded to whole 32-bit words. A byte is one draw
of Philox-4x32-7, keyed by the seed, on the counter (its place in the row, the row's low word, the row's high word, 0).
Each half of each word that comes out, low half first, keeps its column if it is at least ratio * 65536.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..core.addressing import as_matrix, cdiv, offsets
from ..core.dtypes import compute_type, convert
from ..core.example import Arguments, Example, MainInput
from ..core.language import jit, tl
from ..core.plan import Number, Operand, Plan, Scalar, Tensor, Unsupported, contiguous_strides, integer, real, require
from ..core.registry import register
from ..core.strides import lies_as
from ..engines.rows import Epilogue
from .arguments import allocate_gradients, row_example
from .kernels.row_backward import row_norm_gradients
from .kernels.row_forward import normalise_rows

WORD_BITS = 32


class Dropout(NamedTuple):
    """No field may be None: Triton 3.6 cannot ask whether a tuple that holds None is None itself."""

    mask: Tensor
    row_bytes: Number
    scale: Number


class ForwardEpilogue(NamedTuple):
    """Without dropout there is only `u`."""

    u: Operand
    dropout: Dropout | None
    seed: Tensor | None
    threshold: Number | None


class BackwardEpilogue(NamedTuple):
    u: Operand
    dropout: Dropout | None
    d_u: Operand | None


@jit
def _bits(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    spread = (words[:, :, None] >> tl.arange(0, BITS)[None, None, :]) & 1
    return tl.reshape(spread, (words.shape[0], words.shape[1] * BITS)) != 0


@jit
def _draw(seed: tl.tensor, threshold: tl.tensor, row: tl.tensor, place: tl.tensor) -> tl.tensor:
    row, place = tl.broadcast(row.to(tl.int64), place)
    zero = tl.zeros(place.shape, tl.uint32)
    # 7 rounds, the fewest that pass BigCrush: drawing the mask is much of this kernel's arithmetic.
    words = tl.philox(seed, place.to(tl.uint32), row.to(tl.uint32), (row >> 32).to(tl.uint32), zero, 7)
    byte = tl.zeros(place.shape, tl.int32)
    for i in tl.static_range(4):
        byte |= tl.where((words[i] & 0xFFFF).to(tl.int32) >= threshold, 1 << 2 * i, 0)
        byte |= tl.where((words[i] >> 16).to(tl.int32) >= threshold, 2 << 2 * i, 0)
    return byte


@jit
def _factor(
    epilogue: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    COMPUTE: tl.constexpr,
) -> tl.tensor:
    """u * k * s. Draws the mask and writes it."""
    factor = tl.load(epilogue.u[0] + offsets(epilogue.u, (row, column)), live & mask, 0).to(COMPUTE)
    if epilogue.dropout is not None:
        dropout = epilogue.dropout
        place = start // 8 + tl.arange(0, column.shape[1] // 8)[None, :]
        byte = _draw(tl.load(epilogue.seed), epilogue.threshold, row, place)
        tl.store(
            dropout.mask + (row * dropout.row_bytes + place), byte.to(tl.uint8), live & (place < dropout.row_bytes)
        )
        factor *= tl.where(_bits(byte, 8), dropout.scale, 0)
    return factor


@jit
def _gradient(
    epilogue: tl.tuple,
    grad: tl.tensor,
    y: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Writes d_u and returns the gradient of y."""
    if epilogue.dropout is not None:
        dropout = epilogue.dropout
        # In words, because the compiler does not prefetch narrower loads.
        row_words = dropout.row_bytes // 4
        place = start // 32 + tl.arange(0, column.shape[1] // 32)[None, :]
        pointers = dropout.mask.to(tl.pointer_type(tl.int32)) + (row * row_words + place)
        grad *= tl.where(_bits(tl.load(pointers, live & (place < row_words), 0), 32), dropout.scale, 0)
    if y is not None and epilogue.d_u is not None:
        d_u = convert(grad * y, epilogue.d_u[0].dtype.element_ty)
        tl.store(epilogue.d_u[0] + offsets(epilogue.d_u, (row, column)), d_u, live & mask)
    return grad * tl.load(epilogue.u[0] + offsets(epilogue.u, (row, column)), live & mask, 0).to(grad.dtype)


def _check(plan: Plan, x: Tensor, like_x: Sequence[Tensor], parameters: Sequence[Tensor | None]) -> torch.dtype:
    """Returns the dtype of the arithmetic."""
    given = [parameter for parameter in parameters if parameter]
    require(len(x.shape) > 0 and all([tensor.shape == x.shape for tensor in like_x]))
    require(all([parameter.shape == x.shape[-1:] for parameter in given]))
    plan.device.require_dtypes(*[tensor.dtype for tensor in (x, *like_x, *given)])
    require(
        x.dtype.is_floating_point and all([compute_type(t.dtype) == compute_type(x.dtype) for t in (*like_x, *given)])
    )
    return compute_type(x.dtype)


def _mask_shape(x: Tensor) -> tuple[int, ...]:
    return *x.shape[:-1], 4 * cdiv(x.shape[-1], WORD_BITS)


def _dropout(mask: Tensor, ratio: float, compute: torch.dtype) -> Dropout:
    require(0 <= ratio <= 1)
    # Told that rows are aligned, the compiler would store several bytes a thread, and draw each byte twice to do so.
    return Dropout(mask, integer(mask.shape[-1]), real(1 / (1 - ratio) if ratio < 1 else 0.0, compute))


def _example(x: MainInput) -> Arguments:
    mask = x.like((*x.shape[:-1], cdiv(x.shape[-1], WORD_BITS) * WORD_BITS // 8), torch.uint8)
    return row_example(x) | dict(seed=x.like((1,), torch.int64), mask=mask, ratio=0.1)


_EXAMPLE = Example(_example)


@register(
    "norm_multiply_dropout",
    "norm_multiply_dropout",
    namespace="xpu_extension",
    standalone=True,
    keyed=("ratio",),
    covers="[Its own page](fused-op.md)",
    example=_EXAMPLE,
)
def forward(
    plan: Plan,
    x: Tensor,
    u: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    eps: Scalar,
    ratio: float,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    compute, axis = _check(plan, x, [u], [weight, bias]), len(x.shape) - 1
    require(compute_type(dtype) == compute and (seed is None or (seed.shape, seed.dtype) == ((1,), torch.int64)))
    y = plan.allocate(dtype, x.shape)
    means, rstds = (plan.allocate(compute, (*x.shape[:-1], 1)) for _ in range(2))
    mask = plan.allocate(torch.uint8, _mask_shape(x) if seed else (0,))
    dropout, threshold = (_dropout(mask, ratio, compute), integer(round(ratio * 65536))) if seed else (None, None)
    epilogue = Epilogue(ForwardEpilogue(as_matrix(u, axis), dropout, seed, threshold), _factor, [u, mask], WORD_BITS)
    normalise_rows(plan, x, axis, weight, bias, eps.passed_as(compute), means, rstds, y, epilogue)
    return y, means, rstds, mask


@register(
    "norm_multiply_dropout_backward",
    "norm_multiply_dropout",
    backward=True,
    namespace="xpu_extension",
    standalone=True,
    keyed=("ratio",),
    example=_EXAMPLE,
)
def backward(
    plan: Plan,
    grad: Tensor,
    x: Tensor,
    u: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    means: Tensor,
    rstds: Tensor,
    mask: Tensor | None,
    ratio: float,
    output_mask: Sequence[bool],
) -> tuple[Tensor, ...]:
    compute, axis = _check(plan, x, [u, grad], [weight, bias]), len(x.shape) - 1
    require(means.shape == rstds.shape == (*x.shape[:-1], 1) and means.dtype == rstds.dtype == compute)
    if mask:
        require((mask.shape, mask.dtype) == (_mask_shape(x), torch.uint8))
        if not (mask.aligned and lies_as(mask, contiguous_strides(mask.shape))):
            raise Unsupported("strided mask")
    d_x, d_u, d_weight, d_bias = gradients = allocate_gradients(plan, (x, u, weight, bias), output_mask)
    dropout = _dropout(mask, ratio, compute) if mask else None
    arguments = BackwardEpilogue(as_matrix(u, axis), dropout, as_matrix(d_u, axis) if d_u else None)
    epilogue = Epilogue(arguments, _gradient, [u, grad, mask or u], WORD_BITS)
    if any(output_mask):
        row_norm_gradients(plan, grad, x, axis, weight, means, rstds, d_x, d_weight, d_bias, epilogue, bias)
    return tuple([gradient or plan.allocate(x.dtype, (0,)) for gradient in gradients])
