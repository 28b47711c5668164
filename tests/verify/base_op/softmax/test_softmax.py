"""What the case table cannot say about softmax and log_softmax: errors and declines."""

import pytest
import torch
from torch import complex64, float16, float64, int64

from tests.verify.cases.softmax import BOTH, HITS, SMALL, WIDE, backward
from tests.verify.compare import Case, check_declined, check_rejected, check_served_or_rejected, each
from tests.verify.inputs import Input

X = Input(SMALL)


def forward(op, name, x, dim=-1, half_to_float=False):
    def call(x):
        # The float64 reference needs no widening.
        return getattr(torch, HITS[op][0])(x, dim, half_to_float and x.dtype != float64)

    return Case(f"{op} {name}", HITS[op][:1], call, (x,))


def for_both(cases):
    return each([case for op in BOTH for case in cases(op)])


@for_both(
    lambda op: [
        forward(op, "a dim past the last", X, 2),
        forward(op, "a dim before the first", X, -3),
        forward(op, "a second dim of a 0-d tensor", Input(()), 1),
        forward(op, "integers", Input(SMALL, int64)),
        forward(op, "complex", Input(SMALL, complex64)),
        forward(op, "half_to_float of fp32", X, half_to_float=True),
        backward(op, "a dim past the last", X, X, dim=2),
        backward(op, "dtypes that differ", X, Input(SMALL, float64)),
    ]
)
@pytest.mark.usefixtures("each_launcher")
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@for_both(lambda op: [forward(op, "fp16", Input(SMALL, float16), half_to_float=True)])
@pytest.mark.usefixtures("each_launcher")
def test_half_to_float_is_served_where_pytorch_has_it(case, device):
    check_served_or_rejected(case, device)


@for_both(
    lambda op: [
        forward(op, "no rows", Input((0, 5))),
        forward(op, "no columns", Input((5, 0))),
        backward(op, "no rows", Input((0, 5)), Input((0, 5))),
    ]
)
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@pytest.mark.parametrize(("shape", "dim"), [(SMALL, 1), (WIDE, 1), ((100, 67), 0)], ids=str)
def test_a_masked_element_gets_exactly_nothing(shape, dim, block, device):
    """The accuracy rule would let a little of the future into causal attention."""
    x, masked = Input(shape).build(device), Input(shape, torch.bool).build(device)
    for value in (float("-inf"), torch.finfo(x.dtype).min, -1e4):
        leaf = x.masked_fill(masked, value).requires_grad_()
        with block(strict=True) as report:
            y = leaf.softmax(dim)
            (gradient,) = torch.autograd.grad(y, leaf, x)
        assert report.hits == dict.fromkeys(HITS["softmax"], 1)
        assert not y[masked].any() and not gradient[masked].any()
