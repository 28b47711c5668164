"""A mask that is known to be causal or to hide nothing does not reach attention. Any other does."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.verify.compiler.against_eager import assert_close, fusing, step
from tests.verify.compiler.harness import compiled
from xpu_extension._compat.torch_api import bound_arguments, schema_of
from xpu_extension._compiler import graph

LENGTH = 32


def places(x, length=LENGTH):
    return torch.arange(length, device=x.device)


def causal(x):
    return places(x)[:, None] >= places(x)


def packed(x):
    """As transformers builds it from position ids."""
    sequence = (places(x).diff(prepend=places(x)[:1] - 1) != 1).cumsum(0)
    return (causal(x) & (sequence[:, None] == sequence)).expand(len(x), 1, -1, -1)


def changed_in_place(x):
    mask = causal(x)
    mask[5, 2] = False
    return mask


def by_sample(x):
    return torch.stack([causal(x), causal(x) | causal(x).T])[:, None]


# The mask, and `is_causal` where it is dropped.
CASES = {
    "causal": (causal, True),
    "packed": (packed, True),
    "minus infinity": (lambda x: torch.zeros((), dtype=x.dtype, device=x.device).where(causal(x), -torch.inf), True),
    "the least number": (
        lambda x: torch.full((LENGTH, LENGTH), torch.finfo(x.dtype).min, dtype=x.dtype, device=x.device).triu(1),
        True,
    ),
    "hides nothing": (lambda x: (places(x) >= 0).expand(LENGTH, -1), False),
    "a window": (lambda x: causal(x) & (places(x)[:, None] - places(x) < 8), None),
    "a penalty": (lambda x: (~causal(x)).to(x.dtype) * -2, None),
    "changed in place": (changed_in_place, None),
    "another for each sample": (by_sample, None),
    "from the data": (lambda x: causal(x) & (x[0, 0, :, 0] < 1e4), None),
}


@contextlib.contextmanager
def attention_calls():
    """Gives a list that gets `is_causal` for each one without a mask, and None for the others."""
    found = []

    def note(piece, inputs):
        for node in piece.nodes:
            if "_scaled_dot_product_" in str(node.target):
                names = [argument.name for argument in schema_of(node.target).arguments]
                given = dict(zip(names, bound_arguments(node.target, node.args, node.kwargs), strict=True))
                found.append(None if given.get("attn_bias") or given.get("attn_mask") else given["is_causal"])

    graph.observers.append(note)
    try:
        yield found
    finally:
        graph.observers.remove(note)


def check(function, device, expected, keys=LENGTH, dynamic=False, trains=True):
    dtype, tolerance = (torch.float32, 2e-5) if device.type == "cpu" else (torch.float16, 1e-2)
    args = [torch.randn(2, 3, n, 64, dtype=dtype, device=device, requires_grad=trains) for n in (LENGTH, keys, keys)]
    with attention_calls() as found, fusing(device):
        ours = step(compiled(function, dynamic), *args)
    assert set(found or [None]) == {expected}  # the plainest kernel is taken apart, and keeps its mask
    assert_close(ours, step(function, *args), tolerance)


def attending(mask):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask(q)) * 2


@pytest.mark.parametrize("name", CASES)
def test_both_passes(name, device):
    mask, expected = CASES[name]
    check(attending(mask), device, expected)


def test_inference(device):
    check(attending(packed), device, True, trains=False)


def test_inside_a_checkpoint(device):
    def function(q, k, v):
        return checkpoint(F.scaled_dot_product_attention, q, k, v, packed(q), use_reentrant=False) * 2

    check(function, device, True)


def test_more_keys_than_queries(device):
    check(attending(lambda q: places(q)[:, None] >= places(q, 48)), device, None, keys=48)


def test_a_length_that_may_change(device):
    check(attending(lambda q: places(q, q.shape[2])[:, None] >= places(q, q.shape[2])), device, None, dynamic=True)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=str)
def test_each_kernel_that_takes_a_mask(backend, device):
    with sdpa_kernel(backend):
        check(attending(packed), device, True)
