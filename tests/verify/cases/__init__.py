"""Every call that a Triton kernel must serve, one module for each op family."""

from tests.verify.cases import (
    activations,
    add,
    arithmetic,
    cat,
    copy,
    cross_entropy,
    fill,
    fused,
    group_norm,
    instance_norm,
    layer_norm,
    mean,
    norm_multiply_dropout,
    pointwise,
    rms_norm,
    roll,
    softmax,
    sum,
)

FAMILIES = (
    *(add, arithmetic, fill, activations, pointwise),
    *(copy, cat, roll),
    *(sum, mean, softmax, cross_entropy),
    *(layer_norm, rms_norm, group_norm, instance_norm, norm_multiply_dropout, fused),
)
CASES = [case for family in FAMILIES for case in family.CASES]
