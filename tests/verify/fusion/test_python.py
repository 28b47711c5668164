"""Whatever Python a forward runs is either followed exactly, or leaves the module alone with a reason."""

import collections
import contextlib
import enum
import functools
import math
import os
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from tests.verify.fusion.compare import assert_close, fused_ops, step
from tests.verify.fusion.modules import EPS, WIDTH, mlp_with, norm_with, rms, rows
from xpu_extension import fuse
from xpu_extension._fusion import forward, program

OTHER = 0.5
THIS = sys.modules[__name__]
FLAG, TABLE, LOCAL = False, {"on": False}, threading.local()
SETTINGS, SENTINEL, MADE = types.SimpleNamespace(on=False), types.SimpleNamespace(), collections.defaultdict(bool)


class Kind(enum.Enum):
    PLAIN = "plain"
    OTHER = "other"


class Computing:
    on = False

    @property
    def by_property(self):
        return self.on

    def __getattr__(self, name):
        if name != "by_getattr":
            raise AttributeError(name)
        return self.on

    def __getattribute__(self, name):
        return super().__getattribute__("on" if name == "by_alias" else name)


def helper(on=False):
    return on


def asking(test):
    """A norm with another eps whenever `test(self, x)` is true."""
    module = norm_with(lambda self, x: rms(x, OTHER if test(self, x) else EPS) * self.weight)
    vars(module).update(kind=Kind.PLAIN, name="on", number=1, zero=0.0, items=[1], owner=types.SimpleNamespace())
    module.config, type(module).shared = Computing(), False
    return module


def run_both_ways(module, x):
    """Returns the report, once the result and the gradients are those of the original forward."""
    with fused_ops(x.device) as report:
        ours = step(module, x)
    assert_close(ours, step(module, x))
    return report


def sets(path, value):
    owner, _, name = path.rpartition(".")
    return lambda module, patch: patch.setattr(
        functools.reduce(getattr, filter(None, [owner]), module), name, value, False
    )


def patches(*args):
    return lambda module, patch: patch.setattr(*args, raising=False)


