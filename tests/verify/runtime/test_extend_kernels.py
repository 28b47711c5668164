"""What a user's kernel may be written with: `elementwise`, `libdevice` and ordinary launches."""

import math
import operator

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import asinh as vendor_asinh
from triton.language.extra.libdevice import asinh

from xpu_extension import extend, use_open_triton
from xpu_extension._runtime import budget
from xpu_extension._runtime.blocks import current

pytestmark = pytest.mark.usefixtures("registry")
launchers = pytest.mark.usefixtures("each_launcher")


@triton.jit
def at_most(a, b):
    return a <= b


@triton.jit
def both(a, b):
    return a & b


@launchers
@pytest.mark.parametrize(
    ("dtype", "values", "other"),
    [
        (torch.float32, [0.5, 2.0, 3.0], torch.tensor([1.0, 2.0, 2.5])),
        (torch.int64, [2**40, 2**40 + 1], torch.tensor([2**40])),
        (torch.int32, [-3, -2, 3], -2.5),
        (torch.int32, [1, 2, 3], torch.tensor([1.5, 1.5, 3.0], dtype=torch.float16)),
        (torch.bool, [False, True], torch.tensor([False, False])),
        (torch.float16, [0.3, 0.4], 0.3),
        (torch.bfloat16, [0.1, 0.2], 0.1),
    ],
)
def test_a_comparison_is_made_in_the_promoted_dtype(dtype, values, other, block, device):
    overload = "Tensor" if isinstance(other, torch.Tensor) else "Scalar"
    extend.planner(f"le.{overload}")(lambda plan, a, b: extend.elementwise(plan, at_most, [a, b], torch.bool))
    extend.planner(f"le_.{overload}")(
        lambda plan, a, b: extend.elementwise(plan, at_most, [a, b], torch.bool, in_place=True)
    )
    x, other = torch.tensor(values, dtype=dtype, device=device), other.to(device) if overload == "Tensor" else other
    with block(include=["le", "le_"], strict=True) as report:
        results = x <= other, x.clone().le_(other)
    assert report.hits == {f"le.{overload}": 1, f"le_.{overload}": 1}
    torch.testing.assert_close(results, (x <= other, x.clone().le_(other)), rtol=0, atol=0)


def test_a_logical_op_gets_bools(block, device):
    extend.planner("logical_and.out")(
        lambda plan, a, b, out: extend.elementwise(plan, both, [a, b], torch.bool, out=out)
    )
    a, b = torch.tensor([[2, 0], [1, 1]], device=device)
    with block(include="logical_and.out", strict=True) as report:
        result = torch.logical_and(a, b, out=torch.empty_like(a))
    assert (result.tolist(), report.hits) == ([1, 0], {"logical_and.out": 1})


@triton.jit
def through_the_module(x):
    return libdevice.asinh(x)


@triton.jit
def by_name(x):
    return asinh(x)


@triton.jit
def by_the_vendors_name(x):
    return vendor_asinh(x)


@triton.jit
def by_path(x):
    return tl.extra.cuda.libdevice.asinh(x)


def closing_over(library):
    @triton.jit
    def from_a_closure(x):
        return library.asinh(x)

    return from_a_closure


@pytest.mark.parametrize("keyword", ["dtype", "common"])
@pytest.mark.parametrize(
    "function", [through_the_module, by_name, by_the_vendors_name, by_path, closing_over(libdevice)]
)
def test_libdevice_however_it_was_imported(function, keyword, block, device):
    if function in (by_the_vendors_name, by_path) and device.type != "cpu" and not torch.version.cuda:
        function = by_name
    extend.planner("asinh")(lambda plan, x: extend.elementwise(plan, function, [x], **{keyword: x.dtype}))
    x = torch.randn(5, device=device)
    with block(strict=True) as report:
        result = x.asinh()
    assert report.hits == {"asinh": 1}
    torch.testing.assert_close(result, x.asinh())
    assert libdevice.asinh is asinh


@triton.jit
def library_kernel(x, y, out, NAME: tl.constexpr, BINARY: tl.constexpr):
    index = tl.arange(0, 8)
    if BINARY:
        result = getattr(libdevice, NAME)(tl.load(x + index), tl.load(y + index))
    else:
        result = getattr(libdevice, NAME)(tl.load(x + index))
    tl.store(out + index, result)


