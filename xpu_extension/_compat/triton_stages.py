"""The stages of Triton's compiler, and what a compiled kernel takes of a GPU."""

from __future__ import annotations

import re
import subprocess
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from ..ops.core.variant import Variant
from .triton_compiler import alone, run_compiler

if TYPE_CHECKING:
    from ..ops.core.targets import Target

_STAGES = ("ttir", "ttgir", "llir", "ptx", "amdgcn")


class Compilation(NamedTuple):
    stages: dict[str, str]
    """The text of each, by file extension."""
    warps: int
    registers: int
    """For each thread. On AMD these are the vector registers."""
    spilled_bytes: int
    """The stack of each thread, which holds what its registers cannot."""
    shared_bytes: int


def triton_target(target: Target) -> Any:
    return GPUTarget(target.backend, target.architecture, target.device.warp_size)


def compile_stages(variant: Variant, target: Target) -> Compilation:
    """Compiles afresh in a cache of its own, since an entry of the user's may hold the binary alone."""
    knobs = triton.knobs
    if knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, which turns Triton's compiler off")
    with alone(), tempfile.TemporaryDirectory() as folder, knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir, knobs.cache.manager_class, knobs.compilation.store_binary_only = folder, None, False
        compiled = run_compiler(variant, triton_target(target))
        stages = {stage: compiled.asm[stage] for stage in _STAGES if stage in compiled.asm}
        if target.backend == "hip":
            usage = _numbers(stages["amdgcn"], r"\.vgpr_count:", r"\.private_segment_fixed_size:")
        else:
            binary = Path(folder, "kernel.cubin")
            binary.write_bytes(compiled.kernel)
            listing = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
            usage = _numbers(listing, "REG:", "STACK:")
    return Compilation(stages, compiled.metadata.num_warps, usage[0], usage[1], compiled.metadata.shared)


def _numbers(listing: str, *labels: str) -> list[int]:
    return [max(map(int, re.findall(rf"{label}\s*(\d+)", listing))) for label in labels]
