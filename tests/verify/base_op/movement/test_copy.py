"""What the case table cannot say about copy_, cat and roll: bits, errors, declines, and calls that share a plan."""

import io
from copy import deepcopy

import pytest
import torch
from torch import bfloat16, complex64, float16, float32, float64, int16, int32, int64

from tests.verify.cases.add import vector
from tests.verify.cases.cat import LEGACY_EMPTY, cat, columns
from tests.verify.cases.copy import cast, contiguous, copy, copy_within, through
from tests.verify.cases.roll import MATRIX, roll
from tests.verify.compare import check, check_declined, check_rejected, each
from tests.verify.inputs import TRANSPOSED, Input

pytestmark = pytest.mark.usefixtures("each_launcher")

WORDS = {float16: int16, bfloat16: int16, float32: int32, float64: int64}
FP8 = torch.float8_e5m2


@each(
    [
        through("clone", torch.clone, MATRIX),
        contiguous("transposed", Input((67, 131), order=TRANSPOSED)),
        cat("columns", 1, *columns(33, 70)),
        roll("columns", MATRIX, 1, 1),
    ]
)
@pytest.mark.parametrize("dtype", WORDS, ids=str)
def test_every_bit_of_a_nan_is_kept(dtype, case, block, device):
    word = WORDS[dtype]
    exponent = torch.tensor(float("inf"), dtype=dtype).view(word).item()

    def random_nans(x):
        words = Input(x.shape, word, order=x.dim_order()).build(device)
        return words.bitwise_or_(exponent).view(dtype)

    args = [random_nans(arg) if isinstance(arg, torch.Tensor) else arg for arg in case.build(device)]
    with block(strict=True) as report:
        ours = case.call(*args)
    assert report.hits == dict.fromkeys(case.hits, 1)
    as_words = [arg.view(word) if isinstance(arg, torch.Tensor) else arg for arg in args]
    assert torch.equal(ours.view(word), case.call(*as_words))


