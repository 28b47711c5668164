"""A child process of `python -m tests.benchmark`: it times one peer, or compiles one shard of a column."""

import argparse
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.benchmark.cases import CASES
from tests.benchmark.checks import check_peer, is_small, overrides
from tests.benchmark.peers import PEERS
from tests.benchmark.processes import RESTART, device_works, fatal_if_stuck
from tests.benchmark.results import Results, describe
from tests.benchmark.timing import device_time, rotating_sets


def warm(column: str, cases, device):
    @contextmanager
    def serve_ours(case):
        with overrides(device):
            yield case.ours

    serve = serve_ours if column == "ours" else PEERS[column].load()
    for case in cases:
        with suppress(Exception):
            args = case.make(device, is_small(device))
            with serve(case) as run:
                run(*args)


def measure(column: str, cases, results: Results) -> int:
    try:
        serve = PEERS[column].load()
    except Exception as error:
        results.failures[column] = describe(error)
        results.save()
        raise
    device = results.device
    for case in cases:
        with fatal_if_stuck(), suppress(Exception), results.record(case, column) as entry:
            check_peer(case, device, serve)
            sets = rotating_sets(case.make, device, is_small(device))
            with serve(case) as run:
                entry["device_us"] = device_time(run, sets)
        if not device_works(device):
            return RESTART
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("column", choices=["ours", *PEERS])
    parser.add_argument("results", type=Path)
    parser.add_argument("--warm", nargs=2, type=int, metavar=("SHARD", "SHARDS"))
    options = parser.parse_args()
    results = Results.load(options.results)
    cases = [case for case in CASES if results.lacks(case, options.column)]
    if not options.warm:
        return measure(options.column, cases, results)
    shard, shards = options.warm
    warm(options.column, cases[shard::shards], results.device)
    return 0


if __name__ == "__main__":
    sys.exit(main())
