"""The accuracy rule accepts a different order of rounding and rejects small real faults."""

import pytest
import torch

from tests.verify.accuracy import assert_accurate

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("rows", [1, 7, 600])
def test_a_reordered_sum_passes(rows, dtype):
    def draw():
        x = torch.randn(rows, 200).to(dtype)
        return x[:, torch.randperm(200)].sum(1), x.sum(1), x.double().sum(1)

    for seed in range(300):
        torch.default_generator.manual_seed(seed)
        assert_accurate(*draw(), redraw=draw)


def truncated(x):
    return (x.float().sum(1).view(torch.int32) & -(1 << 16)).view(torch.float32).bfloat16()


def one_element_off(x):
    total = x.sum(1)
    total[0] += 1e-3
    return total


WRONG_SUMS = {
    "truncated to bf16": (torch.bfloat16, 2000, truncated),
    "accumulated in bf16": (torch.bfloat16, 2000, lambda x: sum(x.unbind(1))),
    "rounded twice": (torch.float16, 2000, lambda x: sum(part.sum(1) for part in x.chunk(8, 1))),
    "last element dropped": (torch.bfloat16, 2000, lambda x: x[:, :-1].sum(1)),
    "last element dropped from a scalar": (torch.float32, 1, lambda x: x[:, :-1].sum(1)),
    "scaled by one part in a million": (torch.float32, 2000, lambda x: x.sum(1) * (1 + 1e-6)),
    "one element off": (torch.float32, 2000, one_element_off),
    "one element off in a small output": (torch.float32, 3, one_element_off),
    "fp64 through fp32": (torch.float64, 2000, lambda x: x.sum(1).float().double()),
}


@pytest.mark.parametrize(("dtype", "rows", "wrong"), WRONG_SUMS.values(), ids=WRONG_SUMS)
def test_a_subtly_wrong_sum_fails(dtype, rows, wrong):
    def draw():
        x = torch.randn(rows, 200, dtype=torch.float64).to(dtype)
        return wrong(x), x.sum(1), x.double().sum(1)

    with pytest.raises(AssertionError, match=r"MARE|MERE|RMSE"):
        assert_accurate(*draw(), redraw=draw)


MISMATCHES = {
    "isnan": ([1.0, NAN], [NAN, 1.0]),
    "isposinf": ([INF], [-INF]),
    "isneginf": ([-1.0], [-INF]),
    "MARE": ([NAN, 1.001], [NAN, 1.0]),
    "elements differ": ([2**60 + 1], [2**60]),
    "dtype": ([1], [1.0]),
    "shape": ([1.0], [[1.0]]),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_a_mismatch_in_a_nested_output_fails(message):
    ours, native = map(torch.tensor, MISMATCHES[message])
    good = torch.ones(2)
    with pytest.raises(AssertionError, match=message):
        assert_accurate((good, (ours,)), (good, (native,)), (good.double(), (native.double(),)))


def test_a_missing_output_fails():
    with pytest.raises(AssertionError, match="None"):
        assert_accurate((None,), (torch.ones(1),), (torch.ones(1).double(),))


@pytest.mark.parametrize("values", [[], [0.0, 0.0], [NAN, INF, -INF, 1.0], [1e200, -1e200]], ids=str)
def test_equal_results_pass(values):
    x = torch.tensor(values, dtype=torch.float64)
    assert_accurate((x, None), (x, None), (x, None))
