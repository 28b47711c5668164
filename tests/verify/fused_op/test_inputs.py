"""The fused op takes the numbers and the kinds of tensor that its expression takes."""

import fractions

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from tests.verify.dispatch.test_subclasses import Wrapper, unwrapped
from tests.verify.fused_op.test_norm_multiply_dropout import BACKWARD, FORWARD
from xpu_extension import NormMultiplyDropout, norm_multiply_dropout

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@pytest.mark.parametrize(
    ("width", "number"),
    [
        (np.int64(8), np.float32(0.25)),
        (np.array(8, np.uint8), np.array(0.25)),
        (torch.tensor(8), torch.tensor(0.25)),
        (8, fractions.Fraction(1, 4)),
    ],
)
def test_numbers_become_pythons_own(width, number, x):
    module = NormMultiplyDropout(width, number, number)
    assert [repr(value) for value in (module.width, module.eps, module.dropout_ratio)] == ["8", "0.25", "0.25"]
    rows = torch.randn_like(x)
    assert_close(norm_multiply_dropout(rows, x, None, None, number, number, False), F.layer_norm(rows, (8,), eps=0.25))


@pytest.mark.parametrize(
    ("name", "value"),
    [("width", 8.0), ("eps", np.complex64(1)), ("eps", np.ones(2)), ("eps", torch.ones((), requires_grad=True))],
)
def test_what_is_no_such_number_is_named(name, value):
    with pytest.raises(TypeError, match=name):
        NormMultiplyDropout(**{"width": 8, name: value})


def nesting(kind, device):
    """From a dense tensor of shape (6, 2, 8) to a nested one."""
    if kind == "strided":
        return lambda rows: torch.nested.as_nested_tensor(list(rows.split([1, 5])))
    offsets = torch.tensor([0, 2, 2, 6], device=device)
    lengths = torch.tensor([1, 0, 3], device=device) if kind == "holes" else None

    def nest(rows):
        jagged = torch.nested.nested_tensor_from_jagged(rows, offsets, lengths, max_seqlen=4)
        return jagged.transpose(1, 2) if kind == "transposed" else jagged

    return nest


def rows_of(nested):
    return nested.values() if nested.layout == torch.jagged else torch.cat(nested.unbind())


def gate_and_inputs(device, ratio=0.0):
    """No product is zero, so the zeros of the output are its mask."""
    gate = NormMultiplyDropout(8, dropout_ratio=ratio, device=device)
    torch.nn.init.normal_(gate.weight)
    torch.nn.init.normal_(gate.bias)
    return gate, *(torch.randn(6, 2, 8, device=device, requires_grad=True) for _ in range(2))


def assert_gated(y, gate, x, u):
    """`y` and its gradients are those of the expression, under the mask that `y` shows."""
    kept, leaves, upstream = y != 0, (x, u, gate.weight, gate.bias), torch.randn_like(y)
    assert bool(kept.all()) == (gate.dropout_ratio == 0) and kept.any()
    expected = F.layer_norm(x, (8,), gate.weight, gate.bias) * u * kept / (1 - gate.dropout_ratio)
    assert_close(*((result, torch.autograd.grad(result, leaves, upstream)) for result in (y, expected)))


@pytest.mark.parametrize("ratio", [0.0, 0.5])
@pytest.mark.parametrize("kind", ["jagged", "holes", "transposed", "strided"])
def test_nested_tensors_run_on_the_kernels(kind, ratio, block, device):
    (gate, x, u), nest = gate_and_inputs(device, ratio), nesting(kind, device)
    with block(include=[FORWARD], strict=True) as report:
        y = gate(nest(x), nest(u))
        if kind != "strided":
            assert y.shape == nest(x).shape and y._maybe_max_seqlen == 4
        assert_gated(rows_of(y).transpose(0, 1) if kind == "transposed" else rows_of(y), gate, x, u)
    assert report.hits == dict.fromkeys([FORWARD, BACKWARD], 2 if kind == "strided" else 1)


@pytest.mark.parametrize("kind", ["jagged", "strided"])
def test_nested_tensors_made_before_inference_mode(kind, device):
    (gate, x, u), nest = gate_and_inputs(device), nesting(kind, device)
    nested = nest(x.detach()), nest(u.detach())
    with torch.inference_mode():
        assert_close(rows_of(gate(*nested)), gate(x, u))


def test_jagged_tensors_compile_into_one_graph(device):
    (gate, x, u), nest = gate_and_inputs(device, 0.5), nesting("jagged", device)
    y = torch.compile(gate, fullgraph=True, backend="aot_eager")(nest(x), nest(u))
    assert y.shape == nest(x).shape
    assert_gated(y.values(), gate, x, u)


def test_a_nested_argument_that_does_not_fit_is_named(device):
    gate, x, _ = gate_and_inputs(device)
    jagged, other, strided = (nesting(kind, device)(x) for kind in ("jagged", "jagged", "strided"))
    for arguments, error, message in [
        ((jagged, x), TypeError, "u must be a nested"),
        ((jagged, strided), TypeError, "u must be a nested"),
        ((x, strided), TypeError, "u must not be a nested"),
        ((jagged, other), ValueError, "u must share the offsets"),
        ((strided, torch.nested.as_nested_tensor([x])), ValueError, "u must hold 2"),
        ([jagged.transpose(1, 3)] * 2, ValueError, "x must not be ragged"),
    ]:
        with pytest.raises(error, match=message):
            gate(*arguments)


class AtenOnly(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return super().__torch_dispatch__(op, types, args, kwargs) if op.namespace == "aten" else NotImplemented


@pytest.mark.parametrize(("subclass", "hits"), [(Wrapper, {FORWARD: 1}), (AtenOnly, {})])
def test_a_subclass_gets_the_op_or_else_the_expression(subclass, hits, block, device):
    gate, x, u = gate_and_inputs(device)
    with torch.no_grad(), block(include=[FORWARD]) as report:
        y = gate(*tree_map_only(torch.Tensor, subclass, (x, u)))
    assert type(y) is subclass and report.hits == hits
    assert_close(unwrapped(y), gate(x, u))


def test_a_dtensor_keeps_its_placement(device):
    from torch import distributed
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

    gate, x, u = gate_and_inputs(device, 0.5)
    backend = distributed.get_default_backend_for_device(device)
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh(device.type, (1,))
        sharded = [DTensor.from_local(rows, mesh, [Shard(0)]) for rows in (x, u)]
        replicated = [DTensor.from_local(parameter, mesh, [Replicate()]) for parameter in gate.parameters()]
        y = norm_multiply_dropout(*sharded, *replicated, dropout_ratio=0.5)
        assert y.placements == (Shard(0),)
        assert_gated(y.to_local(), gate, x, u)
    finally:
        distributed.destroy_process_group()
