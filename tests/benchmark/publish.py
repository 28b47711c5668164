"""Writes a run's tables and charts into the documentation."""

from pathlib import Path

from tests.benchmark.chart import draw, draw_models, draw_steps
from tests.benchmark.results import COLD_GROUP, HOST_GROUP, LOGITS_GROUP, MODEL_GROUP, STEP_GROUP, Results
from tests.benchmark.tables import figure, heading, section


def publish(results: Results, groups: list[str], page: Path) -> list[str]:
    """Rewrite those of the groups in which our kernels were timed, leave the rest of the page, and name them."""
    timed = [group for group in groups if _timed(results.groups.get(group, {}))]
    text = page.read_text(encoding="utf-8")
    for group in timed:
        body = section(results, group)
        chart = page.with_name(f"{page.stem}-{group}.svg")
        if group == MODEL_GROUP:
            draw_models(results, chart)
            body = f"![Speed-up over eager by model]({chart.name})\n\n{body}"
        elif group == STEP_GROUP:
            draw_steps(results, chart)
            body = f"![Speed-up over eager and first-step time by workload]({chart.name})\n\n{body}"
        elif group not in (HOST_GROUP, LOGITS_GROUP, COLD_GROUP):
            draw(results, group, chart)
            body = f"![Share of the floor by case]({chart.name})\n\n{body}"
        text = _replace_section(text, group, body)
    page.write_text(text, encoding="utf-8")
    return timed


def _timed(rows):
    keys = "device_us", "host_us", "step_ms", "entering_s"
    return any(figure(row, "ours", key) for row in rows.values() for key in keys)


def _replace_section(text, group, body):
    begin, end = f"<!-- begin {group} -->", f"<!-- end {group} -->"
    if begin not in text:
        text += f"\n## {heading(group)}\n\n{begin}\n{end}\n"
    return f"{text[: text.index(begin)]}{begin}\n\n{body}\n\n{text[text.index(end) :]}"
