"""One call of an output layer, which all the tensors that come of its result share."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .._runtime import blocks
from .._runtime.report import Outcome
from .recipe import Factors

DEFERRED = "deferred_logits"


class Tally:
    """Counts in the report of the block that is open now, and in `outcomes`, also after that block has ended."""

    def __init__(self, outcomes: Counter[Outcome] | None = None) -> None:
        block = blocks.current()
        reported = None if block.backend is None else block.unfused
        self._counters = [counter for counter in (outcomes, reported) if counter is not None]

    def count(self, reason: str | None = None) -> None:
        """A deferral, or with a reason, logits that were computed."""
        for counter in self._counters:
            counter[DEFERRED if reason is None else (DEFERRED, reason)] += 1


@dataclass(eq=False)
class Watch:
    """It has the factors once something has asked for the logits' own gradient.

    A loss keeps this and not the source, so that it keeps no copy of the weight after its backward pass.
    """

    factors: Factors | None = None
    tensors: list[weakref.ref[Any]] = field(default_factory=list)

    def requested(self) -> Factors | None:
        """`backward(inputs=...)` asks without a call that a subclass can see."""
        retained = [tensor for one in self.tensors if (tensor := one()) is not None and tensor.retains_grad]
        return retained[0]._source.factors if retained else self.factors


@dataclass(eq=False)
class Source:
    factors: Factors
    tally: Tally
    watch: Watch = field(default_factory=Watch)
    node: Any = None
    """The layer's, in autograd's graph."""
