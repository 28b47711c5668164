"""What the case table cannot say about sum: errors and declines."""

import pytest
import torch

from tests.verify.cases.sum import matrix, total
from tests.verify.compare import check, check_declined, check_rejected, each
from tests.verify.inputs import Input

pytestmark = pytest.mark.usefixtures("each_launcher")


@each(
    [
        total("dim too large", matrix(), 2),
        total("dim too small", matrix(), -3),
        total("dim repeated", matrix(), (0, 0)),
        total("dim repeated by its negative", matrix(), (1, -1)),
        total("dim 1 of a 0-d tensor", Input(()), 1),
        total("dim repeated on a 0-d tensor", Input(()), (0, -1)),
        total("dim too large on an empty tensor", Input((0, 3)), 2),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each(
    [
        total("of nothing", Input((0,)), None),
        total("over an empty dim", Input((3, 0, 5), torch.int8), 1, keepdim=True),
        total("beside an empty dim", Input((3, 0, 5)), 2),
    ]
)
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@each([total("input", matrix(torch.complex64), 1), total("result", matrix(), 1, dtype=torch.complex64)])
def test_complex_falls_back(case, device):
    check_declined(case, device, "complex dtype")


def test_unsupported_dtypes_fall_back(device):
    check_declined(total("fp8", matrix(torch.float8_e5m2), 1, dtype=torch.float32), device, "unsupported dtype")


def test_a_cached_plan_is_keyed_on_every_argument(device):
    for dim, keepdim, dtype in [(0, False, None), (1, False, None), (1, True, None), (1, True, torch.float64)]:
        check(total("square", Input((37, 37)), dim, keepdim, dtype), device)
