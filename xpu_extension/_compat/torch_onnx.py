"""Exporting to ONNX, which knows only PyTorch's own ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode


def is_exporting_to_onnx() -> bool:
    """The first two tests spare an ordinary call the imports that the third makes."""
    return (torch.jit.is_tracing() or torch.compiler.is_exporting()) and torch.onnx.is_in_onnx_export()


def decompose_for_onnx(op: Any, decomposition: Callable[..., Any]) -> None:
    """For a program from `torch.export` that already holds `op`. The exporter functionalizes it once more.

    An entry in PyTorch's table of decompositions would also reach `torch.compile`.
    """

    def rule(mode: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not torch.onnx.is_in_onnx_export():
            return mode.__torch_dispatch__(function, types, args, kwargs)
        with mode:
            return decomposition(*args, **kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule)
