"""Run existing PyTorch code on portable Triton kernels.

with xpu_extension.use_open_triton() as report:
    model(batch).sum().backward()
print(report)
"""

from ._api import disable, enable, is_enabled, use_open_triton
from ._compare import compare
from ._fused.gating import NormMultiplyDropout, norm_multiply_dropout
from ._fusion.api import fuse, unfuse
from ._problems import StrictError
from ._report import Report
from ._selection import registered_ops

__all__ = [
    "NormMultiplyDropout",
    "Report",
    "StrictError",
    "compare",
    "disable",
    "enable",
    "fuse",
    "is_enabled",
    "norm_multiply_dropout",
    "registered_ops",
    "unfuse",
    "use_open_triton",
]
