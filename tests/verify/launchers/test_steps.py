"""Lists as arguments and results, the guard on atomics, and calls of other ops, through `extend`."""

import gc
import weakref

import pytest
import torch
import triton

from tests.verify.compare import assert_identical
from xpu_extension import StrictError, extend
from xpu_extension._tools.offline.dump import kernels_of
from xpu_extension.ops import OPS
from xpu_extension.ops.core.registry import Op

pytestmark = pytest.mark.usefixtures("registry", "each_launcher")
aten = torch.ops.aten


@triton.jit
def times(x, factor):
    return x * factor


@triton.jit
def negated(x):
    return -x


def like(x, strides=None):
    return x.dtype, x.shape, strides


def scale_each(plan, tensors, factors, in_place=False):
    pairs = zip(tensors, factors, strict=True)
    results = [extend.elementwise(plan, times, [x], x.dtype, [factor], in_place) for x, factor in pairs]
    return None if in_place else results


def test_a_list_of_optional_tensors(block, device):
    seen = []

    @extend.planner("index.Tensor")
    def index(plan, x, indices):
        seen.append([item and item.shape for item in indices])
        dim = len(indices) - 1
        shape = (*x.shape[:dim], *indices[dim].shape, *x.shape[dim + 1 :])
        return plan.call(aten.index.Tensor, x, indices, results=[(x.dtype, shape, None)])

    x, rows = torch.randn(4, 4, device=device), torch.tensor([3, 0, 0], device=device)
    calls = [lambda: x[rows], lambda: x[:, rows], lambda: x[:, rows]]
    with block(include="index.Tensor", strict=True, check=True) as report:
        results = [call() for call in calls]
    assert_identical(results, [call() for call in calls])
    assert seen == [[(3,)], [None, (3,)]]
    assert (report.hits, report.fallbacks, report.mismatches) == ({"index.Tensor": 3}, {}, [])


@pytest.mark.parametrize("check", [False, True])
def test_a_list_of_scalars_is_read_at_each_call_and_a_list_is_returned(check, block, device):
    plans = []
    extend.planner("_foreach_mul.ScalarList")(lambda plan, *rest: plans.append(plan) or scale_each(plan, *rest))
    tensors, factors = [torch.randn(size, device=device) for size in (3, 5)], [[2.0, 3], [-0.5, 7]]
    with block(include="_foreach_mul", strict=True, check=check) as report:
        results = [torch._foreach_mul(tensors, each) for each in factors]
    assert_identical(results, [torch._foreach_mul(tensors, each) for each in factors])
    assert (len(plans), report.hits, report.mismatches) == (1, {"_foreach_mul.ScalarList": 2}, [])


@pytest.mark.parametrize("kind", ["planner", "function"])
@pytest.mark.parametrize("right", [True, False])
def test_an_op_with_no_result_is_served_and_checked(kind, right, block, device, recwarn):
    def planner(plan, tensors, factors):
        scale_each(plan, tensors, factors if right else factors[::-1], in_place=True)

    def function(tensors, factors):
        torch._foreach_mul_(tensors, factors if right else factors[::-1])

    getattr(extend, kind)("_foreach_mul_.ScalarList")({"planner": planner, "function": function}[kind])
    tensors = [torch.ones(size, device=device) for size in (1, 2)]
    with block(include="_foreach_mul_", strict=True, check=True) as report:
        assert aten._foreach_mul_.ScalarList(tensors, [2.0, 3.0]) is None
    assert [x.tolist() for x in tensors] == ([[2], [3, 3]] if right else [[3], [2, 2]])
    assert (report.hits, len(report.mismatches)) == ({"_foreach_mul_.ScalarList": 1}, 0 if right else 1)


