"""Every call that a Triton kernel must serve, one module for each op family."""

from tests.verify.cases import (
    add,
    arithmetic,
    fill,
    group_norm,
    instance_norm,
    layer_norm,
    mean,
    norm_multiply_dropout,
    rms_norm,
    sum,
)

FAMILIES = (add, arithmetic, fill, sum, mean, layer_norm, rms_norm, group_norm, instance_norm, norm_multiply_dropout)
CASES = [case for family in FAMILIES for case in family.CASES]
