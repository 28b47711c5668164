"""Having a plan's kernels compiled before a launcher loads them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._compat import triton_api, triton_compiler, triton_jobs
from .._runtime.backend import describe_device
from .._runtime.blocks import current
from .._runtime.refusal import Compiling
from .._runtime.signature import Signature
from ..ops.core.variant import Variant
from . import lookahead
from .schedule import Schedule, schedule


@functools.cache
def target_of(place: torch.device) -> Any:
    """None for the interpreter, which compiles nothing."""
    return None if place.type == "cpu" else triton_api.target_of(place.index)


@functools.cache
def _compiled_for(place: torch.device) -> set[Variant]:
    return set()


def compile_all(
    variants: Sequence[Variant], place: torch.device, background: bool, expected: Iterable[Variant] = ()
) -> list[triton_jobs.Job]:
    """Side by side. In the `background`, raises `Compiling` where it would have to wait."""
    jobs = triton_jobs.jobs_for(variants, target_of(place))
    if background and (left := [job for job in jobs if not job.done()]):
        triton_jobs.start(left, background=True)
        raise Compiling(left)
    triton_jobs.finish(jobs, expected)
    return jobs


def failures_of(
    variants: Sequence[Variant], place: torch.device, background: bool, expected: Iterable[Variant] = ()
) -> list[Exception | None]:
    """Why each kernel cannot run there, if it cannot."""
    if target_of(place) is None:
        return [None] * len(variants)
    failures: list[Exception | None] = []
    for job in compile_all(variants, place, background, expected):
        try:
            triton_api.require_room(job.compiled(), describe_device(place).shared_bytes)
        except Exception as error:
            failures.append(error)
        else:
            failures.append(None)
    return failures


def prepare_call(signature: Signature, values: Sequence[Any], device_type: str) -> tuple[Schedule, torch.device]:
    """Plan a real call and compile its kernels. Raises `Decline`, `Compiling` or the compiler's error."""
    plan, place = signature.plan_call(values, device_type)
    scheduled = schedule(plan)
    if (target := target_of(place)) is None:
        return scheduled, place
    variants = [step[1] for step in scheduled.steps if step[1]]
    if triton_compiler.was_cold and torch.is_grad_enabled() and not current().background:
        lookahead.compile_backward(signature, values, variants, place, target)
    if not (compiled := _compiled_for(place)).issuperset(variants):
        for job in compile_all(variants, place, current().background):
            job.compiled()
        compiled.update(variants)
    return scheduled, place
