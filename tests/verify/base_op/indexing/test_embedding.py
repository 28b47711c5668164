"""embedding, whose forward is index_select, and its gradient."""

import torch
import torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, int32

from tests.benchmark.case import Benchmark, bf16, fp32
from tests.benchmark.tuning import shapes
from tests.verify.base_op.indexing.indices import below, random_rows
from tests.verify.compare import Case, check_rejected, each, gradients
from tests.verify.inputs import Input, leaf, meta

BACKWARD = "embedding_dense_backward"
HITS = ("index_select", BACKWARD)


def embedding(name, table, tokens, dtype=float32, upstream=None, padding=None, scaled=False, **marks):
    def both_passes(weight, indices, grad):
        y = F.embedding(indices, weight, padding, scale_grad_by_freq=scaled)
        return y, gradients(y, [weight], grad)

    grad = Input((*tokens.shape, table[1]), dtype, **upstream or {})
    return Case(f"embedding {name}", HITS, both_passes, (leaf(*table, dtype=dtype), tokens, grad), **marks)


CASES = [
    embedding("of a batch", (50, 24), below(50, 3, 33), edge=True),
    embedding("with padding 0", (5, 131), below(5, 40, dtype=int32), bfloat16, padding=0),
    embedding("with padding -1, scaled", (7, 8), below(7, 90), float16, padding=-1, scaled=True),
    embedding("of one token", (7, 8), below(7), float64),
    embedding("of a transposed batch", (9, 8), below(9, 5, 9, order=(1, 0)), upstream={"order": (2, 0, 1)}),
    embedding("under a sum", (9, 8), below(9, 40), upstream={"steps": (0, 0)}),
    embedding("of thousands of repeats", (65535, 1), below(65535, 8200, put=((slice(8100), 65534),)), scaled=True),
    embedding("of token types", (2, 768), below(1, 64, 512), bfloat16, gpu=True),
    embedding("of positions", (512, 768), below(512, 64, 512, steps=(0, 1), distinct=True), gpu=True),
    embedding("of a vocabulary", (50257, 1024), below(50257, 16, 1023), bfloat16, padding=0, gpu=True),
]

GRADIENTS = [Case("embedding", HITS, lambda weight, tokens: F.embedding(tokens, weight), (leaf(4, 3), below(4, 6)))]


def table_gradient(table, tokens, grad):
    return torch.ops.aten.embedding_dense_backward(grad, tokens, len(table), -1, False)


def gradient_benchmark(group, count, table):
    moved = table.nbytes + count * (table.nbytes // table.shape[0] + 8)
    name = f"embedding backward {count} into {table}"
    return Benchmark(name, group, random_rows(count, table), table_gradient, (BACKWARD,), moved)


BENCHMARKS = [gradient_benchmark("other", 16384, fp32(50257, 768)), gradient_benchmark("other", 32768, bf16(2, 768))]


def survey(rng):
    grad = shapes.matrix(rng, 4096)
    table = type(grad)(grad.dtype, (round(2 ** rng.uniform(0, 15)), grad.shape[1]))
    return [gradient_benchmark("", grad.shape[0], table)]


def sweeps():
    from tests.verify.base_op.indexing import tiles

    return [tiles.chunk_sweep(case, vector) for case, vector in zip(BENCHMARKS, (4, 8), strict=True)]


@each([Case("float tokens", (BACKWARD,), table_gradient, (Input((4, 3)), below(4, 6, dtype=float32), Input((6, 3))))])
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_the_number_of_tokens_causes_few_compilations():
    """The five kernels, and a second for the keys, which are read in vectors if they can be."""
    from tests.plans import variants_of

    calls = [(meta(100), meta(count, dtype=torch.int64), meta(count, 768)) for count in range(2, 8000, 137)]
    assert len({variant for args in calls for variant in variants_of(table_gradient, args)}) == 5


def test_sums_of_bf16_are_kept_in_fp32(block, device):
    """In bf16, 256 + 1 is 256."""
    grad, tokens = torch.ones(600, 2, dtype=bfloat16, device=device), torch.ones(600, dtype=int32, device=device)
    with block(strict=True) as report:
        result = table_gradient(range(3), tokens, grad)
    assert report.hits[BACKWARD] == 1
    assert result.tolist() == [[0, 0], [600, 600], [0, 0]]
