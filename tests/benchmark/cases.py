"""Every op's `BENCHMARKS`, in the order in which docs/benchmarks.md has them. New ones come last."""

import re
from pathlib import Path

from tests.verify.op_rows import rows

PAGE = Path(__file__).resolve().parents[2] / "docs" / "benchmarks.md"


def in_published_order(cases, page: str):
    published = [
        (group, name.strip())
        for group, section in re.findall(r"<!-- begin (\S+) -->(.*?)<!-- end \1 -->", page, re.DOTALL)
        for name in re.findall(r"^\|([^|]*)", section, re.MULTILINE)
    ]
    places = {row: place for place, row in enumerate(published)}
    return sorted(cases, key=lambda case: places.get((case.group, case.name), len(published)))


CASES = in_published_order(rows("BENCHMARKS"), PAGE.read_text(encoding="utf-8"))
GROUPS = list(dict.fromkeys(case.group for case in CASES))
