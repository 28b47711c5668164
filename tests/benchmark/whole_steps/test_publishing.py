"""The whole steps' tables and chart, from made-up measurements in two files."""

import pytest

from tests.benchmark.publish import publish
from tests.benchmark.results import STEP_GROUP, Results


def run(step_ms, losses=(4, 2), **fields):
    entry = {"first_step_s": 2, "step_ms": step_ms, "eager_step_ms": 100, "device_ms": step_ms - 5}
    return entry | {"peak_bytes": 3e9, "losses": losses} | fields


FIRST = {
    "ppo": {"native": run(100), "ours": run(125), "fused": {"unchanged": True}},
    "t5": {"native": run(100), "ours": {"error": "stopped after 240 s"}, "fused": run(20)},
    "gnn": {"native": run(100), "ours": run(10, (4, 2.2)), "fused": run(10, (float("nan"), 2))},
    "dit": {"ours": run(10)},
    "sampling": {},
}
SECOND = {"t5": {"ours": run(50, (4, 2.01), side_by_side=True), "compile": run(25, (4.12, 2))}, "ppo": {}}
SECOND["t5"]["compiled"] = run(8, (4.16, 2))


def saved(rows, path, card="a card"):
    Results("cuda", card, {"torch": "2.11"}, {STEP_GROUP: rows}, path=path).save()
    return path


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    page = folder / "benchmarks.md"
    page.write_text("# Benchmarks\n")
    results = Results.merged([saved(FIRST, folder / "first.json"), saved(SECOND, folder / "second.json")])
    assert publish(results, [STEP_GROUP], page) == [STEP_GROUP]
    return page


@pytest.mark.parametrize(
    "line",
    [
        "## Whole steps",
        "|t5|100.0|2.00x|5.00x|12.50x|4.00x|",
        "|ppo|100.0|0.80x|same|-|-|",
        "|gnn|100.0|-|-|-|-|",
        "|sampling|-|-|-|-|-|",
        "|**geometric mean**||1.26x|2.00x|12.50x|4.00x|",
        "|workloads in the mean||2|2|1|1|",
        "|of those with torch.compile||2.00x|5.00x|12.50x|4.00x|",
        "|t5|95.0|45.0|15.0|3.0|20.0|",
        "|ppo|3.00|3.00|same|-|-|",
        "|t5|2.0|≤ 2.0|2.0|2.0|2.0|",
        "|t5|4|0.50%|0.00%|4.00%|3.00%|",
        "- block, gnn: the loss of step 2 is 2.2, and eager's 2",
        "- fuse, gnn: the loss of step 1 is nan, and eager's 4",
        "- block, dit: there are no losses of eager's to compare with",
    ],
)
def test_page_has_line(line, page):
    assert line.replace(" ", "") in page.read_text(encoding="utf-8").replace(" ", "").splitlines()


def test_chart_shows_gains_and_losses(page):
    assert "(benchmarks-steps.svg)" in page.read_text(encoding="utf-8")
    chart = page.with_name("benchmarks-steps.svg").read_text(encoding="utf-8")
    assert all(f">{text}<" in chart for text in ("2.00", "0.80", "1.26", "torch.compile", "gnn"))
    assert ">10.00<" not in chart


def test_reduce_overhead_has_a_column_if_it_was_measured_but_no_peak(page, tmp_path):
    assert "reduce-overhead" not in page.read_text(encoding="utf-8")
    (other := tmp_path / "benchmarks.md").write_text("# Benchmarks\n")
    rows = {"t5": {"native": run(100), "ours": run(50), "compile": run(25), "graphs": run(20)}}
    publish(Results.load(saved(rows, tmp_path / "results.json")), [STEP_GROUP], other)
    lines = other.read_text(encoding="utf-8").replace(" ", "").splitlines()
    assert "|t5|100.0|2.00x|-|-|4.00x|5.00x|" in lines
    assert "|t5|3.00|3.00|-|-|3.00|-|" in lines


def test_runs_on_different_cards_do_not_merge(tmp_path):
    with pytest.raises(ValueError, match="in card"):
        Results.merged([saved(FIRST, tmp_path / "first.json"), saved(SECOND, tmp_path / "second.json", "another")])
