"""The indirect engine with a body of several sources and results, which no single op has."""

import torch

from xpu_extension._launchers.replay import build_replay
from xpu_extension._launchers.schedule import schedule
from xpu_extension._runtime.signature import Signature
from xpu_extension.ops.core.language import jit
from xpu_extension.ops.core.registry import Op
from xpu_extension.ops.engines.indirect import map_indirect
from xpu_extension.ops.engines.scattered_writes import add
from xpu_extension.ops.indexing.arguments import by_slice


@jit
def message(node, edge):
    return node * edge, node + edge


def passing(plan, x, dim, index, edges, alpha):
    """Adds each message to its node's row of a copy of `x`, and keeps the other result for each edge."""
    (totals,) = plan.call(torch.ops.aten.clone.default, x, results=[(x.dtype, x.shape, None)])
    shape, nodes = by_slice(x, dim, index)
    kept = plan.allocate(x.dtype, shape)
    map_indirect(plan, message, shape, [by_slice(totals, dim, index)[1], kept], [nodes, edges], add)
    return totals, kept


def test_one_launch_gathers_maps_and_scatters(device):
    x, index, edges = (torch.randint(9, shape, device=device) for shape in ((9, 4, 8), (50,), (50, 4, 1)))
    signature, values = Signature(Op("index_add", passing, ())), [x, 0, index, edges, 1]
    plan, place = signature.plan_call(values, device.type)
    totals, kept = build_replay(schedule(plan), place, signature.inputs(values), signature.defaults)(*values)
    assert len(plan.launches) == 1
    assert torch.equal(totals, x.index_add(0, index, x[index] * edges))
    assert torch.equal(kept, x[index] + edges)
