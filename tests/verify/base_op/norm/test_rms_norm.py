"""What the case table cannot say about RMS norm: errors, declines, the default eps and mixed precision."""

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float32, nn

from tests.verify.cases.rms_norm import FORWARD, HITS, rms
from tests.verify.compare import Case, check, check_declined, check_rejected, each
from tests.verify.inputs import FLOATS, Input

pytestmark = pytest.mark.usefixtures("each_launcher")


@each(
    [
        Case("no normalised dims", (), F.rms_norm, (Input((4, 8)), ())),
        Case("wrong width", (), F.rms_norm, (Input((4, 8)), (7,))),
        Case("wrong weight size", (), F.rms_norm, (Input((4, 8)), (8,), Input((7,)))),
        Case("integers", (FORWARD,), F.rms_norm, (Input((4, 8), torch.int32), (8,))),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


def test_no_rows_fall_back_even_when_strict(device):
    case = Case("no rows", (FORWARD,), F.rms_norm, (Input((3, 0, 2520)), (2520,), Input((2520,))))
    check_declined(case, device, "empty tensor", strict=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_default_eps_is_natives(dtype, block, device):
    # Rows whose mean square is about eps. The float64 reference has another eps, so it cannot judge this.
    x = Input((37, 768), dtype, std=torch.finfo(torch.promote_types(dtype, float32)).eps ** 0.5).build(device)
    module = nn.RMSNorm(768, device=device, dtype=dtype)
    with block(strict=True) as report:
        y = module(x)
    assert report.hits[FORWARD] == 1
    torch.testing.assert_close(y, module(x))


def test_a_cached_plan_takes_each_calls_eps(device):
    for eps in (1e-5, 1.0, None, 1e-12):
        check(rms("eps", (67, 100), eps=eps, x={"std": 0.01}), device)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_half_input_with_an_fp32_weight_is_served_as_the_ops_that_pytorch_composes(device):
    args = (Input((37, 768), bfloat16), (768,), Input((768,)), 1e-5)
    check(Case("mixed", ("mean.dim", "mul.Tensor"), F.rms_norm, args), device)


def test_autocast_gives_natives_dtypes(device):
    def norm_then_linear(x, weight, matrix, upstream):
        with torch.autocast(device.type, bfloat16):
            normalised = F.rms_norm(x, (100,), weight, 1e-5)
            y = normalised @ matrix
        return normalised, y, torch.autograd.grad(y, (x, weight), upstream.to(y.dtype))

    args = (Input((67, 100), grad=True), Input((100,), grad=True), Input((100, 16)), Input((67, 16)))
    check(Case("autocast", HITS, norm_then_linear, args), device)
