"""mm and addmm with rows that are no multiple of 16 bytes."""

import dataclasses
import functools
import itertools
import math
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import bfloat16, float16

from tests.benchmark.case import Benchmark, ForwardBackward
from tests.verify.compare import Case, assert_identical, check, each, error_of
from tests.verify.inputs import TRANSPOSED, Input

MM, ADDMM, BOTH = ("mm",), ("addmm",), ("addmm", "mm")
linear_both_ways = ForwardBackward(F.linear)


def layer(rows, inputs, outputs, device, dtype=bfloat16):
    """The output's gradient, the input, the weight and the bias."""
    shapes = (rows, outputs), (rows, inputs), (outputs, inputs), (outputs,)
    grad, *leaves = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    return grad, *(leaf.requires_grad_() for leaf in leaves)


def layer_that_pays(inputs, outputs, dtype, device):
    from xpu_extension._launchers.choice import choose_launcher
    from xpu_extension._runtime.backend import choose_backend

    kind = torch.device(device).type
    if kind == "cpu":
        return layer(120, 96 + inputs, 96 + outputs, device, dtype)
    if kind != "meta" and not choose_launcher(choose_backend(kind)).screens:
        pytest.skip("this launcher leaves every product to PyTorch")
    return layer(4096, 2048 + inputs, 4096 + outputs, device, dtype)


CASES = [
    Case("linear with odd outputs", BOTH, linear_both_ways, functools.partial(layer_that_pays, 0, 1, bfloat16)),
    Case("linear with odd inputs", BOTH, linear_both_ways, functools.partial(layer_that_pays, 3, 0, float16)),
]


def linear_benchmark(rows, inputs, outputs, group="matmul"):
    def make(device, small=False):
        sizes = (120, 96 + inputs % 8, 96 + outputs % 8) if small else (rows, inputs, outputs)
        return layer(*sizes, device)[:3]

    moved = 4 * (rows * inputs + inputs * outputs + rows * outputs)
    return Benchmark(f"linear bf16 {rows}x{inputs} to {outputs} fwd+bwd", group, make, linear_both_ways, MM, moved)


LAYERS = [(16384, 768, 50257), (32768, 768, 30522), (2048, 768, 51865), (8192, 1001, 4096)]
BENCHMARKS = [linear_benchmark(*sizes) for sizes in LAYERS]


def survey(rng):
    sides = [rng.choice((768, 1024, 2048, 4096)), 8 * rng.randint(250, 4000) + rng.choice((1, 2, 3, 4))]
    return [linear_benchmark(rng.choice((2048, 4096, 4099, 8192)), *rng.sample(sides, 2), group="")]


def sweeps():
    from tests.benchmark.tuning.candidates import Sweep
    from xpu_extension.ops.matmul import costs, realign

    def in_chunks(count, device, length, across, copied):
        return math.ceil(length / count / 256) * 256

    shapes = (1, 256, 128), (1, 512, 128), (1, 1024, 256), (4, 128, 128), (2, 128, 128), (16, 32, 128), (8, 32, 128)
    for case in BENCHMARKS[2:]:
        yield Sweep(case, [(realign, "realign_tile")], [realign.Tile(*shape) for shape in shapes])
    for case in BENCHMARKS[:3]:
        yield Sweep(case, [(costs, "chunk_length")], [1, 2, 3, 4, 6, 12], in_chunks)


@pytest.fixture(params=["python", "cpp"])
def always(request, device):
    """Under a launcher of its own, any unaligned product is padded, in chunks of 16."""
    from tests.launchers import new_launcher, using
    from xpu_extension.ops import OPS
    from xpu_extension.ops.matmul import costs

    ops = {name: dataclasses.replace(OPS[name], screen=OPS[name].screen._replace(least_work=0)) for name in BOTH}
    with (
        mock.patch.dict(OPS, ops),
        mock.patch.multiple(costs, pays=lambda *_: True, chunk_length=lambda *_: 16),
        using(new_launcher(request.param, device.type)),
    ):
        yield


def matrix(rows, columns, transposed=False, **options):
    return Input((rows, columns), bfloat16, **({"order": TRANSPOSED} if transposed else {}), **options)


def product(m, k, n, left, right):
    name = f"{m}x{k}{'T' * left} by {k}x{n}{'T' * right}"
    return Case(name, MM, torch.mm, (matrix(m, k, left), matrix(k, n, right)), edge=k == 43)


