"""The models' tables and chart, from made-up measurements."""

import pytest

from tests.benchmark.publish import publish
from tests.benchmark.results import MODEL_GROUP, Results


def run(step_ms, **fields):
    entry = {"first_step_s": 2, "step_ms": step_ms, "eager_step_ms": 100, "peak_bytes": 9, "eager_peak_bytes": 10}
    return entry | {"trains": True} | fields


ROWS = {
    "fast": {"native": {"first_step_s": 1}, "cold": {"first_step_s": 5}, "ours": run(50), "compile": run(25)},
    "slow": {"cold": {"error": "stopped after 120 s"}, "ours": run(125, new_cache_entries=3)},
    "wrong": {"ours": run(1, error="the loss is nan")},
    "decode": {"ours": run(10, trains=False)},
    "unreached": {},
}
ROWS["fast"] |= {"fused": run(20, fuse_s=0.25, fused_modules=7, peak_bytes=7), "liger": run(40, peak_bytes=6)}
ROWS["slow"] |= {"fused": {"fuse_s": 0.1, "fused_modules": 0, "unchanged": True}}
ROWS["decode"] |= {"fused": run(1, error="no fused op ran"), "liger": {"error": "stopped after 120 s"}}


def published(groups, page):
    page.write_text("# Benchmarks\n")
    assert publish(Results("cuda", "a card", {"torch": "2.11"}, groups), list(groups), page) == list(groups)
    return page.read_text()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    page = tmp_path_factory.mktemp("docs") / "benchmarks.md"
    published({MODEL_GROUP: ROWS}, page)
    return page


@pytest.mark.parametrize(
    "line",
    [
        "|fast|2.00x|5.00x|2.50x|4.00x|100.0|50.0|",
        "|slow|0.80x|same|-|-|100.0|125.0|",
        "|decode|10.00x|-|-|-|100.0|10.0|",
        "|wrong|-|-|-|-|-|-|",
        "|unreached|-|-|-|-|-|-|",
        "|**training, geometric mean**|1.26x|2.00x|-|4.00x|||",
        "|models in the mean|2|2|-|1|||",
        "|fast|0.900|0.700|0.600|0.900|",
        "|slow|0.900|same|-|-|",
        "|fast|1.0|5.0|2.0|2.0|0.25|7|",
        "|slow|-|-|-|-|0.10|0|",
        "- with fuse, decode: no fused op ran",
        "- Liger, decode: stopped after 120 s",
        "- ours, wrong: the loss is nan",
        "- ours with a cold cache, slow: stopped after 120 s",
        "- ours with a warm cache, slow: the first step still had kernels to compile",
    ],
)
def test_page_has_line(line, page):
    assert line.replace(" ", "") in page.read_text().replace(" ", "").splitlines()


def test_chart_shows_gains_and_losses(page):
    assert "(benchmarks-models.svg)" in page.read_text()
    chart = page.with_name("benchmarks-models.svg").read_text()
    assert all(f">{text}<" in chart for text in ("2.00", "0.80", "1.26", "torch.compile", "wrong"))
    assert all(f">{text}<" in chart for text in ("5.00", "with fuse(model)", "2.50", "Liger"))
    assert ">100.00<" not in chart


def test_new_group_gets_a_heading_in_words(tmp_path):
    rows = {"case": {"floor": {"device_us": 1}, "ours": {"device_us": 2}}}
    assert "\n## Model ops\n" in published({"model_ops": rows}, tmp_path / "benchmarks.md")


def test_a_crash_is_noted_without_the_drivers_message(tmp_path):
    crash = {"error": "AcceleratorError: CUDA error: an illegal memory access was encountered"}
    rows = {"case": {"floor": {"device_us": 1}, "native": crash, "ours": {"device_us": 2}}}
    text = published({"model_ops": rows}, tmp_path / "benchmarks.md")
    assert "- eager, case: it crashed" in text.splitlines()
    assert "CUDA error" not in text