REALS = [-2.5, -0.75, -0.0, 0.3, 0.5, 1.0, 7.25, math.inf], [1.5, 2.0, -1.0, 0.25, -3.0, 1.0, 2.0, 0.5]
INTEGERS = [0, 1, -1, 6, 2**30, -(2**31), 255, 40], [3, -4, -1, 2**30, 2**30, -7, 0, 1]
SAME_NAME = "acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor isinf isnan lgamma log"
SAME_NAME += " log10 log1p log2 rsqrt signbit sin sinh sqrt tan tanh trunc"
UNARY = {name: getattr(torch, name) for name in SAME_NAME.split()} | {
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "cospi": lambda x: (math.pi * x).cos(),
    "sinpi": lambda x: (math.pi * x).sin(),
    "erfcinv": lambda x: (1 - x).erfinv(),
    "erfcx": torch.special.erfcx,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "rint": torch.round,
    "round": [-3, -1, 0, 0, 1, 1, 7, math.inf],
    "logb": [1, -1, -math.inf, -2, -1, 0, 2, math.inf],
    "float2int_rd": [-3, -1, 0, 0, 0, 1, 7, 2**31 - 1],
    "tgamma": [*map(math.gamma, REALS[0][:2]), -math.inf, *map(math.gamma, REALS[0][3:])],
}
BINARY = {name: getattr(torch, name) for name in ("atan2", "copysign", "fmod", "hypot", "pow")} | {
    "div_rn": operator.truediv,
    "fdim": lambda x, y: (x - y).clamp_min(0),
}
BITWISE = {
    "clz": [32, 31, 0, 29, 1, 0, 24, 26],
    "popc": [0, 1, 32, 2, 1, 1, 8, 2],
    "ffs": [0, 1, 1, 2, 31, 32, 1, 4],
    "mulhi": lambda x, y: x.long() * y.long() >> 32,
}


@pytest.mark.parametrize("name", [*UNARY, *BINARY, *BITWISE])
def test_libdevice_values(name, block, device):
    expected = (UNARY | BINARY | BITWISE)[name]
    binary, dtype = name in BINARY or name == "mulhi", torch.int32 if name in BITWISE else torch.float32
    x, y = torch.tensor(INTEGERS if name in BITWISE else REALS, dtype=dtype)

    @extend.function("atan2")
    def launch(x, y):
        out = torch.empty_like(x)
        library_kernel[(1,)](x, y, out, name, binary)
        return out

    with block(include="atan2", strict=True) as report:
        result = torch.atan2(x.to(device), y.to(device))
    assert report.hits == {"atan2": 1}
    expected = (
        torch.tensor(expected) if isinstance(expected, list) else expected(*[x.double(), y.double()][: 1 + binary])
    )
    torch.testing.assert_close(result.cpu(), expected.to(dtype), equal_nan=True)


@triton.jit
def inverse_error(x):
    return libdevice.erfinv(x)


@launchers
def test_a_libdevice_function_may_serve_its_namesake(block, x):
    extend.planner("erfinv")(lambda plan, x: extend.elementwise(plan, inverse_error, [x], x.dtype))
    x = x / 3
    with block(strict=True) as report:
        result = x.erfinv()
    assert report.hits == {"erfinv": 1}
    torch.testing.assert_close(result, x.erfinv())


@pytest.mark.parametrize(
    ("name", "dtype", "error", "message"),
    [
        ("sqrt_rz", torch.float32, NotImplementedError, r"libdevice\.sqrt_rz is not in the interpreter"),
        ("tanh", torch.float16, TypeError, r"libdevice\.tanh: it takes no half precision"),
        ("tanh", torch.int32, TypeError, r"libdevice\.tanh: it takes floats"),
    ],
)
def test_what_the_interpreter_cannot_call(name, dtype, error, message):
    extend.function("neg_")(lambda x: library_kernel[(1,)](x, x, x, name, False))
    with use_open_triton(device="cpu"), pytest.raises(error, match=message):
        torch.ones(8, dtype=dtype).neg_()


@triton.jit
def scale_kernel(x, out, scale, rows, columns, negate, BLOCK: tl.constexpr = 4):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        value = tl.load(x + row * columns + column, column < columns).to(tl.float32) * scale.to(tl.float32)
        tl.store(out + row * columns + column, tl.where(negate, -value, value), column < columns)


def register_scaling(kernel):
    @extend.function("mul.Scalar")
    def scale(x, factor):
        out = torch.empty_like(x)
        kernel[lambda meta: (2, triton.cdiv(x.shape[1], meta["BLOCK"]))](x, out, factor, *x.shape, negate=False)
        return out


@launchers
@pytest.mark.parametrize(
    "wrap",
    [
        lambda kernel: kernel,
        triton.heuristics({"BLOCK": lambda arguments: triton.next_power_of_2(arguments["columns"])}),
        triton.autotune([triton.Config({"BLOCK": size}, num_warps=1) for size in (2, 8)], key=[]),
    ],
    ids=["plain", "heuristics", "autotune"],
)
def test_a_function_launches_a_kernel_in_the_ordinary_way(wrap, block, device):
    register_scaling(wrap(scale_kernel))
    x, run = torch.randn(3, 7, device=device).bfloat16(), triton.JITFunction.run
    with block(strict=True) as report:
        result = torch.ops.aten.mul.Scalar(x, 0.75)
    assert report.hits == {"mul.Scalar": 1}
    assert torch.equal(result, x * 0.75)
    assert triton.JITFunction.run is run


def test_an_interpreter_that_nobody_asked_for_takes_no_large_launch(monkeypatch):
    monkeypatch.setattr(budget, "MAX_ELEMENTS", 8)
    register_scaling(scale_kernel)
    with use_open_triton(device="cpu", include="mul.Scalar") as report:
        monkeypatch.setattr(current(), "budget", budget.Budget())
        results = [torch.ops.aten.mul.Scalar(torch.ones(2, size), 2.0).sum().item() for size in (4, 5)]
    assert (results, report.hits) == ([16, 20], {"mul.Scalar": 1})
    assert report.fallbacks == {("mul.Scalar", "too large for the interpreter"): 1}
