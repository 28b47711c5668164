"""Each launcher's autograd node for our own ops, and the C++ launcher's memory of shortcuts and of what to save."""

import functools
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from tests.launchers import shared_launcher, using
from xpu_extension import norm_multiply_dropout
from xpu_extension._custom_ops.activation import Form, activation
from xpu_extension._custom_ops.norms import row_norm

OPS = {
    "cross_entropy": lambda x, w: F.cross_entropy(x * w, torch.zeros_like(x[:, 0], dtype=torch.int64)),
    "affine_instance_norm": lambda x, w: F.instance_norm(x.expand(1, 4, 4), weight=w, bias=w + 1),
    "fused_activation": lambda x, w: activation(x, w.expand_as(x), Form("linear", 1.0), x.dtype),
    "fused_norm": lambda x, w: row_norm(x, w, None, 1e-5, x.dtype, 1, True, False),
    "norm_multiply_dropout": lambda x, w: norm_multiply_dropout(x, x.cos(), w, None, 0.1),
}
each_op = pytest.mark.parametrize("name", OPS)


@pytest.fixture
def args(device):
    return [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in ((4, 4), (4,))]


def gradients(name, args, **options):
    y = OPS[name](*args)
    return torch.autograd.grad(y, [one for one in args if one.requires_grad], y.detach().cos(), **options)


@each_op
@pytest.mark.usefixtures("each_launcher")
def test_first_and_second_gradients_for_each_input_that_needs_one(name, args, block):
    def both_orders(inputs):
        again = gradients(name, inputs, create_graph=True)
        return gradients(name, inputs), torch.autograd.grad(
            again[0].sin().sum(), [a for a in inputs if a.requires_grad]
        )

    x, w = args
    for inputs in ((x.detach(), w), (x, w), (x, w.detach())):
        run = both_orders if inputs[0].requires_grad else functools.partial(gradients, name)
        with block(include=[name, f"{name}_backward"], strict=True) as report:
            ours = run(inputs)
        assert report.hits[f"{name}_backward"]
        torch.testing.assert_close(ours, run(inputs))


@each_op
@pytest.mark.usefixtures("each_launcher")
def test_saved_tensors_are_freed_and_guarded(name, args, block):
    with block(include=[name, f"{name}_backward"]):
        x = args[0].clone()
        y, alive = OPS[name](x, args[1]), weakref.ref(x.untyped_storage())
        del x
        y.sum().backward()
        assert alive() is None
        with pytest.raises(RuntimeError, match="a second time"):
            y.sum().backward()
        if name == "cross_entropy":
            y = F.cross_entropy(args[0], x := torch.arange(4, device=y.device))
        else:
            y = OPS[name](x := args[0].clone(), args[1])
        x.mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.sum().backward()


@pytest.mark.usefixtures("each_launcher")
def test_one_tensor_given_twice_does_not_stand_for_two(args, block, device):
    x, other = args[0], torch.randn_like(args[0], requires_grad=True)

    def gradient(up):
        return torch.autograd.grad(activation(x, up, Form("linear", 1.25), x.dtype).sum(), (x, up))

    with block(include=["fused_activation", "fused_activation_backward"], strict=True):
        ours = gradient(x), gradient(other), gradient(x)
    torch.testing.assert_close(ours, (gradient(x), gradient(other), gradient(x)))


@pytest.mark.usefixtures("each_launcher")
def test_a_shortcut_follows_autocast_grad_mode_and_each_option(block, device):
    x, target = torch.randn(4, 8, device=device).bfloat16().requires_grad_(), torch.arange(4, device=device)

    def losses():
        found = [F.cross_entropy(x, target, **option) for option in ({}, {"label_smoothing": 0.5}, {"ignore_index": 1})]
        with torch.no_grad():
            found.append(F.cross_entropy(x, target))
        with torch.autocast(device.type, torch.bfloat16):
            return [*found, F.cross_entropy(x, target)]

    with block(strict=True) as report:
        ours = losses() + losses()
    assert report.hits["cross_entropy"] == len(ours)
    torch.testing.assert_close(ours, losses() * 2, rtol=0.02, atol=0)
    assert [loss.requires_grad for loss in ours] == [loss.requires_grad for loss in losses() * 2]


@pytest.mark.usefixtures("each_launcher")
def test_a_dual_gradient_reaches_the_decomposition(args, block):
    def tangent():
        y = OPS["fused_norm"](*args)
        with forward_ad.dual_level():
            (gradient,) = torch.autograd.grad(y, args[0], forward_ad.make_dual(y.detach(), y.detach().cos()))
            return forward_ad.unpack_dual(gradient).tangent

    with block(include="fused_norm"):
        ours = tangent()
    torch.testing.assert_close(ours, gradients("fused_norm", args)[0])


@each_op
def test_a_known_call_runs_no_python_for_its_gradient_in_cpp(name, args, block, device):
    entered = set()

    def note(frame, event, _):
        if event == "call" and "xpu_extension" in frame.f_code.co_filename:
            entered.add(frame.f_code.co_name)

    with using(shared_launcher("cpp", device.type)), block(strict=True) as report:
        for _ in range(2):  # the first call of a standalone op installs it
            gradients(name, args)
        with torch.autograd.set_multithreading_enabled(False):
            sys.setprofile(note)
            try:
                gradients(name, args)
            finally:
                sys.setprofile(None)
    assert report.hits[f"{name}_backward"] == 3
    assert not entered & {"route", "_arguments", "save", "_save", "differentiate", "backward", "_plan"}


@pytest.mark.parametrize("name", ["affine_instance_norm", "norm_multiply_dropout"])
def test_compiled_autograd_follows_the_cpp_node(name, args, block, device):
    torch.compiler.reset()
    expected = gradients(name, args)
    with using(shared_launcher("cpp", device.type)):
        with block(include=name):
            y = OPS[name](*args)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            y.backward(y.detach().cos())
    torch.testing.assert_close(tuple(one.grad for one in args), expected)
