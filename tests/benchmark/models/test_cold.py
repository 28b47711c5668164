import os
from unittest import mock

import pytest

from tests.benchmark.models import cold
from tests.benchmark.publish import publish
from tests.benchmark.results import COLD_GROUP, Results


def test_a_cold_start_is_measured_and_published(tmp_path, device):
    if device.type != "cpu":
        pytest.skip("the benchmark itself runs it on a GPU")
    results, page = Results.start(device), tmp_path / "page.md"
    with mock.patch.dict(os.environ):
        for column in ("native", "background"):
            results.put(COLD_GROUP, "llama", column, entry := cold.start_cold("llama", column, "cpu", tmp_path))
            assert 0 <= entry["entering_s"] < entry["first_step_s"]
    results.put(COLD_GROUP, "llama", "ours", {"entering_s": 0.7, "first_step_s": 4.2})
    page.touch()
    assert publish(results, [COLD_GROUP], page) == [COLD_GROUP]
    assert "## Cold starts" in (text := page.read_text()) and " 4.2|" in text and " 0.7|" in text
