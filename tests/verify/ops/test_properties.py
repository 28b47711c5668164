"""Runs each op's `RANDOM`. A failure prints the inputs, and its seed reproduces it."""

import contextlib
import random

import pytest

from tests.verify.compare import check
from tests.verify.op_rows import rows
from tests.verify.reference import SKIP_REASON

# On a GPU nearly every draw compiles a kernel; in the interpreter a draw takes milliseconds.
DRAWS_FOR_A_SEED = {"cpu": 8}


@pytest.mark.parametrize(
    ("generate", "seed"), [(generate, seed) for generate, seeds in rows("RANDOM") for seed in range(seeds)]
)
def test_random_calls_match_native(generate, seed, device):
    rng, checked = random.Random(seed), 0
    for _ in range(DRAWS_FOR_A_SEED.get(device.type, 2)):
        case = generate(rng)
        print(case.name, case.args)
        with contextlib.suppress(pytest.skip.Exception):  # a draw in fp64 must not cost the others
            check(case, device)
            checked += 1
    if not checked:
        pytest.skip(SKIP_REASON)
