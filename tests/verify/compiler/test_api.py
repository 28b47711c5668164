"""What `compile`, `uncompile` and `explain` take, and what a compiled model still is."""

import copy
import functools
import gc
import inspect
import io
import os
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from tests.verify.compiler.against_eager import (
    GRAPH,
    Gated,
    assert_close,
    check,
    fusing,
    rows,
    step,
    with_compiled_copy,
)
from tests.verify.fresh_process import ROOT, run_in_fresh_process
from tests.verify.fusion.compare import fused_ops
from tests.verify.fusion.modules import Layer
from tests.verify.fusion.modules import rows as layer_rows
from xpu_extension import compile, explain, fuse, uncompile, unfuse, use_open_triton


def gate(x):
    return x.tanh() * x


@compile
def decorated(x):
    return gate(x)


class Holder:
    @compile
    def method(self, x):
        return gate(x)

    def __call__(self, x):
        return gate(x)


def test_a_module_is_changed_in_place_and_back(device, block):
    model = Gated().to(device)
    eager, before = copy.deepcopy(model), set(vars(model))
    assert str(explain(model)).endswith("It is not compiled.")
    assert compile(compile(model)) is model and type(model) is Gated
    assert str(explain(model)).endswith("It has not run since it was compiled.")
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert list(model.state_dict()) == list(eager.state_dict()) and repr(model) == repr(eager)
    assert check(eager, model, device, rows(device)).hits[GRAPH] == 2

    explanation = explain(model)
    assert [graph[:2] for graph in explanation.graphs] == [("Gated.forward", "forward"), ("Gated.forward", "backward")]
    assert [group[:2] for group in explanation.graphs[0].groups] == [("map", ("tanh", "mul"))]
    assert "not fused, left to PyTorch: mm (2)" in str(explanation)

    assert uncompile(model) is model and set(vars(model)) == before
    with block() as report:
        model(rows(device))
    assert not report.hits[GRAPH]


def test_containers(device):
    eager, model = with_compiled_copy(
        nn.ModuleDict({"a": nn.ModuleList([Gated()]), "b": nn.Sequential(Gated())}), device
    )
    check(eager["a"][0], model["a"][0], device, rows(device))
    check(eager["b"], model["b"], device, rows(device))
    assert {graph.region for graph in explain(model).graphs} == {"Gated.forward", "Sequential.forward"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: compile(compile(gate)),
        lambda: pickle.loads(pickle.dumps(compile(gate))),
        lambda: pickle.loads(pickle.dumps(decorated)),
        lambda: Holder().method,
        lambda: compile(Holder()),
        lambda: compile(Holder().__call__),
        lambda: compile(functools.partial(gate)),
    ],
    ids=["twice", "pickled", "decorated", "decorated method", "callable", "method", "partial"],
)
def test_functions(make, device):
    function = make()
    check(gate, function, device, rows(device).detach())
    assert len(explain(function).graphs) == 1


def test_a_function_of_pytorchs(device):
    check(F.silu, compile(F.silu), device, rows(device).detach())


def test_uncompile_returns_the_function(device, block):
    class Own:
        method = compile(lambda self, x: gate(x))

    function, x = compile(gate), rows(device)
    assert (function.__name__, uncompile(function), uncompile(gate)) == ("gate", gate, gate)
    with block() as report:
        assert_close([function(x), uncompile(Own().method)(x), Own().method(x)], [gate(x)] * 3)
    assert not report.hits[GRAPH]


