"""The check of `run --compare` against separate runs, on one recipe at its tiny size."""

import json

import pytest

from tests.benchmark.verdicts.__main__ import measure


def test_a_verdict_is_paired_with_a_separate_run_each_way(tmp_path, monkeypatch):
    pytest.importorskip("tests.model_libraries")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ((recipe, sides),) = measure(["generate"], "cpu", tmp_path)
    verdict = json.loads((tmp_path / "generate-compare.json").read_text())["verdict"]
    logs = {side: (tmp_path / f"generate-{side}.log").read_text() for side in sides}
    assert recipe == "generate" and list(sides) == ["native", "ours"]
    for side, (judged, separate) in sides.items():
        assert judged == verdict[side]["median_ms"] and f"median step {separate:.1f} ms" in logs[side]
    assert "compiled_graph" in logs["ours"] and "compiled_graph" not in logs["native"]