@each(
    [
        copy("shapes that do not broadcast", Input((3, 4)), Input((5,))),
        copy("that would grow", Input((4,)), Input((3, 4))),
        copy("that would gain a dim", Input((4,)), Input((1, 4))),
        copy("into an expanded tensor", Input((3, 4), steps=(0, 1)), Input((3, 4))),
        copy_within("shifted by one", vector(), lambda x: (x[1:], x[:-1])),
        copy_within("its transpose", Input((8, 8)), lambda x: (x, x.t())),
        copy_within("its own row", Input((8, 8)), lambda x: (x, x[0])),
        cat("sizes that differ", 0, *columns(33, 70)),
        cat("ranks that differ", 0, Input((3, 4)), Input((4,))),
        cat("an empty piece of the wrong size", 1, Input((3, 4)), Input((2, 0))),
        cat("0-d pieces", 0, Input(()), Input(())),
        cat("a dim past the last", 2, *columns(33, 33)),
        cat("a dim before the first", -3, *columns(33, 33)),
        cat("a CPU piece", 0, vector(), vector(on_cpu=True), gpu=True),
        roll("no shifts", MATRIX, ()),
        roll("more shifts than dims", MATRIX, (1, 2), 0),
        roll("more dims than shifts", MATRIX, 1, (0, 1)),
        roll("two shifts and no dims", MATRIX, (1, 2)),
        roll("a dim past the last", MATRIX, 1, 2),
        roll("a dim of a 0-d tensor", Input(()), 1, 0),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, device):
    check_rejected(case, device)


DECLINED = {
    "empty tensor": [
        copy("empty", Input((3, 0)), Input((3, 0), float64)),
        copy("into nothing", Input((0, 4)), Input((4,))),
        cat("empty pieces", 1, *columns(0, 0)),
        cat("legacy empty pieces", 0, LEGACY_EMPTY, LEGACY_EMPTY),
        roll("empty", Input((3, 0)), 1, 0),
    ],
    "complex dtype": [
        through("complex", torch.clone, vector(complex64)),
        cast("", vector(), complex64),
        cat("complex and real", 0, vector(complex64), vector()),
        roll("complex", vector(complex64), 1, 0),
    ],
    "unsupported dtype": [
        cast("", vector(), FP8),
        cast("", vector(FP8), bfloat16),
        cat("fp8", 0, vector(FP8), vector(FP8)),
    ],
    "lazily negated, conjugated or zero tensor": [
        through("from a negated view", lambda a, b: a.copy_(b._neg_view()), vector(), vector()),
        through("into a negated view", lambda a, b: [a._neg_view().copy_(b), a][1], vector(), vector()),
        through("from a conjugate", lambda a, b: a.copy_(b.conj()), vector(complex64), vector(complex64)),
    ],
    "tensors on different devices": [
        copy("from the host", vector(), vector(on_cpu=True), gpu=True),
        copy("to the host", vector(on_cpu=True), vector(), gpu=True),
        copy("from a 0-d host tensor", vector(), Input((), on_cpu=True), gpu=True),
        copy("to a 0-d host tensor", Input((), on_cpu=True), Input(()), gpu=True),
    ],
    "output overlaps an input": [copy_within("between strided rows", Input((8, 8)), lambda x: (x[:4, ::2], x[:4, :4]))],
    "native is faster": [
        cat("nine small pieces", 1, *columns(*range(1, 10))),
        cat("slivers", 1, Input((2**18, 3)), Input((2**18, 2))),
    ],
}
REASONS = {case.name: reason for reason, cases in DECLINED.items() for case in cases}


@each([case for cases in DECLINED.values() for case in cases])
def test_falls_back_even_when_strict(case, device):
    check_declined(case, device, REASONS[case.name], strict=True)


def test_a_cached_plan_checks_each_calls_overlap(device):
    x = Input((128,))
    check(copy_within("apart", x, lambda x: (x[:64], x[64:])), device)
    check_rejected(copy_within("overlapping", x, lambda x: (x[:64], x[32:96])), device)


def test_a_cached_plan_takes_each_calls_number(device):
    for number in (1, 0, 0.5, -2.5, True):
        check(copy("a number", vector(), number), device)


def test_lists_that_differ_do_not_share_a_plan(device):
    for widths in [(33, 70), (70, 33), (33, 70, 33), (33,), (33, 70)]:
        check(cat("columns", 1, *columns(*widths)), device)
    for shifts, dims in [((1,), (1,)), ((2,), (1,)), ((1,), (0,)), ((1, 1), (0, 1)), ((1,), ())]:
        check(roll("", MATRIX, shifts, dims), device)


@pytest.mark.fp64
def test_sparse_tensors_get_natives_result(block, device):
    dense = torch.eye(5, device=device)
    with block():
        sparse = dense.to_sparse()
        results = sparse.clone().to_dense(), sparse.double().to_dense(), torch.cat([sparse, sparse]).to_dense()[5:]
    assert all(torch.equal(result.float(), dense) for result in results)


def test_a_module_is_copied_saved_and_loaded_even_when_strict(block, device):
    module, file = torch.nn.BatchNorm1d(1031, device=device), io.BytesIO()
    torch.nn.init.normal_(module.weight)
    with block(strict=True) as report:
        torch.save(deepcopy(module).state_dict(), file)
        loaded = torch.nn.BatchNorm1d(1031, device=device)
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert report.hits["copy_"]
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_pinned_tensor_goes_both_ways_without_blocking(block, device):
    there, back = torch.randn(1031).pin_memory(), torch.empty(1031).pin_memory()
    with block(strict=True) as report:
        back.copy_(there.to(device, non_blocking=True), non_blocking=True)
    torch.accelerator.synchronize()
    assert report.fallbacks == {("copy_", "tensors on different devices"): 2}
    assert torch.equal(back, there)
