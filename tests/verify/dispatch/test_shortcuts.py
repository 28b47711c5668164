"""A shortcut through a composite op is taken on ordinary eager calls, and changes nothing else."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.verify.accuracy import assert_accurate
from tests.verify.base_op.norm.test_instance_norm import AFFINE_HITS, SMALL
from tests.verify.compare import Case, check, each, error_of
from tests.verify.inputs import Input, replicate
from tests.verify.reference import moved

FORWARD, BACKWARD = AFFINE_HITS
X, PARAMETER = Input(SMALL, grad=True), Input(SMALL[1:2], grad=True)
ARGS = X, PARAMETER, PARAMETER, Input(SMALL)


def norm(x, weight, bias):
    return F.instance_norm(x, weight=weight, bias=bias)


def both_passes(x, weight, bias, upstream, forward=norm):
    y = forward(x, weight, bias)
    return y, torch.autograd.grad(y, (x, weight, bias), upstream)


def stepping_before_backward(x, weight, bias, upstream):
    stepped = weight.clone()
    y = norm(x, stepped, bias)
    stepped.detach().mul_(2)
    return torch.autograd.grad(y, (x, weight, bias), upstream)


def checkpointed(*args):
    return checkpoint(norm, *args, use_reentrant=False)


def checkpointed_reentrantly(x, weight, bias, upstream):
    checkpoint(norm, x, weight, bias, use_reentrant=True).backward(upstream)
    return x.grad, weight.grad, bias.grad


def autocast(x, weight, bias):
    with torch.autocast(x.device.type, torch.bfloat16):
        return norm(x, weight, bias)


@each(
    [
        Case("no_grad", (FORWARD,), torch.no_grad()(norm), ARGS[:3]),
        Case("inference_mode", (FORWARD,), torch.inference_mode()(norm), ARGS[:3]),
        Case("a step before backward", AFFINE_HITS, stepping_before_backward, ARGS),
        Case("reentrant checkpoint", AFFINE_HITS, checkpointed_reentrantly, ARGS),
        Case("in-place ReLU", AFFINE_HITS, lambda *args: both_passes(*args, lambda *a: norm(*a).relu_()), ARGS),
        Case("autocast", (FORWARD,), autocast, (Input(SMALL, torch.bfloat16), PARAMETER, PARAMETER)),
    ]
)
@pytest.mark.usefixtures("each_launcher")
def test_taken_under(case, device):
    check(case, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("served", AFFINE_HITS)
def test_one_pass_on_pytorchs_kernels(served, dtype, block, device):
    """The backward pass comes after the block, or the forward one finds no kernel."""

    def draw():
        args = [arg.build(device).detach().to(dtype).requires_grad_() for arg in ARGS]
        with block(served == FORWARD, include=AFFINE_HITS, strict=True) as forward_report:
            y = (
                norm(*args[:3])
                if served == FORWARD
                else torch.ops.xpu_extension.affine_instance_norm(*args[:3], 1e-5)[0]
            )
        with block(served == BACKWARD, include=AFFINE_HITS, strict=True) as backward_report:
            gradients = torch.autograd.grad(y, args[:3], args[3])
        assert forward_report.hits + backward_report.hits == {served: 1}
        return moved(((y, gradients), both_passes(*args), both_passes(*replicate(args, widen=True))))

    assert_accurate(*draw(), redraw=draw)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.namespace == "aten"
        return func(*args, **kwargs or {})


def under_a_mode(*args):
    with Watching():
        return both_passes(*args)


def on_another_thread(*args, call=both_passes):
    with ThreadPoolExecutor() as pool:
        return pool.submit(call, *args).result()


def compiled(*args):
    torch.compiler.reset()
    return both_passes(*args, torch.compile(norm, backend="aot_eager", fullgraph=True))


STEPPING_ASIDE = {
    "mode": under_a_mode,
    "thread": on_another_thread,
    "compile": compiled,
    "checkpoint": lambda *args: both_passes(*args, checkpointed),
    "vmap": lambda x, weight, bias, _: torch.vmap(norm, (0, None, None))(x[:, None], weight, bias),
    "grad": lambda *args: torch.func.grad(lambda x: (norm(x, *args[1:3]) * args[3]).sum())(args[0]),
    "jvp": lambda *args: torch.func.jvp(lambda x: norm(x, *args[1:3]), args[:1], args[3:]),
}


@pytest.mark.parametrize("name", STEPPING_ASIDE)
def test_not_taken_under(name, block, device):
    args = [arg.build(device) for arg in ARGS]
    with block(include=AFFINE_HITS, strict=True) as report:
        ours = STEPPING_ASIDE[name](*args)
    assert not report.hits
    torch.testing.assert_close(ours, STEPPING_ASIDE[name](*args))


@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_a_checkpoint_across_the_edge_of_a_block(inside, block, device):
    args = [arg.build(device) for arg in ARGS]
    with block(inside == "forward", strict=True) as forward_report:
        y = checkpointed(*args[:3])
    with block(inside == "backward", strict=True) as backward_report:
        gradients = torch.autograd.grad(y, args[:3], args[3])
    assert forward_report.hits["instance_norm"] + backward_report.hits["instance_norm"] == 1
    torch.testing.assert_close((y, gradients), both_passes(*args), rtol=1e-4, atol=1e-4)


def test_an_exported_graph_is_unchanged(block, device):
    module, x = torch.nn.InstanceNorm2d(SMALL[1], affine=True, device=device), X.build(device)

    def export():
        return torch.export.export(module, (x,)).run_decompositions().graph_module.code

    with block():
        inside = export()
    assert inside == export()


@pytest.mark.parametrize("options", [{"include": "add"}, {"exclude": "instance_norm"}], ids=str)
def test_not_taken_unless_selected(options, block, device):
    with block(**options) as report:
        y = norm(*(arg.build(device) for arg in ARGS[:3]))
    assert not report.hits["instance_norm"]
    assert y.grad_fn.name().startswith("View")


@each(
    [
        Case("wrong weight size", (), norm, (X, Input((5,)), PARAMETER)),
        Case("wrong bias size", (), norm, (X, PARAMETER, Input((5,)))),
        Case("fp64 parameters", (), norm, (X, *[Input(SMALL[1:2], torch.float64)] * 2)),
        Case("integers", (), norm, (Input(SMALL, torch.int32), *[Input(SMALL[1:2], torch.int32)] * 2)),
        Case("no statistics", (), lambda x, w, b: F.instance_norm(x, None, None, w, b, False), ARGS[:3]),
    ]
)
def test_invalid_calls_raise_pytorchs_error(case, block, device):
    args = case.build(device)
    with block(strict=True) as report:
        error = error_of(case.call, args)
    assert error and error == error_of(case.call, args)
    assert not report.hits["instance_norm"]


def test_the_ops_pass_opcheck(device):
    x, weight, bias, upstream = (arg.build(device).detach() for arg in ARGS)
    forward, backward = (getattr(torch.ops.xpu_extension, name).default for name in AFFINE_HITS)
    _, mean, rstd, weights = forward(x, weight, bias, 1e-5)
    for op, args in (
        (forward, (x, weight, bias, 1e-5)),
        (backward, (upstream, x, weights, mean, rstd, 1e-5, [True] * 3)),
    ):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