def scaled(addend, a, b):
    return torch.addmm(addend, a, b, beta=-0.5, alpha=3)


SIDES = [
    product(*sides, left, right)
    for sides in [(27, 43, 19), (16, 40, 37)]
    for left, right in itertools.product((False, True), repeat=2)
]
LAYOUTS = [
    product(21, 40, 24, True, False),
    product(24, 43, 32, False, False),
    Case("an unaligned address", MM, torch.mm, (matrix(24, 40, offset=3), matrix(40, 16))),
    Case("an odd stride", MM, torch.mm, (matrix(24, 40), matrix(40, 16, pad=1))),
    Case("an expanded gradient", MM, torch.mm, (matrix(19, 43, steps=(0, 0)), matrix(43, 16))),
    Case("repeated rows", MM, torch.mm, (matrix(19, 43, steps=(0, 1)), matrix(43, 16, steps=(1, 2)))),
]
ADDENDS = [
    Case(f"{shape} added to 19x{n}", ADDMM, call, (Input(shape, bfloat16), matrix(19, 43), matrix(43, n, True)))
    for n in (37, 32)
    for shape, call in [((n,), torch.addmm), ((1, n), scaled), ((19, 1), scaled), ((19, n), scaled), ((), scaled)]
]


@each(SIDES + LAYOUTS + ADDENDS)
def test_any_layout_matches_native(case, always, device):
    check(case, device)


def test_what_is_not_finite_stays_where_it_belongs(always, block, device):
    a, b = (torch.ones(shape, dtype=float16, device=device) for shape in [(19, 43), (43, 21)])
    a[2, 42], a[4, 0], b[42, 20] = math.inf, math.nan, math.inf
    ignored = torch.full((19, 21), math.nan, dtype=float16, device=device)
    # What is freed here is reused as scratch.
    [torch.full((size,), math.nan, dtype=float16, device=device) for size in (16 * 48, 48 * 24, 16 * 24) * 4]
    with block(include="padded_matmul", strict=True) as report:
        results = a @ b, torch.addmm(ignored, a, b, beta=0)
    assert_identical(results, [(a.float() @ b.float()).half()] * 2)
    assert report.hits["padded_matmul"] == 2


@pytest.mark.parametrize("width", [1, 7, 16, 23, 24, 31, 33, 41, 297, 3101])
def test_the_copy_moves_every_bit_and_pads_with_zeros(width, registry, block, device):
    from xpu_extension import extend
    from xpu_extension.ops.matmul.realign import realign

    extend.planner("copy_")(lambda plan, target, source, _: realign(plan, target, source) or target)
    # Strides of 1 and 2 past a multiple of 8 give the rows many pairs of alignments.
    room = width + -width % 8 + 8
    source = torch.randint(-(2**15), 2**15, (9, room + 1), dtype=torch.int16, device=device)[:, 1 : 1 + width]
    for stride, padding in [(room + 2, 0), (room + 8, -width % 8)]:
        memory = torch.full((12, stride), -1, dtype=torch.int16, device=device)
        expected = memory.clone()
        expected[:11, 1 : 1 + width + padding] = F.pad(source, (0, padding, 0, 2))
        with block(include="copy_", strict=True) as report:
            memory[:11, 1 : 1 + width + padding].copy_(source)
        assert report.hits == {"copy_": 1} and torch.equal(memory, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: torch.mm(a, a),
        lambda a, b: torch.mm(a, b.half()),
        lambda a, b: torch.mm(a[None], b),
        lambda a, b: torch.addmm(b[0, 1:], a, b),
        lambda a, b: torch.addmm(b[None, :19], a, b),
        lambda a, b: torch.addmm(b[0].float(), a, b),
        lambda a, b: torch.addmm(b[0], a, b, alpha=1j),
    ],
)
def test_an_invalid_call_gets_pytorchs_error(call, always, block, device):
    args = matrix(19, 43).build(device), matrix(43, 21).build(device)
    with block(include="padded_matmul", strict=True) as report:
        error = error_of(call, args)
    assert error and error == error_of(call, args) and not report.hits


