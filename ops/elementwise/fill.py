"""Filling a tensor with one value, on the pointwise engine. `zeros`, `ones`, `full` and their kin end up here."""

from ..core.dtypes import guard_fits
from ..core.example import Example
from ..core.overlap import write_in_place
from ..core.plan import Number, Plan, Scalar, Tensor, integer, require
from ..core.registry import register
from ..engines.pointwise import identity, map_elements


@register("fill_.Scalar", "fill_", "fill", covers="Also `ones`, `full` and their kin, which call it")
@register("fill_.Tensor", "fill_", "fill", example=Example(lambda x: dict(value=x.like(()))))
def fill(plan: Plan, target: Tensor | Scalar, value: Tensor | Scalar | Number) -> Tensor:
    require(isinstance(target, Tensor))
    assert isinstance(target, Tensor)
    plan.device.require_dtypes(target.dtype)
    if isinstance(value, Tensor):
        plan.device.require_dtypes(value.dtype)
        require(not value.shape)
        write_in_place(plan, target, [value])
    else:
        # Writing one constant twice does no harm, so the target may overlap itself.
        plan.written.append(target.slot)
    if isinstance(value, Scalar):
        plan.device.require_dtypes(value.dtype)
        guard_fits(plan, value, target.dtype)
    distinct = [size if stride else 1 for size, stride in zip(target.shape, target.strides, strict=True)]
    map_elements(plan, identity, target.view(distinct, target.strides), [value], target.dtype)
    return target


@register("zero_", "zeros", "zeros_like", covers="Also `new_zeros`")
def zero(plan: Plan, target: Tensor) -> Tensor:
    return fill(plan, target, integer(0))
