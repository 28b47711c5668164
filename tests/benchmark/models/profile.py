"""Print where a model's step spends its device time, by op, for eager and for ours."""

import argparse
from collections import Counter
from typing import NamedTuple

import torch

import xpu_extension
from tests.benchmark.checks import default_device, is_small, overrides
from tests.benchmark.models.steps import eager
from tests.benchmark.models.zoo import MODELS
from tests.benchmark.tables import markdown
from xpu_extension._tools import profiling

HEADINGS = ["eager ms", "calls", "ours ms", "calls"]


class Profile(NamedTuple):
    """One step. The counters are keyed by an op's name, or by (name, input shapes)."""

    total_ms: float
    ms: Counter
    calls: Counter


def profile_step(workload, device, shapes=False) -> Profile:
    """Self time on the device, or without a GPU on the host, of the step after a first one."""
    workload.step()
    profile = profiling.profile_step(workload.step, torch.device(device).type, shapes)
    ms, calls = Counter(), Counter()
    for call in profile.calls:
        op = call.stack[-1].removeprefix("aten::")
        sizes = " ".join("x".join(map(str, shape)) for shape in call.shapes if shape)
        for key in (op, (op, sizes[:100])) if shapes else (op,):
            ms[key] += call.ms
            calls[key] += 1
    return Profile(profile.total_ms, ms, calls)


def describe_model(name: str, device, shapes=False, top=30, fuse=False) -> str:
    workload = MODELS[name].build(device, is_small(device))
    with eager():
        native = profile_step(workload, device, shapes)
    parts = [f"## {name}"]
    if fuse:
        parts.append(repr(xpu_extension.fuse(workload.model)))
    with overrides(device) as report:
        ours = profile_step(workload, device, shapes)
    parts.append(_by_op(native, ours, top))
    if shapes:
        parts.append(markdown([["op and input shapes", *HEADINGS], *_rows(native, ours, tuple, top)]))
    fallbacks = [f"- {overload}: {reason} ({calls})" for (overload, reason), calls in report.fallbacks.most_common()]
    return "\n\n".join([*parts, "\n".join(["Fallbacks in two steps:", *fallbacks]) if fallbacks else "No fallbacks."])


def _by_op(native, ours, top):
    def row(label, times):
        return [label, f"{times[0]:.2f}", "", f"{times[1]:.2f}"]

    shown = _costliest(native, ours, str, top)
    rest = [side.total_ms - sum(side.ms[op] for op in shown) for side in (native, ours)]
    totals = [row("the rest", rest), row("total", [native.total_ms, ours.total_ms])]
    return markdown([["op", *HEADINGS], *_rows(native, ours, str, top), *totals])


def _costliest(native, ours, kind, top):
    return [key for key, _ in (native.ms | ours.ms).most_common() if isinstance(key, kind)][:top]


def _rows(native, ours, kind, top):
    for key in _costliest(native, ours, kind, top):
        cells = [cell for side in (native, ours) for cell in (f"{side.ms[key]:.2f}", str(side.calls[key]))]
        yield [key if kind is str else " ".join(key), *cells]


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.benchmark.models.profile", description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(MODELS), metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--shapes", action="store_true", help="also list the costliest pairs of op and input shapes")
    parser.add_argument("--fuse", action="store_true", help="fuse the model for our side")
    parser.add_argument("--top", type=int, default=30, help="rows in a table (default: 30)")
    options = parser.parse_args(arguments)
    device = default_device()
    for name in options.names:
        print(describe_model(name, device, options.shapes, options.top, options.fuse), end="\n\n", flush=True)
    if is_small(device):
        print("No GPU: these are host times of the small models in the interpreter, and mean nothing.")


if __name__ == "__main__":
    main()
