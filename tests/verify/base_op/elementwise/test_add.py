"""What the case table cannot say about add: errors, declines, and calls that share a cached plan."""

import pytest
import torch
from torch import bfloat16, complex64, float16, float32, float64, int8, int32, int64, uint8

from tests.verify.cases.add import add, add_, add_within, vector
from tests.verify.compare import (
    assert_identical,
    check,
    check_declined,
    check_rejected,
    check_served_or_rejected,
    default_dtype,
    each,
    error_of,
)
from tests.verify.inputs import Input
from xpu_extension import use_open_triton

pytestmark = pytest.mark.usefixtures("each_launcher")


@each(
    [
        add("shapes that do not broadcast", Input((3, 4)), Input((5,))),
        add("empty shapes that do not broadcast", Input((0, 4)), Input((5,))),
        add("float alpha on integers", vector(int32), vector(int32), alpha=0.5),
        add("alpha 1.0 on integers", vector(int32), vector(int32), alpha=1.0),
        add("bool alpha on floats", vector(), vector(), alpha=True),
        add("complex alpha on floats", vector(), vector(), alpha=1j),
        add("alpha past int8", vector(int8), vector(int8), alpha=300),
        add("alpha past fp32", vector(), vector(), alpha=1e300),
        add("fp8", vector(torch.float8_e5m2), vector()),
        add("a CPU vector", vector(), vector(on_cpu=True), gpu=True),
        add("a CPU vector of one element", vector(), Input((1,), on_cpu=True), gpu=True),
        add_("into a 0-d CPU tensor", Input((), on_cpu=True), Input(()), gpu=True),
        add_("that would grow", Input((4,)), Input((3, 4))),
        add_("that would gain a dim", Input((4,)), Input((1, 4))),
        add_("float into int", vector(int64), vector()),
        add_("float number into int", vector(int64), 0.5),
        add_("int into bool", vector(torch.bool), 1),
        add_("into an expanded tensor", Input((3, 4), steps=(0, 1)), Input((3, 4))),
        add_within("shifted by one", vector(), lambda x: (x[1:], x[:-1])),
        add_within("its transpose", Input((8, 8)), lambda x: (x, x.t())),
        add_within("its own row", Input((8, 8)), lambda x: (x, x[0])),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


@each(
    [
        add("alpha past fp16", vector(float16), vector(float16, std=0.01), alpha=1e5),
        add("negative alpha on uint8", vector(uint8), vector(uint8), alpha=-1),
        add("infinite alpha", vector(), vector(), alpha=float("inf")),
    ]
)
def test_alpha_has_natives_range(case, device):
    check_served_or_rejected(case, device)


@each([add("vectors", Input((0,)), Input((0,))), add("broadcast", Input((3, 0, 5)), Input((5,), float64))])
def test_empty_tensors_fall_back_even_when_strict(case, device):
    check_declined(case, device, "empty tensor", strict=True)


@each(
    [
        add("tensors", vector(complex64), vector(complex64), alpha=2j),
        add("real + complex number", vector(), 1j),
        add("complex + number", vector(complex64), 2),
        add_("complex += real", vector(complex64), vector()),
    ]
)
def test_complex_falls_back(case, device):
    check_declined(case, device, "complex dtype")


@each([add("bf16 + number", Input((0,), bfloat16), 1.5), add("0-d + number", Input((), complex64), 1.5)])
def test_a_number_keeps_its_weak_type_in_a_fallback(case, device):
    check_declined(case, device, "empty tensor" if case.args[0].shape else "complex dtype")


def test_pytorch_resolves_a_lazy_view_with_a_copy_first(block, device):
    a, b, z = (vector(dtype).build(device) for dtype in (float32, float32, complex64))
    with block() as report:
        ours = a + b._neg_view(), z + z.conj()
    assert report.hits == {"add.Tensor": 1}
    assert report.fallbacks == {
        ("copy_", "lazily negated, conjugated or zero tensor"): 2,
        ("add.Tensor", "complex dtype"): 1,
    }
    assert_identical(ours, (a - b, z + z.conj()))


def test_sparse_tensors_get_natives_result(device):
    dense = torch.eye(5, device=device)
    sparse = dense.to_sparse()
    with use_open_triton(device=device.type):
        results = dense + sparse, (sparse + sparse).to_dense()
    assert all(torch.equal(result, 2 * dense) for result in results)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantised_tensors_get_natives_error(device):
    quantised = torch.quantize_per_tensor(torch.ones(4, device=device), 0.1, 0, torch.quint8)
    with use_open_triton(device=device.type) as report:
        error = error_of(torch.add, (quantised, quantised))
    assert error == error_of(torch.add, (quantised, quantised))
    assert not report.hits


def test_a_cached_plan_takes_each_calls_scalars(device):
    for number, alpha in [(1, 1), (0, 2), (16, 1), (2**40, -1), (0.5, 1), (-2.5, 0.25), (True, 1)]:
        check(add("number", vector(), number, alpha), device)
    for _ in range(2):
        check(add("0-d CPU tensor", vector(), Input((), on_cpu=True)), device)


def test_a_cached_plan_checks_each_calls_alpha(device):
    check(add("in range", vector(int8), vector(int8), alpha=127), device)
    check_rejected(add("out of range", vector(int8), vector(int8), alpha=128), device)


def test_a_cached_plan_checks_each_calls_overlap(device):
    x = Input((128,))
    check(add_within("apart", x, lambda x: (x[:64], x[64:])), device)
    check_rejected(add_within("overlapping", x, lambda x: (x[:64], x[32:96])), device)


def test_a_number_and_a_0d_tensor_do_not_share_a_plan(device):
    for other in (0.5, Input((), float64, on_cpu=True), 0.5):
        check(add("promotion", vector(int8), other), device)


@pytest.mark.parametrize("dtype", [float64, bfloat16], ids=str)
def test_promotion_follows_the_default_dtype(dtype, device):
    for default in (float32, dtype, float32):
        with default_dtype(default):
            check(add("int + float", vector(int8), 0.5), device)
