"""What the case table cannot say about mean: errors and declines."""

import pytest
import torch

from tests.verify.cases.mean import mean
from tests.verify.cases.sum import matrix
from tests.verify.compare import check, check_declined, check_rejected, each
from tests.verify.inputs import Input

pytestmark = pytest.mark.usefixtures("each_launcher")


@each(
    [
        mean("dim too large", matrix(), 2),
        mean("dim repeated", matrix(), (1, -1)),
        mean("integers", matrix(torch.int32), 1),
        mean("bools", matrix(torch.bool), 1),
        mean("as integers", matrix(), 1, dtype=torch.int64),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each([mean("of nothing", Input((0,)), None), mean("beside an empty dim", Input((3, 0, 5)), 2)])
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


def test_complex_falls_back(device):
    check_declined(mean("complex", matrix(torch.complex64), 1), device, "complex dtype")


def test_each_call_divides_by_its_own_count(device):
    for width in (131, 133, 131):
        check(mean("rows", Input((37, width), mean=1.0), 1), device)
