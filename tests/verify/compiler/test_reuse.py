"""A group's result takes the memory of a source that dies there, and of no other."""

import pytest
import torch

from tests.verify.compiler.harness import check_function, planned_offline

KEPT = {}


@torch.library.custom_op("test_reuse::remembered", mutates_args=())
def remembered(x: torch.Tensor) -> torch.Tensor:
    return KEPT.setdefault((x.dtype, x.device), torch.ones_like(x))


remembered.register_fake(torch.empty_like)


def twice(x, w):
    return (h := x @ w).tanh() @ w + h


# The function, and how many buffers it allocates.
CASES = {
    "after a product": (lambda x, w: (x @ w).tanh(), 1),
    "along a chain": (lambda x, w: ((x @ w).tanh() @ w).relu(), 2),
    "in another shape": (lambda x, w: (x @ w).view(4, 4, 16).sin(), 1),
    "a row": (lambda x, w: (x @ w).softmax(-1), 1),
    "one of two results": (lambda x, w: ((h := x @ w).sin(), h.cos()), 2),
    "read again later": (twice, 3),
    "an input": (lambda x, w: x.tanh(), 1),
    "also returned": (lambda x, w: (h := x @ w, h.tanh()), 2),
    "also read transposed": (lambda x, w: (h := x @ w) + h.t(), 2),
    "also read along a row": (lambda x, w: (h := x @ w) + h[0], 2),
    "half of it": (lambda x, w: (x @ w)[:8].tanh(), 2),
    "another dtype": (lambda x, w: (x @ w).tanh().bfloat16(), 2),
    "a tensor that an op keeps": (lambda x, w: remembered(x.detach()) + x, 2),
}


@pytest.mark.parametrize("name", CASES)
def test_buffers_and_results(name, device):
    function, buffers = CASES[name]
    assert len(planned_offline(function, [torch.empty(16, 16), torch.empty(16, 16)]).buffers) == buffers
    check_function(function, lambda: [torch.randn(16, 16).div(2).requires_grad_() for _ in range(2)], device)
    assert all(bool((kept == 1).all()) for kept in KEPT.values())
