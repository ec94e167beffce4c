"""Plots as inline SVG. All text passes through `escaped` on its way."""

import html
import math
from collections.abc import Callable, Mapping, Sequence

from edgesched_agent.cli.escaping import printable

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8064a2", "#8c8c8c")
_WIDTH, _HEIGHT = 900, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 876, 10, 222  # of a plot's own area
_LABEL_CHARACTERS = 26
_BAR = 13


def escaped(text: str) -> str:
    return html.escape(printable(text))


def stacked(title: str, series: Mapping[str, Sequence[float]], end_s: float, most: float = 0.0) -> str:
    """Each of up to eight series has a value for each of the same equal periods, from 0 to `end_s`."""
    count = len(next(iter(series.values())))
    most = max(most, *map(sum, zip(*series.values(), strict=True))) or 1.0
    parts: list[str] = []
    tops = [0.0] * count

    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * value / most

    for (name, values), colour in zip(series.items(), COLOURS, strict=False):
        tops = [top + value for top, value in zip(tops, values, strict=True)]
        steps = (f"V{y(top):.1f}H{_LEFT + (_RIGHT - _LEFT) * n / count:.1f}" for n, top in enumerate(tops, 1))
        outline = f"M{_LEFT} {_BOTTOM}{''.join(steps)}V{_BOTTOM}Z"
        parts.insert(0, f'<path d="{outline}" fill="{colour}"><title>{escaped(name)}</title></path>')
    for tick in _ticks(most):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 6, y(tick) + 4, f"{tick:,.10g}", "end"))
    units = (("d", 86400), ("h", 3600), ("min", 60))
    unit, unit_s = next((one for one in units if end_s >= 3 * one[1]), ("s", 1))
    for tick in _ticks(end_s / unit_s):
        x = _LEFT + (_RIGHT - _LEFT) * tick * unit_s / end_s
        parts.append(_text(x, _BOTTOM + 18, f"{tick:,.10g} {unit}", "middle"))
    return _figure(title, list(series), parts, _HEIGHT)


def bars(
    title: str, names: Sequence[str], groups: Mapping[str, Sequence[float]], say: Callable[[float], str]
) -> str:
    """Each group has one bar for each of `names`."""
    most = max(max(values) for values in groups.values()) or 1.0
    parts, left, pitch = [], 200, _BAR * len(names) + 10
    for index, (label, values) in enumerate(groups.items()):
        short = label if len(label) <= _LABEL_CHARACTERS else "\u2026" + label[1 - _LABEL_CHARACTERS :]
        parts.append(_text(left - 8, index * pitch + pitch / 2, short, "end"))
        for number, value in enumerate(values):
            top, length = index * pitch + number * _BAR, (_RIGHT - left - 60) * value / most
            parts.append(
                f'<path d="M{left} {top}h{length:.1f}v{_BAR - 1}H{left}Z" fill="{COLOURS[number]}"/>'
            )
            parts.append(_text(left + length + 5, top + _BAR - 3, say(value), "start"))
    return _figure(title, names, parts, len(groups) * pitch)


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6.5 >= most)
    return [step * number for number in range(int(most / step + 1e-9) + 1)]


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escaped(text)}</text>'


def _figure(title: str, names: Sequence[str], parts: list[str], height: int) -> str:
    keys = (
        f'<span><i style="background:{colour}"></i>{escaped(name)}</span>'
        for name, colour in zip(names, COLOURS, strict=False)
    )
    return (
        f'<h2>{escaped(title)}</h2><p class="keys">{" ".join(keys)}</p>'
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escaped(title)}">'
        f"{''.join(parts)}</svg>"
    )
