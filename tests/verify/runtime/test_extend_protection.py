"""A user's kernel gets the guards of a built-in one, and is held to its op's schema."""

import errno
import math

import pytest
import torch
import triton
import triton.language as tl

from xpu_extension import StrictError, extend
from xpu_extension.ops.core import registry as ops_registry
from xpu_extension.ops.core.plan import Launch
from xpu_extension.ops.core.variant import leaves, split

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("registry")
launchers = pytest.mark.usefixtures("each_launcher")


@triton.jit
def sum_kernel(a, b, out, count):
    index = tl.arange(0, 16)
    target = out + index
    tl.store(target, tl.load(a + index, index < count) + tl.load(b + index, index < count), index < count)


@triton.jit
def fill_kernel(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


@triton.jit
def double(x):
    return x + x


def plan_sum(plan, a, b, alpha, out=None):
    out = out or a
    plan.launch(sum_kernel, 1, a, b, out, extend.integer(a.numel))
    return out


def call_sum(a, b, *, alpha=1, out=None):
    out = a if out is None else out
    sum_kernel[(1,)](a, b, out, a.numel())
    return out


@pytest.fixture(params=["planner", "function"])
def naive_add(request, each_launcher):
    """Kernels that write without a thought."""
    for overload in ("add_.Tensor", "add.out"):
        getattr(extend, request.param)(overload)(plan_sum if request.param == "planner" else call_sum)
    return request.param


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: x[1:5].add_(x[:4]), "output overlaps an input"),
        (lambda x: x[:4].add_(x[1:5]), "output overlaps an input"),
        (lambda x: torch.add(x[8:12], x[:4], out=x[2:6]), "output overlaps an input"),
        (lambda x: x[:1].expand(4).add_(x[8:12]), "output overlaps itself"),
        (lambda x: torch.add(x[:4], x[4:8], out=x[8:12].view(torch.int32)), "invalid call"),
    ],
)
def test_a_write_that_pytorch_refuses_is_left_to_it(call, reason, naive_add, block, device):
    x = torch.arange(16.0, device=device)
    with block(include="add") as report:
        x[:4].add_(x[4:8])
        torch.add(x[:4], x[4:8], out=x[8:12])
        before = x.clone()
        with pytest.raises(RuntimeError, match=r"single memory location|can't be cast"):
            call(x)
    assert report.hits == {"add_.Tensor": 1, "add.out": 1}
    assert [found for _, found in report.fallbacks] == [reason]
    assert torch.equal(x, before)


def test_only_one_pass_may_write_the_elements_that_it_reads(naive_add, block, device):
    x = torch.ones(4, device=device)
    with block() as report:
        x.add_(x)
    assert x.tolist() == [2.0] * 4
    assert bool(report.hits) == (naive_add == "planner")


def test_an_out_of_another_shape_is_resized(naive_add, block, device):
    x, storage, empty = torch.ones(4, device=device), torch.zeros(2, device=device), torch.empty(0, device=device)
    with block(include="add") as report:
        torch.add(x, x, out=empty)
        with pytest.warns(UserWarning, match="resized"):
            torch.add(x, x, out=storage)
    assert empty.tolist() == storage.tolist() == [2.0] * 4
    assert report.hits["add.out"] == (naive_add == "function")
    assert report.fallbacks["add.out", "out= of another shape"] == 1


def test_the_source_of_a_lazy_clone_keeps_its_values(naive_add, block, device):
    x = torch.ones(4, device=device)
    with block() as report:
        for write in [lambda y: y.add_(x), lambda y: torch.add(x, x, out=y)] * 2:
            source = torch.tensor([1.0] * 4, device=device)
            assert write(torch._lazy_clone(source)).tolist() == [2.0] * 4
            assert source.tolist() == [1.0] * 4
    assert report.hits == {"add_.Tensor": 2, "add.out": 2}


@launchers
def test_lists_may_interleave_and_not_overlap(block, device):
    @extend.function("_foreach_add_.List")
    def add_backwards(xs, others, *, alpha=1):
        for x, other in zip(xs[::-1], others[::-1], strict=True):
            x.add_(other)

    def run():
        a, b, c, d = torch.arange(12.0, device=device).view(3, 4).unbind(1)
        torch._foreach_add_([a, b], [c, d])
        torch._foreach_add_([a, b], [c, a])
        return a, b

    with block(include="_foreach_add_.List") as report:
        result = run()
    torch.testing.assert_close(result, run(), rtol=0, atol=0)
    assert report.hits == {"_foreach_add_.List": 1}
    assert report.fallbacks == {("_foreach_add_.List", "output overlaps an input"): 1}


