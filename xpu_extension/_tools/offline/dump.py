"""Writes the compiler's stages for the kernels of typical calls, and a table of what each kernel takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._base.errors import describe
from ..._runtime.selection import EVERY_OP
from ...ops.core.example import NoTypicalCall, Shape
from ...ops.core.language import IMPORT_ERROR
from ...ops.core.plan import Decline
from ...ops.core.registry import Op
from ...ops.core.targets import TARGETS
from ...ops.core.variant import Variant, split
from .planning import plan_on_meta
from .typical_calls import typical_call

_HEADER = ["kernel", "warps", "registers", "spilled bytes", "shared bytes"]


class DumpError(Exception):
    """The message is for the user."""


def kernels_of(op: Op, target: str, shape: Shape | None, dtype: torch.dtype) -> list[Variant]:
    """The distinct kernels of a typical call, in the order of their launches."""
    if op.function is not None:
        raise DumpError(f"{op.overload} is registered as a plain function, so it has no plan to take kernels from")
    try:
        plan = plan_on_meta(op, typical_call(op, shape, dtype), {}, TARGETS[target].device)
    except NoTypicalCall as error:
        raise DumpError(f"cannot make a call of {op.overload}: {error}") from error
    except Decline as error:
        raise DumpError(f"{op.overload} leaves a call of this shape and dtype to PyTorch: {error}") from error
    except Exception as error:
        raise DumpError(f"cannot plan {op.overload} for this shape and dtype: {describe(error)}") from error
    return list(dict.fromkeys(split(launch)[0] for launch in plan.launches))


def dump(name: str, ops: Sequence[Op], target: str, shape: Shape | None, dtype: torch.dtype, folder: Path) -> str:
    """Returns the table, which is saved under `name`. Ops that cannot be planned are listed below it."""
    _require_triton()
    kernels, problems = {}, []
    for op in ops:
        try:
            for index, variant in enumerate(kernels_of(op, target, shape, dtype)):
                kernels[f"{op.overload}.{target}.{index}.{variant.kernel.__name__}"] = variant
        except DumpError as error:
            problems.append(str(error))
    if not kernels:
        raise DumpError("\n".join(problems) or f"{name} launches no kernel for this shape and dtype")
    return _write(name, kernels, problems, target, folder)


def dump_graphs(name: str, run: Callable[[], object], target: str, folder: Path) -> str:
    """The same for the graphs that `run` compiles, each with the shapes of its first call."""
    _require_triton()
    from ..._compiler import graph
    from ..._compiler.planning import plan_piece

    kernels: dict[Variant, str] = {}
    seen: set[object] = set()

    def plan(piece: Any, inputs: list[Any]) -> None:
        if piece not in seen:
            seen.add(piece)
            for launch in plan_piece(piece, inputs, EVERY_OP, device=TARGETS[target].device)[0].launches:
                kernels.setdefault(split(launch)[0], f"{name}.{target}.{len(kernels)}.{launch.kernel.__name__}")

    graph.observers.append(plan)
    try:
        run()
    finally:
        graph.observers.remove(plan)
    if not kernels:
        raise DumpError(f"{name} ran no compiled graph that launches a kernel")
    table = _write(name, {stem: variant for variant, stem in kernels.items()}, [], target, folder)
    for variant, stem in kernels.items():
        if body := dict(zip(variant.kernel.arg_names, variant.parameters, strict=True)).get("BODY"):
            (folder / f"{stem}.py").write_text(inspect.getsource(body.fn), encoding="utf-8")
    return table


def _require_triton() -> None:
    if IMPORT_ERROR is not None:
        raise DumpError(f"Triton cannot be used ({describe(IMPORT_ERROR)})")


def _write(name: str, kernels: dict[str, Variant], problems: Sequence[str], target: str, folder: Path) -> str:
    from ..._compat.triton_stages import compile_stages

    folder.mkdir(parents=True, exist_ok=True)
    rows = [_HEADER]
    for stem, variant in kernels.items():
        try:
            stages, *usage = compile_stages(variant, TARGETS[target])
        except Exception as error:
            raise DumpError(f"{stem} failed to compile: {error}") from error
        for stage, text in stages.items():
            (folder / f"{stem}.{stage}").write_text(text, encoding="utf-8")
        rows.append([stem, *map(str, usage)])
    table = "\n".join([*_aligned(rows), *(f"not dumped: {problem}" for problem in problems)])
    (folder / f"{name}.{target}.txt").write_text(table + "\n", encoding="utf-8")
    return table


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows]
