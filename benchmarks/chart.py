"""Draw the README's chart from the file that `python -m benchmarks --json` writes."""

import argparse
import json
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

TITLES = {
    "resnet50-train": "ResNet-50 training, batch 256",
    "resnet50-train-32": "ResNet-50 training, batch 32",
    "resnet50-infer": "ResNet-50 inference, batch 256",
    "resnet50-infer-1": "ResNet-50 inference, batch 1",
    "dcgan": "DCGAN training",
    "vgg16-train": "VGG-16 training",
    "unet-train": "U-Net training",
}
_LEFT, _BAR, _TOP, _ROW = 235, 400, 58, 44
_OURS, _PEER = "#2a7d3f", "#9aa0a6"


def chart(report: dict[str, Any]) -> str:
    """A pair of bars for each case, as shares of the best peer's time."""
    cases = {TITLES[name]: case for name in TITLES if (case := report["cases"].get(name)) and case["peers_us"]}
    if not cases:
        raise ValueError(f"the file has none of these cases with its peers: {', '.join(TITLES)}")
    shapes = [_text(12, 22, f"Time for one step on an {report['device']} (shorter is better)", 'font-weight="bold"')]
    for x, colour, name in (_LEFT, _OURS, "pycudnn-nn"), (_LEFT + 110, _PEER, "PyTorch at its best"):
        shapes += [_bar(x, 33, 12, colour), _text(x + 17, 44, name)]
    for number, (title, case) in enumerate(cases.items()):
        y, ours, peer = _TOP + number * _ROW, case["ours_us"], min(case["peers_us"].values())
        shapes.append(_text(_LEFT - 10, y + 20, title, 'text-anchor="end"'))
        for top, time, colour, remark in (y, ours, _OURS, f", {peer / ours:.2f}x"), (y + 17, peer, _PEER, ""):
            width = _BAR * time / max(ours, peer)
            shapes.append(_bar(_LEFT, top, width, colour))
            shapes.append(_text(_LEFT + width + 6, top + 12, f"{time / 1e3:#.3g} ms{remark}"))
    size = f'width="{_LEFT + _BAR + 115}" height="{_TOP + len(cases) * _ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="15" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(text)}</text>'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("figures", type=Path, help="the JSON file")
    parser.add_argument("picture", type=Path, help="the SVG file to write")
    options = parser.parse_args()
    try:
        options.picture.write_text(chart(json.loads(options.figures.read_bytes())), encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))
