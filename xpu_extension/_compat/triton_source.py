"""What a kernel's source tells without compiling it."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any


def is_kernel(value: object) -> bool:
    """Whether `triton.jit` made it. A tuner wraps such a kernel, where the kernel wraps a Python function."""
    return hasattr(value, "arg_names") and inspect.isfunction(getattr(value, "fn", None))


def parameter_names(kernel: Any) -> list[str]:
    return kernel.arg_names


@functools.cache
def stored_through(kernel: Any) -> frozenset[str]:
    """Parameters that it plainly stores through. Branches are left out, since one may never use its pointer."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kernel.fn))).body
    except (OSError, SyntaxError):
        return frozenset()
    assert isinstance(definition, ast.FunctionDef)
    return frozenset(_stores(definition.body, {name: {name} for name in kernel.arg_names}))


def _stores(body: list[ast.stmt], bases: dict[str, set[str]]) -> Iterator[str]:
    """`bases` has the parameters that each variable is an offset from."""
    for statement in body:
        match statement:
            case ast.For() | ast.While():
                yield from _stores(statement.body, bases)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("tl"), name), [pointer, *_])):
                if name == "store" or name.startswith("atomic_"):
                    yield from _bases(pointer, bases)
            case ast.Assign([ast.Name(name)], value):
                bases[name] = _bases(value, bases)
            case ast.AugAssign():
                pass
            case _:
                for node in ast.walk(statement):
                    if isinstance(node, ast.Return):
                        bases.clear()
                    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        bases.pop(node.id, None)


def _bases(pointer: ast.expr, bases: dict[str, set[str]]) -> set[str]:
    match pointer:
        case ast.Name(name):
            return bases.get(name, set())
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return _bases(left, bases) | _bases(right, bases)
    return set()
