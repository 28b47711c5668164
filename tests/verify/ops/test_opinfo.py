"""PyTorch's own reference inputs and error inputs for each op."""

import dataclasses
import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.verify.compare import Case, check, check_declined, check_rejected
from tests.verify.op_rows import rows

ROWS = rows("OPINFO")
# The few larger samples take the interpreter seconds each, so they run on a GPU only.
INTERPRETER_ELEMENTS = 2**18


def opinfo(name):
    # Importing the database takes seconds, which only these tests should pay.
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if f"{op.name} {op.variant_test_name}".strip() == name)


def as_case(op, hits, samples):
    """A case whose every build takes the next of `samples`."""

    def build(device):
        sample = next(samples)
        return sample.input, sample.args, sample.kwargs

    def call(x, args, kwargs):
        return op.op(x, *args, **kwargs), kwargs.get("running_mean"), kwargs.get("running_var")

    return Case(op.name, hits, call, build)


def redraws(op, device, dtype, index):
    """Reference input number `index`, again and again with new values."""
    while True:
        yield next(itertools.islice(op.reference_inputs(device, dtype, set_seed=False), index, None))


@pytest.mark.parametrize(
    ("row", "dtype"), [pytest.param(row, dtype, id=f"{row.name}-{dtype}") for row in ROWS for dtype in row.dtypes]
)
def test_reference_inputs(row, dtype, device):
    op, served = opinfo(row.name), 0
    for index, sample in enumerate(op.reference_inputs(str(device), dtype, set_seed=False)):
        tensors = [leaf for leaf in tree_leaves((sample.input, sample.args)) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.device.type == device.type for tensor in tensors):
            continue  # two Python numbers
        if torch.device(sample.kwargs.get("device", device)).type != device.type:
            continue  # a result on another device
        if device.type == "cpu" and any(tensor.numel() > INTERPRETER_ELEMENTS for tensor in tensors):
            continue
        if device.type != "cpu" and row.thinned and index % 3:
            continue
        if row.values_only and any(tensor.dim() > 1 for tensor in tensors):
            continue
        if any(isinstance(arg, complex) for arg in (sample.input, *sample.args)):
            continue  # a complex result
        print(index, sample.summary())
        hits = (row.overload_for(sample),)
        case = as_case(op, hits, itertools.chain([sample], redraws(op, str(device), dtype, index)))
        if row.empty_if(tensor.numel() == 0 for tensor in tensors):
            check_declined(case, device, "empty tensor", strict=True)
        elif row.invalid(sample):
            check_rejected(case, device)
        else:
            check(dataclasses.replace(case, exact=row.exact and "alpha" not in sample.kwargs), device)
            served += 1
    assert served


def test_error_inputs(device):
    ops = [(row, op) for row in ROWS if (op := opinfo(row.name)).error_inputs_func]
    errors = [
        (op, error.sample_input)
        for row, op in ops
        for error in op.error_inputs(str(device))
        if not row.skip_error(error.sample_input)
    ]
    assert errors
    for op, sample in errors:
        print(op.name, sample.summary())
        check_rejected(as_case(op, (), iter([sample])), device)
