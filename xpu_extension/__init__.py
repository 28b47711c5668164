"""Run existing PyTorch code on portable Triton kernels.

with xpu_extension.use_open_triton() as report:
    model(batch).sum().backward()
print(report)
"""

from . import _moved  # noqa: F401
from ._base.errors import StrictError
from ._compiler.api import compile, explain, uncompile
from ._custom_ops.linear_cross_entropy.api import linear_cross_entropy
from ._custom_ops.norm_multiply_dropout.api import NormMultiplyDropout, norm_multiply_dropout
from ._dispatch.api import disable, enable, is_enabled, use_open_triton
from ._fusion.api import fuse, unfuse
from ._runtime.report import Report
from ._runtime.selection import registered_ops
from ._tools.compare import compare

__version__ = "0.1.0"

__all__ = [
    "NormMultiplyDropout",
    "Report",
    "StrictError",
    "compare",
    "compile",
    "disable",
    "enable",
    "explain",
    "fuse",
    "is_enabled",
    "linear_cross_entropy",
    "norm_multiply_dropout",
    "registered_ops",
    "uncompile",
    "unfuse",
    "use_open_triton",
]
