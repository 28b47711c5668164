"""Rows for the ops behind `fuse`, each forward and backward.

Outside a block these ops run as their decomposition in fp32, which is a case's baseline. A benchmark's is the
expression that models spell out.
"""

from tests.benchmark.case import Benchmark, Operand, maker, training
from tests.verify.compare import Case, gradients
from tests.verify.inputs import DENSE, Input, optional_leaf, short_name


def both_passes(op, name, function, tensors, upstream, result, **marks):
    def call(upstream, result, *tensors):
        y = function(*tensors, result)
        return y, gradients(y, tensors, upstream)

    return Case(f"{op} {name}", (op, f"{op}_backward"), call, (upstream, result, *tensors), **marks)


def norm_case(
    op, norm, name, shape, dtype, dim, options, result=None, x=DENSE, weight=DENSE, bias=DENSE, upstream=DENSE, **marks
):
    tensors = optional_leaf(shape, dtype, x), *(optional_leaf((shape[dim],), dtype, one) for one in (weight, bias))
    upstream, result = Input(shape, result or dtype, **upstream), result or dtype

    def function(x, weight, bias, result):
        return norm(x, weight, bias, 1e-5, result, *options)

    return both_passes(op, f"{name} {shape} {short_name(dtype)}", function, tensors, upstream, result, **marks)


def fused_benchmark(run, fused, op: str, x: Operand, *others: Operand, moved=5) -> Benchmark:
    forward = Benchmark(f"{run.__name__} {x}", "fused", maker(x, *others), run, (op,), 0, fused)
    return training(forward, f"{op}_backward", moved * x.nbytes)
