"""Runs each op's `CASES`."""

import math

import pytest
import torch

from tests.verify.compare import assert_identical, check, each, repeatable_arguments
from tests.verify.inputs import Input, replicate
from tests.verify.op_rows import exports, rows
from xpu_extension import registered_ops, use_open_triton
from xpu_extension.ops import OPS

CASES = rows("CASES")
LARGE = [case for case in CASES if case.gpu]


def cases_of(overload):
    return [case for case in CASES if overload in case.hits]


def quick_cases(overload):
    """Its first two, and its first edge shape. Those for a GPU count only if it has no other."""
    cases = [case for case in cases_of(overload) if not case.gpu] or cases_of(overload)[:1]
    return cases[:2] + [case for case in cases if case.edge][:1]


@each(CASES, quick={case.name for overload in OPS for case in quick_cases(overload)})
def test_matches_native(case, device):
    check(case, device)


@each(LARGE)
def test_repeats_exactly_in_little_scratch_memory(case, device):
    args = repeatable_arguments(case, device)
    input_bytes = max(arg.nbytes for arg in args if isinstance(arg, torch.Tensor))
    results = []
    for copies in (replicate(args), replicate(args)):
        torch.accelerator.reset_peak_memory_stats()
        with use_open_triton(strict=True):
            results.append(case.call(*copies))
        scratch_bytes = torch.accelerator.max_memory_allocated() - torch.accelerator.memory_allocated()
        assert scratch_bytes <= max(0.05 * input_bytes, 16 * 2**20)
    assert_identical(*results)


def test_every_registered_op_has_a_case():
    missing = [overload for overload in OPS if not cases_of(overload)]
    assert not missing, (
        f"no case reaches {missing}. Export CASES that name them in `hits` from "
        "tests/verify/base_op/<family>/test_<op>.py; tests/verify/op_rows.py lists what else that file can export"
    )


def test_every_ops_file_has_a_benchmark():
    """One for each file, since overloads that share a kernel, such as sub and mul, need no row each."""
    benchmarks = exports("BENCHMARKS")
    missing = [module for module in exports("CASES") if not benchmarks.get(module)]
    assert not missing, f"{missing} export CASES but no BENCHMARKS. See Benchmark in tests/benchmark/case.py"


def cost(case):
    """Orders cases from the cheapest, as far as can be told without building them."""
    sizes = [] if callable(case.args) else [math.prod(arg.shape) for arg in case.args if isinstance(arg, Input)]
    return case.gpu, max(sizes, default=math.inf)


def selections():
    """Each name that users can give, with the cheapest case of each overload that it stands for."""
    for name in registered_ops():
        named = {overload for overload, op in OPS.items() if name in (overload, *op.names)}
        cases = {case.name: case for overload in sorted(named) for case in sorted(cases_of(overload), key=cost)[:1]}
        marks = [pytest.mark.gpu] if cases and all(case.gpu for case in cases.values()) else []
        yield pytest.param(name, named, list(cases.values()), id=name, marks=marks)


@pytest.mark.parametrize(("name", "named", "cases"), list(selections()))
def test_a_name_is_served_if_included_and_not_if_excluded(name, named, cases, block, device):
    assert cases
    for case in [case for case in cases if device.type != "cpu" or not case.gpu]:
        args = case.build(device)
        # Some backward passes are reached only from our own forward.
        with block(include=[name, *set(case.hits) - named], strict=True) as included:
            case.call(*replicate(args))
        with block(include=case.hits, exclude=name) as excluded:
            case.call(*replicate(args))
        assert named & set(case.hits) <= set(included.hits), case.name
        assert not named & set(excluded.hits), case.name
