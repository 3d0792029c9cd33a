"""The Python in the manual runs, and the manual covers what is exported."""

import re

import pytest

import nn
import pycudnn
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}


def blocks():
    for page, text in TEXTS.items():
        for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)):
            needs_gpu = re.search(r"\.cuda\(\)|pycudnn\.asarray", code)
            if needs_gpu:
                yield pytest.param(code, id=f"{page.stem}-{number}-gpu", marks=pytest.mark.gpu)
            if not needs_gpu or "device_count()" in code:
                yield pytest.param(code, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("code", list(blocks()))
def test_the_code_runs(code, capsys):
    exec(code, {"__name__": "manual"})
    assert "assert" in code or capsys.readouterr().out


def test_links_lead_somewhere():
    for page, text in TEXTS.items():
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)


def test_every_export_is_documented():
    words = set(re.findall(r"\w+", " ".join(TEXTS.values())))
    assert not {*nn.__all__, *nn.optim.__all__, *pycudnn.__all__} - words