def test_plain_functions_take_and_return_lists(block, device):
    extend.function("index.Tensor")(lambda x, indices: x.index_select(len(indices) - 1, indices[-1]))
    extend.function("_foreach_mul.ScalarList")(lambda tensors, factors: list(map(torch.mul, tensors, factors)))
    x, columns = torch.randn(4, 4, device=device), torch.tensor([3, 0, 0], device=device)
    with block(include=["index.Tensor", "_foreach_mul.ScalarList"], strict=True, check=True) as report:
        results = x[:, columns], torch._foreach_mul([x, x], [2, 0.5])
    assert_identical(results, (x[:, columns], [x * 2, x / 2]))
    assert (report.hits, report.mismatches) == ({"index.Tensor": 1, "_foreach_mul.ScalarList": 1}, [])


def test_strict_mode_leaves_a_list_unwritten(block, x):
    @extend.planner("_foreach_neg_")
    def refuse(plan, tensors):
        raise extend.Unsupported("not yet")

    with block(strict=True), pytest.raises(StrictError, match="not yet"):
        torch._foreach_neg_([x])
    assert x.eq(1).all()


def test_lists_have_typical_calls():
    def index(plan, x, indices):
        assert [item.dtype for item in indices] == [torch.int64]
        return OPS["neg"].planner(plan, x)

    for op in (Op("_foreach_mul.ScalarList", scale_each, ()), Op("index.Tensor", index, ())):
        assert len(kernels_of(op, "sm_90", (7, 9), torch.float32)) == 1


def test_atomics_are_declined_whenever_deterministic_mode_is_on(block, x):
    extend.planner("neg")(lambda plan, x: plan.uses_atomics() or extend.elementwise(plan, negated, [x], x.dtype))
    with block(include="neg", strict=True) as report:
        for mode in (True, False, True, False):
            torch.use_deterministic_algorithms(mode, warn_only=True)
            try:
                assert (-x).tolist() == [[-1] * 8] * 4
            finally:
                torch.use_deterministic_algorithms(False)
    assert (report.hits, report.fallbacks) == ({"neg": 2}, {("neg", "deterministic mode"): 2})


def test_calls_run_in_order_among_launches_and_stay_native(block, device):
    @extend.planner("flip")
    def descending(plan, x, dims):
        negative = extend.elementwise(plan, negated, [x], x.dtype)
        values, order = plan.call(aten.sort.stable, negative, stable=True, results=[like(x), None])
        assert order is None
        plan.call(aten.mul_.Tensor, values, 2)
        return extend.elementwise(plan, negated, [values], x.dtype)

    x = torch.randn(3, 9, device=device)
    with block(strict=True) as report:
        result = x.flip(1)
    assert_identical(result, 2 * x.sort(descending=True).values)
    assert (report.hits, report.fallbacks) == ({"flip": 1}, {})


def test_views_scalars_lists_and_written_arguments(block, device):
    @extend.planner("hardshrink")
    def mixture(plan, x, number):
        out = plan.allocate(x.dtype, x.shape)
        left, right = x.narrow(1, 0, 3), x.narrow(1, 3, 3)
        plan.call(aten.add.out, left, right, alpha=number, out=out.narrow(1, 3, 3))
        plan.call(aten.mul.out, left, number, out=out.narrow(1, 0, 3))
        plan.call(aten._foreach_add_.ScalarList, [out.narrow(0, 0, 1), out.narrow(0, 1, 1)], [number, 100])
        plan.call(aten.bitwise_xor_.Scalar, out.narrow(0, 3, 1).retyped(torch.int32), -(2**31))
        (total,) = plan.call(aten.sum.dim_IntList, x, [0], dtype=torch.float16, results=[(torch.float16, (6,), None)])
        plan.call(aten.copy_.default, out.narrow(0, 2, 1), total)
        return out

    x = torch.arange(30.0, device=device).view(5, 6)[1:]
    for number in (2.0, -3.0):
        with block(include="hardshrink", strict=True):
            result = aten.hardshrink(x, number)
        rows = torch.cat([x[:, :3] * number, x[:, :3] + number * x[:, 3:]], 1)
        assert_identical(result, torch.stack([rows[0] + number, rows[1] + 100, x.sum(0), -rows[3]]))


