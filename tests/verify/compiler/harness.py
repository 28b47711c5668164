"""What the tests of the compiler's passes share."""

from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

import xpu_extension
from tests.verify.accuracy import assert_accurate
from xpu_extension._compiler.capture import open_triton
from xpu_extension._compiler.graph import PieceRunner
from xpu_extension._compiler.planning import GRAPH, GROUP, plan_piece
from xpu_extension._runtime.selection import EVERY_OP
from xpu_extension.ops.core.targets import H100
from xpu_extension.ops.core.variant import split

POOLS = 1, 4, 16, 64, 256
"""Errors that come from one reduced value are correlated however large the result is, so all are pooled this far."""


def compiled(function, dynamic=False):
    """As one graph, or not at all."""
    torch.compiler.reset()
    return torch.compile(function, backend=open_triton, fullgraph=True, dynamic=dynamic)


def assert_fused(report):
    assert not [outcome for outcome in report.fallbacks if outcome[0] in (GRAPH, GROUP)], report
    assert report.hits[GROUP], "no group was formed"


def assert_accurate_in_a_pool(draw):
    """`draw(seed)` gives (ours, native, reference) for each result, on the CPU. Most pass with one seed."""
    draws = [draw(0)]
    for index in range(len(draws[0])):
        for pool in POOLS:
            draws += map(draw, range(len(draws), pool))
            sides = [torch.stack(side) for side in zip(*[one[index] for one in draws[:pool]], strict=True)]
            try:
                assert_accurate(*sides)
                break
            except AssertionError as error:
                if pool == POOLS[-1] or _is_far_off(*sides):
                    raise AssertionError(f"result {index} in a pool of {pool}: {error}") from None


def _is_far_off(ours, native, reference):
    """No pool could then pass, so none is drawn."""
    if not ours.is_floating_point() or ours.shape != native.shape:
        return True
    if not torch.equal(ours.isfinite(), native.isfinite()):
        return True
    our_error, native_error, peak = [
        one.nan_to_num(0, 0, 0).abs().max() for one in (ours - reference, native - reference, reference)
    ]
    return our_error > 5 * native_error + 0.2 * peak.clamp_min(1)


def with_gradients(function, arguments, seed=0):
    """The outputs, and the gradients of the arguments that take one. The upstream gradients follow from the seed."""
    outputs, generator = tree_leaves(function(*arguments)), torch.Generator().manual_seed(seed)
    ends, leaves = [[one for one in side if one.requires_grad] for side in (outputs, arguments)]
    if not ends:
        return [*outputs, *map(torch.zeros_like, leaves)]
    upstream = [(torch.randn(end.shape, generator=generator) * 32).round().div(32).to(end) for end in ends]
    return [*outputs, *torch.autograd.grad(ends, leaves, upstream, allow_unused=True, materialize_grads=True)]


def side_by_side(*results):
    return [[one.detach().cpu() for one in result] for result in zip(*results, strict=True)]


def check_function(function, build, device, is_fused=True):
    """Against eager and float64, forward and backward. `build()` gives random arguments on the CPU."""
    ours = compiled(function)

    def draw(seed):
        torch.manual_seed(seed)
        given = build()

        def copies(place, is_wide=False):
            dtypes = [torch.float64 if is_wide and one.is_floating_point() else one.dtype for one in given]
            return [
                one.detach().to(place, dtype, copy=True).requires_grad_(one.requires_grad)
                for one, dtype in zip(given, dtypes, strict=True)
            ]

        arguments = copies(device)
        with xpu_extension.use_open_triton(device=device.type) as report:
            found = with_gradients(ours, arguments, seed)
        assert report.hits[GRAPH], report
        if is_fused:
            assert_fused(report)
        native, reference = [with_gradients(function, one, seed) for one in (copies(device), copies("cpu", True))]
        return side_by_side(found, native, reference)

    assert_accurate_in_a_pool(draw)


class Offline(NamedTuple):
    forms: list
    """Of the groups, for each graph in turn."""
    whole: list
    """The ops that are in no group."""
    variants: list
    buffers: list
    """The elements in each one that is allocated."""


def planned_offline(function, arguments, device=H100):
    """Forward and backward, for a device that need not be here. Nothing runs, so huge empty arguments cost nothing."""
    found = Offline([], [], [], [])

    def plan_only(runner, inputs):
        plan, planned = plan_piece(runner.piece, inputs, EVERY_OP, device=device)
        assert not planned.failure
        found.forms.append([group.form for group in planned.groups if not group.finishes])
        found.whole.extend(op.split(".")[1] for op, _ in planned.whole.elements())
        found.variants.extend(split(launch)[0] for launch in plan.launches)
        found.buffers.extend(buffer.numel for buffer in plan.buffers)
        results = [
            torch.empty(0) if -1 in one.shape else torch.empty_strided(one.shape, one.strides, dtype=one.dtype)
            for one in plan.results[0]
        ]
        return [results[output.start] if type(output) is slice else output for output in planned.outputs]

    with mock.patch.object(PieceRunner, "__call__", plan_only):
        if ends := [one for one in tree_leaves(compiled(function)(*arguments)) if one.requires_grad]:
            leaves = [one for one in arguments if one.requires_grad]
            torch.autograd.grad(ends, leaves, list(map(torch.empty_like, ends)), allow_unused=True)
    return found
