"""Collects the benchmarks' measurements and prints them as tables at the end."""

from pathlib import Path

import pytest

from tests.benchmark.processes import RESTART, device_works, fatal_if_stuck
from tests.benchmark.results import Results
from tests.benchmark.tables import summary

RESULTS = pytest.StashKey[Results]()


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="measure what this file of `python -m tests.benchmark` still lacks")


@pytest.fixture(scope="session")
def results(request, device) -> Results:
    path = request.config.getoption("--results")
    request.config.stash[RESULTS] = Results.load(path) if path else Results.start(device)
    return request.config.stash[RESULTS]


@pytest.fixture(scope="session")
def zoo():
    """Imported on demand, because it is slow and the kernels' benchmarks can do without its libraries."""
    return pytest.importorskip("tests.benchmark.models.zoo")


@pytest.fixture(autouse=True)
def _supervised(request, results, device):
    """Under `python -m tests.benchmark`, skip what is done and let a new process take over after a fatal case."""
    if results.path is None:
        yield
        return
    parameters = request.node.callspec.params
    if not results.lacks(parameters["case"], parameters.get("column", "ours")):
        pytest.skip("not asked for, or measured already")
    if not device_works(device):
        pytest.exit("the last case left the device unusable", RESTART)
    with fatal_if_stuck():
        yield


def pytest_terminal_summary(terminalreporter, config):
    results = config.stash.get(RESULTS, None)
    if results is not None and results.path is None:
        terminalreporter.section("xpu_extension against PyTorch")
        terminalreporter.write_line(summary(results))
