"""The table of ops in docs/ops.md. `python -m tests.op_table` rewrites it from the registry."""

import re
from pathlib import Path

from xpu_extension.ops import OPS

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
START, END = "<!-- op table: python -m tests.op_table -->", "<!-- end of op table -->"

# A row for each key, which lists common names. Every name in the registry must be in one.
COVERS = {
    "add add_ sub sub_ mul mul_": (
        "`alpha`, broadcasting, type promotion, Python and 0-d CPU scalars; floats, integers and bool"
    ),
    "div div_ floor_divide_": "`/`, `//` and both rounding modes",
    "fill fill_ zeros zeros_like": "Also `ones`, `full` and their kin, which call these",
    "neg pow rsqrt where": "`pow` with a scalar exponent",
    "gelu silu relu threshold": "Both forms of GELU. Of ReLU only the backward, where layouts mix",
    "copy clone contiguous to": (
        "Any strides, broadcasting and cast within one device. The four names select the same overload"
    ),
    "cat stack roll": "One launch for up to 8 pieces or 3 rolled dimensions",
    "softmax log_softmax": "Any dimension and width, `half_to_float`",
    "cross_entropy": "Class indices, any rank, `ignore_index`, each reduction, class weights, label smoothing",
    "sum mean": "Any set of dimensions or the whole tensor, `keepdim`, `dtype`, integer promotion",
    "layer_norm": "Any rank, normalised shape and width, optional weight and bias, every output mask",
    "rms_norm": "Likewise. With mixed dtypes or a channels_last input, PyTorch spells it out in small ops instead",
    "group_norm": "Any rank from 2, affine or not. On a GPU, PyTorch first copies a channels_last input",
    "instance_norm": "1-D to 3-D, affine or not, running statistics, evaluation",
    "fused_norm fused_activation channels_last_norm": "What [fused modules](fuse.md) call",
    "norm_multiply_dropout": "[Its own page](fused-op.md)",
}


def names_of(op):
    return op.names or (op.overload,)


def table(ops):
    listed = [name for key in COVERS for name in key.split()]
    registered = {name for op in ops for name in names_of(op)}
    if wrong := sorted(name for name in {*listed, *registered} if listed.count(name) != (name in registered)):
        raise ValueError(f"COVERS in tests/op_table.py must list each registered name once, and no other: {wrong}")
    lines = ["| name | overloads | covers |", "|---|---|---|"]
    for key, covers in COVERS.items():
        overloads = [sorted(op.overload for op in ops if name in names_of(op)) for name in key.split()]
        lines.append(f"| {_code(key.split())} | {_code(name for group in overloads for name in group)} | {covers} |")
    return "\n".join(lines)


def current_page():
    """The page as it should be."""
    before, after = re.split(f"{START}.*{END}", PAGE.read_text(encoding="utf-8"), flags=re.DOTALL)
    return f"{before}{START}\n\n{table(OPS.values())}\n\n{END}{after}"


def _code(names):
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
