"""Imports run one way: a folder imports only from those before it. Local imports and those for types count too."""

import ast
import importlib.util
from pathlib import Path

import pytest

import xpu_extension

pytestmark = pytest.mark.quick

PACKAGE = Path(xpu_extension.__file__).parent
FAMILIES = "ops.*"
"""Any other folder of ops/. No family imports another, except as `BUILDS_ON` allows."""
ORDER = [
    *("ops.core", "ops.scalar", "ops.engines", FAMILIES, "ops"),
    *(
        "_base",
        "_compat",
        "_runtime",
        "_launchers",
        "_dispatch",
        "_custom_ops",
        "_deferring",
        "_fusion",
        "_compiler",
        "_tools",
        "_cli",
        "",
    ),
]
BUILDS_ON = {("ops.loss", "ops.softmax")}
ONE_WAY = [("ops.norm.kernels", "ops.norm"), ("_fusion.tracer", "_fusion.patterns")]
"""Within a folder, the first does not import the second."""


def modules():
    """`ops` is a link, which a search of the package does not follow."""
    paths = {*PACKAGE.rglob("*.py"), *(PACKAGE / "ops").rglob("*.py")}
    return {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in paths}


def imports_of(name, source):
    parent = f"xpu_extension.{name}".rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        found = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
            found = [f"{base}.{alias.name}" for alias in node.names if alias.name != "__version__"]
        yield from (one.partition(".")[2] for one in found if one.partition(".")[0] == "xpu_extension")


def folder_of(name):
    parts = name.split(".")[: 2 if name.startswith("ops.") else 1]
    while parts and not PACKAGE.joinpath(*parts).is_dir():
        parts.pop()
    return ".".join(parts)


def rank(folder):
    return ORDER.index(FAMILIES if folder.startswith("ops.") and folder not in ORDER else folder)


def is_allowed(importer, imported):
    for inner, outer in ONE_WAY:
        if importer.startswith(f"{inner}.") and imported.startswith(f"{outer}.") and not imported.startswith(inner):
            return False
    here, there = folder_of(importer), folder_of(imported)
    return here == there or rank(there) < rank(here) or (here, there) in BUILDS_ON


def test_imports_run_one_way():
    edges = [(name, one) for name, path in modules().items() for one in imports_of(name, path.read_text("utf-8"))]
    assert {folder_of(name) for name, _ in edges} >= set(ORDER) - {FAMILIES, "_base"}
    assert [edge for edge in edges if not is_allowed(*edge)] == []


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("ops.core.plan", "from ..engines import pointwise"),
        ("ops.norm.layer_norm", "def late():\n    from ..softmax.terms import term"),
        ("ops.norm.kernels.groups", "from ..arguments import check_saved"),
        ("_compat.triton_api", "if TYPE_CHECKING:\n    import xpu_extension._launchers.python"),
        ("_runtime.report", "from .. import fuse"),
    ],
)
def test_an_import_the_other_way_is_found(name, source):
    assert [is_allowed(name, imported) for imported in imports_of(name, source)] == [False]


def test_the_top_level_holds_only_public_names():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__", "_moved", "extend"}
