"""Plots as inline SVG, whose text keeps its size at any width. All text passes through `escaped`."""

import html
import math
from collections.abc import Mapping, Sequence

from edgesched_agent.config.escaping import printable

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8064a2", "#8c8c8c")
STYLE = """text { font-size: 13px; fill: currentColor } svg { display: block; width: 100% }
.keys { margin: 0 0 .5em; font-size: 13px } .keys span { display: inline-block; margin-right: 1em }
.keys i { display: inline-block; width: .8em; height: .8em; margin-right: .35em }
.plot { position: relative; margin: 1em 1.5em 2.5em 3.5em; font-size: 13px } .plot svg { height: 170px }
.plot span { position: absolute; white-space: nowrap }
.y { right: 100%; translate: -.4em 50% } .x { top: 100%; translate: -50% .2em }
.grid { stroke: #8886; vector-effect: non-scaling-stroke }"""
_HEIGHT = 1000  # of a plot's own units
_LABEL_CHARACTERS = 36
_BAR, _LABEL = 16, 24  # pixels
_LONGEST_BAR = 72  # per cent of the width; the rest is for its figure
Bar = tuple[float, str]  # a length, which may be infinite, and what to write beside it


def escaped(text: str) -> str:
    return html.escape(printable(text))


def stacked(title: str, series: Mapping[str, Sequence[float]], end_s: float, most: float) -> str:
    """Each of up to eight series has a value for each of the same equal periods, from 0 to `end_s`."""
    count, most = len(next(iter(series.values()))), most or 1.0
    parts: list[str] = []
    labels, tops = [], [0.0] * count
    for (name, values), colour in zip(series.items(), COLOURS, strict=False):
        tops = [top + value for top, value in zip(tops, values, strict=True)]
        steps = "".join(f"V{_HEIGHT * (1 - top / most):.0f}h1" for top in tops)
        outline = f"M0 {_HEIGHT}{steps}V{_HEIGHT}Z"
        parts.insert(0, f'<path d="{outline}" fill="{colour}"><title>{escaped(name)}</title></path>')
    for tick in _ticks(most):
        parts.append(f'<path class="grid" d="M0 {_HEIGHT * (1 - tick / most):.0f}h{count}"/>')
        labels.append(f'<span class="y" style="bottom:{tick / most:.1%}">{tick:,.10g}</span>')
    units = (("d", 86400), ("h", 3600), ("min", 60))
    unit, unit_s = next((one for one in units if end_s >= 3 * one[1]), ("s", 1))
    for tick in _ticks(end_s / unit_s):
        labels.append(f'<span class="x" style="left:{tick * unit_s / end_s:.1%}">{tick:,.10g} {unit}</span>')
    svg = _svg(title, f'viewBox="0 0 {count} {_HEIGHT}" preserveAspectRatio="none"', parts)
    return f'{_heading(title, list(series))}<div class="plot">{svg}{"".join(labels)}</div>'


def bars(title: str, names: Sequence[str], groups: Mapping[str, Sequence[Bar]]) -> str:
    """Each group has one bar for each of `names`."""
    most = max((size for group in groups.values() for size, _ in group if size < math.inf), default=0) or 1.0
    parts, pitch = [], _LABEL + _BAR * len(names)
    for index, (label, group) in enumerate(groups.items()):
        short = label if len(label) <= _LABEL_CHARACTERS else "\u2026" + label[1 - _LABEL_CHARACTERS :]
        parts.append(f'<text y="{index * pitch + _LABEL - 5}">{escaped(short)}</text>')
        for number, (size, figure) in enumerate(group):
            top, length = index * pitch + _LABEL + number * _BAR, _LONGEST_BAR * min(1.1, size / most)
            parts.append(
                f'<rect y="{top}" width="{length:.1f}%" height="{_BAR - 2}" fill="{COLOURS[number]}"/>'
            )
            parts.append(f'<text x="{length:.1f}%" dx="5" y="{top + _BAR - 4}">{escaped(figure)}</text>')
    return _heading(title, names) + _svg(title, f'height="{len(groups) * pitch}"', parts)


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(most / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5.5 >= most)
    return [step * number for number in range(int(most / step + 1e-9) + 1)]


def _svg(title: str, size: str, parts: list[str]) -> str:
    return f'<svg {size} role="img" aria-label="{escaped(title)}">{"".join(parts)}</svg>'


def _heading(title: str, names: Sequence[str]) -> str:
    keys = (
        f'<span><i style="background:{colour}"></i>{escaped(name)}</span>'
        for name, colour in zip(names, COLOURS, strict=False)
    )
    return f'<h2>{escaped(title)}</h2><p class="keys">{" ".join(keys)}</p>'
