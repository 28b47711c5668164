"""Random programs as Python source, each with inputs for one or more sets of shapes.

A right result must pass the accuracy rule reliably, so no rounding error may grow large. Functions that jump, or
whose gradients do, take only values that every implementation has bit for bit. A program that cancels is drawn again.
"""

import itertools
import math
import random
import re
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.verify.compiler.harness import with_gradients

SIZES = 1, 2, 3, 4, 5, 6, 7, 8, 8, 12, 13, 16, 16, 24, 31, 32, 33, 48, 64, 65, 100, 128, 130, 255, 256, 264, 391
INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool
PRECISIONS = [
    *[[torch.float32]] * 4,
    *[[torch.float32, torch.bfloat16]] * 2,
    [torch.bfloat16],
    [torch.float16, torch.float32, torch.bfloat16],
    [torch.float64],
]
MAX_AMPLIFICATION = 6
"""Of an error in every step, by the time that it reaches a result."""


class Input(NamedTuple):
    dtype: torch.dtype
    shape: tuple
    strides: tuple
    offset: int
    values: tuple = (0, 2)
    """The range of an integer."""
    requires_grad: bool = False

    def storage(self):
        count = self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (torch.randn(count) if self.dtype.is_floating_point else torch.randint(*self.values, (count,))).to(
            self.dtype
        )

    def within(self, storage):
        return storage.as_strided(self.shape, self.strides, self.offset).detach().requires_grad_(self.requires_grad)


def _cast(x, dtype):
    return x.to(dtype)


def _rounded_in_float64(x, dtype):
    x = x.double()
    return x + (x.to(dtype).double() - x).detach()


def function_of(source, in_float64=False, **names):
    """`rounded` is a cast of an exact value, which the reference rounds too."""
    casts = {"cast": _cast, "rounded": _cast}
    if in_float64:
        casts = {"cast": lambda x, dtype: x.double(), "rounded": _rounded_in_float64}
    exec(source, scope := {"__name__": __name__, "torch": torch, "F": F, **casts, **names})
    return scope["program"]


def evaluate(function, inputs, storages, seed):
    """The outputs, the inputs' gradients and the inputs' storages."""
    arguments = [one.within(storage) for one, storage in zip(inputs, storages, strict=True)]
    return [*with_gradients(function, arguments, seed), *storages]


def widened(storages):
    return [one.to(torch.float64 if one.is_floating_point() else one.dtype, copy=True) for one in storages]


