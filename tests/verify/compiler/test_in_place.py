"""Rows that are written into an input, as into a static cache, go straight there unless its old values are needed."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.verify.compiler.against_eager import GRAPH
from tests.verify.compiler.harness import compiled, planned_offline


def by_index_copy(cache, places, rows):
    return cache.index_copy_(1, places, rows * 2).sum(2)


def by_assignment(cache, places, rows):
    cache[:, places] = rows * 2
    return cache @ rows.mT


def by_scatter(cache, places, rows):
    return cache.scatter_(1, places[None, :, None].expand_as(rows), rows).sum(2)


def accumulated(cache, places, rows):
    cache.index_put_((places * 0, places), rows[0], accumulate=True)
    return rows + 1


def read_before(cache, places, rows):
    old = cache * 2
    return (cache.index_copy_(1, places, rows) - old).sum(2)


def from_its_own_rows(cache, places, rows):
    return cache.index_copy_(1, places, cache[:, :2] + rows).sum(2)


def changed_again(cache, places, rows):
    return cache.index_copy_(1, places, rows).mul_(2).sum(2)


def left_unchanged(cache, places, rows):
    return cache.index_copy(1, places, rows).sum(2)


def returned(cache, places, rows):
    return cache.index_copy_(1, places, rows), cache.sum(2)


def copy_returned(cache, places, rows):
    return cache.index_copy_(1, places, rows).clone()


IN_PLACE = [by_index_copy, by_assignment, by_scatter, accumulated]
COPIED = [read_before, from_its_own_rows, changed_again, left_unchanged, returned, copy_returned]


def arguments(device, is_slice=False):
    cache = (torch.arange(2 * 9 * 7.0, device=device) % 11).view(2, 9, 7)
    cache = cache[:, 1:, 1:5] if is_slice else cache[:, 1:, 1:5].contiguous()
    return cache, torch.tensor([5, 1], device=device), torch.arange(16.0, device=device).view(2, 2, 4)


@pytest.mark.parametrize("function", IN_PLACE)
def test_nothing_of_the_inputs_size_is_allocated(function):
    given = arguments("cpu")
    assert max(planned_offline(function, given).buffers) < given[0].numel()


@pytest.mark.parametrize("is_slice", [False, True])
@pytest.mark.parametrize("function", IN_PLACE + COPIED)
def test_the_results_and_the_input_are_eagers(function, is_slice, device, block):
    ours, theirs, run = arguments(device, is_slice), arguments(device, is_slice), compiled(function)
    with block(strict=True) as report:
        found = [run(*ours) for _ in range(2)]
    assert report.hits[GRAPH] == 2
    torch.testing.assert_close((found, ours), ([function(*theirs) for _ in range(2)], theirs), rtol=0, atol=0)
    ours[0].fill_(-1)
    assert (function is returned) == any(one.eq(-1).all() for one in tree_leaves(found))