FOLLOWED = {
    "is an enum": (lambda self, x: self.kind is Kind.OTHER, sets("kind", Kind.OTHER)),
    "equals an enum": (lambda self, x: self.kind == Kind.OTHER, sets("kind", Kind.OTHER)),
    "an enum's value": (lambda self, x: self.kind.value == "other", sets("kind", Kind.OTHER)),
    "in enums": (lambda self, x: self.kind in (Kind.OTHER, None), sets("kind", Kind.OTHER)),
    "is a sentinel": (lambda self, x: self.owner is SENTINEL, sets("owner", SENTINEL)),
    "is True": (lambda self, x: self.number is True, sets("number", True)),
    "type of a number": (lambda self, x: type(self.number) is float, sets("number", 1.0)),
    "sign of zero": (lambda self, x: math.copysign(1, self.zero) < 0, sets("zero", -0.0)),
    "numpy": (lambda self, x: np.sqrt(self.number) > np.pi, sets("number", np.float64(16))),
    "type of a weight": (
        lambda self, x: type(self.bias) is Tensor,
        lambda module, patch: patch.setitem(vars(module), "bias", module.bias.detach()),
    ),
    "instance of Parameter": (
        lambda self, x: not isinstance(self.bias, nn.Parameter),
        lambda module, patch: patch.setitem(vars(module), "bias", module.bias.detach()),
    ),
    "attribute of a weight": (lambda self, x: getattr(self.weight, "on", False), sets("weight.on", True)),
    "missing attribute": (lambda self, x: hasattr(self, "late"), sets("late", nn.Identity())),
    "class attribute": (lambda self, x: type(self).shared, sets("__class__.shared", True)),
    "computed name": (lambda self, x: getattr(SETTINGS, self.name.lower()), patches(SETTINGS, "on", True)),
    "odd name": (lambda self, x: getattr(self, "it's on\n", False), sets("it's on\n", True)),
    "__dict__": (lambda self, x: "late" in self.__dict__, sets("late", 1)),
    "property": (lambda self, x: self.config.by_property, sets("config.on", True)),
    "__getattr__": (lambda self, x: self.config.by_getattr, sets("config.on", True)),
    "__getattribute__": (lambda self, x: self.config.by_alias, sets("config.on", True)),
    "list": (lambda self, x: sum(one for one in self.items) > 1, lambda module, patch: module.items.append(1)),
    "dict": (lambda self, x: TABLE.get("on"), lambda module, patch: patch.setitem(TABLE, "on", True)),
    "global": (lambda self, x: FLAG, patches(THIS, "FLAG", True)),
    "shadowed builtin": (lambda self, x: abs(0), patches(THIS, "abs", lambda number: 1)),
    "default": (lambda self, x: helper(), patches(helper, "__defaults__", (True,))),
    "reloaded code": (lambda self, x: helper(), patches(helper, "__code__", (lambda on: True).__code__)),
    "thread-local": (lambda self, x: getattr(LOCAL, "on", False), patches(LOCAL, "on", True)),
    "patched math": (lambda self, x: math.floor(0.5), patches(math, "floor", lambda number: int(number + 1))),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_read_is_followed_when_it_changes(name, device, monkeypatch):
    test, change = FOLLOWED[name]
    module, x = asking(test).to(device), rows(device)
    assert fuse(module) and not test(module, x)
    assert run_both_ways(module, x).hits["fused_norm"] == 1
    with monkeypatch.context() as patch:
        change(module, patch)
        assert test(module, x)
        with fused_ops(device) as report:
            y = module(x)
    torch.testing.assert_close(y, rms(x, OTHER) * module.weight)
    assert report.hits["fused_norm"] == 1


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("test", "setting"),
    [
        (lambda self, x: torch.is_inference_mode_enabled(), lambda device: torch.inference_mode()),
        (lambda self, x: not torch.is_grad_enabled(), lambda device: torch.no_grad()),
        (lambda self, x: torch.get_default_dtype() is torch.float64, lambda device: default_dtype(torch.float64)),
        (lambda self, x: torch.tensor(1.0).dtype == torch.float64, lambda device: default_dtype(torch.float64)),
        (lambda self, x: torch.is_autocast_enabled(x.device.type), lambda device: torch.autocast(device.type)),
    ],
    ids=["inference", "grad", "default dtype", "a constant's dtype", "autocast"],
)
def test_a_setting_is_followed_when_it_changes(test, setting, device):
    module, x = asking(test).to(device), rows(device)
    assert fuse(module)
    for eps, context in ((EPS, contextlib.nullcontext()), (OTHER, setting(device))):
        with fused_ops(device) as report, context:
            torch.testing.assert_close(module(x), rms(x, eps) * module.weight)
        assert report.hits["fused_norm"] == 1


def catches(self, x):
    try:
        return self.missing
    except AttributeError:
        return False


def imports(self, x):
    import sys

    return sys.flags.isolated


def matches(self, x):
    match self.items:
        case [_]:
            return True


def inside(make):
    def test(self, x):
        with make():
            return False

    return test


