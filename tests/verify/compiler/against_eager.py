"""A compiled model or function against the same one in eager."""

import contextlib
import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import xpu_extension

GRAPH, GROUP = "compiled_graph", "fused_group"


@contextlib.contextmanager
def fusing(device, **options):
    """A strict block, in which some graph must run by a plan with a fused group, and none op by op."""
    with xpu_extension.use_open_triton(device=device.type, **{"strict": True, **options}) as report:
        yield report
    assert report.hits[GROUP] and not [key for key in report.fallbacks if key[0] in (GRAPH, GROUP)], str(report)


def assert_close(ours, eager, tolerance=2e-5):
    torch.testing.assert_close(ours, eager, rtol=tolerance, atol=tolerance)


def step(model, *args, **kwargs):
    """The results, the gradients of the inputs and weights, and the inputs and buffers afterwards."""
    args = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), args)
    state = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    tensors = [x for x in (*tree_leaves(args), *state) if isinstance(x, torch.Tensor)]
    results = [y for y in tree_leaves(model(*args, **kwargs)) if isinstance(y, torch.Tensor | int | float)]
    ends = [y for y in results if getattr(y, "requires_grad", False)]
    upstream = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in ends]
    leaves = [x for x in tensors if x.requires_grad]
    gradients = torch.autograd.grad(ends, leaves, upstream, materialize_grads=True) if ends else ()
    return results, gradients, [x.clone() for x in tensors if not x.requires_grad]


def with_compiled_copy(model, device):
    model = model.to(device) if isinstance(model, nn.Module) else model
    return model, xpu_extension.compile(copy.deepcopy(model))


def check(eager, compiled, device, *args, tolerance=2e-5, **kwargs):
    """One step of each. Returns the compiled one's report."""
    expected = step(eager, *args, **kwargs)
    with fusing(device) as report:
        ours = step(compiled, *args, **kwargs)
    assert_close(ours, expected, tolerance)
    return report


def rows(device, *shape):
    return torch.randn(shape or (4, 8), device=device, requires_grad=True)


class Gated(nn.Module):
    """Small, and the same in most tests, which therefore share their kernels."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.down(self.up(x).tanh() * x)
