"""A whole model through torch.compile and torch.export."""

import io

import pytest
import torch
import torch._dispatch.python

from tests.launchers import unregister
from tests.verify.small_model import BACKWARD, FORWARD, FUSED, assert_served, build, check_model, step
from xpu_extension import use_open_triton


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("traced", ["inside", "outside"])
def test_one_graph_runs_inside_and_outside_a_block(traced, block, device):
    model, x, labels = build(device)
    compiled, native = torch.compile(model, backend="aot_eager", fullgraph=True), step(*build(device))
    for enabled, stance in (traced == "inside", "default"), (traced != "inside", "fail_on_recompile"):
        model.zero_grad()
        x.grad = None
        with block(enabled, strict=True) as report, torch.compiler.set_stance(stance):
            ours = step(compiled, x, labels)
        assert_served(report, FORWARD + BACKWARD if enabled else ())
        torch.testing.assert_close(ours, native)


def test_compiling_a_function_that_opens_a_block(device):
    device_type = device.type

    @torch.compile(backend="aot_eager")
    def compiled(model, x, labels):
        with use_open_triton(device=device_type, strict=True) as report:
            loss = model(x, labels)
            loss.backward()
        return loss, report

    model, x, labels = build(device)
    loss, report = compiled(model, x, labels)
    assert_served(report, FORWARD + BACKWARD)
    torch.testing.assert_close((loss, x.grad), step(*build(device))[:2])


def test_compiling_a_decorated_function(block, device):
    @block(strict=True)
    def decorated(model, x, labels):
        with block(strict=True) as report:
            return model(x, labels), report

    model, x, labels = build(device)
    loss, report = torch.compile(decorated, backend="eager")(model, x, labels)
    assert_served(report, FORWARD)
    torch.testing.assert_close(loss, model(x, labels))


@pytest.mark.gpu
def test_inductor_compiles_a_part_and_the_rest_is_served(block, device):
    model, x, labels = build(device)
    model.mixer.compile(fullgraph=True, options={"compile_threads": 1})
    with block(strict=True) as report:
        ours = step(model, x, labels)
    assert_served(report, FUSED)
    assert not report.hits["gelu"]
    torch.testing.assert_close(ours, step(*build(device)))


@pytest.mark.parametrize("strict", [False, True], ids=["non-strict", "strict"])
def test_an_exported_model_holds_no_op_of_ours_and_is_served(strict, device):
    graphs = []

    def export_and_run(model, x, labels):
        file = io.BytesIO()
        torch.export.save(torch.export.export(model, (x, labels), strict=strict), file)
        file.seek(0)
        program = torch.export.load(file)
        graphs.append([node.target for node in program.graph.nodes])
        return step(program.module(), x, labels)

    check_model(export_and_run, FORWARD + BACKWARD + FUSED, device)
    assert graphs[0] == graphs[1]


@pytest.mark.usefixtures("each_launcher")
def test_tracing_after_the_overrides_are_removed(block, x):
    def copied():
        with torch._dispatch.python.enable_python_dispatcher():
            return x.clone()

    torch.ops.aten.copy_.default._dispatch_cache.clear()
    with block() as report:
        copied()
    unregister()
    assert report.hits["copy_"] == 1
    assert torch.equal(copied(), x)