REFUSED = {
    "tensors by is": (lambda self, x: x.float() is x, "uses `is`"),
    "modules by is": (lambda self, x: self.config is self.owner, "uses `is`"),
    "a size by is": (lambda self, x: x.shape[-1] is WIDTH, "compare a size"),
    "id": (lambda self, x: id(self.weight) == 0, "it calls id"),
    "hash": (lambda self, x: self.kind in {Kind.OTHER}, "hash"),
    "text": (lambda self, x: "Parameter" in f"{self.weight}", "__format__"),
    "class of a cast weight": (lambda self, x: type(self.weight.float()) is Tensor, "class of a tensor"),
    "class of a shape": (lambda self, x: isinstance(x.shape, torch.Size), "inspects a size"),
    "attribute of the input": (lambda self, x: hasattr(x, "tag"), "Tensor.tag"),
    "requires_grad": (lambda self, x: x.requires_grad, "Tensor.requires_grad"),
    "environment": (lambda self, x: os.environ.get("NO_SUCH_VARIABLE"), "try statement"),
    "clock": (lambda self, x: time.time() < 0, "it calls time"),
    "thread": (lambda self, x: threading.get_ident() == 0, "it calls get_ident"),
    "globals": (lambda self, x: globals()["FLAG"], "it calls globals"),
    "defaultdict": (lambda self, x: MADE["on"], "items are computed"),
    "backend flag": (lambda self, x: torch.backends.cudnn.deterministic, "deterministic, which is computed"),
    "setter": (lambda self, x: torch.set_default_dtype(torch.float32), "it calls _set_default_dtype"),
    "warning": (lambda self, x: warnings.warn("in forward", stacklevel=1), "it calls warn"),
    "try": (catches, "try statement"),
    "import": (imports, "import statement"),
    "match": (matches, "matches on"),
    "no_grad": (inside(torch.no_grad), "it calls make"),
    "offload": (inside(torch.autograd.graph.save_on_cpu), "it calls make"),
    "autocast on": (inside(lambda: torch.autocast("cpu")), "turns autocast on"),
    "checkpoint": (lambda self, x: checkpoint(torch.sin, x, use_reentrant=False) is None, "test_python.py"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_anything_else_is_left_alone_with_its_line(name):
    test, reason = REFUSED[name]
    module = asking(test)
    found = fuse(module)
    assert not found and "forward" not in vars(module)
    ((_, given),) = found.near_misses
    assert reason in given and (".py:" in given or name == "a size by is")
    assert not MADE


def test_each_thread_has_its_own_thread_local(device):
    module, x, results = asking(lambda self, x: getattr(LOCAL, "on", False)).to(device), rows(device), {}
    fuse(module)

    def run(on):
        LOCAL.on = on
        with fused_ops(device):
            results[on] = module(x)

    for on in (True, False):
        (thread := threading.Thread(target=run, args=[on])).start()
        thread.join()
    torch.testing.assert_close(results, {True: rms(x, OTHER) * module.weight, False: rms(x) * module.weight})


def test_autocast_may_be_turned_off(device):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return rms(x) * self.weight

    module, x = norm_with(forward).to(device), rows(device, torch.bfloat16)
    assert fuse(module.bfloat16())
    with fused_ops(device) as report, torch.autocast(device.type, torch.bfloat16):
        assert module(x).dtype == torch.bfloat16
    assert report.hits["fused_norm"] == 1


def test_an_eps_that_becomes_a_parameter_gets_its_gradient(device):
    module = norm_with(lambda self, x: rms(x, self.eps)).to(device)
    assert fuse(module) and run_both_ways(module, rows(device)).hits
    module.eps = nn.Parameter(torch.tensor(EPS, device=device))
    assert not run_both_ways(module, rows(device)).hits


def test_a_permuted_weight_is_no_view():
    order = list(range(WIDTH))[::-1]
    assert "by their indices" in fuse(norm_with(lambda self, x: rms(x) * self.weight[order])).near_misses[0].reason


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is torch.rsqrt else result


@pytest.mark.parametrize("how", ["mode", "function", "method"])
def test_a_change_to_pytorchs_own_ops_is_seen(how, device, monkeypatch):
    module, x, rsqrt = norm_with(lambda self, x: rms(x)).to(device), rows(device), torch.rsqrt
    assert fuse(module) and run_both_ways(module, x).hits
    if how == "function":
        monkeypatch.setattr(torch, "rsqrt", lambda x: rsqrt(x) * 2)
    elif how == "method":
        monkeypatch.setattr(Tensor, "mean", Tensor.sum)
    with Doubling() if how == "mode" else contextlib.nullcontext():
        report = run_both_ways(module, x)
    assert (report.hits.total(), report.fallbacks.total()) == (0, 1)


def unpacking(self, x):
    batch, length, width = x.shape
    y = self.down(F.silu(self.gate(x.view(batch * length, width))) * self.up(x.view(-1, width)))
    return y.view(batch, length, -1) if length > 0 else y


@pytest.mark.parametrize(
    ("build", "most"),
    [(lambda: mlp_with(unpacking), 1), (lambda: norm_with(lambda self, x: rms(x, 1 / x.size(1))), 4)],
    ids=["only passed on", "used as a number"],
)
def test_lengths_are_traced_once_and_not_without_end(build, most, device, monkeypatch):
    module, traces = build().to(device), []
    assert fuse(module)
    monkeypatch.setattr(forward, "_MOST_PROGRAMS", 4)
    monkeypatch.setattr(program, "Program", lambda *args, make=program.Program: traces.append(args) or make(*args))
    for length in [*range(1, 7)] * 2:
        report = run_both_ways(module, rows(device)[:, :length].contiguous())
        assert bool(report.hits) == (most == 1 or length <= most) != bool(report.fallbacks)
    assert len(traces) == most
