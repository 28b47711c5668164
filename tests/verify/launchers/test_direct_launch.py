"""The Python launcher's way to NVIDIA's driver, on a stub of that."""

import pytest
import torch

from tests.launchers import InterpreterDriver
from tests.plans import variants_of
from xpu_extension._launchers.cuda_driver import direct_launch
from xpu_extension.ops.core.variant import kinds

SAMPLES = {"i32": -7, "i64": -(2**40), "fp32": 0.5, "fp64": 1e300}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_each_argument_arrives_in_its_own_type(dtype):
    (variant,), launches = variants_of(lambda x: x * 3, (torch.empty(9, dtype=dtype),)), []
    words = [SAMPLES.get(kind.type, 2**63 + 16) for kind in kinds(variant)]
    driver = InterpreterDriver(lambda *launch: launches.append(launch))
    direct_launch(driver, variant, 0)(5, 1, 1, 0, *words)
    assert launches == [(variant, (5, 1, 1), words)]


def test_the_drivers_error_is_raised():
    (variant,), driver = variants_of(torch.neg, (torch.empty(9),)), InterpreterDriver(lambda *launch: 1 / 0)
    with pytest.raises(RuntimeError, match=r"(?s)CUDA error 1: .*ZeroDivisionError"):
        direct_launch(driver, variant, 0)(1, 1, 1, 0, *[0] * len(kinds(variant)))
