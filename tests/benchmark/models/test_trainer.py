"""The Trainer benchmark, at its tiny size."""

import pytest
import torch


def test_both_sides_train_on_the_same_batches():
    pytest.importorskip("accelerate")
    trainer = pytest.importorskip("tests.benchmark.models.trainer")
    figures = trainer.measure_trainer("cpu")
    assert figures["hits"]["cross_entropy"] == 2 * figures["timed_steps"] * trainer.ACCUMULATION
    assert figures["speed_up"] == figures["eager_step_ms"] / figures["step_ms"]
    assert figures["loss"] == pytest.approx(figures["eager_loss"], rel=torch.finfo(torch.bfloat16).eps)
