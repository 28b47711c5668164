"""Every kernel compiles for GPUs that are not here, and keeps the vector loads that its speed rests on."""

import functools
import importlib
import inspect
import pkgutil
import re

import pytest
import torch

from tests.benchmark.cases import CASES as BENCHMARKS
from tests.plans import variants_of
from tests.verify.op_rows import sample
from tests.verify.ops.test_exchange import WIDE
from xpu_extension import ops
from xpu_extension._compat.triton_jobs import compile_variant
from xpu_extension._compat.triton_stages import triton_target
from xpu_extension.ops.core.targets import TARGETS
from xpu_extension.ops.engines import fused

SM_90 = triton_target(TARGETS["sm_90"])


@functools.cache
def benchmark_variants(device):
    return [variant for case in BENCHMARKS for variant in variants_of(case.ours, case.make("meta"), device)]


def kernels_in_the_source():
    kernels = set()
    for found in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        module = importlib.import_module(found.name)
        functions = [value for value in vars(module).values() if hasattr(value, "arg_names")]
        kernels |= {function for function in functions if "tl.program_id" in inspect.getsource(function.fn)}
    return kernels


def launched_kernels():
    """The source has those that no benchmark reaches, and the benchmarks those that run as a single program."""
    kernels = kernels_in_the_source() | {variant.kernel for variant in benchmark_variants(TARGETS["sm_90"].device)}
    kernels -= {fused.fused_linear, fused.fused_tiles}  # they need a graph's body, so compiler/ builds them
    return sorted(kernels, key=lambda kernel: kernel.__name__)


def test_the_search_reaches_every_folder():
    assert len(kernels_in_the_source()) >= 19


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("kernel", launched_kernels(), ids=lambda kernel: kernel.__name__)
def test_kernel_compiles_and_fits(kernel, name):
    target, device = triton_target(TARGETS[name]), TARGETS[name].device
    variants = [variant for variant in benchmark_variants(device) if variant.kernel is kernel]
    assert variants, "no benchmark reaches this kernel"
    largest = max(variants, key=lambda variant: (variant.warps, len(str(variant.parameters))))
    for variant in {variants[0], largest} if name in ("sm_90", "gfx942") else [largest]:
        compiled = compile_variant(variant, target)
        assert compiled.kernel
        assert compiled.metadata.shared <= device.shared_bytes


@pytest.mark.parametrize("case", [case for case in BENCHMARKS if case.group == "core"], ids=lambda case: case.name)
def test_the_first_launch_that_loads_takes_whole_vectors(case):
    texts = (compile_variant(variant, SM_90).asm["ptx"] for variant in variants_of(case.ours, case.make("meta")))
    ptx = next(text for text in texts if re.search(r"ld\.global|cp\.async", text))
    assert re.search(r"ld\.global\S*\.v4\.b32|cp\.async\S* .*0x10", ptx)


@pytest.mark.parametrize("case", sample(3, lambda case: case.edge), ids=lambda case: case.name)
def test_edge_shapes_compile(case):
    variants = variants_of(case.call, case.build("cpu"))
    assert variants
    assert all(compile_variant(variant, SM_90).kernel for variant in variants)


@pytest.mark.parametrize("case", WIDE, ids=lambda case: case.name)
def test_each_thread_reads_its_own_words_of_the_workspace(case):
    """Were a word read by two warps, they could disagree on when to stop waiting."""
    compiled = [compile_variant(variant, SM_90) for variant in variants_of(case.call, case.build("meta"))]
    readings = [re.findall(r"ld\.volatile\S*", kernel.asm["ptx"]) for kernel in compiled]
    assert {tuple(found) for found in readings if found} == {("ld.volatile.global.b32",) * 2}


@pytest.mark.parametrize("case", [case for case in WIDE if not case.gpu], ids=lambda case: case.name)
def test_the_workspace_bypasses_the_caches_on_amd(case):
    """Its back end drops `volatile`. A load without `sc1` may be served for ever by a cache that no write reaches."""
    target = TARGETS["gfx942"]
    variants = variants_of(case.call, case.build("meta"), target.device)
    compiled = [compile_variant(variant, triton_target(target)) for variant in variants]
    exchanging = [kernel.asm for kernel in compiled if "tt.atomic_cas" in kernel.asm["ttir"]]
    assert exchanging
    for stages in exchanging:
        assert len(re.findall(r"(?:buffer|global)_load_dword .* sc0 sc1", stages["amdgcn"])) == 2
        assert re.findall(r'cmpxchg .* syncscope\("([\w-]+)"\)', stages["llir"]) == ["agent"] * 2


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("rows", [8, 800])
def test_each_ending_of_cross_entropy_compiles(rows, reduction):
    arguments = torch.empty(rows, 16), torch.empty(rows, dtype=torch.int64)
    variants = variants_of(lambda *args: torch.nn.functional.cross_entropy(*args, reduction=reduction), arguments)
    assert all(compile_variant(variant, SM_90).kernel for variant in variants[1:])


def index_type(variant):
    return dict(zip(variant.kernel.arg_names, variant.parameters, strict=False)).get("INDEX")


def test_offsets_past_32_bits_compile():
    x = torch.empty(2**20, 4096, dtype=torch.bfloat16, device="meta", requires_grad=True)
    weight = torch.empty(4096, dtype=torch.bfloat16, device="meta", requires_grad=True)
    variants = variants_of(lambda x, w: torch.layer_norm(x + w, (4096,), w).sum(0).backward(w), (x, weight))
    wide = [variant for variant in variants if index_type(variant) == torch.int64]
    assert len({variant.kernel for variant in wide}) >= 4
    assert all(compile_variant(variant, SM_90).kernel for variant in wide)
