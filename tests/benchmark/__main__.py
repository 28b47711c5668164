"""Run the benchmarks, save them as JSON, and regenerate the tables and charts of docs/benchmarks.md."""

import argparse
import os
import sys
import time
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from tests.benchmark.cases import CASES, GROUPS, PAGE
from tests.benchmark.checks import default_device
from tests.benchmark.logits.schedule import ROWS, measure_logits
from tests.benchmark.models.isolation import start_server
from tests.benchmark.peers import PEERS
from tests.benchmark.processes import ROOT, WORKER, fill_in, warm_caches
from tests.benchmark.results import (
    COLD_GROUP,
    HOST_GROUP,
    LOGITS_GROUP,
    MODEL_GROUP,
    PYTORCHS_COMPILERS,
    STEP_GROUP,
    Results,
)
from tests.benchmark.tables import summary
from tests.benchmark.whole_steps.schedule import COLUMNS, measure_steps
from tests.benchmark.whole_steps.workloads import LIBRARIES, WORKLOADS

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--benchmark-quiet"]
# The other tests in models/ check the model benchmark, and measure nothing.
PYTEST += ["tests/benchmark/base_op", "tests/benchmark/fused_op", "tests/benchmark/models/test_decode.py"]


def parse_options():
    groups = [*GROUPS, HOST_GROUP, MODEL_GROUP, STEP_GROUP, LOGITS_GROUP, COLD_GROUP]
    parser = argparse.ArgumentParser(prog="python -m tests.benchmark", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=groups, help="default: all, unless --models or --steps is given")
    parser.add_argument("--models", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument(
        "--steps", nargs="+", choices=list(WORKLOADS), metavar="NAME", help=f"default: {', '.join(WORKLOADS)}"
    )
    parser.add_argument(
        "--columns", nargs="+", choices=list(COLUMNS), default=list(COLUMNS), help="of the whole steps (default: all)"
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=max((os.cpu_count() or 1) // 2, 1),
        help="the most first steps of workloads to run side by side (default: half the cores)",
    )
    parser.add_argument(
        "--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="default: all; empty: none"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "benchmark", help="folder for results.json")
    parser.add_argument(
        "--limit", type=float, default=120, help="seconds allowed to each stage or model's process (default: 120)"
    )
    parser.add_argument(
        "--from", dest="saved", nargs="+", type=Path, metavar="FILE", help="merge and render these; measure nothing"
    )
    parser.add_argument("--no-docs", action="store_true", help="leave the documentation as it is")
    options = parser.parse_args()
    named = [group for group, names in ((MODEL_GROUP, options.models), (STEP_GROUP, options.steps)) if names]
    options.groups = list(dict.fromkeys([*(options.groups or ()), *named])) or groups
    left_out = () if "compile" in options.peers else PYTORCHS_COMPILERS
    options.columns = [COLUMNS[name] for name in options.columns if COLUMNS[name] not in left_out]
    if options.saved:
        try:
            options.saved = Results.merged(options.saved)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        return options
    if MODEL_GROUP in options.groups:
        options.models = choose_models(options.models, parser)
    if {STEP_GROUP, LOGITS_GROUP, COLD_GROUP} & set(options.groups):
        start_server()
    if STEP_GROUP in options.groups:
        options.steps = list(dict.fromkeys(options.steps or WORKLOADS))
    return options


def choose_models(names: list[str] | None, parser) -> list[str]:
    start_server()
    try:
        from tests.benchmark.models.zoo import MODELS  # slow, and only the models need its libraries
    except ModuleNotFoundError as error:
        parser.error(f'the models need {error.name}: pip install -e ".[benchmark]", or choose other --groups')
    if unknown := [name for name in names or () if name not in MODELS]:
        parser.error(f"no model is called {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    return list(dict.fromkeys(names or MODELS))


@contextmanager
def stage(name):
    print(f"{name} ...", flush=True)
    start = time.monotonic()
    yield
    print(f"{name}: {time.monotonic() - start:.0f} s", flush=True)


def plan(groups: list[str], peers: list[str], path: Path, models: list[str] | None, steps: list[str] | None) -> Results:
    """Save results that name every case, so that one which is never reached shows as a gap."""
    rows = {group: {case.name: {} for case in CASES if case.group == group} for group in groups}
    has_logits = LOGITS_GROUP in groups
    if not any(rows.values()):
        peers = [
            name for name in peers if (name == "compile" and models) or (name == "liger" and (models or has_logits))
        ]
    results = Results.start(default_device(), groups=rows, peers=peers, path=path)
    if models:
        results.groups[MODEL_GROUP] = {name: {} for name in models}
        results.versions |= {library: metadata.version(library) for library in ("transformers", "timm")}
    if steps:
        results.groups[STEP_GROUP] = {name: {} for name in steps}
    if has_logits:
        results.groups[LOGITS_GROUP] = {name: {} for name in ROWS}
    if steps or has_logits or COLD_GROUP in groups:
        for library in LIBRARIES:
            with suppress(metadata.PackageNotFoundError):
                results.versions[library] = metadata.version(library)
    for name in results.peers:
        distribution = PEERS[name].distribution
        try:
            results.versions.setdefault(distribution, metadata.version(distribution))
        except metadata.PackageNotFoundError:
            results.failures[name] = f"{distribution} is not installed"
        if results.card is None:
            results.failures[name] = "it needs a GPU"
    path.parent.mkdir(parents=True, exist_ok=True)
    results.save()
    return results


def measure(results: Results, options) -> bool:
    """Fill in the saved results. Tell whether everything of ours passed."""
    limit = options.limit
    passed = set(results.groups) <= {MODEL_GROUP, STEP_GROUP, LOGITS_GROUP, COLD_GROUP} or measure_calls(results, limit)
    if models := list(results.groups.get(MODEL_GROUP, ())):
        from tests.benchmark.models.schedule import measure_models

        with stage("timing the models"):
            passed &= measure_models(Results.load(results.path), models, limit)
    if options.steps:
        with stage("timing the whole steps"):  # compilers that run side by side need the longer limit
            passed &= measure_steps(Results.load(results.path), options.steps, options.columns, 2 * limit, options.jobs)
    if LOGITS_GROUP in results.groups:
        with stage("timing the ways without logits"):
            passed &= measure_logits(Results.load(results.path), 2 * limit, options.jobs)
    if COLD_GROUP in results.groups:
        from tests.benchmark.models.cold import measure_cold_starts

        with stage("timing the cold starts"):
            passed &= measure_cold_starts(Results.load(results.path), limit)
    return passed


def measure_calls(results: Results, limit: float) -> bool:
    """The kernels and the host time, ours first."""
    path = results.path
    has_kernels = any(group in GROUPS for group in results.groups)
    if results.card and has_kernels:
        with stage("compiling our kernels"):
            warm_caches(["ours"], path, limit / 2)
    with stage("timing eager and ours"):
        passed = fill_in("ours", [*PYTEST, f"--device={results.device}", f"--results={path}"], path, limit)
    if not Results.load(path).count():
        return False  # the tests could not start, so there is nothing to compare the peers with
    if peers := [name for name in results.peers if has_kernels and name not in results.failures]:
        with stage("compiling the peers' kernels"):
            warm_caches(peers, path, limit / 2)
    for name in peers:
        with stage(f"timing {PEERS[name].label}"):
            fill_in(name, [*WORKER, name, str(path)], path, limit)
    return passed


def main() -> int:
    options = parse_options()
    path = options.output.resolve() / "results.json"
    passed = bool(options.saved) or measure(
        plan(options.groups, options.peers, path, options.models, options.steps), options
    )
    results = options.saved or Results.load(path)
    print(f"\n{summary(results)}" + ("" if options.saved else f"\n\nResults: {path}"), flush=True)
    if not options.no_docs:
        if results.card is None:
            print("The documentation takes figures from a GPU only, and was left as it is.")
            return 0 if passed and not options.saved else 1
        from tests.benchmark.publish import publish  # only the charts need matplotlib

        print(
            f"Rewritten in {PAGE.relative_to(ROOT)}: {', '.join(publish(results, options.groups, PAGE)) or 'nothing'}"
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