def like(plan, x):
    return plan.allocate(x.dtype, x.shape)


def launching(kernel, *picks):
    def planner(plan, x):
        out = like(plan, x)
        plan.launch(kernel, 1, *[{"x": x, "out": out}.get(pick, pick) for pick in picks])
        return out

    return planner


@launchers
@pytest.mark.filterwarnings("ignore:xpu_extension")
@pytest.mark.parametrize(
    ("overload", "planner", "message"),
    [
        ("sin", lambda plan, x: None, "returned None"),
        ("sin", lambda plan, x: 3, "where a Tensor is due"),
        ("sin", lambda plan, x: (like(plan, x), like(plan, x)), "where a Tensor is due"),
        ("sin", lambda plan, x: x, "whole buffer"),
        ("sin", lambda plan, x: like(plan, x).narrow(0, 1, 2), "whole buffer"),
        ("sin", lambda plan, x: like(plan, x).retyped(torch.int32), "whole buffer"),
        ("sin", lambda plan, x: extend.elementwise(plan, double, [x], x.dtype, in_place=True), "whole buffer"),
        ("sin", launching(sum_kernel, "out", "out", "x", 4), "writes to 'self'"),
        ("sin", launching(fill_kernel, "out", 1, 2), "passes 3 arguments"),
        ("sin", launching(triton.heuristics({})(fill_kernel), "out", 1), "launches a Heuristics"),
        ("sin_", lambda plan, x: like(plan, x), "must return its argument 'self'"),
        ("frexp.Tensor", like, "must return 2 results"),
        ("frexp.Tensor", lambda plan, x: (like(plan, x), None), "returned None as result 1"),
        ("frexp.Tensor", lambda plan, x: (like(plan, x),) * 2, "whole buffer"),
    ],
)
def test_a_plan_that_breaks_the_schema_is_refused(overload, planner, message, block, x):
    extend.planner(overload)(planner)
    op = getattr(torch, overload.partition(".")[0])
    values = torch.tensor([1.0, 2.0, 3.0], device=x.device)
    given = values.clone()
    with block() as report:
        result = op(given)
    torch.testing.assert_close(result, op(values))
    assert report.fallbacks == {(overload, "kernel failed to build"): 1}
    with block(strict=True), pytest.raises(StrictError, match=f"your kernel for {overload} .*{message}"):
        op(x)


@launchers
def test_a_pointer_that_only_an_untaken_branch_stores_to_may_be_an_input(block, device):
    @triton.jit
    def copy_kernel(x, out, spare, KEEP: tl.constexpr):
        tl.store(out, tl.load(x))
        if KEEP:
            tl.store(spare, 0)

    extend.planner("abs")(launching(copy_kernel, "x", "out", "x", False))
    x = torch.ones(1, device=device)
    with block(strict=True) as report:
        assert x.abs().item() == 1
    assert report.hits == {"abs": 1}


@launchers
@pytest.mark.parametrize(
    ("overload", "function", "call", "message"),
    [
        ("sin", lambda x: 0.5, torch.sin, "returned a float"),
        ("sin", lambda x: (x + 1,), torch.sin, "returned a tuple"),
        ("sin", lambda x: x.t(), torch.sin, "the memory of 'self'"),
        ("sin_", lambda x: x.sin(), torch.sin_, "must return its argument 'self'"),
        ("sin.out", lambda x, out: x.sin(), lambda x: torch.sin(x, out=x.clone()), "its argument 'out'"),
        ("frexp.Tensor", lambda x: (x + 1, None), torch.frexp, "None as result 1"),
        ("equal", lambda a, b: (a == b).all(), lambda x: torch.equal(x, x), "where a bool is due"),
        ("_foreach_sin", lambda xs: xs[0].sin(), lambda x: torch._foreach_sin([x]), r"List\[Tensor] is due"),
        ("_foreach_sin_", lambda xs: [xs[0].sin()], lambda x: torch._foreach_sin_([x]), "must return nothing"),
    ],
)
def test_a_function_that_breaks_the_schema_raises(overload, function, call, message, block, x):
    extend.function(overload)(function)
    with block(), pytest.raises(TypeError, match=f"{overload} .*{message}"):
        call(x)