@pytest.mark.parametrize("name", ["python", "cpp"])
def test_an_ordinary_product_is_no_fallback_and_an_aligned_one_takes_no_plan(name, block, device):
    from tests.launchers import new_launcher, using

    x, weight = (torch.randn(shape, dtype=bfloat16, device=device) for shape in [(131, 128), (128, 128)])
    single, odd, empty = x.float()[:, 1:], x[:9, :7].clone(), x[:0]
    with using(new_launcher(name, device.type)) as launcher, block(include="padded_matmul", strict=True) as report:
        results = [F.linear(x[:rows], weight) for rows in (5, 130, 131)], x.t() @ x, single.t() @ single
        assert name == "python" or launcher.overrides["mm"].plan_count() == 0
        results += odd @ odd.t(), empty @ weight
    expected = [F.linear(x[:rows], weight) for rows in (5, 130, 131)], x.t() @ x, single.t() @ single
    assert_identical(results, (*expected, odd @ odd.t(), empty @ weight))
    assert not report.hits and not report.fallbacks


def plans_for(rows, inputs, outputs):
    from tests.plans import plans_of

    return plans_of(linear_both_ways, layer(rows, inputs, outputs, "meta")[:3])


@pytest.mark.parametrize(
    ("sizes", "padded"),
    [
        *((sizes, 3) for sizes in LAYERS),
        ((32, 768, 50257), 0),
        ((65536, 768, 10), 0),
        ((512, 512, 1001), 0),
        ((16383, 768, 50304), 0),
    ],
    ids=str,
)
def test_only_products_that_gain_are_padded(sizes, padded):
    assert len(plans_for(*sizes)) == padded


def test_scratch_is_a_part_of_the_logits_and_only_what_needs_it_is_copied():
    from xpu_extension._launchers.schedule import schedule

    rows, inputs, outputs = 65536, 768, 50257
    for plan in plans_for(rows, inputs, outputs):
        sizes = {buffer.slot: 2 * buffer.numel for buffer in plan.buffers if buffer not in plan.results}
        alive = peak = 0
        for *_, allocated, freed in schedule(plan).steps:
            alive += sum(sizes.get(slot, 0) for slot in allocated)
            peak, alive = max(peak, alive), alive - sum(sizes[slot] for slot in freed)
        assert peak < 2 * rows * outputs / 7 and alive == 0
        assert sum(sizes.values()) < 1.001 * 2 * outputs * (rows + inputs)


def test_the_copy_takes_whole_vectors_on_both_sides():
    from xpu_extension._compat.triton_jobs import compile_variant
    from xpu_extension._compat.triton_stages import triton_target
    from xpu_extension.ops.core.targets import TARGETS
    from xpu_extension.ops.core.variant import split

    launch = plans_for(*LAYERS[0])[0].launches[0]
    compiled = compile_variant(split(launch)[0], triton_target(TARGETS["sm_90"]))
    counts = [len(re.findall(rf"{access}\.global\S*\.v2\.b64", compiled.asm["ptx"])) for access in ("ld", "st")]
    assert counts == [4, 2] and compiled.metadata.shared == 0


def test_the_python_launcher_falls_back_when_memory_runs_out(block):
    from tests.launchers import new_launcher, using
    from xpu_extension._launchers import replay

    _, x, weight, _ = layer(120, 96, 97, "cpu")
    with (
        mock.patch.object(replay, "allocator_for", lambda place: mock.Mock(side_effect=torch.OutOfMemoryError)),
        using(new_launcher("python", "cpu")),
        block(device="cpu", strict=True) as report,
    ):
        result = F.linear(x, weight)
    assert_identical(result, F.linear(x, weight))
    assert (report.hits, report.fallbacks) == ({}, {("mm", "out of memory"): 1})


@pytest.mark.gpu
def test_pytorch_gets_the_call_when_there_is_no_memory_for_scratch(each_launcher, block, device):
    torch.accelerator.empty_cache()
    x, weight = (torch.randn(rows, 1024, dtype=bfloat16, device=device) for rows in (4096, 16385))
    expected, module = F.linear(x, weight), torch.get_device_module(device)
    torch.accelerator.empty_cache()
    # Room for the result, but not for a padded one beside it.
    limit = torch.accelerator.memory_reserved() + 1.4 * expected.nbytes
    module.set_per_process_memory_fraction(limit / module.get_device_properties(device).total_memory)
    try:
        with block(strict=True) as report:
            result = F.linear(x, weight)
    finally:
        module.set_per_process_memory_fraction(1.0)
    assert torch.equal(result, expected)
    assert (report.hits, report.fallbacks) == ({}, {("mm", "out of memory"): 1})
