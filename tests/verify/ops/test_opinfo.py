"""PyTorch's own reference inputs and error inputs for each op."""

import dataclasses
import itertools

import pytest
import torch
from torch import bfloat16, float32, int8, int32
from torch.utils._pytree import tree_leaves

from tests.verify.compare import Case, check, check_declined, check_rejected

# OpInfo name and variant: the overload that it reaches, and the dtypes to try.
OPS = {
    "add": ("add.Tensor", (float32, bfloat16, int8)),
    "sum": ("sum.dim_IntList", (float32, int8)),
    "native_layer_norm": ("native_layer_norm", (float32,)),
    "nn.functional.layer_norm": ("native_layer_norm", (bfloat16,)),
    "sub": ("sub.Tensor", (float32,)),
    "mul": ("mul.Tensor", (bfloat16,)),
    "div no_rounding_mode": ("div.Tensor", (float32,)),
    "div trunc_rounding": ("div.Tensor_mode", (int32,)),
    "div floor_rounding": ("div.Tensor_mode", (float32,)),
    "floor_divide": ("floor_divide", (int32,)),
    "fill": ("fill_.Scalar", (float32,)),
    "zero_": ("zero_", (float32,)),
    "zeros_like": ("zero_", (float32,)),
    "mean": ("mean.dim", (float32,)),
    "nn.functional.rms_norm": ("_fused_rms_norm", (float32,)),
    "nn.functional.group_norm": ("native_group_norm", (bfloat16,)),
    "nn.functional.instance_norm": ("instance_norm", (bfloat16,)),
    "clone": ("copy_", (float32,)),
    "cat": ("cat", (float32,)),
    "stack": ("cat", (float32,)),
    "roll": ("roll", (float32,)),
    "softmax": ("_softmax", (float32,)),
    "log_softmax": ("_log_softmax", (bfloat16,)),
    "_softmax_backward_data": ("_softmax_backward_data", (float32,)),
    "nn.functional.gelu": ("gelu", (float32,)),
    "nn.functional.silu": ("silu", (float32,)),
    "neg": ("neg", (int8,)),
    "rsqrt": ("rsqrt", (float32,)),
    "where": ("where.self", (float32,)),
    "nn.functional.cross_entropy": ("cross_entropy", (float32,)),
}
BIT_IDENTICAL = {"add", "sub", "mul", "fill", "zero_", "zeros_like", "clone", "cat", "stack", "roll", "neg", "where"}
# The samples of add cover the pointwise engine's layouts. The special values are in those of rank 0 and 1.
VALUES_ONLY = {"sub", "mul", "div", "floor_divide", "fill", "nn.functional.silu", "neg", "rsqrt"}
# Nearly every sample of these compiles a kernel, so a GPU takes one in three.
THINNED = {"nn.functional.group_norm", "nn.functional.cross_entropy", "clone", "where"}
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


@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for name in OPS for dtype in OPS[name][1]], ids=str)
def test_reference_inputs(name, dtype, device):
    op, served = opinfo(name), 0
    for index, sample in enumerate(op.reference_inputs(str(device), dtype, set_seed=False)):
        tensors = [leaf for leaf in tree_leaves((sample.input, sample.args)) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.device.type == device.type for tensor in tensors):
            continue  # two Python numbers
        if torch.device(sample.kwargs.get("device", device)).type != device.type:
            continue  # a result on another device
        if device.type == "cpu" and any(tensor.numel() > INTERPRETER_ELEMENTS for tensor in tensors):
            continue
        if device.type != "cpu" and name in THINNED and index % 3:
            continue
        if op.name in VALUES_ONLY and any(tensor.dim() > 1 for tensor in tensors):
            continue
        if any(isinstance(arg, complex) for arg in (sample.input, *sample.args)):
            continue  # a complex result
        print(index, sample.summary())
        hits = OPS[name][:1]
        if hits == ("cross_entropy",) and sample.args[0].is_floating_point():
            hits = ("_log_softmax",)  # probabilities for a target
        case = as_case(op, hits, itertools.chain([sample], redraws(op, str(device), dtype, index)))
        if (all if hits == ("cat",) else any)(tensor.numel() == 0 for tensor in tensors):
            check_declined(case, device, "empty tensor", strict=True)
        elif name == "_softmax_backward_data" and sample.input.dtype != sample.args[0].dtype:
            check_rejected(case, device)  # OpInfo has this sample for CUDA, whose kernel refuses it
        else:
            check(dataclasses.replace(case, exact=name in BIT_IDENTICAL and "alpha" not in sample.kwargs), device)
            served += 1
    assert served


def test_error_inputs(device):
    ops = [op for op in map(opinfo, OPS) if op.error_inputs_func]
    errors = [(op, error.sample_input) for op in ops for error in op.error_inputs(str(device))]
    # These are about `out` being one of the inputs, which it no longer is in a copy of the arguments.
    errors = [(op, sample) for op, sample in errors if not (op.name == "cat" and "out" in sample.kwargs)]
    assert errors
    for op, sample in errors:
        print(op.name, sample.summary())
        check_rejected(as_case(op, (), iter([sample])), device)