@launchers
def test_a_gradient_that_was_not_asked_for_may_be_none(block, x):
    extend.function("native_layer_norm_backward")(aten.native_layer_norm_backward.default)
    x = x.cumsum(1).requires_grad_()
    loss = torch.layer_norm(x, (8,))[:, 0].sum()
    with block(include="native_layer_norm_backward", strict=True) as report:
        served = torch.autograd.grad(loss, x, retain_graph=True)
    assert report.hits == {"native_layer_norm_backward": 1}
    torch.testing.assert_close(served, torch.autograd.grad(loss, x), rtol=0, atol=0)


@launchers
def test_keyed_values_share_a_plan_only_if_they_are_the_same(block, x):
    seen = []

    @extend.planner("add.Scalar", keyed="other")
    def record(plan, x, other, alpha):
        seen.append(repr(other))
        raise extend.Decline("noted")

    values = [0, 0.0, -0.0, False, 1, 1.0, True, 0j, -0j, math.nan, 2**63, 2**63 + 1, 2.0**63]
    with block(include="add.Scalar"):
        for value in [*values, *values, float("nan")]:
            aten.add.Scalar(x, value)
    assert seen == list(map(repr, values))


def test_constants_share_a_kernel_only_if_they_are_the_same():
    def variant(value):
        return split(Launch(fill_kernel, (1, 1, 1), (value,), 4, True))[0]

    values = [0, 0.0, -0.0, False, 1, 1.0, True, math.nan, tl.constexpr(1), tl.constexpr(1.0)]
    for wrap in (lambda value: value, lambda value: (2, (value,)), lambda value: [[value], 2]):
        assert len({variant(wrap(value)) for value in [*values, *values, float("nan")]}) == len(values)
    assert [repr(leaf) for _, leaf in leaves(variant(values).parameters)] == list(map(repr, values))


@launchers
def test_an_integer_constant_is_not_run_as_the_float_before_it(block, device):
    @triton.jit
    def offset_kernel(x, OFFSET: tl.constexpr):
        tl.store(x, tl.load(x) + OFFSET)

    @extend.planner("fill_.Scalar", keyed="value")
    def offset(plan, x, value):
        plan.launch(offset_kernel, 1, x, value)
        return x

    inputs = [torch.tensor([2**30], device=device) for _ in range(2)]
    with block(strict=True) as report:
        results = [x.fill_(value).item() for x, value in zip(inputs, (3.0, 3), strict=True)]
    assert (results, report.hits) == ([2**30, 2**30 + 3], {"fill_.Scalar": 2})


@launchers
@pytest.mark.filterwarnings("ignore:xpu_extension")
@pytest.mark.parametrize(
    ("cause", "attempts"), [(OSError(errno.EMFILE, "files"), 2), (MemoryError(), 2), (ValueError("typo"), 1)]
)
def test_only_a_failure_that_may_pass_is_tried_again(cause, attempts, block, x):
    tried = []

    @extend.planner("sin")
    def fails_once(plan, x):
        tried.append(x)
        if len(tried) == 1:
            raise RuntimeError("wrapped") from cause
        return extend.elementwise(plan, double, [x], x.dtype)

    hits = []
    for _ in range(3):
        with block() as report:
            x.sin(), x.sin()
        hits.append(report.hits["sin"])
    assert (len(tried), hits) == (attempts, [0, 2, 2] if attempts == 2 else [0, 0, 0])


def test_a_size_must_be_an_integer():
    with pytest.raises(TypeError, match="integer"):
        extend.integer(9 / 2)
    assert type(extend.integer(8 / 2).value) is int


@pytest.mark.parametrize(
    ("overload", "in_place"),
    [
        ("tanh", "tanh_"),
        ("mul.Tensor", "mul_.Tensor"),
        ("floor_divide", "floor_divide_.Tensor"),
        ("pow.Tensor_Scalar", "pow_.Scalar"),
    ],
)
def test_the_in_place_form_of_an_overload(overload, in_place, monkeypatch):
    monkeypatch.setattr(ops_registry, "OPS", {})
    ops_registry.register_with_in_place(overload)(like)
    assert set(ops_registry.OPS) == {overload, in_place}
