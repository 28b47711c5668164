"""The `dump` command."""

import dataclasses
import re

import pytest
import torch
import triton

from xpu_extension.__main__ import main
from xpu_extension._compat.triton_compiler import run_compiler
from xpu_extension._compat.triton_stages import compile_stages, triton_target
from xpu_extension._tools.offline.dump import DumpError, kernels_of
from xpu_extension.ops import OPS
from xpu_extension.ops.core.language import compiled_with, jit
from xpu_extension.ops.core.registry import Op
from xpu_extension.ops.core.targets import TARGETS


def dump(op, folder, *options, target="sm_90"):
    try:
        return main(["dump", op, "--target", target, "--out", str(folder), *options])
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [(None, torch.bfloat16), (None, torch.float32), ((3, 10, 1001), torch.float16)], ids=str
)
def test_every_op_has_a_typical_call(shape, dtype, target):
    # Only large half-precision products are padded.
    ops = {name: op for name, op in OPS.items() if not op.screen or (shape is None and dtype in op.screen.dtypes)}
    assert [name for name, op in ops.items() if not kernels_of(op, target, shape, dtype)] == []


@pytest.mark.parametrize(
    ("op", "target", "assembly", "overloads"),
    [
        ("silu_backward", "sm_100", "ptx", {"silu_backward"}),
        ("softmax", "gfx942", "amdgcn", {"_softmax", "_softmax_backward_data"}),
    ],
)
def test_writes_every_stage_and_keeps_other_files(op, target, assembly, overloads, tmp_path, capsys):
    (tmp_path / "mine.ptx").write_text("mine")
    assert dump(op, tmp_path, "--shape", "512x256", "--dtype", "fp32", target=target) == 0
    table = capsys.readouterr().out
    assert (tmp_path / f"{op}.{target}.txt").read_text() == table
    assert (tmp_path / "mine.ptx").read_text() == "mine"
    rows = [line.split() for line in table.splitlines()[1:]]
    assert {row[0].partition(".")[0] for row in rows} == overloads
    for stem, warps, registers, spilled, _ in rows:
        assert int(warps) > 0 and 0 < int(registers) < 256 and int(spilled) == 0
        assert {path.suffix for path in tmp_path.glob(f"{stem}.*")} == {".ttir", ".ttgir", ".llir", f".{assembly}"}
        assert target in (tmp_path / f"{stem}.{assembly}").read_text()


def test_a_cache_of_binaries_alone_hides_no_stage(tmp_path):
    (variant,) = kernels_of(OPS["neg"], "sm_90", (1024,), torch.float32)
    with triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        triton.knobs.cache.dir, triton.knobs.compilation.store_binary_only = str(tmp_path), True
        assert "ptx" not in run_compiler(variant, triton_target(TARGETS["sm_90"])).asm
        assert set(compile_stages(variant, TARGETS["sm_90"]).stages) == {"ttir", "ttgir", "llir", "ptx"}
        assert (triton.knobs.cache.dir, triton.knobs.compilation.store_binary_only) == (str(tmp_path), True)


def test_spills_are_counted():
    (variant,) = kernels_of(OPS["_softmax"], "sm_90", (4096, 4096), torch.float64)
    starved = variant._replace(kernel=compiled_with(maxnreg=24)(jit(variant.kernel.fn)))
    compilation = compile_stages(starved, TARGETS["sm_90"])
    assert compilation.registers <= 24
    assert compilation.spilled_bytes > 0


def test_the_arguments_of_a_users_planner_come_from_the_schema():
    def hardtanh(plan, x, low, high):
        assert (x.shape, x.dtype, low.dtype) == ((7, 9), torch.float16, torch.int64)
        return OPS["neg"].planner(plan, x)

    assert len(kernels_of(Op("hardtanh", hardtanh, ()), "sm_90", (7, 9), torch.float16)) == 1
    with pytest.raises(DumpError, match="argument 'reduce' of type str"):
        kernels_of(Op("scatter_reduce.two", hardtanh, ()), "sm_90", None, torch.float16)


def test_a_plain_function_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(OPS, "roll", dataclasses.replace(OPS["roll"], function=torch.roll))
    assert dump("roll", tmp_path) == 1
    assert "roll is registered as a plain function" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        ("layernrom", [], "unknown op 'layernrom'. Nearest: layer_norm"),
        ("add", ["--target", "sm_1"], "unknown target 'sm_1'.*gfx942"),
        ("add", ["--shape", "4x0"], "positive sizes"),
        ("add", ["--shape", "9" * 30], "cannot plan add"),
        ("add", ["--dtype", "nn"], "expected a dtype"),
        ("add", ["--dtype", "complex64"], "to PyTorch: complex dtype"),
        ("add", ["--import", "no_such_module"], "cannot import no_such_module"),
        ("group_norm", ["--shape", "8"], "a batch and a channel dimension"),
        ("layer_norm", ["--dtype", "int32"], "native_layer_norm leaves"),
    ],
)
def test_bad_input_is_explained_and_writes_nothing(op, options, message, tmp_path, capsys):
    assert dump(op, tmp_path / "out", *options) in (1, 2)
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


def test_a_file_in_place_of_the_folder_is_kept(tmp_path, capsys):
    (tmp_path / "out").write_text("mine")
    assert dump("neg", tmp_path / "out") == 1
    assert "File exists" in capsys.readouterr().err
    assert (tmp_path / "out").read_text() == "mine"
