"""Which ATen overloads a user's kernel can serve, and why not the others."""

import re
from collections.abc import Sequence

import torch

from .._compat.aten_table import aten_overloads, is_composite
from .._compat.torch_api import overload_of, schema_of
from .._runtime.selection import nearest, plain_name
from ..ops import OPS

_KEYABLE = re.compile(
    r"(Optional\[)?(Tensor|List\[(Tensor|Optional\[Tensor])]|(List\[)?(int|float|bool|number)]?|str|Device)]?"
)
_READ_AT_EACH_CALL = re.compile(r"(Optional\[)?(number|float)]?|List\[number]")
_RESULTS = "Tensor", "List[Tensor]"


def resolve_overload(overload: object) -> str:
    """Its name in the registry. The dispatcher would accept a misspelt name, and never call its kernel."""
    if not isinstance(overload, str) and not hasattr(overload, "overloadpacket"):
        raise TypeError(f"name the overload, as in @extend.planner('add.Tensor'), not {overload!r}")
    name, known = plain_name(str(overload)), aten_overloads()
    if name not in known:
        kin = sorted(other for other in known if other.partition(".")[0] == name.partition(".")[0])
        hint = f"Its op has: {', '.join(kin)}" if kin else f"Nearest: {nearest(name, known)}"
        raise ValueError(f"ATen has no overload {overload!r}. {hint}.")
    if name not in OPS and is_composite(name):
        raise ValueError(
            f"{name} is a composite op: autograd sees only the ops that it decomposes into, so a kernel in its place "
            "would lose its gradients. Register for those ops instead. A TorchDispatchMode shows them."
        )
    return name


def require_plannable(name: str, keyed: Sequence[str]) -> None:
    overload = overload_of("aten", name)
    schema = schema_of(overload)
    types = {argument.name: str(argument.type) for argument in schema.arguments}
    scalars = [argument for argument, kind in types.items() if _READ_AT_EACH_CALL.fullmatch(kind)]
    if unknown := [argument for argument in keyed if argument not in scalars]:
        raise ValueError(
            f"keyed: {name} has no scalar argument {unknown[0]!r}. It has: {', '.join(scalars) or 'none'}."
        )
    obstacles = [f"takes a {kind}" for kind in types.values() if not _KEYABLE.fullmatch(kind)]
    obstacles += [f"returns a {result.type}" for result in schema.returns if str(result.type) not in _RESULTS]
    obstacles += ["returns a view" for result in schema.returns if result.alias_info and not result.alias_info.is_write]
    obstacles += ["changes a tensor's shape or storage"] * (torch.Tag.inplace_view in overload.tags)
    obstacles += ["takes no tensor"] * (not any("Tensor" in kind for kind in types.values()))
    obstacles += ["returns nothing and writes nothing"] * (not schema.returns and not schema.is_mutable)
    if obstacles:
        raise ValueError(f"{name} {obstacles[0]}, which a plan cannot express. Use extend.function instead.")
