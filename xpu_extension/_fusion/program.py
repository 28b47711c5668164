"""A traced forward with its matches in place."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from .._compat.torch_api import has_hooks, intercepted_calls
from .codegen import can_start_again, lines_of
from .patterns import MATCHERS
from .patterns.regions import Match, Region, regions_of
from .tracer.graph import Context, Unrecognised
from .tracer.trace import Trace

Generated = Callable[[nn.Module, Tensor], Any]


class Program:
    """It may have no `patterns`. Then a `failure` says why the trace ended, or a `miss` how a formula differs."""

    def __init__(self, module: nn.Module, context: Context, shape: tuple[int, ...], excluded: Collection[str]) -> None:
        trace = Trace(context, shape).run(module)
        self._graph, self._guards, self._inlined = trace.graph, trace.guards, trace.inlined
        self.ops = {node.op for node in trace.graph.nodes}
        self.failure = trace.failure
        self.miss: str | None = None
        self.surprised = False
        """Whether a submodule has done what the trace did not foresee."""
        found = [] if trace.failure else self._matches(excluded)
        # A submodule that is a whole match is fused itself. Taking it over gains only where its result can be rounded.
        self._found = found if any(_is_own(region) or _feeds_a_product(region) for region, _ in found) else []
        if self._found and not can_start_again(trace.graph, found):
            self._found, self.miss = [], "it draws random numbers or overwrites a tensor between its submodules"
        self.patterns = list(dict.fromkeys(match.pattern for _, match in self._found))
        self.absorbed = {node.owner for region, _ in self._found for node in region.nodes}

    def _matches(self, excluded: Collection[str]) -> list[tuple[Region, Match]]:
        found = []
        for region in regions_of(self._graph):
            for matcher in MATCHERS:
                try:
                    match = matcher(region)
                except (Unrecognised, ArithmeticError, ValueError) as reason:
                    self.miss = self.miss or (str(reason) if _is_own(region) else None)
                    continue
                if match:
                    found += [(region, match)] * (match.pattern not in excluded)
                    self.miss = None
                    break
        return found

    @functools.cached_property
    def holds_for(self) -> Generated:
        return self._guards.predicate({one: None for stage in self._guards.stages for one in stage})

    @functools.cached_property
    def _is_hooked(self) -> Callable[[nn.Module, None], bool]:
        tests = [f"{self._guards.name(has_hooks)}({source})" for source in dict.fromkeys(self._inlined)]
        return self._guards.predicate([" or ".join(tests)])

    def is_ready(self, module: nn.Module, x: Any) -> bool:
        """Whether a program that has run before can run again."""
        return self.holds_for(module, x) and not (self.surprised or (self._inlined and self._is_hooked(module, None)))

    def can_run(self, module: nn.Module) -> bool:
        return bool(self.patterns) and not (self._inlined and self._is_hooked(module, None))

    @functools.cached_property
    def run(self) -> Generated:
        return self._guards.function(lines_of(self._graph, self._found, self._start_again))

    def _start_again(self, module: nn.Module, x: Tensor, done: list[tuple[nn.Module, Any]]) -> Any:
        """Runs the original forward, in which the submodules that have run only give their results again."""
        self.surprised, thread = True, threading.get_ident()

        def call_once(child: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and done and done[0][0] is child:
                return done.pop(0)[1]
            return call(*args, **kwargs)

        with intercepted_calls({child for child, _ in done}, call_once):
            return type(module).forward(module, x)


def _is_own(region: Region) -> bool:
    return len({node.owner for node in region.nodes}) > 1 or not region.root.owner


def _feeds_a_product(region: Region) -> bool:
    return any(user.options.get("rounds_input") for user in region.graph.users(region.root))
