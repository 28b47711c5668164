"""What plans promise on any device: few compilations, little scratch memory, and no more than the device has."""

import pytest
import torch

from tests.benchmark.cases import CASES as BENCHMARKS
from tests.plans import H100, plans_of, variants_of
from tests.verify.inputs import meta
from tests.verify.op_rows import rows
from xpu_extension.ops.core.plan import TYPE_NAMES, Device, Unsupported

SMALL = Device("other", 2, 64, 16384, dtypes=frozenset(TYPE_NAMES) - {torch.float64}, max_threads=256)
CALLS = rows("PLANNER_CALLS")


@pytest.mark.parametrize("width", [64, 768, 5001, 16384])
@pytest.mark.parametrize("row", CALLS, ids=lambda row: row.name)
def test_the_number_of_rows_causes_few_compilations(row, width):
    counts = [*range(1, 40), *range(40, 2001, 49), 2000]
    variants = {variant for count in counts for variant in variants_of(row.call, (meta(count, width), meta(width)))}
    assert 1 <= len(variants) <= 6


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda x: x.softmax(-1), lambda length: (1, 12, 1, length)),
        (lambda x: torch.cat([x, meta(1, 12, 1, 64)], 2), lambda length: (1, 12, length, 64)),
    ],
    ids=["attention's softmax", "the cache of keys"],
)
def test_generating_tokens_causes_few_compilations(call, shape):
    variants = {variant for length in range(1, 2001, 3) for variant in variants_of(call, (meta(*shape(length)),))}
    assert 1 <= len(variants) <= 12


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(8, 2**22), (300, 8191), (2**22, 128), (2**18, 8192), (4096, 1_000_003)])
@pytest.mark.parametrize("row", [row for row in CALLS if row.scratch], ids=lambda row: row.name)
def test_scratch_is_small(row, shape, dtype):
    x = meta(*shape, dtype=dtype)
    (plan,) = plans_of(row.call, (x, meta(shape[1], dtype=dtype)))
    scratch = sum(buffer.numel * buffer.dtype.itemsize for buffer in plan.buffers if buffer not in plan.results)
    assert scratch <= max(0.05 * x.nbytes, 16e6)


@pytest.mark.parametrize("case", BENCHMARKS, ids=lambda case: case.name)
def test_launches_fit_a_small_device(case):
    launches = [launch for plan in plans_of(case.ours, case.make("meta"), SMALL) for launch in plan.launches]
    assert launches
    for launch in launches:
        assert 1 <= launch.warps * SMALL.warp_size <= SMALL.max_threads
        assert launch.grid[0] >= 1 and launch.grid[1:] == (1, 1)


def test_a_dtype_that_the_device_lacks_is_unsupported():
    x = meta(4, dtype=torch.float64)
    assert plans_of(torch.add, (x, x), H100)
    with pytest.raises(Unsupported, match="unsupported dtype"):
        plans_of(torch.add, (x, x), SMALL)


@pytest.mark.parametrize("call", [torch.sum, torch.var, torch.cumsum], ids=lambda call: call.__name__)
@pytest.mark.parametrize("shape", [(2**22, 49), (2**20, 100, 3)], ids=str)
def test_narrow_tiles_grow_to_fit_the_grid(call, shape):
    device = Device("other", 2, 32, 16384, max_programs=65_535)
    (plan,) = plans_of(lambda x: call(x, 1), (meta(*shape),), device)
    assert 0 < max(launch.grid[0] for launch in plan.launches) <= device.max_programs


def test_a_grid_past_the_limit_is_unsupported():
    x = meta(2**20)
    with pytest.raises(Unsupported, match="grid"):
        plans_of(torch.add, (x, x), Device("other", 2, 32, 16384, max_programs=8))
