"""A group's body as Triton source, and its launch. The text holds no shape, no number and no name of the user's."""

from __future__ import annotations

import functools
import hashlib
import itertools
import linecache
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from ..ops.core.addressing import Dims, axis_layout, cdiv, index_type
from ..ops.core.dtypes import HALVES, compute_type, convert
from ..ops.core.language import jit, tl
from ..ops.core.plan import TYPE_NAMES, Number, Plan, Tensor, integer, kind_of, real
from ..ops.engines import fused
from . import scalars
from .access import Access
from .grouping import Group
from .ir import Buffer, Expression, Kind, Loop
from .tiling import BATCH, COLUMN, ROW, Tiling

_BLOCK = 1024
_NO_AXIS = 3
_AFTER_A_PEAK = torch.ops.aten.exp.default, torch.ops.aten.eq.Tensor
_ENGINE = "add_to", "in_bounds", "indexed", "load", "only_where", "reduce", "store", "wrapped", "zeros_as_loaded"
_TRITON_NAMES = {dtype: f"tl.{str(dtype).removeprefix('torch.')}" for dtype in TYPE_NAMES} | {torch.bool: "tl.int1"}


def _held(dtype: torch.dtype) -> torch.dtype:
    """Between steps, half precision stays in fp32 and is not rounded."""
    return torch.float32 if dtype in HALVES else dtype


def _vector(numbers: Iterable[int]) -> int:
    return 8 if all([number < 2 or number % 8 == 0 for number in numbers]) else 4


@functools.cache
def _compiled_from(text: str, functions: tuple[tuple[str, Any], ...]) -> Any:
    """Triton reads a function's source through `linecache`."""
    name = f"<xpu_extension body {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    scope = {"__name__": __name__, "tl": tl, "convert": convert, **dict(functions)}
    scope |= {helper: getattr(fused, helper) for helper in _ENGINE}
    exec(compile(text, name, "exec"), scope)
    body = jit(scope["body"])
    body.recipe = _compiled_from, (text, functions)  # for the processes that compile
    return body


