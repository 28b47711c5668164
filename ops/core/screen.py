"""The test by which a launcher passes on an ordinary matrix product, with no key and no plan."""

from typing import NamedTuple

import torch


class Screen(NamedTuple):
    """A call reaches the planner only if it meets all of these, and some row of a factor or the result is unaligned."""

    left: int
    """The position of the first factor among the arguments. The second comes next."""
    dtypes: tuple[torch.dtype, ...]
    least_work: int
    """In multiply-adds. The interpreter has no such limit."""