@pytest.mark.parametrize("function", [compile, uncompile, explain])
@pytest.mark.parametrize(
    "value", [None, "model", torch.ones(1), [nn.ReLU()], nn.ReLU], ids=lambda one: type(one).__name__
)
def test_anything_else_is_a_type_error(function, value):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module or a function"):
        function(value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_runs_as_it_is(device):
    scripted, x = torch.jit._script.script(Gated().to(device)), rows(device)
    expected = scripted(x)
    assert_close(compile(scripted)(x), expected)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_uses_its_own_weights(duplicate, device):
    eager, model = with_compiled_copy(Gated(), device)
    check(eager, model, device, rows(device))
    twin, other = duplicate(model), Gated().to(device)
    twin.load_state_dict(other.state_dict())
    check(eager, model, device, rows(device))
    uncompile(model)
    check(other, twin, device, rows(device))


def test_a_replica_uses_its_own_weights(device):
    model, other, x = compile(Gated().to(device)), Gated().to(device), rows(device)
    replica = model._replicate_for_data_parallel()
    replica.up, replica.down = other.up, other.down
    assert_close(replica(x), other(x))
    with fusing(device):
        model(x)


@pytest.mark.parametrize("order", [(fuse, compile), (compile, fuse)], ids=["fuse first", "compile first"])
@pytest.mark.parametrize("part", ["", "norm"])
def test_with_fuse(order, part, device):
    eager = Layer().to(device).get_submodule(part)
    model, x = copy.deepcopy(eager), layer_rows(device)
    for change in order:
        change(model)
    report = check(eager, saved_and_loaded(model), device, x, tolerance=1e-4)
    assert report.hits[GRAPH] == 2 and not report.hits["fused_norm"]
    uncompile(model)
    if part and order[0] is compile:
        fuse(model)
    with fused_ops(device) as report:
        model(x)
    assert report.hits["fused_norm"] and not report.hits[GRAPH]
    unfuse(model)
    assert set(vars(model)) == set(vars(eager))


def test_a_deleted_models_memory_is_freed(device):
    model = compile(Gated().to(device))
    with fusing(device):
        step(model, rows(device))
    gc.collect()  # a capture leaves cycles behind
    module, weight = weakref.ref(model), StorageWeakRef(model.up.weight.untyped_storage())
    gc.disable()
    try:
        with fusing(device):
            step(model, rows(device))
        del model
        assert module() is None and weight.expired()
    finally:
        gc.enable()


def test_with_no_block_and_turned_off(device):
    eager, model = with_compiled_copy(Gated(), device)
    x = rows(device)
    assert_close(step(model, x), step(eager, x))
    assert all(bool(graph.groups) == (device.type != "cpu") for graph in explain(model).graphs)
    with use_open_triton(False):
        assert_close(step(model, x), step(eager, x))
    assert [[reason for _, reason in graph.not_fused] for graph in explain(model).graphs] == [["turned off"]] * 2
    assert_close(step(model.cpu(), x.cpu()), step(eager.cpu(), x.cpu()))
    assert "on the CPU, outside a" in str(explain(model))


@pytest.mark.parametrize("forward_is_on", [True, False])
def test_only_one_pass_is_turned_off(forward_is_on, device, block):
    eager, model = with_compiled_copy(Gated(), device)
    x = rows(device)
    with block(forward_is_on) as first:
        loss = model(x).sum()
    with block(not forward_is_on) as second:
        assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(eager(x).sum(), x))
    assert (first.hits[GRAPH], second.hits[GRAPH]) == (forward_is_on, not forward_is_on)


@pytest.mark.parametrize("options", [{"fullgraph": True}, {"dynamic": True}], ids=str)
def test_the_back_end_alone(options, device):
    model = Gated().to(device)
    compiled = torch.compile(model, backend="open_triton", **options)
    check(model, compiled, device, rows(device))
    with torch.compiler.set_stance("fail_on_recompile" if "dynamic" in options else "default"):
        check(model, compiled, device, rows(device, 6, 8))


def test_the_back_end_takes_no_options(device):
    with pytest.raises(Exception, match="the open_triton back end takes no mode"):
        torch.compile(gate, backend="open_triton", mode="max-autotune")(rows(device))


def use_without_triton():
    import sys
    import warnings

    import torch

    sys.modules["triton"] = None
    import xpu_extension

    model, x = xpu_extension.compile(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())), torch.ones(2, 4)
    assert "torch._dynamo" not in sys.modules
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        torch.compile(torch.sin, backend="open_triton")(x)
        for _ in range(2):
            (y := model(x)).sum().backward()
    torch.testing.assert_close(y, 2 * model[0](x) * (y != 0))
    (message,) = [str(one.message) for one in caught if one.category is RuntimeWarning]
    assert "Triton cannot be imported" in message


def test_without_triton_it_warns_once_and_runs():
    run_in_fresh_process(use_without_triton)


def use_the_entry_point():
    import sys

    import torch

    assert "xpu_extension" not in sys.modules
    torch.testing.assert_close(torch.compile(torch.neg, backend="open_triton")(torch.ones(2)), -torch.ones(2))
    assert "xpu_extension._compiler.capture" in sys.modules


def test_the_back_end_is_found_without_an_import(tmp_path):
    declared = (ROOT / "pyproject.toml").read_text().partition("[project.entry-points.")[2].partition("\n\n")[0]
    (folder := tmp_path / "declared-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: declared\nVersion: 0\n")
    (folder / "entry_points.txt").write_text("[" + declared.replace('"', ""))
    run_in_fresh_process(use_the_entry_point, PYTHONPATH=os.pathsep.join([str(ROOT), str(tmp_path)]))


@pytest.mark.parametrize("collects", [True, False])
def test_the_garbage_collector_is_left_as_it_was(collects, device, block):
    was_on = gc.isenabled()
    (gc.enable if collects else gc.disable)()
    try:
        with block() as report:
            compile(gate)(rows(device))
        assert report.hits[GRAPH] and gc.isenabled() is collects
    finally:
        (gc.enable if was_on else gc.disable)()


def test_a_training_step_may_call_a_submodule(device):
    class Trained(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = Gated()

        def forward(self):
            raise NotImplementedError

        def training_step(self, x):
            return self.network(x)

    eager, model = with_compiled_copy(Trained(), device)
    check(eager.training_step, model.training_step, device, rows(device))
