"""The examples of the README and the docs run as written, and their links lead somewhere."""

import re
import runpy

import pytest
import torch

import xpu_extension
from tests.verify.fresh_process import ROOT
from xpu_extension._dispatch import api
from xpu_extension._runtime.budget import Budget

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
"""Its code, and the output that is shown after it."""


def text_of(path):
    return path.read_text(encoding="utf-8")


def script_of(text):
    """The examples alone, on the lines that they have in the page, so that a traceback points there."""
    script = ""
    for example in EXAMPLE.finditer(text):
        script += "\n" * (text.count("\n", 0, example.start(1)) - script.count("\n")) + example[1]
    return script


@pytest.fixture
def reports(monkeypatch):
    """Those of the blocks that the test opens, unless they turn the overrides off."""
    opened, open_block = [], api._open

    def recording(options):
        block, report = open_block(options)
        opened.extend([report] * options.enabled)
        return block, report

    monkeypatch.setattr(api, "_open", recording)
    monkeypatch.setattr(Budget, "spent_in_process", 0.0)
    yield opened
    xpu_extension.disable()
    torch.compiler.reset()


@pytest.mark.usefixtures("registry")
@pytest.mark.parametrize("name", [name for name, path in PAGES.items() if EXAMPLE.search(text_of(path))])
def test_examples_run(name, reports, device, tmp_path, monkeypatch, capsys):
    if device.type != ("cuda" if torch.cuda.is_available() else "cpu"):
        pytest.skip("the examples choose another device")
    text, script = text_of(PAGES[name]), tmp_path / f"{name}.py"
    script.write_text(script_of(text), encoding="utf-8")  # Triton reads a kernel's source from its file
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed or re.search(r"\bassert", text_of(script)), "the examples show nothing"
    assert not reports or any(report.hits or report.fallbacks for report in reports), "no call reached a block"
    if device.type == "cpu":  # PyTorch takes some ops apart differently on a GPU
        assert [shown for _, shown in EXAMPLE.findall(text) if shown not in printed] == []


def prose_of(path):
    return re.sub(r"^ *```.*?^ *```", "", text_of(path), flags=re.M | re.S)


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    without_code = re.sub(r"`[^`]*`", "", prose_of(PAGES[name]))
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", without_code)
    assert [link for link in links if not leads_somewhere(link, PAGES[name])] == []


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"](docs/{name})" not in text_of(PAGES["README.md"])] == ["README.md"]
