"""Tensor subclasses see what they saw before, and a tensor without memory reaches no kernel."""

from typing import ClassVar

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tests import launchers
from tests.verify.fresh_process import run_in_fresh_process
from tests.verify.small_model import BACKWARD, EVERYTHING, FORWARD, build, check_model, step

each_launcher = pytest.mark.usefixtures("each_launcher")


class Recorded(torch.Tensor):
    calls: ClassVar[list] = []

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.calls.append(function)
        return super().__torch_function__(function, types, args, kwargs)


class Recording(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append(function)
        return function(*args, **kwargs or {})


class Wrapper(torch.Tensor):
    """It has no memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = unwrapped((args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, op(*args, **kwargs))


def unwrapped(tree):
    return tree_map_only(Wrapper, lambda wrapper: wrapper.inner, tree)


@each_launcher
def test_a_torch_function_subclass_sees_the_same_calls(device):
    seen = []

    def run(model, x, labels):
        Recorded.calls = []
        loss = model(x.as_subclass(Recorded), labels)
        loss.backward()
        seen.append(list(Recorded.calls))
        assert type(loss) is Recorded
        return loss.as_subclass(torch.Tensor), x.grad

    check_model(run, EVERYTHING, device)
    assert seen[0] == seen[1]


@each_launcher
def test_a_torch_function_mode_sees_the_same_calls(device):
    seen = []

    def run(*args):
        with Recording() as mode:
            results = step(*args)
        seen.append(mode.calls)
        return results

    check_model(run, EVERYTHING, device)
    assert seen[0] == seen[1]


@each_launcher
def test_the_tensors_inside_a_wrapper_subclass_are_served(device):
    def run(model, x, labels):
        wrapped = Wrapper(x.detach()).requires_grad_()
        loss = model(wrapped, labels)
        gradients = torch.autograd.grad(loss, [wrapped, *model.parameters()])
        assert type(loss) is type(gradients[0]) is Wrapper
        return unwrapped((loss, gradients))

    check_model(run, FORWARD + BACKWARD, device)


@each_launcher
def test_a_step_on_fake_tensors_reaches_no_kernel(block, device):
    def layouts(tree):
        return tree_map_only(torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype, t.device), tree)

    model, x, labels = build(device)
    mode = FakeTensorMode()
    parameters, batch = tree_map_only(torch.Tensor, mode.from_tensor, (dict(model.named_parameters()), (x, labels)))
    with block(strict=True) as report, mode:
        loss = torch.func.functional_call(model, parameters, batch)
        fakes = loss, *torch.autograd.grad(loss, batch[0])
    assert not report.hits
    assert layouts(fakes) == layouts(step(model, x, labels)[:2])


def test_a_parameter_whose_storage_was_freed_raises_pytorchs_error(device):
    """FSDP frees the storage behind its parameters between uses. A kernel that read it would end the process."""

    def use_freed_weights(device):
        import itertools

        import torch

        from tests.launchers import NAMES, shared_launcher, using
        from tests.verify.compare import error_of
        from xpu_extension import use_open_triton

        for name, offset in itertools.product(NAMES, (0, 32)):
            x, flat = torch.randn(16, 32, device=device), torch.ones(64, device=device)
            args, storage = (x, (32,), flat[offset : offset + 32]), flat.untyped_storage()
            block = use_open_triton(include="layer_norm", device=device, strict=True)
            with using(shared_launcher(name, device)), block as report:
                before = torch.layer_norm(*args)
                storage.resize_(0)
                error = error_of(torch.layer_norm, args)
                storage.resize_(flat.nbytes)
                flat.fill_(2)
                after = torch.layer_norm(*args)
            assert report.hits == {"native_layer_norm": 2}
            torch.testing.assert_close(after, 2 * before)
            storage.resize_(0)
            assert error and error == error_of(torch.layer_norm, args)

    for name in launchers.NAMES:
        launchers.shared_launcher(name, device.type)  # skips the test where one cannot be had
    run_in_fresh_process(use_freed_weights, device.type)