# In a template, {a} is the chosen value, {b} and {c} broadcast with it, {s} has its shape and {m} is a mask for it.
# {d} and {e} are two of its dimensions, {dims} some of them, {at} indexes up to {d}, and {v} is the result.
VIEWS = """
    {a}.transpose({d}, {e}) | {a}.permute({order}) | {a}.permute({order}).contiguous() | {a}.flatten()
    {a}.flatten({d}) | {a}.transpose({d}, {e}).reshape({a}.shape) | {a}.unflatten({d}, (2, -1)) | {a}.unsqueeze({d})
    {a}.unflatten({d}, (-1, {k})) | {a}[{at}1:] | {a}[{at}:-1] | {a}[{at}::2] | {a}[{at}1::3] | {a}[{at}:8]
    {a}.select({d}, -1) | {a}.unsqueeze({d}).expand(*{a}.shape[:{d}], {k}, *{a}.shape[{d}:]) | {a}.clone()
    {a}.diagonal(0, {d}, {e}) | {a}.unfold({d}, 2, 1) | {a}.unfold({d}, {k}, {k}) | {a}.chunk(2, {d})[1]
    {a}[{at}:3].unbind({d})[-1] | {a}.repeat({repeats}) | {a}.flip({d}) | {a}.roll(1, {d}) | {a}.tril()
    {a}.flatten()[1:] | {a}.movedim({d}, -1).flatten(-2) | {a}[{at}:1].squeeze({d})
"""
PIECES = """
    torch.cat([{a}, {s}], {d}) | torch.cat([{a}[{at}1:], {s}, {a}[{at}:1]], {d}) | torch.stack([{a}, {s}], {d})
    torch.cat({a}.chunk(2, {d})[::-1], {d}) | F.pad({a}, (1, {k})) | F.pad({a}, (0, 8, 2, 1), value=1)
    F.pad({a}, (-1, 2)) | torch.where({m}, {a}, {b}) | {a}.masked_fill({m}, 1)
    {a}.clone(); {v}[{at}1:] = {s}[{at}:-1] | {a}.clone(); {v}[{at}-1] = {s}[{at}0] | {a}.clone(); {v}[{at}::2] = 0
    {a}.clone(); {v}.transpose({d}, {e})[:1].zero_()
"""
GATHERS = """
    {a}.index_select({d}, {i}) | {a}.gather({d}, {each}) | {a}[{at}{signed}] | {a}[{at}{signed}[:, None], {next}]
    F.embedding({i}, {a}) if {d} == 0 else None
"""
SCATTERS = """
    {a}.scatter_add({d}, {each}, {s}) | {a}.index_add({d}, {i}, {a}.index_select({d}, {i}) * 0.5)
    torch.zeros_like({a}).scatter_add({d}, {each}, {a}) | {a}.index_add({d}, {all}, {s})
"""
MAPS = """
    {a} + {b} | {a} * {b} | {a} - 0.5 * {b} | {a} * {b} + {c} | {a} / ({b} * {b} + 1) | {a}.tanh() | {a}.sigmoid()
    F.gelu({a}) | F.silu({a}) * {b} | ({a} * {a} + 1).rsqrt() | ({a}.pow(2) + 2).log() | 1.5 - {a} | {a} / 3
    {a}.tanh().exp() | torch.addcmul({a}, {b}, {c}, value=0.5) | {a} * {n} | {a} * {m} | F.softplus({a}) | -{a}
    {a} + 0.125 * cast(torch.arange({a}.shape[-1], device={a}.device) % 5, {a}.dtype) | cast({a}, {float})
    {a} * 2; {v}[{at}1:].add_({s}[{at}1:]) | {a} + {b}; {v}.transpose({d}, {e}).mul_(0.5)
"""
REDUCTIONS = """
    {a}.sum({dims}, keepdim={keep}) | {a}.mean({dims}, keepdim={keep}) | ({a} * {b}).sum({dims}) | {a}.sum()
    {a}.detach().amax({dims}, keepdim={keep}) | {a} - {a}.detach().amin({dims}, keepdim=True) | {a}.sum({d})
    {a}.var({dims}, correction=0, keepdim={keep}) | torch.add(*torch.var_mean({a}, {dims}, correction=0))
    {a} - {a}.mean({dims}, keepdim=True) | {a} * ({a}.pow(2).mean({dims}, keepdim=True) + 0.25).rsqrt() * {b}
    {a}.softmax({d}) | ({a} + {b}).softmax(-1) | {a}.log_softmax(-1) | ({a}.sigmoid() + 1).norm(2, {dims}, True)
    F.layer_norm({a}, {a}.shape[-1:], {w}, {w}, 0.25) | F.rms_norm({a}, {a}.shape[-1:], {w}, 0.25)
    F.group_norm({a}, 2, eps=0.25) | F.batch_norm({a}, None, None, training=True, eps=0.25)
"""
PRODUCTS = "{a} @ {matrix} * 0.25 | F.linear({a}, {matrix}.t()).tanh() | {a}.mT @ {s} * 0.25 | {a}.cumsum({d})"
MUTATIONS = """
    {a} + {x}; {x}.mul_(0.5).add_({a}.detach()) | {a} - {x}; {x}[{at}1:] = {x}[{at}:-1] * 2
    {x}.clone(); {x}.copy_({a}.detach()) | {x}.sum({dims}); {x}.zero_()
    {a} + 1; {x}.sub_({x}.mean({dims}, keepdim=True)) | {x}.add_({a}.detach()).transpose({d}, {e})
"""
KINKS = """
    ({a} + {b}).relu() | ({a} * {b}).abs() | ({a} * {b}).amax({dims}, keepdim={keep}) | {a}.amin({dims}) | {a}.max()
    torch.maximum({a}, {b}) | {a}.clamp(-0.5, 1) | F.leaky_relu({a} * {b})
"""
JUMPS = """
    {a} > {b} | {a} + {b} <= 0.25 | ({a}.detach() * 4).floor() | ({a}.detach().clamp(0, 8) * 4).to({integer})
    rounded({a}, {float}) | {a}.argmax({d}) | ({a} > 1).any({d})
"""
ON_INTEGERS = """
    {a} + {n} | {a} * {n} | {a} ^ {n} | {a} == {n} | ~{a} | {a} // 3 | {a} % 3 | {a}.to({integer}) | {a}.all({d})
    {a}.sum({dims}, keepdim={keep}) | {a}.amax({dims}) | {a}.min() | rounded({a} % 7, {float}) | {a}.bool() & {m}
"""


