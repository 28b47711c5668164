"""Collects the rows that each op's test file exports, from every `test_*.py` under base_op/ and fused_op/.

`CASES` and `BENCHMARKS` are required, and the rest is optional. The runners are in tests/verify/ops/ and
tests/benchmark/.

    CASES          `Case`s that a kernel must serve, compared with PyTorch's result.
    OPINFO         `OpInfo`s: PyTorch's own reference inputs and error inputs.
    GRADIENTS      `Case`s on float64 leaves, for gradcheck and gradgradcheck.
    SAVING         `Case`s, from `saving`, of an op whose backward reads what its forward saved.
    RANDOM         {function from a `random.Random` to a `Case`: number of seeds}.
    OFFSETS        {name: function from a storage offset to a `Case`}.
    HUGE           `Case`s past 2**31 elements that must equal PyTorch's result, and `HugeNorm`s.
    PLANNER_CALLS  `PlannerCall`s, which must compile few kernels over many row counts.
    BENCHMARKS     `Benchmark`s, each in a table of docs/benchmarks.md.
    survey(rng)    Gives a `Benchmark` of each kind, of a random shape.
    sweeps()       Gives `Sweep`s, the tiles to time for a heuristic.

The benchmarks' processes import these files too, so what is slow to import (Triton, `xpu_extension.ops`, `tests.plans`)
belongs inside a function, or in a file beside them that exports nothing.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

FOLDERS = "base_op", "fused_op"


class OpInfo(NamedTuple):
    name: str  # in PyTorch's database, with its variant after a space
    overload: str | Callable  # the one that a sample reaches, or a function from the sample to that
    dtypes: tuple
    exact: bool = False  # bit-identical to native on a GPU
    values_only: bool = False  # just ranks 0 and 1, which have the special values; another op covers the layouts
    thinned: bool = False  # nearly every sample compiles a kernel, so a GPU takes one in three
    empty_if: Callable = any  # `any` or `all` of the tensors being empty leaves the call to PyTorch
    invalid: Callable = lambda sample: False  # a reference input that PyTorch itself refuses
    skip_error: Callable = lambda sample: False  # an error input that is no error on a copy of its arguments
    errors_reach: bool = True  # False if PyTorch's wrapper refuses every error input before it calls the overload
    written: Callable = lambda args: ()  # those of the further positional arguments that the op updates

    def overload_for(self, sample):
        return self.overload(sample) if callable(self.overload) else self.overload


class PlannerCall(NamedTuple):
    name: str
    call: Callable  # takes a matrix and a vector of its width, on the meta device
    scratch: bool = False  # also bound the scratch memory of its one plan on very large matrices


class HugeNorm(NamedTuple):
    """Checked on the first and last rows of `huge_rows`."""

    name: str
    both_passes: Callable  # from (x, upstream, weight, kept rows) to those rows of y and of x's gradient, and the rest
    forward: str
    width: int


def exports(name):
    """{module name: its value of `name`}, in the order of the paths. A file without that word is not imported."""
    here, found = Path(__file__).parent, {}
    for path in sorted(path for folder in FOLDERS for path in (here / folder).rglob("test_*.py")):
        if name in path.read_text(encoding="utf-8"):
            module = importlib.import_module(".".join([__package__, *path.relative_to(here).with_suffix("").parts]))
            if hasattr(module, name):
                found[module.__name__] = getattr(module, name)
    return found


def rows(name):
    """Those of every file. A dictionary's are its items."""
    return [row for table in exports(name).values() for row in (table.items() if isinstance(table, dict) else table)]


def sample(step, wanted):
    """One in `step` of the `wanted` cases. It starts afresh in each file, so that a new op changes no other's."""
    return [case for cases in exports("CASES").values() for case in list(filter(wanted, cases))[::step]]
