"""One op from nothing to verified and benchmarked. Without a GPU it runs in the interpreter."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import xpu_extension
from xpu_extension import extend


@triton.jit
def softshrink(x: tl.tensor, width: tl.tensor) -> tl.tensor:
    return x - tl.minimum(tl.maximum(x, -width), width)


@extend.planner("softshrink")
def plan_softshrink(plan: extend.Plan, x: extend.Tensor, width: extend.Scalar) -> extend.Tensor:
    if not x.dtype.is_floating_point:
        raise extend.Decline("not a float")
    return extend.elementwise(plan, softshrink, [x], x.dtype, [width])


device, side = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 64)
x = 4 * torch.randn(side, side, device=device)
with xpu_extension.use_open_triton(device=device, check=True) as report:
    for variant in (x, x.t(), x[1:, ::3], x.bfloat16(), x.half()):
        F.softshrink(variant)
print(report)
assert report.hits["softshrink"] == 5 and not report.mismatches
print(xpu_extension.compare(lambda: F.softshrink(x[:, 1:]), device=device))
