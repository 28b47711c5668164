"""The table of ops in docs/ops.md. `python -m tests.op_table` rewrites it from the registry."""

import re
from collections import defaultdict
from pathlib import Path

from xpu_extension.ops import OPS

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
START, END = "<!-- op table: python -m tests.op_table -->", "<!-- end of op table -->"


def table(ops):
    """A row for each `covers`, with the ops whose first name is that of an op that says it."""
    said = {op.names[0]: op.covers for op in ops if op.names and op.covers}
    if unlisted := [op.overload for op in ops if not op.names or op.names[0] not in said]:
        raise ValueError(f"give these a name, and one op of that name a covers=: {unlisted}")
    rows = defaultdict(list)
    for op in sorted(ops, key=lambda op: (op.names[0], op.overload)):
        rows[said[op.names[0]]].append(op)
    lines = ["| name | overloads | covers |", "|---|---|---|"]
    for covers, members in rows.items():
        names = _code(name for op in members for name in op.names)
        lines.append(f"| {names} | {_code(op.overload for op in members)} | {covers} |")
    return "\n".join(lines)


def current_page():
    """The page as it should be."""
    before, after = re.split(f"{START}.*{END}", PAGE.read_text(encoding="utf-8"), flags=re.DOTALL)
    return f"{before}{START}\n\n{table(OPS.values())}\n\n{END}{after}"


def _code(names):
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
