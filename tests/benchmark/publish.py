"""Writes a run's tables and charts into the documentation."""

from pathlib import Path

from tests.benchmark.chart import draw
from tests.benchmark.results import HOST_GROUP, Results
from tests.benchmark.tables import figure, section


def publish(results: Results, groups: list[str], page: Path) -> list[str]:
    """Rewrite those of the groups in which our kernels were timed, leave the rest of the page, and name them."""
    timed = [group for group in groups if _timed(results.groups.get(group, {}))]
    text = page.read_text()
    for group in timed:
        body = section(results, group)
        if group != HOST_GROUP:
            chart = page.with_name(f"{page.stem}-{group}.svg")
            draw(results, group, chart)
            body = f"![Share of the floor by case]({chart.name})\n\n{body}"
        text = _replace_section(text, group, body)
    page.write_text(text)
    return timed


def _timed(rows):
    return any(figure(row, "ours") or figure(row, "ours", "host_us") for row in rows.values())


def _replace_section(text, group, body):
    begin, end = f"<!-- begin {group} -->", f"<!-- end {group} -->"
    if begin not in text:
        text += f"\n## {group.capitalize()}\n\n{begin}\n{end}\n"
    return f"{text[: text.index(begin)]}{begin}\n\n{body}\n\n{text[text.index(end) :]}"
