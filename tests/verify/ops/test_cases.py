"""Runs each op's `CASES`."""

import torch

from tests.verify.compare import assert_identical, check, each
from tests.verify.inputs import replicate
from tests.verify.op_rows import rows
from xpu_extension import registered_ops, use_open_triton
from xpu_extension.ops import OPS

CASES = rows("CASES")
LARGE = [case for case in CASES if case.gpu]


@each(CASES)
def test_matches_native(case, device):
    check(case, device)


@each(LARGE)
def test_repeats_exactly_in_little_scratch_memory(case, device):
    args = case.build(device)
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
    covered = {overload for case in CASES for overload in case.hits} & set(OPS)
    friendly_names = {name for overload in covered for name in OPS[overload].names}
    assert covered == set(OPS)
    assert set(registered_ops()) == covered | friendly_names
