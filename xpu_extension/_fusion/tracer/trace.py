"""Tracing one module's forward for one kind of input.

The forward's own code runs, but on proxies, and with no way to reach anything else. So it changes nothing, and all that
it learns is guarded. A submodule stays a call, unless it has no tensors and is itself a few elementwise ops, as an
activation is.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import traceback
from types import MethodType
from typing import Any

import torch
from torch import nn

from ..installation import has_own_forward
from .graph import Context, Graph, Node, Unrecognised
from .guards import Guards
from .isolation import Globals
from .objects import Object, wrap
from .operations import PRODUCTS
from .proxy import target_of
from .recorder import Recorder, TracedTensor


class Trace:
    """With `within`, it probes a submodule on a guessed shape, and adds to those guards."""

    def __init__(self, context: Context, shape: tuple[int, ...], within: Guards | None = None) -> None:
        self.guards = within or Guards()
        self.graph = Graph(context, self.guards)
        self.failure: str | None = None
        self.inlined: list[str] = []
        """The sources of the submodules whose forward it relies on, and which so must have no hooks."""
        self.identity_tests: set[str] = set()
        self.cleanup = contextlib.ExitStack()
        self.objects: dict[int, Object] = {}
        self.reads: list[tuple[str, Any]] = []
        self.recorder, self._shape = Recorder(self, self.graph, knows_shape=within is None), shape
        self._children: dict[Node, Object] = {}

    def run(self, module: nn.Module, source: str = "module") -> Trace:
        with self.cleanup:
            self.cleanup.callback(self.reads.clear)
            x = self.recorder.add(Node("input", self.graph.context.dtype, self._shape))
            try:
                result = self._forward(target_of(wrap(self, module, source, "self")), x)
                self.graph.output, self.graph.tests_identity = target_of(result).node, bool(self.identity_tests)
                if "global" in self.identity_tests:
                    self._guard_identities(module)
            except Exception as error:
                self.failure = _reason(error)
        return self

    def _forward(self, module: Object, x: Any) -> Any:
        result = module.of_class("forward")(module.proxy, x)
        if type(target_of(result)) is not TracedTensor:
            raise Unrecognised("it returns something other than a tensor")
        return result

    def _guard_identities(self, module: nn.Module) -> None:
        if any(node.op == "attribute" and not node.source.startswith("module.") for node in self.graph.nodes):
            raise Unrecognised("it uses `is`, and a tensor that is not the module's")
        for source, value in self.reads:
            if type(value) is int and self.recorder.gave_sizes:
                raise Unrecognised("it may compare a size by `is`")
            if value is not module and type(value) is not MethodType:
                self.guards.require(f"{source} is {self.guards.name(value)}", stage=0)

    def call_module(self, child: Object, /, *args: Any, **kwargs: Any) -> Any:
        context, recorder, module = self.graph.context, self.recorder, child.value
        if len(args) != 1 or kwargs or type(target_of(args[0])) is not TracedTensor:
            raise Unrecognised(f"it passes {child.label} something other than one tensor")
        recorder.require_callers_autocast(child.label)
        x = target_of(args[0]).node
        has_tensors = any(True for _ in itertools.chain(module.parameters(), module.buffers()))
        ops = {"child"} if has_tensors else {node.op for node in self._probe(child, x, Guards())}
        if ops & {"silu", "gelu", "tanh", "sigmoid", "erf"} and not ops & {"child", "dropout"}:
            self._rely_on(child)
            outer, recorder.owner = recorder.owner, recorder.owner or id(module)
            result = self._forward(child, args[0])
            recorder.owner = outer
            return result
        dtype = context.autocast if has_tensors and context.autocast and x.dtype != torch.float64 else x.dtype
        rounds_input = has_tensors and bool(x.owner) and self._only_multiplies(child, x)
        options = {"rounds_input": rounds_input, "stage": len(self.guards.stages)}
        node = Node("child", dtype, x.shape, (x,), options, (None, (x,), {}), child.source)
        self._children[node] = child
        self.guards.stages.append({})
        return recorder.add(node)

    def _rely_on(self, child: Object) -> None:
        self.inlined.append(child.source)
        self.guards.require(f"not {self.guards.name(has_own_forward)}({child.source})")

    def _probe(self, child: Object, x: Node, guards: Guards) -> list[Node]:
        """The nodes of a submodule's forward up to its result, if it can be traced and calls no submodule itself."""
        if has_own_forward(child.value) or type(child.value).__call__ is not nn.Module.__call__:
            return []
        stages = len(guards.stages)
        probe = Trace(self.graph.context._replace(dtype=x.dtype), x.shape, guards).run(child.value, child.source)
        is_whole = not probe.failure and not probe.inlined and len(guards.stages) == stages
        del guards.stages[stages:]
        return probe.graph.nodes if is_whole and probe.graph.output is probe.graph.nodes[-1] else []

    def _only_multiplies(self, child: Object, x: Node) -> bool:
        """Whether all that the submodule does with its input is a matrix product, before which autocast rounds it."""
        nodes = self._probe(child, x, self.guards)
        if not nodes or nodes[0].options.get("inspected"):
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
        self._rely_on(child)
        return True

    def returns_new_tensor(self, node: Node) -> bool:
        """Whether that call of a submodule ends in a matrix product, whose result nothing else has."""
        child = self._children[node]
        nodes = self._probe(child, node.operands[0], self.guards)
        self._rely_on(child)
        return bool(nodes) and next(one for one in nodes[-1].ancestry() if one.op != "view").op in PRODUCTS


def _reason(error: Exception) -> str:
    text = str(error) if isinstance(error, Unrecognised) else f"tracing it raised {type(error).__name__}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if type(frame.f_globals) is Globals:
            return f"{text} ({os.path.basename(frame.f_code.co_filename)}:{line})"
    return text
