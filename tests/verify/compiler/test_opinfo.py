"""PyTorch's sample inputs through the back end, forward and backward, for each op that is lowered or decomposed.

A thin sample runs by default. With XPU_EXTENSION_TEST_SAMPLES=N every op runs, on N samples in each of four dtypes.
"""

import os
import random

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.verify.compiler.harness import check_function
from tests.verify.ops.test_opinfo import opinfo

SAMPLES = int(os.environ.get("XPU_EXTENSION_TEST_SAMPLES", 0))

_FUNCTIONAL = """
    gelu silu relu threshold elu leaky_relu hardsigmoid hardswish hardtanh softplus mish glu prelu embedding mse_loss
    smooth_l1_loss binary_cross_entropy_with_logits nll_loss cross_entropy batch_norm group_norm layer_norm rms_norm
    conv1d conv2d conv_transpose2d
"""
_OTHERS = """
    add sub rsub mul true_divide div:floor_rounding div:trunc_rounding floor_divide remainder pow __rpow__ neg abs sign
    sgn maximum minimum clamp clamp_min clamp_max lerp addcmul addcdiv floor ceil round trunc sqrt rsqrt reciprocal exp
    exp2 expm1 log log2 log1p erf sin cos sigmoid tanh eq ne lt le gt ge isnan isinf isposinf isneginf nan_to_num
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift
    bitwise_right_shift where masked_fill clone contiguous bool int fill zero_ full_like ones_like zeros_like new_full
    new_ones new_zeros sum mean amax amin max:reduction_no_dim min:reduction_no_dim any all var var_mean
    linalg.vector_norm softmax log_softmax native_layer_norm view reshape unsqueeze squeeze squeeze:multiple permute t
    transpose expand slice select split split_with_sizes unbind diagonal unfold cat stack slice_scatter select_scatter
    constant_pad_nd repeat tril triu gather index_select index_add scatter_add
"""
NAMES = [f"nn.functional.{name}" for name in _FUNCTIONAL.split()] + [name.replace(":", " ") for name in _OTHERS.split()]
THIN = ["nn.functional.glu", "nn.functional.group_norm", "clamp", "any", "var_mean", "log_softmax", "scatter_add"]
DTYPES = torch.float32, torch.bfloat16, torch.int64, torch.bool


@pytest.fixture
def without_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("name", NAMES if SAMPLES else THIN)
@pytest.mark.usefixtures("without_tf32")
def test_samples(name, device):
    op = opinfo(name)
    dtypes = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu") & op.supported_dtypes(device.type)]
    for dtype in dtypes if SAMPLES else dtypes[:1]:
        trains = op.supports_autograd and dtype.is_floating_point

        def samples(dtype=dtype, trains=trains):
            found = op.sample_inputs("cpu", dtype, requires_grad=trains, set_seed=False)
            return [tree_flatten((sample.input, sample.args, sample.kwargs)) for sample in found]

        usable = [index for index, (leaves, _) in enumerate(samples()) if _is_usable(leaves)]
        for index in random.Random(str(dtype)).sample(usable, min(len(usable), SAMPLES or 1)):
            _check(op, lambda index=index, samples=samples: samples()[index], device)


def _is_usable(leaves):
    """The reference cannot widen a dtype or move a device that is an argument."""
    return not any(isinstance(one, torch.dtype | torch.device | complex) or str(one) == "cpu" for one in leaves)


def _check(op, sample, device):
    leaves, structure = sample()
    constants = [... if isinstance(one, torch.Tensor) else one for one in leaves]
    print(
        op.name,
        tree_unflatten(
            [(one.dtype, *one.shape) if isinstance(one, torch.Tensor) else one for one in leaves], structure
        ),
    )

    def function(*tensors):
        given = list(tensors)
        x, args, kwargs = tree_unflatten([given.pop(0) if one is ... else one for one in constants], structure)
        results = op.op(x, *args, **kwargs)
        # Even a view then needs a group.
        return [one.clone() for one in (results if isinstance(results, tuple | list) else [results])]

    def build():
        return [one for one in sample()[0] if isinstance(one, torch.Tensor)]

    tensors = build()
    check_function(function, build, device, is_fused=all(one.numel() for one in (*tensors, *function(*tensors))))
