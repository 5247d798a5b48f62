"""A bar chart of ratios beside their targets, as SVG."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

WIDTH, ROW_HEIGHT, TOP, BOTTOM = 780, 20, 56, 30
LEFT, UNIT, LONGEST = 170, 320, 1.25  # A ratio of 1 is `UNIT` long. Longer bars are cut.
MET, MISSED, INK, FAINT = "#3274b5", "#d9771e", "#1f2328", "#d8dee4"


class Ratio(NamedTuple):
    name: str
    value: float  # ndflow's time over the peer's
    peer: str
    target: float

    @property
    def is_met(self) -> bool:
        return self.value <= self.target


def draw(ratios: Sequence[Ratio]) -> str:
    bottom = TOP + ROW_HEIGHT * len(ratios)
    size = f'width="{WIDTH}" height="{bottom + BOTTOM}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {bottom + BOTTOM}"'
        f' font-family="sans-serif" font-size="12" fill="{INK}">',
        f'<rect {size} fill="white"/>',
        _text(LEFT, 22, "ndflow's time over its peer's", 'font-size="14" font-weight="bold"'),
        _text(LEFT, 42, "Shorter is better. A black mark is the target."),
    ]
    for tick in 0, 0.25, 0.5, 0.75, 1:
        lines.append(_box(_x(tick) - 0.5, TOP, 1, bottom - TOP, FAINT))
        lines.append(_text(_x(tick), bottom + 16, f"{tick:g}", 'text-anchor="middle"'))
    for row, ratio in enumerate(ratios):
        lines += _bar(ratio, TOP + ROW_HEIGHT * row)
    return "\n".join([*lines, "</svg>\n"])


def _bar(ratio: Ratio, top: float) -> Iterator[str]:
    verdict = f"{ratio.value:.2f} of {ratio.peer}" + ("" if ratio.is_met else ", missed")
    yield _text(LEFT - 8, top + 14, ratio.name, 'text-anchor="end"')
    yield _box(LEFT, top + 4, _x(ratio.value) - LEFT, 12, MET if ratio.is_met else MISSED)
    yield _box(_x(ratio.target) - 1, top + 2, 2, 16, INK)
    yield _text(_x(LONGEST) + 8, top + 14, verdict)


def _x(ratio: float) -> float:
    return LEFT + UNIT * min(ratio, LONGEST)


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y}" {style}>{escape(text, quote=False)}</text>'