def _templates(text):
    return [template.strip() for line in text.strip().splitlines() for template in line.split(" | ")]


# Each with its weight, and whether it keeps exact values exact.
_MOVES = [(VIEWS, 5, True), (PIECES, 2, True), (GATHERS, 1, True)]
_ON_FLOATS = [(MAPS, 5, False), (REDUCTIONS, 5, False), (SCATTERS, 0.7, False), (PRODUCTS, 0.7, False)]
_ON_FLOATS += [(MUTATIONS, 1, False)]
_ON_EXACT_FLOATS = [(KINKS, 2, False), (JUMPS, 2, True)]


def _near(size):
    """The sizes with the same power of two and the same divisors of 8, which most kernels serve alike."""
    top = 1 << (size - 1).bit_length()
    return [other for other in range(top // 2 + 1, top + 1) if math.gcd(other, 8) == math.gcd(size, 8)]


class _Builder:
    """Runs each statement at every set of shapes as it is written, and drops one that is invalid at any."""

    def __init__(self, rng, runs):
        self.rng, self.floats, self.trains = rng, rng.choice(PRECISIONS), rng.random() < 0.6
        self.scopes = [{"torch": torch, "F": F, "cast": _cast, "rounded": _cast} for _ in range(runs)]
        self.inputs, self.lines, self.exact, self.values = {}, [], set(), []
        self.limit = 150_000 if rng.random() < 0.1 else 8_000
        self.values.append(self._input(self._first_shapes(runs), rng.choice(self.floats)))

    def _first_shapes(self, runs):
        """All different."""
        rng, least = self.rng, 50_000 if self.limit > 8_000 else 1
        while True:
            shape = tuple(rng.choice(SIZES) for _ in range(rng.choice([1, 2, 2, 3, 3, 3, 4, 4])))
            if least <= math.prod(shape) <= self.limit:
                others = [other for other in itertools.product(*map(_near, shape)) if other != shape]
                others = [other for other in others if math.prod(other) <= 2 * self.limit]
                if len(others) >= runs - 1:
                    return [shape, *rng.sample(others, runs - 1)]

    def _input(self, shapes, dtype, ranges=None, is_written=False):
        rng, name, rank = self.rng, f"x{len(self.inputs)}", len(shapes[0])
        order = rng.sample(range(rank), rank) if rng.random() < 0.3 else range(rank)[::-1]
        step, gap, offset = rng.choice([1] * 9 + [2]), rng.choice([0] * 8 + [1, 8]), rng.choice([0] * 6 + [1, 3])
        expanded = rng.randrange(rank) if rank and not is_written and rng.random() < 0.07 else None
        requires_grad = self.trains and dtype.is_floating_point and not is_written and rng.random() < 0.8
        self.inputs[name] = []
        for run, (scope, shape) in enumerate(zip(self.scopes, shapes, strict=True)):
            strides, stride = [0] * rank, step
            for place, dim in enumerate([dim for dim in order if dim != expanded]):
                strides[dim], stride = stride, stride * shape[dim] + gap * (place == 0)
            values = ranges[run] if ranges else (0, 2) if dtype == torch.bool else (-3 * dtype.is_signed, 4)
            self.inputs[name].append(one := Input(dtype, tuple(shape), tuple(strides), offset, values, requires_grad))
            scope[name] = one.within(one.storage()).detach()
        self.exact |= set() if is_written else {name}
        return name

    def _shapes(self, name):
        return [scope[name].shape for scope in self.scopes]

    def _partner(self, a, dtypes, may_broadcast, is_exact):
        """An earlier value that fits, or else a new input."""
        rng, shapes = self.rng, self._shapes(a)

        def fits(own, shape):
            pairs = zip(own[::-1], shape[::-1], strict=False)
            return own == shape or (may_broadcast and len(own) <= len(shape) and all(x in (1, y) for x, y in pairs))

        known = [
            name
            for name in self.values
            if name != a and self.scopes[0][name].dtype in dtypes and (name in self.exact or not is_exact)
            if all(map(fits, self._shapes(name), shapes))
        ]
        if known and rng.random() < 0.6:
            return rng.choice(known)
        if may_broadcast and rng.random() < 0.6:
            kept, start = [rng.random() < 0.6 for _ in shapes[0]], rng.randint(0, len(shapes[0]) * rng.randint(0, 1))
            shapes = [[size if keep else 1 for size, keep in zip(one, kept, strict=True)][start:] for one in shapes]
        return self._input(shapes, rng.choice(dtypes))

    def _holes(self, a, is_exact):
        rng, shapes, dtype = self.rng, self._shapes(a), self.scopes[0][a].dtype
        rank, count, k = len(shapes[0]), rng.choice(SIZES[:18]), rng.choice([2, 3, 4, 8])
        d, e = [*rng.sample(range(rank), min(rank, 2)), 0, 0][:2]
        dims = sorted(rng.sample(range(rank), rng.randint(min(rank, 1), rank))) if rng.random() < 0.7 else [-1]
        alike = self.floats if dtype.is_floating_point else [dtype]

        def indices(sizes, dim=d, is_signed=False):
            ranges = [(-shape[dim] * is_signed, shape[dim]) for shape in shapes]
            return self._input([sizes(shape) for shape in shapes], torch.int64, ranges)

        lazy = {
            "b": lambda: self._partner(a, alike, True, is_exact),
            "c": lambda: self._partner(a, alike, True, is_exact),
            "s": lambda: self._partner(a, [dtype], False, is_exact),
            "m": lambda: self._partner(a, [torch.bool], True, True),
            "n": lambda: self._input([shape[-1:] for shape in shapes], rng.choice(INTEGERS)),
            "w": lambda: self._input([shape[-1:] for shape in shapes], dtype),
            "x": lambda: self._input(shapes, dtype, is_written=True),
            "matrix": lambda: self._input([(shape[-1], count) for shape in shapes], dtype),
            "i": lambda: indices(lambda shape: [count]),
            "signed": lambda: indices(lambda shape: [count], is_signed=True),
            "next": lambda: indices(lambda shape: [k], d + 1),
            "all": lambda: indices(lambda shape: [shape[d]]),
            "each": lambda: indices(lambda shape: shape),
        }
        plain = {"a": a, "v": f"v{len(self.lines)}", "d": d, "e": e, "k": k, "dims": dims, "at": ":, " * d}
        plain |= {"keep": rng.random() < 0.5, "float": rng.choice(self.floats), "integer": rng.choice(INTEGERS)}
        plain |= {"order": rng.sample(range(rank), rank), "repeats": [rng.randint(1, 2) for _ in range(rank)]}
        return plain, lazy

    def add_statement(self):
        rng = self.rng
        a = self.values[-1] if rng.random() < 0.65 else rng.choice(self.values)
        families = [*_MOVES, (ON_INTEGERS, 10, True)]
        if self.scopes[0][a].is_floating_point():
            families = _MOVES + _ON_FLOATS + _ON_EXACT_FLOATS * (a in self.exact)
        ((family, _, keeps_exact),) = rng.choices(families, [weight for _, weight, _ in families])
        template, inputs = rng.choice(_templates(family)), dict(self.inputs)
        holes, lazy = self._holes(a, family in (KINKS, JUMPS))
        try:
            holes |= {hole: make() for hole, make in lazy.items() if f"{{{hole}}}" in template}
            line = f"{{v}} = {template}".format(**holes)
            for scope in self.scopes:
                exec(line, scope)
                if not 0 < scope[holes["v"]].numel() <= 2 * self.limit or scope[holes["v"]].dim() > 5:
                    raise ValueError
        except (RuntimeError, IndexError, ValueError, TypeError, AttributeError, AssertionError):
            self.inputs = inputs
            return
        self.lines.append(line)
        self.values += [*[holes[hole] for hole in "bcsx" if hole in holes and holes[hole] not in self.values]]
        self.values.append(holes["v"])
        self.exact.discard(holes["v"])
        if keeps_exact and all(holes[hole] in self.exact for hole in "abs" if hole in holes):
            self.exact.add(holes["v"])

    def source(self, outputs, after=""):
        """`after` follows each statement whose result is not exact."""
        lines = [line + after.format(v=f"v{i}") * (f"v{i}" not in self.exact) for i, line in enumerate(self.lines)]
        body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(outputs)},"])
        return f"def program({', '.join(self.inputs)}):\n{body}"


def _noise(x):
    return x * (1 + 1e-9 * torch.randn_like(x))


def _disturbed(x):
    if (x := _noise(x) if x.is_floating_point() else x).requires_grad:
        x.register_hook(_noise)
    return x


def _is_well_conditioned(builder, outputs, inputs):
    plain = function_of(builder.source(outputs), True)
    disturbed = function_of(builder.source(outputs, "; {v} = disturbed({v})"), True, disturbed=_disturbed)
    sizes = errors = 0
    for seed in range(3):
        storages = [one.storage() for one in inputs]
        exact, moved = [evaluate(function, inputs, widened(storages), seed) for function in (plain, disturbed)]
        sizes += torch.stack([one.detach().double().square().sum() for one in exact])
        errors += torch.stack(
            [(a.double() - b.double()).detach().square().sum() for a, b in zip(exact, moved, strict=True)]
        )
        if any(one.is_floating_point() and not one.abs().max() < 1e4 for one in exact):
            return False  # fp16 could overflow
    return bool((errors <= (MAX_AMPLIFICATION * 1e-9) ** 2 * sizes).all())


def random_program(seed, runs=1):
    """Its source, and its inputs for each run. They have the same ranks, dtypes and kinds of layout in all."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        builder, length = _Builder(rng, runs), rng.randint(3, 9)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            while len(builder.lines) < length:
                builder.add_statement()
            uses = [re.findall(r"v\d+", line.replace(f"v{i}", "")) for i, line in enumerate(builder.lines)]
            outputs = [f"v{i}" for i in range(length) if not any(f"v{i}" in one for one in uses) or rng.random() < 0.15]
            inputs = [list(run) for run in zip(*builder.inputs.values(), strict=True)]
            # Something must be left to fuse if PyTorch takes all the views, products and norms.
            computes = any(re.search(r"^v\d+ = \(?[vx]\d+ [-+*/] [^;]*$", line) for line in builder.lines)
            if computes and all(_is_well_conditioned(builder, outputs, run) for run in inputs):
                return builder.source(outputs), inputs
