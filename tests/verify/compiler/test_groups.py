"""Known blocks keep their fusions, compute what eager does, and compile for GPUs that are not here."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from tests.verify.compiler.harness import check_function, planned_offline
from xpu_extension._compat.triton_jobs import compile_variant
from xpu_extension._compat.triton_stages import triton_target
from xpu_extension.ops.core.targets import TARGETS
from xpu_extension.ops.core.variant import leaves

HALF = torch.bfloat16


def gated(x, bias):
    gate, value = (x + bias).chunk(2, -1)
    return F.silu(gate) * value


def rotary(q, cos, sin):
    q = q.transpose(1, 2)
    first, second = q.chunk(2, -1)
    return q * cos + torch.cat([-second, first], -1) * sin


def residual_norm(x, residual, weight):
    h = x + residual
    return h, weight * (h.float() * torch.rsqrt(h.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)


def permuted_weight_gradient(g, q, s):
    return (g.permute(0, 2, 1, 3) * q.float() * torch.rsqrt(s.unsqueeze(-1) / q.shape[-1] + 1e-6)).sum((0, 1, 2))


def masked_softmax(scores, mask, ratio=0.1):
    return F.dropout((scores * 0.125).masked_fill(mask, -1e9).softmax(-1), ratio)


def batch_norm_block(x, residual, weight, bias, mean, variance):
    return (F.batch_norm(x, mean, variance, weight, bias, training=True) + residual).relu(), mean, variance


def messages(x, weight, source, target):
    return torch.zeros_like(x).index_add(0, target, x.index_select(0, source) * weight[:, None])


def packed_attention_inputs(packed, cos, sin):
    def rotated(x):
        first, second = F.rms_norm(x, x.shape[-1:]).chunk(2, -1)
        return torch.cat([first * cos + second * sin, second * cos - first * sin], -1)

    query, key, value = packed.unbind(1)
    return rotated(query), rotated(key), value * 2


def grouped_channels(x):
    groups = x.permute(0, 2, 1).unflatten(1, (2, -1))
    variance, mean = torch.var_mean(groups, (2, 3), correction=0, keepdim=True)
    return (groups - mean) * (variance + 1e-5).rsqrt()


def transposed_and_summed(x):
    return x.transpose(1, 2).contiguous(), x.sum((0, 2))


def merged_patches(x, weight):
    patches = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 1, 3, 4, 2, 5).flatten(3)
    return F.layer_norm(patches, weight.shape, weight)


def biased_windows(scores, table, index):
    return (scores + table[index].permute(2, 0, 1)).softmax(-1)


def gated_by_sample(x, gate):
    gated = x * gate
    return gated.sum((0, 1)), *torch.var_mean(gated, (0, 1))


def _residual_norm_inputs(new, rows, width):
    return new(rows, width, dtype=HALF), new(rows, width, dtype=HALF), new(width, dtype=HALF)


def _permuted_inputs(new, batch, heads, length, width):
    g, q = new(batch, heads, length, width), new(batch, length, heads, width, dtype=HALF)
    return g.detach(), q.detach(), torch.rand(batch, length, heads) + 1


def _rotary_inputs(new, batch, length, heads, width):
    return new(batch, length, heads, width, dtype=HALF), *[new(length, width, dtype=HALF).detach() for _ in range(2)]


def _batch_norm_inputs(new, batch, channels, side):
    images = [new(batch, side, side, channels).detach().permute(0, 3, 1, 2).requires_grad_() for _ in range(2)]
    return *images, new(channels), new(channels), torch.zeros(channels), torch.ones(channels)


class Block(NamedTuple):
    function: Callable
    inputs: Callable
    """Takes a function that makes a tensor, and the sizes."""
    small: tuple
    large: tuple
    forms: list
    whole: tuple = ()


BLOCKS = [
    Block(gated, lambda new, n, d: (new(n, d), new(d).detach()), (7, 48), (8192, 8192), [["map"], ["map"]]),
    Block(rotary, _rotary_inputs, (2, 5, 3, 16), (4, 2048, 16, 128), [["map"], ["map"]]),
    Block(residual_norm, _residual_norm_inputs, (70, 24), (8192, 2048), [["row"], ["row"]]),
    Block(permuted_weight_gradient, _permuted_inputs, (2, 3, 4, 8), (4, 16, 2048, 128), [["column"]]),
    Block(
        masked_softmax,
        lambda new, b, h, n: (new(b, h, n, n), torch.rand(b, 1, 1, n) < 0.3),
        (2, 3, 17),
        (24, 12, 512),
        [["row"], ["row"]],
        ("randint",),
    ),
    Block(batch_norm_block, _batch_norm_inputs, (4, 16, 5), (64, 256, 56), [["column", "map"], ["column", "map"]]),
    Block(
        messages,
        lambda new, n, e, d: (new(n, d), new(e).detach(), torch.randint(n, (e,)), torch.randint(n, (e,))),
        (6, 20, 8),
        (100_000, 1_000_000, 64),
        [["map", "indirect"], ["map", "indirect"]],
    ),
    Block(
        packed_attention_inputs,
        lambda new, n, h, d: (new(n, 3, h, 2 * d), new(n, 1, d).detach(), new(n, 1, d).detach()),
        (5, 2, 8),
        (8192, 12, 32),
        [["row"], ["row", "map"]],
    ),
    Block(
        grouped_channels,
        lambda new, n, pixels, c: [new(n, pixels, c).detach() + 3],
        (2, 1700, 10),
        (8, 4096, 40),
        [["column", "row", "map"]],
    ),
    Block(
        merged_patches,
        lambda new, n, side, c: (new(n, side, side, c), new(4 * c)),
        (3, 6, 8),
        (64, 56, 96),
        [["row"], ["row"]],
    ),
    Block(
        biased_windows,
        lambda new, n, h, w: (new(n, h, w, w).detach(), new(9, h).detach(), torch.randint(9, (w, w))),
        (64, 1, 33),
        (4096, 3, 49),
        [["indirect", "row"]],
    ),
    Block(
        gated_by_sample,
        lambda new, n, pixels, c: (new(n, pixels, c).detach(), new(n, 1, c).detach()),
        (3, 130, 12),
        (96, 784, 120),
        [["column"]],
    ),
    Block(
        transposed_and_summed,
        lambda new, *shape: [new(shape).detach()],
        (3, 5, 3000),
        (32, 21, 65536),
        [["map", "column"]],
    ),
]
BY_NAME = {block.function.__name__: block for block in BLOCKS}


@functools.cache
def planned(name, size, target="sm_90"):
    block, new = BY_NAME[name], functools.partial(torch.empty, requires_grad=True)
    return planned_offline(block.function, block.inputs(new, *getattr(block, size)), TARGETS[target].device)


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("name", BY_NAME)
def test_forms(name, size):
    found = planned(name, size)
    assert (found.forms, tuple(found.whole)) == (BY_NAME[name].forms, BY_NAME[name].whole)


def test_a_value_for_each_sample_is_read_before_the_loop():
    variant = planned("gated_by_sample", "large").variants[0]
    assert len(dict(zip(variant.kernel.arg_names, variant.parameters, strict=True))["fixed"]) == 1


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy_stores_nothing_large_but_the_gradient(smoothing):
    def loss(logits, target, weight):
        return F.cross_entropy(logits.float(), target, weight if smoothing else None, label_smoothing=smoothing)

    logits, target = torch.empty(8192, 1000, dtype=HALF, requires_grad=True), torch.empty(8192, dtype=torch.int64)
    found = planned_offline(loss, [logits, target, torch.empty(1000)])
    assert [size for size in found.buffers if size > len(target)] == [logits.numel()]
    assert not found.whole
    assert sum(map(len, found.forms)) <= 6


@pytest.mark.parametrize("name", BY_NAME)
def test_values(name, device):
    block, new = BY_NAME[name], functools.partial(torch.randn, requires_grad=True)
    function = functools.partial(masked_softmax, ratio=0.0) if block.function is masked_softmax else block.function
    check_function(function, lambda: block.inputs(new, *block.small), device)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["rotary", "residual_norm", "permuted_weight_gradient", "messages"])
def test_each_form_compiles_and_fits(name, target):
    variant = max(planned(name, "large", target).variants, key=lambda variant: len(list(leaves(variant.parameters))))
    kernel = compile_variant(variant, triton_target(TARGETS[target]))
    assert kernel.metadata.shared <= TARGETS[target].device.shared_bytes


@pytest.mark.parametrize("target", TARGETS)
def test_a_vector_shares_one_draw_of_dropout(target):
    """Philox-4x32-7 has 14 wide products, and a thread here has two vectors."""
    variant = planned("masked_softmax", "large", target).variants[0]
    assembly = compile_variant(variant, triton_target(TARGETS[target])).asm
    products = re.findall(r"mul\.hi\.u32|mul\.wide\.u32|v_mul_hi_u32", assembly.get("ptx") or assembly["amdgcn"])
    assert 0 < len(products) <= 4 * 14
