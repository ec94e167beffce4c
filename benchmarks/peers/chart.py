"""The ratios as an SVG picture: how many times better than its peer edgesched does, against the target."""

import math
from collections.abc import Sequence
from html import escape

from benchmarks.peers.targets import Verdict

_LEFT, _WIDTH, _ROW, _TOP = 330, 430, 24, 52
_TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)


def chart(verdicts: Sequence[Verdict]) -> str:
    rows = [verdict for verdict in verdicts if verdict.theirs]
    bottom = _TOP + _ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_LEFT + _WIDTH + 40} {bottom + 30}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
        _text(
            10,
            20,
            "Times better than the peer. A black mark is the target; an orange bar misses it.",
            "start",
        ),
    ]
    for tick in _TICKS:
        parts += [_line(_x(tick), _TOP - 12, bottom, "#888" if tick == 1 else "#e4e4e4", 1)]
        parts += [_text(_x(tick), bottom + 18, f"{tick:g}", "middle")]
    for row, verdict in enumerate(rows):
        y, target = _TOP + _ROW * row, verdict.target
        gain, aim = (1 / one if target.at_most else one for one in (verdict.ratio, target.bound))
        left, right = sorted((_x(1), _x(gain)))
        colour = "#2b7bba" if verdict.is_met else "#e08a1e"
        parts += [
            _text(_LEFT - 10, y + 5, f"{verdict.title}: {target.peer}", "end"),
            f'<path d="M{left:.0f} {y}H{max(right, left + 2):.0f}" stroke="{colour}" stroke-width="14"/>',
            _line(_x(aim), y - 10, y + 10, "black", 2),
            _text(max(right, _x(aim)) + 6, y + 5, f"{gain:.2f}", "start"),
        ]
    return "\n".join([*parts, "</svg>\n"])


def _x(gain: float) -> float:
    share = math.log(gain / _TICKS[0]) / math.log(_TICKS[-1] / _TICKS[0])
    return _LEFT + _WIDTH * min(max(share, 0), 1)


def _line(x: float, top: float, bottom: float, colour: str, width: int) -> str:
    return f'<path d="M{x:.0f} {top}V{bottom}" stroke="{colour}" stroke-width="{width}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
