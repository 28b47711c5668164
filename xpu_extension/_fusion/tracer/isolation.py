"""Running a function's own code with nothing in reach but what it is handed."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Iterable
from types import CellType, CodeType, FunctionType
from typing import Any

from .graph import Unrecognised

_BYPASSING = {
    ("STORE_GLOBAL", "DELETE_GLOBAL"): "assigns to a global",
    ("IMPORT_NAME",): "has an import statement",
    ("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"): "matches on a class or a container",
    ("SETUP_FINALLY",): "has a try statement",
}
"""The instructions that do not act through the methods of their operands, besides `is` and Python 3.11's `try`."""
_ON_THE_WAY = "IS_OP", "LOAD_ATTR", "EXTENDED_ARG"


class Globals(dict[str, Any]):
    def __init__(self, find: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self.find = find

    def __missing__(self, name: str) -> Any:
        return self.find(name)


def isolated(code: CodeType, find_global: Callable[[str], Any], closure: Iterable[Any]) -> FunctionType:
    return FunctionType(code, Globals(find_global), closure=tuple(map(CellType, closure)))


@functools.lru_cache(maxsize=1024)
def check_code(code: CodeType) -> set[str]:
    """Refuses code that could get round its proxies. Returns what it compares with by `is`: "constant", "global".

    Only two tensors could be the same without their proxies being so, and `x is y` could compare two.
    """
    steps = list(dis.get_instructions(code))
    names = [step.opname for step in steps]
    problems = [problem for group, problem in _BYPASSING.items() if set(group) & set(names)]
    problems += ["has a try statement"] * (names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START"))
    compared = {"constant" for name in names if name == "IS_OP" or name.endswith("_NONE")}
    for index, step in enumerate(steps):
        if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars:
            problems.append("assigns to a nonlocal")
        if step.opname == "IS_OP":
            operand = next(one for one in steps[index::-1] if one.is_jump_target or one.opname not in _ON_THE_WAY)
            if operand.opname == "LOAD_GLOBAL":
                compared.add("global")
            elif operand.opname != "LOAD_CONST" or not isinstance(operand.argval, bool | None):
                problems.append("uses `is` with neither None nor a global on its right")
    if problems:
        raise Unrecognised(f"{code.co_name} {problems[0]}")
    return compared.union(*(check_code(inner) for inner in code.co_consts if type(inner) is CodeType))
