"""Runs one call with and without the overrides and holds the two to the contract."""

import contextlib
import dataclasses
from collections.abc import Callable

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.verify.accuracy import assert_accurate
from tests.verify.inputs import Input, leaves_and_upstream, replicate, short_name, whole_storage
from tests.verify.reference import moved, on_cpu, skip_if_float64
from xpu_extension import use_open_triton


@dataclasses.dataclass(frozen=True)
class Case:
    """One call to compare. `call` returns every tensor that it writes.

    `args` holds `Input`s and plain values, or is a function from the device to the arguments. Pass a dtype as an
    argument, not inside `call`, so that the float64 reference can widen it.
    """

    name: str
    hits: tuple  # the overloads that the call must reach
    call: Callable
    args: tuple | Callable
    exact: bool = False  # bit-identical to native on a GPU
    gpu: bool = False  # too large for the interpreter
    edge: bool = False  # one of the few to run under compute-sanitizer
    atomics: bool = False  # the order of its sums, and so its last bits, may change from call to call
    cpu_call: Callable | None = None  # gives on the CPU what `call` gives on a GPU, if `call` does not

    def build(self, device):
        if callable(self.args):
            args = tuple(self.args(device))
        else:
            args = tuple(arg.build(device) if isinstance(arg, Input) else arg for arg in self.args)
        skip_if_float64(args, torch.get_default_dtype())
        return args


def saving(name, hits, call, shape, parameters):
    """Rows for an op's `SAVING`. `hits` is its forward and its backward, and `call` takes the leaves."""
    return [
        Case(f"{name} {short_name(dtype)}", hits, call, leaves_and_upstream(shape, parameters, dtype))
        for dtype in (torch.float32, torch.bfloat16)
    ]


def each(cases, quick=()):
    """Run the decorated test once for each `case`. Those named in `quick` get that mark."""

    def marks(case):
        flags = {"gpu": case.gpu, "edge": case.edge, "quick": case.name in quick}
        return [getattr(pytest.mark, name) for name in flags if flags[name]]

    return pytest.mark.parametrize("case", [pytest.param(case, id=case.name, marks=marks(case)) for case in cases])


def _run_both_ways(case, args, device, strict):
    """On copies of `args`, which must end with the same metadata. Gives the report, then (results, copies) of each."""
    our_args, native_args = replicate(args), replicate(args)
    with use_open_triton(device=device.type, strict=strict) as report:
        ours = case.call(*our_args)
    native = case.call(*native_args)
    assert _metadata(ours, our_args) == _metadata(native, native_args)
    return report, (ours, our_args), (native, native_args)


def check(case, device):
    """Triton kernels serve the call, and nothing but rounding tells the result from native's."""

    def draw():
        args = case.build(device)
        report, (ours, our_args), (native, _) = _run_both_ways(case, args, device, strict=True)
        assert not report.fallbacks
        assert all(report.hits[name] for name in case.hits), "the Triton kernel did not run"
        _assert_only_results_written(args, our_args, ours)
        if case.exact and device.type != "cpu":
            assert_identical(ours, native)
        return moved((ours, native, _reference(case, args, native, device)))

    assert_accurate(*draw(), redraw=draw)


def _reference(case, args, native, device):
    call, args = case.call, replicate(args, widen=True)
    if on_cpu() and device.type != "cpu":
        if not any(result.is_floating_point() for result in _tensors(native)):
            return native  # integers are held to native's alone, and the CPU raises on some that a GPU takes
        call = case.cpu_call or call
        args = tree_map(lambda arg: "cpu" if _names(arg, device) else arg, args)
    with default_dtype(torch.float64):
        return call(*args)


def _names(arg, device):
    return isinstance(arg, str | torch.device) and str(arg).partition(":")[0] == device.type


def check_declined(case, device, reason, strict=False):
    """PyTorch's own kernel gets the call, and the report says why."""
    report, ours, native = _run_both_ways(case, case.build(device), device, strict)
    assert not report.hits
    assert set(report.fallbacks) == {(overload, reason) for overload in case.hits}
    assert_identical(ours, native)


def check_rejected(case, device):
    """The call raises PyTorch's own error, strict or not, and is counted as a fallback."""
    args = case.build(device)
    expected = error_of(case.call, replicate(args))
    assert expected, "PyTorch accepts this call"
    for strict in (False, True):
        our_args = replicate(args)
        with use_open_triton(device=device.type, strict=strict) as report:
            error = error_of(case.call, our_args)
        assert error == expected
        assert not report.hits
        assert set(case.hits) <= {overload for overload, _ in report.fallbacks}
        _assert_only_results_written(args, our_args, ())


def check_served_or_rejected(case, device):
    """For a call that PyTorch accepts on some devices only."""
    (check_rejected if error_of(case.call, case.build(device)) else check)(case, device)


def gradients(y, inputs, upstream):
    """The gradient of each of `inputs` that requires one."""
    return torch.autograd.grad(
        y, [tensor for tensor in inputs if tensor is not None and tensor.requires_grad], upstream
    )


def error_of(call, args):
    try:
        call(*args)
    except Exception as error:
        return type(error), str(error).partition("\n")[0]
    return None


def repeatable_arguments(case, device):
    """With atomics, floats become -1, 0 and 1, whose sums are exact in any order."""
    args = case.build(device)
    for arg in args if case.atomics else ():
        if isinstance(arg, torch.Tensor) and arg.is_floating_point():
            flat = torch.empty(0, dtype=arg.dtype, device=arg.device).set_(arg.untyped_storage())
            flat.sign_()
    return args


def assert_identical(ours, native):
    """Equal bit for bit, the sign of zero included. Any NaN equals any other."""
    for index, (our, their) in enumerate(zip(_tensors(ours), _tensors(native), strict=True)):
        assert (our.dtype, our.shape) == (their.dtype, their.shape)
        same = (_bytes(our) == _bytes(their)).all(1) | (our.isnan() & their.isnan()).flatten()
        differing = int((~same).sum())
        assert differing == 0, f"output {index} is not bit-identical"


@contextlib.contextmanager
def default_dtype(dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _bytes(tensor):
    """One row of bytes for each element."""
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach().flatten())
    return dense.view(torch.uint8).view(tensor.numel(), tensor.itemsize)


def _metadata(results, args):
    """All that a program can observe of results and arguments besides their values."""
    tensors = _tensors((results, args))
    return [
        {
            "type": (tensor.dtype, tensor.device, tensor.requires_grad),
            "layout": (tuple(tensor.shape), tensor.stride(), tensor.storage_offset()),
            "is": [index for index, other in enumerate(tensors) if other is tensor],
            "aliases": [i for i, other in enumerate(tensors) if other.untyped_storage() is tensor.untyped_storage()],
        }
        for tensor in tensors
    ] + [tensor._version for tensor in _tensors(args) if not tensor.is_inference()]


def _assert_only_results_written(before, after, results):
    for index, (original, arg) in enumerate(zip(_tensors(before), _tensors(after), strict=True)):
        changed = (_bytes(whole_storage(original)) != _bytes(whole_storage(arg))).any(1)
        for result in _tensors(results):
            if result.untyped_storage() is arg.untyped_storage():
                changed.as_strided(result.shape, result.stride(), result.storage_offset()).fill_(False)
        overwritten = int(changed.sum())
        assert overwritten == 0, f"the storage of tensor argument {index} was modified"
