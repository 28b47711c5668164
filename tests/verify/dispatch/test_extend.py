"""Kernels registered from outside the package."""

import pathlib
import runpy

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import xpu_extension
from xpu_extension import StrictError, extend

ROOT = pathlib.Path(__file__).parents[3]
pytestmark = pytest.mark.usefixtures("each_launcher", "registry")


@triton.jit
def shrink(x):
    return x - tl.minimum(tl.maximum(x, -0.5), 0.5)


def plan_shrink(plan, x, width):
    if width != 0.5:
        raise extend.Decline("another width")
    return extend.elementwise(plan, shrink, [x], x.dtype)


def register_shrink(**options):
    extend.planner("softshrink", keyed="lambd", **options)(plan_shrink)


def test_a_planner_gets_selection_fallback_and_gradients(block, device):
    register_shrink()
    x = (8 * torch.randn(5, 7, device=device)).t().requires_grad_()
    with block(strict=True, check=True) as report:
        served, declined = F.softshrink(x), F.softshrink(x, 1)
    with block(exclude="softshrink") as excluding:
        F.softshrink(x)
    with block(include="add") as including:
        F.softshrink(x)
    assert (report.hits, report.fallbacks) == ({"softshrink": 1}, {("softshrink", "another width"): 1})
    assert not (report.mismatches or excluding.hits or including.hits)
    assert "softshrink" in xpu_extension.registered_ops()
    torch.testing.assert_close((served, declined), (F.softshrink(x), F.softshrink(x, 1)), check_stride=True)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (served, F.softshrink(x))))


def test_registering_and_unregistering_reach_an_open_block(block, x):
    with block(include="add") as narrow:
        register_shrink()
        F.softshrink(x)
    with block() as report:
        extend.unregister("softshrink")
        F.softshrink(x)
        register_shrink()
        F.softshrink(x)
    assert (report.hits, narrow.hits) == ({"softshrink": 1}, {})


def test_a_function_replaces_a_built_in_op_until_it_is_unregistered(block, x):
    calls = []

    def add(a, b, *, alpha=1):
        calls.append((b, alpha))
        return torch.add(a, b, alpha=alpha)  # native, or this would never end

    with block() as report:
        before = x + 2
        extend.function("aten::add.Tensor")(add)
        during = torch.add(x, 1, alpha=2)
        extend.unregister("add.Tensor")
        after = x + 2
    assert calls == [(1, 2)]
    assert report.hits == {"add.Tensor": 3}
    assert before.tolist() == during.tolist() == after.tolist() == [[3.0] * 8] * 4


@pytest.mark.parametrize(
    ("overload", "call"),
    [
        ("sort.stable", lambda x: x.sort(stable=True, dim=0)),
        ("index.Tensor", lambda x: x[:, torch.arange(3, device=x.device)]),
        ("cumsum", lambda x: x.cumsum(0, dtype=torch.float64)),
        ("tanh_", lambda x: x.tanh_()),
        ("equal", lambda x: torch.equal(x, x)),
        ("_foreach_neg", lambda x: torch._foreach_neg([x, x])),
        ("_foreach_abs_", lambda x: (torch._foreach_abs_([x]), x)[1]),
    ],
)
def test_a_function_takes_any_schema(overload, call, block, device):
    packet, _, variant = overload.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), variant or "default")
    extend.function(op)(lambda *args, **kwargs: op(*args, **kwargs))
    x = torch.randn(4, 5, device=device)
    expected = call(x.clone())
    with block(include=overload, strict=True, check=True) as report:
        result = call(x)
    assert report.hits == {overload: 1} and not report.mismatches
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


def raising(error):
    def kernel(*args):
        raise error

    return kernel


@pytest.mark.parametrize("register", [extend.function, extend.planner])
def test_declined_and_unsupported_calls(register, block, x):
    register("tanh")(raising(extend.Decline("not today")))
    register("sin")(raising(extend.Unsupported("no kernel")))
    with block(strict=True) as report:
        result = x.tanh()
        with pytest.raises(StrictError, match="no kernel"):
            x.sin()
    assert torch.equal(result, x.tanh())
    assert report.fallbacks == {("tanh", "not today"): 1, ("sin", "no kernel"): 1}


def test_an_error_falls_back_unless_an_argument_may_be_half_written(block, x, request):
    extend.function("tanh")(raising(KeyError(request.node.name)))
    extend.function("tanh_")(raising(KeyError("in place")))
    with block() as report:
        with pytest.warns(RuntimeWarning, match="tanh raised an error"):
            result = x.tanh()
        with pytest.raises(KeyError, match="in place"):
            x.tanh_()
    assert torch.equal(result, x.tanh())
    assert report.fallbacks == {("tanh", "kernel raised an error"): 1}


@pytest.mark.parametrize(("overload", "returned"), [("tanh", None), ("frexp.Tensor", ())])
def test_a_function_must_return_the_results(overload, returned, block, x):
    extend.function(overload)(lambda x: returned)
    with block(), pytest.raises(TypeError, match=overload):
        getattr(torch, overload.partition(".")[0])(x)


def test_a_kernel_for_another_device_leaves_this_one_as_it_was(block, x):
    register_shrink(device="xpu")
    extend.function("add.Tensor", device="xpu")(raising(extend.Decline("reached")))
    with block() as report:
        F.softshrink(x + x)
    assert (report.hits, report.fallbacks) == ({"add.Tensor": 1}, {})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: extend.function("hardswsh"), ValueError, "Nearest: hardswish"),
        (lambda: extend.planner("add"), ValueError, r"Its op has: .*add\.Tensor"),
        (lambda: extend.function("layer_norm"), ValueError, "lose its gradients"),
        (lambda: extend.planner("linear"), ValueError, "lose its gradients"),
        (lambda: extend.planner("_local_scalar_dense"), ValueError, "Use extend.function"),
        (lambda: extend.planner("t"), ValueError, "returns a view"),
        (lambda: extend.planner("softshrink", keyed="low"), ValueError, "It has: lambd"),
        (lambda: extend.planner(plan_shrink), TypeError, "name the overload"),
        (lambda: extend.function("tanh")(3), TypeError, "callable"),
        (lambda: extend.function("tanh", device="gpu"), ValueError, "device type"),
        (lambda: extend.unregister("add.Tensor"), ValueError, "no kernel of yours"),
    ],
)
def test_refused(call, error, message):
    before = xpu_extension.registered_ops()
    with pytest.raises(error, match=message):
        call()
    assert xpu_extension.registered_ops() == before


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "softshrink.py"))
    assert "none differed" in capsys.readouterr().out