class Body:
    def __init__(
        self, group: Group, tiling: Tiling, stored: Collection[Buffer], tensor_of: Callable[[Buffer], Tensor]
    ) -> None:
        """Of the group's buffers, only the `stored` ones exist in memory."""
        self.group, self.tiling, self._stored, self._tensor_of = group, tiling, stored, tensor_of
        self._pointers: dict[tuple[Buffer, int], int] = {}
        self._numbers: dict[Any, Number] = {}
        self._layouts: dict[tuple[Dims, ...], int] = {}
        self._fixed: dict[tuple[Buffer, Access], int] = {}
        self._functions: dict[Any, str] = {}
        self._names: dict[str, str] = {}
        self._axes: dict[str, frozenset[int]] = {}
        self._unrounded: set[str] = set()
        self._results: dict[Loop, str] = {}
        self._checks: dict[str, None] = {}
        self._terms = [loop for loop in group.accesses if loop.partials]
        rows = min(tiling.tile.rows, tiling.counts[ROW]) if tiling.tile else 1
        self._repeats_columns = tiling.form == "row" and tiling.fast == COLUMN and rows > 1
        """Triton would spread a tile's one row of weights over all threads, and hand it on through barriers."""

        # Loads come first, so that all are under way before the first reduction waits for them.
        for part, access in group.loads:
            if not part.arguments and part.data not in group.producers:
                self._load(part, access, ())
        writes = [self._write(loop) for loop in group.accesses if loop.target.data in stored and not loop.partials]
        terms = "".join([f"{self._result(loop)}, " for loop in self._terms])
        # Another thread may still have to read what this one overwrites, unless the element has no other use.
        read = {buffer.root for buffer in group.reads}
        overwrites = any([one.root in read and not group.producers[one].target.lookups for one in group.writes])
        overwrites &= len(writes) + len(self._checks) > 1 or tiling.tile is not None
        lines = [f"{name} = {text}" for text, name in self._names.items()] + ["tl.debug_barrier()"] * overwrites
        lines += [*writes, *self._checks, *[f"return ({terms})"] * bool(terms)]
        self.text = "def body(p, n, fixed, at, live):\n" + "".join([f"    {line}\n" for line in lines])

    def launch(self, plan: Plan) -> None:
        tiling, count = self.tiling, self.group.count
        pointers = tuple([self._pointer_to(*key) for key in self._pointers])
        partials = tuple([tuple(map(self._tensor_of, loop.partials)) for loop in self._terms])
        tensors = [self._tensor_of(buffer) for buffer, _ in (*self._pointers, *self._fixed)]
        common = dict(
            pointers=pointers,
            numbers=tuple(self._numbers.values()),
            layouts=tuple(map(_layout_argument, self._layouts)),
            BODY=_compiled_from(self.text, tuple([(name, function) for function, name in self._functions.items()])),
            INDEX=index_type(*tensors, Tensor(0, torch.int8, (self._largest_position(),), (1,))),
            fuse_multiply_add=not self._cancels_a_peak(),
        )
        if any([loop.target.lookups for loop in self.group.accesses]):
            plan.uses_atomics()
        if tiling.tile is None:
            block = plan.device.coarsened(_BLOCK, 1, lambda side: cdiv(count, side))
            # The layouts' kinds tell this already, so it takes no further kernel.
            is_whole = any([len(dims) > 1 and dims[0][0] % 8 == 0 for *_, dims in self._layouts])
            common |= dict(count=integer(count, 8 if is_whole else 1), BLOCK=block, WHOLE_VECTORS=is_whole)
            plan.launch(fused.fused_linear, cdiv(count, block), **common)
            return
        (batches, rows, columns), tile = tiling.counts, tiling.tile
        in_vectors = tiling.fast == ROW or tiling.form == "map"
        plan.launch(
            fused.fused_tiles,
            batches * tiling.splits * cdiv(columns, tile.columns),
            fixed=tuple([(self._pointer_to(buffer, at.offset), self._layout(at)) for buffer, at in self._fixed]),
            partials=partials,
            extent=fused.Extent(
                integer(rows, _vector([rows]) if in_vectors else 1),
                integer(columns, _vector([columns])),
                integer(tiling.splits),
            ),
            KINDS=tuple([(index, int(loop.reduction or 0)) for index, loop in enumerate(self._terms)]),
            TILE=tile.constants(1),
            threads=tile.threads,
            **common,
        )

    def _largest_position(self) -> int:
        """A slice of a huge mask or concatenation counts further than any tensor here reaches."""
        positions = [
            at for own in self.group.accesses.values() for part, at in own.items() if part.kind is Kind.POSITION
        ]
        ends = [abs(at.offset) + sum([(size - 1) * stride for size, stride in at.dims]) for at in positions]
        return max([self.group.count, *ends])

    def _cancels_a_peak(self) -> bool:
        """In a softmax, a product that was rounded for the maximum but not for the difference would overflow."""
        return any(
            loop.reduction in (fused.Reduction.MAX, fused.Reduction.MIN)
            or any([part.origin and part.origin.target in _AFTER_A_PEAK for part in loop.parts()])
            for loop in self.group.accesses
        )

    def _pointer_to(self, buffer: Buffer, offset: int) -> Tensor:
        tensor = self._tensor_of(buffer)
        return tensor.view(tensor.shape, tensor.strides, offset)

    def _line(self, text: str, *sources: str, axes: Iterable[int] = ()) -> str:
        """The name of that value, which is computed once. It varies along the axes that its sources do."""
        name = self._names.setdefault(text, f"v{len(self._names)}")
        self._axes[name] = frozenset(axes).union(*[self._axes[source] for source in sources])
        return name

    def _number(self, key: Any, number: Number) -> str:
        self._numbers.setdefault(key, number)
        return self._line(f"n[{list(self._numbers).index(key)}]")

    def _function(self, function: Any) -> str:
        name = f"{function.__name__.strip('_')}_"
        taken = sum([other.rstrip("0123456789") == name for other in self._functions.values()])
        return self._functions.setdefault(function, f"{name}{taken or ''}")

    def _layout(self, access: Access) -> int:
        varying = tuple([dims if any([stride for _, stride in dims]) else () for dims in self.tiling.layout(access)])
        return self._layouts.setdefault(varying, len(self._layouts))

    def _place(self, access: Access) -> str:
        layout = self._layout(access)
        return self._line(f"at[{layout}]", axes=[axis for axis, dims in enumerate(list(self._layouts)[layout]) if dims])

    def _pointer(self, buffer: Buffer, access: Access) -> str:
        return f"p[{self._pointers.setdefault((buffer, access.offset), len(self._pointers))}]"

    def _converted(self, name: str, *dtypes: torch.dtype) -> str:
        """From the first of the dtypes, through each of the others."""
        for source, target in itertools.pairwise(dtypes):
            if source != target:
                name = self._line(f"convert({name}, {_TRITON_NAMES[target]})", name)
        return name

    def _rounded(self, name: str, dtype: torch.dtype) -> str:
        """As it would have been stored."""
        return self._converted(name, _held(dtype), dtype, _held(dtype)) if name in self._unrounded else name

    def _addressed(self, part: Expression, access: Access, arguments: tuple[str, ...]) -> str:
        place = self._place(access)
        if arguments and not part.lookups:
            return self._line(f"only_where({place}, {arguments[0]})", place, *arguments)
        for index, lookup in zip(arguments, part.lookups, strict=True):
            size = self._number((index, lookup.size), integer(lookup.size))
            stride = self._number((index, lookup), integer(lookup.stride, _vector([lookup.stride])))
            index = self._line(f"wrapped({index}, {size})", index) if lookup.wraps else index
            valid, live = self._line(f"in_bounds({index}, {size})", index), self._live(self._axes[index])
            # An assertion is a barrier too, so it comes last.
            self._checks[f'tl.device_assert({valid} | ~{live}, "index out of bounds")'] = None
            place = self._line(f"indexed({place}, {index}, {stride}, {valid} & {live})", place, index)
        return place

    def _live(self, axes: Collection[int]) -> str:
        return self._line(" & ".join([f"live[{axis}]" for axis in sorted(axes) or [_NO_AXIS]]), axes=axes)

    def _load(self, part: Expression, access: Access, arguments: tuple[str, ...]) -> str:
        if loop := self.group.producers.get(part.data):
            return self._rounded(self._result(loop), part.dtype) if part.data in self._stored else self._result(loop)
        place = self._addressed(part, access, arguments)
        if self._terms and not arguments and ROW not in self._axes[place]:
            name = self._line(f"fixed[{self._fixed.setdefault((part.data, access), len(self._fixed))}]", place)
        else:
            if self._repeats_columns and self._axes[place] - {BATCH} == {COLUMN}:
                place = self._line(f"only_where({place}, {self._live([ROW])})", place, axes=[ROW])
            name = self._line(f"load({self._pointer(part.data, access)}, {place})", place)
        return self._converted(name, part.dtype, _held(part.dtype))

    def _apply(self, part: Expression, arguments: tuple[str, ...]) -> str:
        function, common, inner, is_step, _ = part.data
        if common is None:
            name = self._line(f"{self._function(function)}({', '.join(arguments)})", *arguments)
            self._unrounded.update([] if self._unrounded.isdisjoint(arguments) else [name])
            return name
        names = []
        for name, source in zip(arguments, part.arguments, strict=True):
            name = self._rounded(name, source.dtype) if is_step else name
            through = [common] if source.dtype not in (common, torch.bool) else []
            names.append(self._converted(name, _held(source.dtype), *through, compute_type(common)))
        words = [self._function(inner), *names] if inner else names
        call = f"{self._function(function)}({', '.join(words)})"
        name = self._line(f"convert({call}, {_TRITON_NAMES[_held(part.dtype)]})", *names)
        self._unrounded.add(name)
        return name

    def _seed(self, source: Expression, seed: str, position: str, threshold: str) -> str:
        """In the layout in which a vector's elements share one draw. A loop down the rows would prefetch the zeros."""
        has_vectors = COLUMN in self._axes[position] and not (self.tiling.tile and self.tiling.tile.columns < 8)
        if self._terms or not has_vectors or not source.access or source.data in self.group.producers:
            return seed
        zeros = f"zeros_as_loaded({self._pointer(source.data, source.access)}, {position}, {threshold} < 0)"
        return self._line(f"{seed} + {zeros}", seed, position)

    def _keeps_vectors_whole(self, position: Access, ends: list[int]) -> bool:
        """Whether the position passes those ends only between one vector of 8 columns and the next."""
        *outer, columns = self.tiling.layout(position)
        tile = self.tiling.tile
        if not any([stride for _, stride in columns]) or columns[0][0] % 8 or (tile and tile.columns < 8):
            return False
        others = [stride for dims in (*outer, columns[1:]) for _, stride in dims]
        return columns[0][1] == 0 or (
            columns[0][1] == 1 and not any([one % 8 for one in (position.offset, *ends, *others)])
        )

    def _value(self, loop: Loop, expression: Expression) -> str:
        names: dict[Expression, str] = {}
        accesses = self.group.accesses[loop]
        for part in expression.walk():
            arguments = tuple([names[argument] for argument in part.arguments])
            if part.kind is Kind.LOAD:
                name = self._load(part, accesses[part], arguments)
            elif part.kind is Kind.APPLY and part.data.function is scalars.within:
                along, *ends = part.arguments
                is_whole = self._keeps_vectors_whole(accesses[along], [end.data for end in ends])
                function = self._function(scalars.within_vectors if is_whole else scalars.within)
                name = self._line(f"{function}({', '.join(arguments)})", *arguments)
            elif part.kind is Kind.APPLY and part.data.function is scalars.kept:
                name = self._apply(part, (self._seed(part.arguments[0], *arguments), *arguments[1:]))
            elif part.kind is Kind.APPLY:
                name = self._apply(part, arguments)
            elif part.kind is Kind.CAST:
                source = part.arguments[0].dtype
                is_exact = part.data or not part.dtype.is_floating_point
                name = self._rounded(arguments[0], source) if is_exact else arguments[0]
                name = self._converted(name, _held(source), part.dtype, _held(part.dtype))
            elif part.kind is Kind.POSITION:
                place, start = self._place(accesses[part]), accesses[part].offset
                name = self._line(f"{place}[0] + {self._number((place, start), integer(start, 8))}", place)
                name = name if part.dtype == torch.int32 else self._converted(name, torch.int32, part.dtype)
            elif part.dtype.is_floating_point:
                name = self._number(part, real(part.data, _held(part.dtype)))
            else:
                passed = torch.int64 if part.dtype == torch.int64 else torch.int32
                number = Number(int(part.data), kind_of(TYPE_NAMES[passed], 1))
                name = self._converted(self._number(part, number), passed, part.dtype)
            names[part] = name
        return names[expression]

    def _result(self, loop: Loop) -> str:
        if loop not in self._results:
            name = self._value(loop, loop.value)
            if loop.reduction is not None and loop.in_registers:
                axes = self._axes[name] - {COLUMN}
                name = self._line(f"reduce({name}, live[{COLUMN}], {int(loop.reduction)}, 1)", axes=axes)
            self._results[loop] = name
        return self._results[loop]

    def _write(self, loop: Loop) -> str:
        value, target, access = self._result(loop), loop.target, self.group.target(loop)
        place = self._addressed(target, access, tuple([self._value(loop, index) for index in target.arguments]))
        if not target.lookups:
            return f"store({self._pointer(target.data, access)}, {place}, {value})"
        # Each element adds its value, also where neither that nor its place differs from its neighbour's.
        place = self._line(f"only_where({place}, {self._live([ROW, COLUMN])})")
        return f"add_to({self._pointer(target.data, access)}, {place}, {value})"


def _layout_argument(axes: tuple[Dims, ...]) -> tuple[Any, ...]:
    vector = _vector([stride for dims in axes for _, stride in dims] + [dims[0][0] for dims in axes if len(dims) > 1])
    present = [(axis, tuple(axis_layout(dims, vector))) for axis, dims in enumerate(axes) if dims]
    return tuple(present) or ((_NO_AXIS, (0,)),)
