"""The algebra of accesses, against the offsets that they stand for."""

import math
import random

import pytest
import torch

from xpu_extension._compiler.access import (
    common_sizes,
    compose,
    inverse,
    ranked,
    strided,
    strides_of,
    widened,
)

DRAWS = 1500


@pytest.fixture
def rng():
    return random.Random(0)


def offsets(access):
    found = [access.offset]
    for size, stride in access.dims:
        found = [offset + i * stride for i in range(size) for offset in found]
    return found


def shape_of(rng, count):
    shape = []
    while count > 1:
        shape.append(rng.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= shape[-1]
    return shape or [1]


def view_of(rng, count):
    """A random view of `arange(count)`, which so holds its own offsets."""
    x = torch.arange(count).view(shape_of(rng, count))
    for _ in range(rng.randint(0, 3)):
        dim, other = rng.randrange(x.dim()), rng.randrange(x.dim())
        x = rng.choice(
            [
                x.transpose(dim, other),
                x.movedim(dim, 0)[rng.randrange(x.shape[dim]) :: rng.randint(1, 3)],
                x.narrow(dim, 0, rng.randint(1, x.shape[dim])),
                x.expand(2, *x.shape).movedim(0, dim),
                x.unfold(dim, min(2, x.shape[dim]), 1),
                x.diagonal(0, dim, other) if dim != other else x,
            ]
        )
    return x


def access_of(x):
    return strided(x.shape, x.stride(), x.storage_offset())


def test_an_access_has_the_offsets_of_its_view(rng):
    for _ in range(DRAWS):
        x = view_of(rng, 72)
        assert offsets(access_of(x)) == x.flatten().tolist()


def test_a_composition_is_right_and_usually_found(rng):
    found = 0
    for _ in range(DRAWS):
        inner = view_of(rng, rng.choice([24, 60, 64, 72]))
        outer = view_of(rng, inner.numel())
        if composed := compose(access_of(outer), access_of(inner)):
            assert offsets(composed) == inner.flatten()[outer.flatten()].tolist()
            found += 1
    assert found > 0.7 * DRAWS


def test_only_a_dense_access_has_an_inverse(rng):
    for _ in range(DRAWS):
        places = offsets(access := access_of(view_of(rng, 72)))
        assert sorted(offsets(ranked(access))) == list(range(len(places)))
        assert bool(back := inverse(access)) == (sorted(places) == list(range(len(places))))
        assert not back or [places[element] for element in offsets(back)] == list(range(len(places)))


def test_strides_are_found_where_pytorch_can_view(rng):
    for _ in range(DRAWS):
        x = view_of(rng, 72)
        access, shape = access_of(x), shape_of(rng, x.numel())
        if (strides := strides_of(access, shape)) is None:
            with pytest.raises(RuntimeError, match="view size is not compatible"):
                x.view(shape)
        else:
            assert torch.equal(x.as_strided(shape, strides), x.reshape(shape))


def test_every_access_has_strides_along_the_common_sizes(rng):
    for _ in range(DRAWS):
        shapes = [shape_of(rng, 48) for _ in range(2)]
        accesses = [strided(shape, [rng.randrange(50) for _ in shape]) for shape in shapes]
        if sizes := common_sizes(accesses):
            assert math.prod(sizes) == 48
            assert [strided(sizes[::-1], strides_of(one, sizes[::-1])) for one in accesses] == accesses
    assert common_sizes([strided((2, 3), (1, 2)), strided((3, 2), (1, 3))]) is None


def test_a_widened_access_keeps_its_own_offsets(rng):
    found = 0
    for _ in range(DRAWS):
        x = view_of(rng, 72)
        shape = shape_of(rng, x.numel()) if rng.random() < 0.5 else list(x.shape)
        dim, before = rng.randrange(len(shape)), rng.randint(0, 3)
        size = before + shape[dim] + rng.randint(0, 3)
        if wide := widened(access_of(x), shape, dim, before, size):
            places = torch.tensor(offsets(wide)).view(*shape[:dim], size, *shape[dim + 1 :])
            assert torch.equal(places.narrow(dim, before, shape[dim]), x.reshape(shape))
            found += 1
    assert found > 0.7 * DRAWS
