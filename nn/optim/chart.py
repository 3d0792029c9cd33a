"""The Logger's chart."""

import math
from html import escape
from typing import Any

import numpy as np

_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 620, 20, 370


def chart(series: list[tuple[str, list[Any], str]], logarithmic: bool) -> str:
    """SVG for each name, values and style. Strings, and values that the scale has no place for, are left out."""

    def points(values: list[Any]) -> list[tuple[int, float]]:
        numbers = [(row, v) for row, v in enumerate(values, 1) if not isinstance(v, str) and math.isfinite(v)]
        return [(row, math.log10(v)) for row, v in numbers if v > 0] if logarithmic else numbers

    curves = [points(values) for _, values, _ in series]
    heights = [height for curve in curves for _, height in curve] or [0.0]
    low, high = min(heights), max(heights)
    rows = max([2, *(len(values) for _, values, _ in series)])

    def place(row: float, height: float) -> tuple[float, float]:
        share = (height - low) / (high - low) if high > low else 0.5
        return round(_LEFT + (row - 1) / (rows - 1) * (_RIGHT - _LEFT), 1), round(_BOTTOM + share * (_TOP - _BOTTOM), 1)

    parts = ['<rect width="800" height="400" fill="white"/>']
    for height in np.unique(np.linspace(low, high, 5)).tolist():
        y, label = place(1, height)[1], 10**height if logarithmic else height
        parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#ddd"/><text x="8" y="{y + 4}">{label:.4g}</text>')
    parts += [f'<text x="{place(row, low)[0]}" y="390" text-anchor="middle">{row}</text>' for row in (1, rows)]
    for number, ((name, _, style), curve) in enumerate(zip(series, curves)):
        colour, spots = _COLOURS[number % len(_COLOURS)], [place(*point) for point in curve]
        if style != "+":
            line = " ".join(f"{x},{y}" for x, y in spots)
            parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}"/>')
        if "+" in style:
            parts += [f'<circle cx="{x}" cy="{y}" r="2" fill="{colour}"/>' for x, y in spots]
        parts.append(f'<text x="{_RIGHT + 12}" y="{_TOP + 18 * number}" fill="{colour}">{escape(name)}</text>')
    opening = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 400" font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *parts, "</svg>\n"])
