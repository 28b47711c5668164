"""Every call that a Triton kernel must serve, one module for each op family."""

from tests.verify.cases import add, layer_norm, sum

CASES = [*add.CASES, *layer_norm.CASES, *sum.CASES]
