"""PyTorch's own reference inputs and error inputs for each op."""

import dataclasses
import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.verify.compare import Case, check, check_declined, check_rejected, error_of
from tests.verify.inputs import replicate
from tests.verify.op_rows import rows
from xpu_extension.ops import OPS

ROWS = rows("OPINFO")
# The few larger samples take the interpreter seconds each, so they run on a GPU only.
INTERPRETER_ELEMENTS = 2**18


def opinfo(name):
    # Importing the database takes seconds, which only these tests should pay.
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if f"{op.name} {op.variant_test_name}".strip() == name)


def as_case(op, hits, samples, written=lambda args: ()):
    """A case whose every build takes the next of `samples`."""

    def build(device):
        sample = next(samples)
        return sample.input, sample.args, sample.kwargs

    def call(x, args, kwargs):
        return op.op(x, *args, **kwargs), kwargs.get("running_mean"), kwargs.get("running_var"), written(args)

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
        case = as_case(op, hits, itertools.chain([sample], redraws(op, str(device), dtype, index)), row.written)
        if row.empty_if(tensor.numel() == 0 for tensor in tensors):
            check_declined(case, device, "empty tensor", strict=True)
        elif row.invalid(sample):
            check_rejected(case, device)
        else:
            check(dataclasses.replace(case, exact=row.exact and "alpha" not in sample.kwargs), device)
            served += 1
    assert served


class Refusals(TorchDispatchMode):
    """Notes each overload of ours that raises in PyTorch's own kernel for the device, which is where we override it."""

    def __init__(self, device):
        super().__init__()
        self.device, self.overloads = device, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **kwargs or {})
        except Exception:
            overload = func.name().partition("::")[2]
            places = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
            if overload in OPS and self.device.type in places:
                self.overloads.append(overload)
            raise


def test_error_inputs(device):
    """No kernel runs, PyTorch's error comes out, and a call that gets as far as an override is counted there."""
    reached = {}
    for row in ROWS:
        op = opinfo(row.name)
        errors = op.error_inputs(str(device)) if op.error_inputs_func else ()
        for sample in itertools.filterfalse(row.skip_error, (error.sample_input for error in errors)):
            print(row.name, sample.summary())
            case = as_case(op, (), itertools.repeat(sample))
            args = replicate(case.build(device))
            with Refusals(device) as refusals:
                error_of(case.call, args)
            check_rejected(dataclasses.replace(case, hits=tuple(refusals.overloads)), device)
            if row.errors_reach:
                reached[row.name] = reached.get(row.name) or row.overload_for(sample) in refusals.overloads
    assert reached
    assert [name for name in reached if not reached[name]] == [], "no error input of these reaches their overload"