def test_results_get_the_promised_layout(block, device):
    @extend.planner("flip")
    def pieces(plan, x, dims):
        row = x.narrow(0, 0, 1)
        layouts = [None, like(row, (99, 1)), None, None, like(row, (1, 1))]
        _, unaligned, _, _, aligned = plan.call(aten.split.Tensor, x, 1, results=layouts)
        plan.call(aten.mul.out, unaligned, aligned, out=(product := plan.allocate(x.dtype, row.shape)))
        return plan.call(aten.add.Tensor, x, product, results=[like(x, (1, 5))])

    x = torch.randn(5, 3, device=device)
    with block(include="flip", strict=True):
        result = x.flip(0)
    assert_identical(result, (x + x[1] * x[4]).t().contiguous().t())


def test_a_call_is_below_autograd_and_autocast(block, device):
    extend.planner("neg")(lambda plan, x: plan.call(aten.mm.default, x, x, results=[like(x)]))
    x = torch.randn(4, 4, device=device, requires_grad=True)
    with block(include="neg", strict=True), torch.autocast(device.type, torch.bfloat16):
        result = -x
    assert torch.equal(result, x @ x) and result.grad_fn.name() == "NegBackward0"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plan, x: plan.call(aten.mm.default, x, x, results=[like(x)]), "shapes cannot be multiplied"),
        (lambda plan, x: plan.call(aten.sum.default, x, results=[like(x)]), "not of the planned dtype and shape"),
        (lambda plan, x: plan.call(aten.abs.default, x, results=[None, like(x)])[1], "not of the planned dtype"),
        (lambda plan, x: plan.call(aten.abs.default, x.view(x.shape, x.strides, 9), results=[like(x)]), "of bounds"),
    ],
)
def test_an_error_in_a_call_is_raised_and_the_block_goes_on(call, message, block, x):
    extend.planner("neg")(call)
    with block() as report:
        with pytest.raises(RuntimeError, match=message):
            x.neg()
        x + x
    assert report.hits == {"add.Tensor": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plan, x: plan.call(aten.abs, x, results=[like(x)]), "not an overload"),
        (lambda plan, x: plan.call(aten.mm.default, x, results=[like(x)]), "do not fit aten::mm"),
        (lambda plan, x: plan.call(aten.abs_.default, x, results=[like(x)]), "writes to 'self'"),
    ],
)
def test_a_wrong_call_is_refused_before_it_runs(call, message, block, x, recwarn):
    extend.planner("neg")(call)
    with block(strict=True), pytest.raises(StrictError, match=message):
        x.neg()


@pytest.fixture
def watch():
    """An op that notes which of the storages it has been given are still alive, and fails when asked to."""
    storages, alive = [], []

    def note(x, fail):
        storages.append(weakref.ref(x.untyped_storage()))
        alive.append([storage() is not None for storage in storages])
        if fail:
            raise ValueError("as asked")

    with torch.library._scoped_library("xpu_extension_test", "FRAGMENT") as library:
        library.define("watch(Tensor x, bool fail) -> ()")
        library.impl("watch", note, "CompositeExplicitAutograd")
        yield torch.ops.xpu_extension_test.watch.default, storages, alive


def test_buffers_live_from_their_first_step_to_their_last_or_to_an_error(watch, block, x):
    op, storages, alive = watch

    @extend.planner("neg")
    def steps(plan, x):
        first, second, third = (plan.allocate(x.dtype, x.shape) for _ in range(3))
        for buffer in (first, second, first, third):
            plan.call(op, buffer, buffer is third)
        return third

    with block(include="neg"), pytest.raises(ValueError, match="as asked"):
        x.neg()
    gc.collect()
    assert alive == [[True], [True, True], [True, False, True], [False, False, False, True]]
    assert not any(storage() for storage in storages)


def test_a_result_may_be_a_view(block, x, monkeypatch):
    def inner(plan, x):
        return OPS["neg"].planner(plan, x).narrow(1, 2, 3)

    monkeypatch.setitem(OPS, "sign", Op("sign", inner, ()))
    with block(strict=True) as report:
        result = x.sign()
    assert (result.shape, result.stride(), result.storage_offset(), report.hits) == ((4, 3), (8, 1), 2, {"sign": 1})
