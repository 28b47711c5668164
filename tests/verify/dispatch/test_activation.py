"""Which calls a block or `enable` takes over, and for how long."""

import asyncio

import pytest
import torch
import torch.nn.functional as F

from tests.verify import workload
from xpu_extension import disable, is_enabled, registered_ops, use_open_triton

pytestmark = pytest.mark.usefixtures("each_launcher")

ADD, ADD_, SUM = "add.Tensor", "add_.Tensor", "sum.dim_IntList"
NORM, NORM_BACKWARD = "native_layer_norm", "native_layer_norm_backward"
EVERY_OP = {ADD, ADD_, SUM, NORM, NORM_BACKWARD}


def test_a_block_serves_only_its_own_calls(block, x):
    pending = block()
    assert not is_enabled()
    with pending as report:
        assert is_enabled()
        x + x
    x + x
    assert not is_enabled()
    assert report.hits == {ADD: 1}


def test_the_innermost_block_decides_and_counts(block, x):
    with block() as outer:
        with block(False) as off:
            assert not is_enabled()
            x + x
            with block(include=["sum"]) as inner:
                assert is_enabled()
                (x + x).sum()
            assert not is_enabled()
        assert is_enabled()
        x.add_(x)
    assert (outer.hits, off.hits, inner.hits) == ({ADD_: 1}, {}, {SUM: 1})
    assert not (outer.fallbacks or off.fallbacks or inner.fallbacks)


@pytest.mark.parametrize("inner_enabled", [True, False])
def test_the_outer_state_returns_after_an_exception(inner_enabled, block, x):
    with pytest.raises(KeyError), block() as outer:
        with pytest.raises(ZeroDivisionError), block(inner_enabled):
            raise ZeroDivisionError
        x + x
        raise KeyError
    assert not is_enabled()
    assert outer.hits == {ADD: 1}


def test_one_object_can_be_entered_twice(block):
    reused = block()
    with reused:
        with reused:
            assert is_enabled()
        assert is_enabled()
    assert not is_enabled()


def test_as_a_decorator(block, x):
    @block(strict=True)
    def descend(depth):
        """Recurses."""
        return [is_enabled()] + (descend(depth - 1) if depth else []) + [is_enabled()]

    assert not is_enabled()
    assert descend(1) == descend(0) * 2 == [True] * 4
    assert not is_enabled()
    assert (descend.__name__, descend.__doc__) == ("descend", "Recurses.")
    with block() as report:
        block(False)(torch.add)(x, x)
    assert not report.hits


def test_blocks_that_exit_out_of_order_remove_only_themselves(block, x):
    async def first(second_entered, first_left):
        with block() as report:
            await second_entered.wait()
        first_left.set()
        return report

    async def second(second_entered, first_left):
        with block() as report:
            second_entered.set()
            await first_left.wait()
            x + x
        return report

    async def both():
        events = asyncio.Event(), asyncio.Event()
        return await asyncio.gather(first(*events), second(*events))

    assert [report.hits for report in asyncio.run(both())] == [{}, {ADD: 1}]
    assert not is_enabled()


def test_enable_sets_the_default_until_disable(enable, x):
    report = enable()
    assert is_enabled()
    x + x
    disable()
    x + x
    assert not is_enabled()
    assert report.hits == {ADD: 1}


def test_a_second_enable_replaces_the_first(enable, x):
    first, second = enable(), enable(exclude=["add"])
    (x + x).sum()
    disable()
    assert not is_enabled()
    assert (first.hits, second.hits) == ({}, {SUM: 1})


def test_a_block_overrides_the_default(enable, block, x):
    default = enable()
    with block(False):
        x + x
    x.sum()
    with block() as report:
        disable()
        x + x
    assert not is_enabled()
    assert (default.hits, report.hits) == ({SUM: 1}, {ADD: 1})


def test_disable_without_enable_does_nothing():
    disable()
    assert not is_enabled()


@pytest.mark.parametrize(
    ("options", "served"),
    [
        ({"include": ["add"]}, {ADD, ADD_}),
        ({"include": [ADD]}, {ADD}),
        ({"include": ["layer_norm"]}, {NORM, NORM_BACKWARD}),
        ({"include": (NORM_BACKWARD, "sum")}, {NORM_BACKWARD, SUM}),
        ({"include": []}, set()),
        ({"exclude": []}, EVERY_OP),
        ({"exclude": ["layer_norm"]}, {ADD, ADD_, SUM}),
        ({"exclude": {ADD_, "sum"}}, {ADD, NORM, NORM_BACKWARD}),
        ({"include": ["add", "sum"], "exclude": [ADD]}, {ADD_, SUM}),
    ],
)
def test_include_and_exclude(options, served, block, device):
    args = workload.make_args(device)
    with block(strict=True, **options) as report:
        workload.run(*args)[0].add_(1)
    assert set(report.hits) == served
    assert not report.fallbacks


@pytest.mark.parametrize("option", ["include", "exclude"])
@pytest.mark.parametrize(("name", "nearest"), [("layernrom", "layer_norm"), ("add.tenser", ADD)])
def test_an_unknown_name_raises_with_the_nearest(option, name, nearest, block, enable):
    with pytest.raises(ValueError, match=nearest), block(**{option: [name]}):
        pass
    with pytest.raises(ValueError, match=nearest):
        enable(**{option: [name]})
    assert not is_enabled()


def test_registered_ops_are_names_that_include_accepts(block, x):
    assert EVERY_OP | {"layer_norm"} <= set(registered_ops())
    with block(include=registered_ops()) as report:
        F.layer_norm(x, (8,))
    assert report.hits == {NORM: 1}


@pytest.mark.gpu
@pytest.mark.parametrize("cpu_requested", [False, True])
def test_with_a_gpu_cpu_tensors_are_served_only_on_request(cpu_requested):
    x = torch.ones(8)
    with use_open_triton(device="cpu" if cpu_requested else None, strict=True) as report:
        total = x + x
    assert total.tolist() == [2.0] * 8
    assert report.hits == ({ADD: 1} if cpu_requested else {})
    assert not report.fallbacks


@pytest.mark.parametrize("end", ["exhausted", "closed", "thrown"])
def test_a_decorated_async_generator_is_inside_and_its_consumer_outside(end, block):
    seen = []

    @block()
    async def echo():
        try:
            seen.append((yield is_enabled()))
        except KeyError:
            yield "caught"
        finally:
            await asyncio.sleep(0)
            seen.append(is_enabled())

    async def consume():
        stream = echo()
        assert await anext(stream) and not is_enabled()
        if end == "thrown":
            assert await stream.athrow(KeyError()) == "caught"
        elif end == "exhausted":
            with pytest.raises(StopAsyncIteration):
                await stream.asend("sent")
        await stream.aclose()

    asyncio.run(consume())
    assert seen == ["sent"] * (end == "exhausted") + [True]
