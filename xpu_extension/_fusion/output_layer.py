"""Finding a model's output layers, and the forward that defers their logits.

A pickled model refers to `DeferringForward` by this module's path, with its argument and its method `replicate`. None
of those may change.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .._compat.torch_api import REPLICATE
from .._deferring.layer import deferred_linear
from .installation import STORED_NAME, InstanceForward, slot_of, uninstall


def vocabulary_of(model: nn.Module) -> int | None:
    """The rows of its largest embedding."""
    return max([module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)], default=None)


def output_layers(model: nn.Module) -> list[nn.Linear]:
    """The widening linear layers that have an output for each token, share an embedding's weight, or come last."""
    layers, vocabulary = [module for module in model.modules() if isinstance(module, nn.Linear)], vocabulary_of(model)
    tables = {one for module in model.modules() if isinstance(module, nn.Embedding) for one in module.parameters()}
    return [
        layer
        for layer in layers
        if layer.out_features > layer.in_features
        and (layer.out_features == vocabulary or tables.intersection(layer.parameters()) or layer is layers[-1])
    ]


def obstacle_to_deferring(layer: nn.Module) -> str | None:
    is_linear = type(layer).forward is nn.Linear.forward and slot_of(layer) is not None
    return None if is_linear else "its logits are not deferred, because it has a forward of its own"


class DeferringForward(InstanceForward):
    def __reduce__(self) -> tuple[Any, ...]:
        return DeferringForward, (self.module(),)

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        module: Any = self.module()
        if module is None:
            raise ReferenceError("this fused forward's module was deleted. After copy.copy, call fuse on the copy.")
        if torch.compiler.is_compiling() or module.__dict__.get(STORED_NAME) is not self:
            return type(module).forward(module, input)
        return deferred_linear(input, module.weight, module.bias, insist=True)

    def replicate(self) -> nn.Module:
        """`nn.DataParallel` gathers its replicas' outputs, so they defer nothing."""
        module: Any = self.module()
        replica = getattr(type(module), REPLICATE)(module)
        uninstall(replica)
        return replica
