"""The loop over chunks of rows: a product gives their logits, a kernel their gradient, and two products use that."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._base.dtypes import widened
from ..._compat.torch_api import multiplies_into_fp32
from ..cross_entropy import first_out_of_range
from ..define import define
from .problem import Problem, scores

_CHUNK_BYTES, _FEWEST_ROWS = 640 * 2**20, 1024
"""Each chunk reads and writes the matrix's whole gradient, which at 1,000 rows takes as long as computing its share."""
_CPU_CHUNK_BYTES, _FEWEST_CPU_ROWS = 4 * 2**20, 128
_LARGE_MATRIX = 2**28
"""Elements, whose sum in fp32 takes 1 GiB."""
_DECOMPOSED_ELEMENTS = 2**24
"""The logits that PyTorch's ops take at a time, since they make several copies in fp32."""
_VECTOR = 8


def _decomposed(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    grad: Tensor | None,
    classes: int,
    ignored: int,
    smoothing: float | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    logits = logits.data  # as under the kernel, the version of this private buffer stays
    wide, step, even = widened(logits.dtype), max(1, _DECOMPOSED_ELEMENTS // classes), (smoothing or 0) / classes
    losses = logits.new_empty(len(logits), dtype=wide)
    weights = logits.new_ones(classes, dtype=wide) if weight is None else weight.to(wide)
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        counted = (target[rows] != ignored).unsqueeze(1)
        v, labels = scores(logits[rows, :classes].to(wide), scale, softcap), target[rows].unsqueeze(1) * counted
        log_p = v.log_softmax(1)
        own = weights.expand_as(v).gather(1, labels) * (1 - (smoothing or 0))
        loss = -own * log_p.gather(1, labels)
        if smoothing:
            loss -= even * (log_p * weights).sum(1, keepdim=True)
        losses[rows] = loss.where(counted, 0).squeeze(1)
        if grad is not None:
            d_v = log_p.exp_().mul_(own + even * weights.sum()).sub_(weights, alpha=even).scatter_add_(1, labels, -own)
            if softcap is not None:
                d_v *= 1 - (v / softcap).square()
            logits[rows, :classes] = d_v.mul_(grad[rows].unsqueeze(1).where(counted, 0))
            logits[rows, classes:] = 0
    return losses


_in_place = define(
    "cross_entropy_in_place(Tensor(a!) logits, Tensor target, Tensor? weight, Tensor? grad, int classes, int ignored, "
    "float? smoothing, float scale, float? softcap) -> Tensor",
    _decomposed,
    lambda logits, *rest: logits.new_empty(logits.shape[0], dtype=widened(logits.dtype)),
    standalone=True,
).overload


def _balanced(rows: int, most: int) -> int:
    """Chunks of about one size, in whole tiles of cuBLAS's where they are that large."""
    size, tile = -(-rows // -(-rows // most)), 128 if most >= 1024 else 1
    return min(rows, size + -size % tile)


def chunk_rows(x: Tensor, matrix: Tensor, halved: bool) -> int:
    budget, fewest = (_CPU_CHUNK_BYTES, _FEWEST_CPU_ROWS) if x.is_cpu else (_CHUNK_BYTES, _FEWEST_ROWS)
    most = max(fewest, budget // (len(matrix) * x.itemsize))
    return _balanced(len(x), max(most, -(-len(x) // 2)) if halved else most)


def sum_dtype(x: Tensor, matrix: Tensor) -> torch.dtype:
    """What the matrix's gradient is summed in.

    Beside a large matrix, half of the logits may take less memory than a sum in fp32 would. Two chunks then do, and
    their sum in bf16 is rounded only once more than a single product. fp16 lacks the range for that.
    """
    is_halved = x.dtype == torch.bfloat16 and matrix.numel() >= _LARGE_MATRIX and x.shape[0] <= 4 * x.shape[1]
    return x.dtype if is_halved else widened(x.dtype)


def _multiply(out: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    """`out` may be wider than the factors."""
    if out.dtype != a.dtype and multiplies_into_fp32(out.device):
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=int(add))


def _padded(tensor: Tensor) -> Tensor:
    """With zeros up to a whole number of vectors, without which cuBLAS has only slow kernels."""
    missing = -len(tensor) % _VECTOR
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


def sweep(problem: Problem, grad: Tensor | None, wanted: Sequence[bool]) -> tuple[Tensor, list[Tensor]]:
    """Each row's loss, and the wanted gradients of `x`, `matrix` and `bias`, which lack the factor `scale`.

    `grad` has each row's upstream gradient, if any is wanted. The results are widened, or the matrix's in `sum_dtype`.
    """
    x, matrix, bias, target, weight, ignored, smoothing, scale, softcap = problem
    classes, wide, total = len(matrix), widened(x.dtype), sum_dtype(x, matrix)
    # A GPU's kernel asserts this. On the CPU, PyTorch raises an error that names the target.
    if x.is_cpu and (bad := first_out_of_range(target, classes, ignored)) is not None:
        F.nll_loss(torch.zeros(classes, device="cpu"), torch.tensor(bad, device="cpu"), ignore_index=ignored)
    step = chunk_rows(x, matrix, halved=wanted[1] and total != wide)
    x, matrix, bias = x.contiguous(), _padded(matrix), None if bias is None else _padded(bias)
    d_x = x.new_empty(x.shape if wanted[0] else 0, dtype=wide)
    d_matrix = x.new_empty(matrix.shape if wanted[1] else 0, dtype=total)
    d_bias = x.new_zeros(len(matrix), dtype=wide) if wanted[2] else x.new_empty(0, dtype=wide)
    buffer, losses = x.new_empty(step, len(matrix)), []
    product = torch.mm if bias is None else functools.partial(torch.addmm, bias)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        logits = product(x[rows], matrix.T, out=buffer[: len(x) - start])
        upstream = None if grad is None else grad[rows]
        losses.append(
            _in_place(logits, target[rows], weight, upstream, classes, ignored, smoothing or None, scale, softcap)
        )
        if wanted[0]:
            _multiply(d_x[rows], logits, matrix, add=False)
        if wanted[1]:
            _multiply(d_matrix, logits.T, x[rows], add=start > 0)
        if wanted[2]:
            d_bias += logits.sum(0, dtype=wide)
    return torch.cat(losses) if len(losses) > 1 else losses[0], [d_x, d_matrix[:classes], d_bias[:classes]]
