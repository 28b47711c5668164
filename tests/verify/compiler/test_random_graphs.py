import pytest
import torch

from tests.verify.compiler import harness
from tests.verify.compiler.graph_generator import Input, function_of, random_program
from tests.verify.compiler.random_graphs import check, reproduction

SOURCE = "def program(x):\n    return (x.tanh() * 1.5 + x).sum(-1),\n"
RUNS = [[Input(torch.float32, (5, 33), (33, 1), 0, requires_grad=True)]]


@pytest.mark.parametrize("seed", range(36))
def test_static_shapes(seed, device):
    check(*random_program(seed), device)


@pytest.mark.parametrize("seed", range(36, 38))
def test_dynamic_shapes(seed, device):
    check(*random_program(seed, runs=2), device)


def test_a_failure_can_be_run_again(device):
    exec(reproduction(SOURCE, RUNS, device), {})


def test_an_error_of_a_few_units_in_the_last_place_fails(device, monkeypatch):
    monkeypatch.setattr(harness, "POOLS", harness.POOLS[:3])
    wrong = harness.compiled(function_of(SOURCE.replace("1.5", "1.500002")))
    with pytest.raises(AssertionError, match="in a pool of 16"):
        check(SOURCE, RUNS, device, wrong)
