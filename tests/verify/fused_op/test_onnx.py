"""The fused op exports to ONNX as standard ops."""

import itertools

import pytest
import torch

from xpu_extension import NormMultiplyDropout

ROWS = {0: torch.export.Dim("rows")}


def by_tracing(gate, inputs, path):
    names = ["x", "u"]
    torch.onnx.export(gate, inputs, path, dynamo=False, input_names=names, dynamic_axes={name: [0] for name in names})


def by_dynamo(gate, inputs, path):
    torch.onnx.export(gate, inputs, path, dynamo=True, dynamic_shapes=(ROWS, ROWS))


def from_a_program(gate, inputs, path):
    program = torch.export.export(gate, inputs, dynamic_shapes=(ROWS, ROWS), strict=True)
    assert "xpu_extension.norm_multiply_dropout" in program.run_decompositions().graph_module.code
    torch.onnx.export(program, (), path, dynamo=True)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("export", "dtype"),
    [*itertools.product([by_tracing, by_dynamo], [torch.float32, torch.float16]), (from_a_program, torch.float16)],
)
def test_the_exported_model_computes_the_same_for_any_batch(export, dtype, device, tmp_path):
    from onnx.reference import ReferenceEvaluator

    gate, path = NormMultiplyDropout(24, eps=0.1, dropout_ratio=0.5, device=device).eval(), str(tmp_path / "gate.onnx")
    for parameter in gate.parameters():
        torch.nn.init.normal_(parameter)
    export(gate, tuple(torch.randn(3, 5, 24, device=device, dtype=dtype) for _ in range(2)), path)

    x, u = torch.randn(2, 7, 5, 24).to(dtype)
    (y,) = ReferenceEvaluator(path).run(None, {"x": x.numpy(), "u": u.numpy()})
    weight, bias = (parameter.detach().cpu().double() for parameter in gate.parameters())
    expected = torch.nn.functional.layer_norm(x.double(), (24,), weight, bias, 0.1) * u
    torch.testing.assert_close(torch.from_numpy(y), expected.to(dtype))
