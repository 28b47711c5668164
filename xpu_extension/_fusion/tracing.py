"""Tracing one module's forward for one kind of input.

The forward runs on a stand-in for the module, with meta tensors, in a thread of its own. So it changes nothing, and
the caller's modes, hooks and profilers never see it. A submodule stays a call, unless it has no tensors and is itself
a few elementwise ops, as an activation is.
"""

from __future__ import annotations

import itertools
import sys
import threading
from typing import Any

import torch
from torch import Tensor, nn

from .._private.torch_api import without_torch_function
from .graph import Context, Graph, Node, Unrecognised
from .operations import PRODUCTS
from .paths import joined
from .purity import Watch, trusted
from .recorder import Recorder
from .stand_in import Guards, StandIn

STORED_NAME = "_xpu_extension_forward"
"""Where a fused module keeps its forward, in case something else takes the name `forward`. Pickles hold it."""


def has_own_forward(module: nn.Module) -> bool:
    """Whether something other than `fuse` has replaced the forward of this one instance."""
    return _replaced(module.__dict__)


def _replaced(own: dict[str, Any]) -> bool:
    return own.get("forward") is not own.get(STORED_NAME)


class Trace:
    def __init__(
        self, module: nn.Module, context: Context, shape: tuple[int, ...], guards: Guards | None = None
    ) -> None:
        self.graph, self.guards = Graph(context), guards or Guards()
        self.failure: str | None = None
        self.inlined: list[str] = []
        """The paths of the submodules that would not be called, and so must have no hooks."""
        self._module, self._shape = module, shape
        self._recorder, self._watch = Recorder(self.graph), Watch(self.guards.outside)
        self._attributes: dict[str, Tensor] = {}

    def run(self) -> Trace:
        self.guards.same("__class__.forward", type(self._module).forward)
        self.guards.same("training", self._module.training)
        thread = threading.Thread(target=self._run_in_context, name="xpu_extension trace")
        thread.start()
        thread.join()
        del self._module, self._recorder, self._attributes
        return self

    def _run_in_context(self) -> None:
        context = self.graph.context
        torch.set_grad_enabled(context.grad_enabled)
        if context.autocast:
            torch.set_autocast_enabled(context.device.type, True)
            torch.set_autocast_dtype(context.device.type, context.autocast)
        self._record("")

    def _record(self, path: str) -> None:
        x = self._recorder.add(Node("input", self.graph.context.dtype, self._shape))
        try:
            with self._recorder:
                self.graph.output = self._recorder.node_of(self._forward(self._module, path, x))
        except Unrecognised as reason:
            self.failure = str(reason)
        except BaseException as error:
            self.failure = f"tracing it raised {type(error).__name__}"

    def _forward(self, module: nn.Module, path: str, x: Tensor) -> Tensor:
        forward, before = type(module).forward, sys.getprofile()
        self.guards.outside.follow("forward", forward)
        stand_in: Any = StandIn(self, module, path)
        sys.setprofile(self._watch)
        try:
            result = forward(stand_in, x)
        finally:
            sys.setprofile(before)
        if not isinstance(result, Tensor):
            raise Unrecognised("it returns something other than a tensor")
        return result

    def tensor(self, path: str, value: Tensor) -> Tensor:
        if path not in self._attributes:
            with without_torch_function():
                node = Node("attribute", value.dtype, tuple(value.shape), path=path)
            self._attributes[path] = self._recorder.add(node)
        return self._attributes[path]

    @trusted
    def call(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        context, recorder = self.graph.context, self._recorder
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            raise Unrecognised(f"it passes {path} something other than one tensor")
        if (recorder.autocast(), torch.is_grad_enabled()) != (context.autocast, context.grad_enabled):
            raise Unrecognised(f"it calls {path} in another mode")
        x = recorder.node_of(args[0])
        with without_torch_function():
            has_tensors = any(True for _ in itertools.chain(module.parameters(), module.buffers()))
        ops = {"child"} if has_tensors else {node.op for node in self._probe(module, path, x, Guards()) or ()}
        if ops & {"silu", "gelu", "tanh", "sigmoid", "erf"} and not ops & {"child", "dropout"}:
            self._depend_on(module, path)
            outer, recorder.path = recorder.path, recorder.path or path
            result = self._forward(module, path, args[0])
            recorder.path = outer
            return result
        dtype = context.autocast if has_tensors and context.autocast and x.dtype != torch.float64 else x.dtype
        options = {"rounds_input": has_tensors and bool(x.path) and self._only_multiplies(module, path, x)}
        return recorder.add(Node("child", dtype, x.shape, (x,), options, (_never, (x,), {}), path))

    def _depend_on(self, module: nn.Module, path: str) -> None:
        self.inlined.append(path)
        self.guards.same(joined(path, "__class__.forward"), type(module).forward)
        self.guards.alike(joined(path, "__dict__"), _replaced, module.__dict__, key="forward")

    def _probe(self, module: nn.Module, path: str, x: Node, guards: Guards) -> list[Node] | None:
        """The nodes of a submodule's forward, from a trace of its own."""
        if has_own_forward(module):
            return None
        probe = Trace(module, self.graph.context._replace(dtype=x.dtype), x.shape, guards)
        probe._record(path)  # its recorder is the inner one, and passes nothing on
        return None if probe.failure else probe.graph.nodes

    def _only_multiplies(self, module: nn.Module, path: str, x: Node) -> bool:
        """Whether all that the submodule does with its input is a matrix product, before which autocast rounds it."""
        nodes = self._probe(module, path, x, self.guards)
        if not nodes or nodes[0].options.get("dtype_read"):
            return False
        carriers = {nodes[0]}
        for node in nodes[1:]:
            if carriers.isdisjoint(node.inputs):
                continue
            if node.op == "view":
                carriers.add(node)
            elif node.op not in PRODUCTS or node.options["autocast"] != self.graph.context.autocast:
                return False
        if nodes[-1] in carriers:
            return False
        self._depend_on(module, path)
        return True


def _never(x: Tensor) -> Tensor:
    raise AssertionError("a child is found by its path at each call")
