"""The float64 reference on the CPU."""

import pytest
import torch

from tests.verify import reference
from tests.verify.compare import Case, check
from tests.verify.inputs import Input, replicate
from tests.verify.op_rows import rows

ADD = ("add.Tensor",)


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    monkeypatch.setenv(reference.VARIABLE, "cpu")


def test_only_the_cpu_sees_float64(device):
    seen = []

    def call(x):
        seen.append((x.dtype, x.device.type))
        return x + x

    check(Case("add", ADD, call, (Input((5, 7)),)), device)
    assert seen == [(torch.float32, device.type)] * 2 + [(torch.float64, "cpu")]


def test_the_references_arguments_keep_their_layout(device):
    x = Input((5, 7), order=(1, 0), pad=3, offset=2, grad=True).build(device)
    wide, row = replicate((x, x[1]), widen=True)
    assert (wide.stride(), wide.storage_offset(), wide.requires_grad) == (x.stride(), 2, True)
    assert wide.untyped_storage() is row.untyped_storage()
    assert torch.equal(wide, x.cpu().double())


@pytest.mark.parametrize("args", [(Input((5,), torch.float64), torch.float32), (Input((5,)), torch.float64)], ids=str)
def test_a_case_in_fp64_is_skipped(args, request):
    # As a parameter, `device` would have this test itself skipped for the dtype in `args`.
    with pytest.raises(pytest.skip.Exception, match=reference.SKIP_REASON):
        check(Case("cast", ("copy_",), torch.Tensor.to, args), request.getfixturevalue("device"))


@pytest.mark.gpu
@pytest.mark.parametrize("case", [case for case in rows("CASES") if case.cpu_call], ids=lambda case: case.name)
def test_calls_that_the_cpu_answers_differently(case, device):
    if "cudnn" in case.name and not torch.backends.cudnn.is_available():
        pytest.skip("needs cuDNN")
    check(case, device)
