"""The measurement of training without logits, tiny, and its tables from made-up figures."""

from types import SimpleNamespace

import pytest

from tests.benchmark.logits import measurement
from tests.benchmark.publish import publish
from tests.benchmark.results import LOGITS_GROUP, Results


def test_a_layer_is_timed_with_eagers_figures(device, tmp_path, monkeypatch):
    monkeypatch.setattr(measurement, "use_caches", lambda folder: None)
    name = next(iter(measurement.LAYERS))
    (eager, _), (ours, timed) = (measurement.measure(name, one, str(device), tmp_path) for one in ("native", "ours"))
    assert ours["losses"] == pytest.approx(eager["losses"], rel=0.02) and timed["step_ms"] > 0


@pytest.mark.parametrize(
    ("peak_of", "longest"), [(lambda n: 2e9 + 1e6 * n, 13824), (lambda n: max(9e9, 4e5 * n), 39936)]
)
def test_the_longest_sequence_is_the_last_that_fits(peak_of, longest, monkeypatch):
    def step(workload, device):
        model = lambda input_ids, **rest: SimpleNamespace(loss=input_ids.shape[1])  # noqa: E731
        return {"peak_bytes": peak_of(workload.losses[0](model))}

    monkeypatch.setattr(measurement, "measure_step", step)
    workload = SimpleNamespace(model=SimpleNamespace(config=SimpleNamespace(vocab_size=5)))
    assert measurement.longest_sequence(workload, "cpu") == longest


def test_the_tables(tmp_path):
    def run(step_ms, loss=4):
        return {"step_ms": step_ms, "peak_bytes": step_ms * 1e8, "losses": [loss]}

    rows = {
        "2x3x4": {"native": run(30), "liger": run(80, loss=5), "ours": run(15)},
        "qwen3_sft": {"native": run(100), "compiled": run(60)},
        "longest sequence": {"native": {"tokens": 5120}, "compiled": {"tokens": 20480}},
    }
    (page := tmp_path / "benchmarks.md").write_text("")
    publish(Results("cuda", "a card", {}, {LOGITS_GROUP: rows}), [LOGITS_GROUP], page)
    assert {
        "|2x3x4|30.0/3.00|-/-|15.0/1.50|",
        "|qwen3_sft|100.0/10.00|-/-|-/-|-/-|60.0/6.00|",
        "|longestsequence|5,120tokens|-/-|-/-|-/-|20,480tokens|",
        "-Liger,2x3x4:thelossofstep1is5,andeager's4",
    } <= set(page.read_text().replace(" ", "").splitlines())
