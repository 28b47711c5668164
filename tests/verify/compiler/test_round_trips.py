"""A cast to a wider dtype and back takes no kernel, unless that could be told."""

import pytest
import torch

from tests.verify.compiler.against_eager import fusing
from tests.verify.compiler.harness import compiled, planned_offline


def overwriting(x, w):
    copy = x.float().bfloat16()
    x.mul_(2)
    return copy @ w


# The function, and how many groups it takes.
CASES = {
    "through fp32": (lambda x, w: x.float().bfloat16() @ w, 0),
    "then viewed": (lambda x, w: x.double().bfloat16().t() @ w, 0),
    "the wide one is used too": (lambda x, w: (wide := x.float(), wide.bfloat16() @ w), 1),
    "through a dtype of less range": (lambda x, w: x.half().bfloat16() @ w, 1),
    "through a narrower one": (lambda x, w: (x.float() / 3).bfloat16().float() @ w.float(), 2),
    "returned": (lambda x, w: x.float().bfloat16(), 1),
    "a view is returned": (lambda x, w: x.float().bfloat16()[1:].t(), 1),
    "the source changes": (overwriting, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_groups_and_results(name, device):
    function, groups = CASES[name]
    x, w = (torch.randn(16, 16, device=device).bfloat16() for _ in range(2))
    assert sum(map(len, planned_offline(function, [x.cpu().clone(), w.cpu()]).forms)) == groups
    given, eager = x.clone(), x.clone()
    with fusing(device):
        result = compiled(lambda x, w: (function(x, w), w + 1))(given, w)[0]
    torch.testing.assert_close(given, (expected := function(eager, w), eager)[1])
    given.zero_()
    torch.testing.assert_close(result, expected)
