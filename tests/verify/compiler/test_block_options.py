"""A block's `check`, `include`, `exclude` and `strict`, as they apply to the groups of a compiled graph."""

import warnings

import pytest
import torch

import xpu_extension
from tests.verify.compiler.graph_generator import evaluate, function_of, random_program
from tests.verify.compiler.harness import compiled
from xpu_extension._base import errors
from xpu_extension._compiler import codegen
from xpu_extension._compiler.planning import GROUP


def two_groups(x, w):
    return ((x.tanh() + 1) @ w).sigmoid().sum() * 2


@pytest.fixture
def ours():
    torch.compiler.reset()
    return xpu_extension.compile(two_groups)


@pytest.fixture
def arguments(device):
    return torch.randn(6, 8, device=device), torch.randn(8, 8, device=device)


@pytest.fixture
def sabotage(monkeypatch):
    """Changes the source of each body that calls `tanh`."""
    usual = codegen._compiled_from
    monkeypatch.setattr(errors, "_warned", {})

    def install(change):
        def compiled_from(text, functions):
            return usual(change(text) if "tanh" in text else text, functions)

        monkeypatch.setattr(codegen, "_compiled_from", compiled_from)

    return install


def fused_ops(function):
    return {op for graph in xpu_extension.explain(function).graphs for group in graph.groups for op in group.ops}


@pytest.mark.parametrize("seed", range(4))
def test_check_passes_right_graphs(seed, device, block):
    source, (inputs,) = random_program(seed)
    with block(check=True) as report:
        evaluate(compiled(function_of(source)), inputs, [one.storage().to(device) for one in inputs], 0)
    assert report.hits[GROUP]
    assert "calls against PyTorch: none differed" in str(report)


def test_check_names_the_first_wrong_group(ours, arguments, block, sabotage):
    sabotage(lambda text: text.rstrip().removesuffix(")") + " * 1.001)\n")
    with pytest.warns(RuntimeWarning, match="check failed"), block(check=True) as report:
        ours(*arguments)
    (mismatch,) = report.mismatches
    assert "tanh" in str(mismatch)
    assert "sigmoid" not in str(mismatch)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, {"tanh", "add", "sigmoid", "sum", "mul"}),
        ({"exclude": ["tanh", "sum"]}, {"add", "sigmoid", "mul"}),
        ({"include": ["add", "sum"]}, {"add", "sum"}),
    ],
    ids=["all", "exclude", "include"],
)
def test_include_and_exclude(options, fused, ours, arguments, block):
    with block(**options):
        found = ours(*arguments)
    torch.testing.assert_close(found, two_groups(*arguments))
    assert fused_ops(ours) == fused


def test_excluding_an_op_leaves_its_parts_alone(x, block):
    ours = xpu_extension.compile(lambda x: x.tanh().softmax(-1))
    with block(exclude="softmax"):
        ours(x)
    assert fused_ops(ours) == {"tanh"}


UNBUILDABLE = [
    pytest.param(lambda text: text + "    )\n", id="by Python"),
    pytest.param(lambda text: text + "    tl.static_assert(False)\n", id="by Triton", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("change", UNBUILDABLE)
def test_a_group_that_fails_to_build_runs_op_by_op(change, ours, arguments, block, sabotage):
    sabotage(change)
    with warnings.catch_warnings(record=True) as caught, block() as report:
        warnings.simplefilter("always")
        found = [ours(*arguments) for _ in range(2)]
    torch.testing.assert_close(found, [two_groups(*arguments)] * 2)
    assert len([one for one in caught if "a fused group failed to build" in str(one.message)]) == 1
    assert report.fallbacks[GROUP, "kernel failed to build"] == 2
    assert fused_ops(ours) == {"sigmoid", "sum", "mul"}
    with pytest.raises(xpu_extension.StrictError, match="failed to build"), block(strict=True):
        ours(*arguments)
