"""A simulation as one HTML page, with no scripts and nothing from outside it."""

from collections.abc import Iterator

from edgesched._text import duration_text
from edgesched_agent.cli.simulation.figures import Figures, Timeline
from edgesched_agent.cli.simulation.plots import COLOURS, bars, escaped, stacked
from edgesched_agent.cli.views.accounts import COLUMNS, LEGEND, account_cells
from edgesched_agent.cli.views.simulation import facts

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.1em; margin: 1.8em 0 .2em }
dl { display: grid; grid-template-columns: max-content auto; gap: .1em 1.5em }
dt { font-weight: 600 } dd { margin: 0 }
text { font-size: 12px; fill: currentColor } .grid { stroke: #8886 }
.keys { margin: 0 0 .5em; font-size: 13px; overflow-wrap: anywhere } .keys span { margin-right: 1em }
.keys i { display: inline-block; width: .8em; height: .8em; margin-right: .35em }
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { text-align: right; white-space: nowrap; padding: .2em .5em; border-bottom: 1px solid #8884 }
tr > :first-child { text-align: left }
</style>"""
_MOST_BARS = 40


def report_html(title: str, figures: Figures, timeline: Timeline | None, warnings: list[str]) -> str:
    summary = "".join(f"<dt>{name}</dt><dd>{escaped(fact)}</dd>" for name, fact in facts(figures))
    parts = [
        f"{_HEAD}<title>{escaped(title)}</title></head><body><h1>{escaped(title)}</h1><dl>{summary}</dl>",
        *(f"<p><b>Warning:</b> {escaped(warning)}</p>" for warning in warnings),
        *_plots(figures, timeline),
        _accounts(figures),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _plots(figures: Figures, timeline: Timeline | None) -> Iterator[str]:
    if timeline:
        title = f"Devices in use, of {figures.devices:,}"
        yield stacked(title, _largest(timeline.devices), figures.end_s, figures.devices)
    if owed := [one for one in figures.accounts if one.owed_hours]:
        worst = sorted(owed, key=lambda one: one.owed_received_hours / one.owed_hours)[:_MOST_BARS]
        hours = {
            one.account: (one.owed_hours, one.allocated_hours + one.unallocated_hours)
            for one in (owed if len(owed) <= _MOST_BARS else worst)
        }
        title = "Owed against received" + f", for the {_MOST_BARS} worst served" * (len(owed) > _MOST_BARS)
        yield bars(title, ("owed", "received in all"), hours, "{:,.1f} h".format)
    by_size = {_sizes(most): waits for most, waits in figures.wait_by_devices.items()}
    if by_size := by_size | ({"debug work": figures.debug_wait} if figures.debug_wait else {}):
        seconds = {f"{name} ({one.jobs:,})": (one.p50_s, one.p90_s) for name, one in by_size.items()}
        yield bars("Waits by job size (and number of jobs)", ("median", "p90"), seconds, duration_text)
    if timeline and timeline.carbon_g_per_kwh:
        yield stacked("Carbon in the power", {"g of CO2 a kWh": timeline.carbon_g_per_kwh}, figures.end_s)
        kilograms = [grams / 1000 for grams in timeline.carbon_g_per_hour]
        yield stacked("Carbon emitted", {"kg of CO2 an hour": kilograms}, figures.end_s)


def _sizes(most: int) -> str:
    return {1: "up to 1 device", 2: "2 devices"}.get(most, f"{most // 2 + 1} to {most} devices")


def _largest(series: dict[str, list[float]]) -> dict[str, list[float]]:
    """As many as there are colours, the last of them for all the rest."""
    if len(series) <= len(COLOURS):
        return series
    names, kept = sorted(series, key=lambda name: -sum(series[name])), len(COLOURS) - 1
    rest = [sum(values) for values in zip(*(series[name] for name in names[kept:]), strict=True)]
    return {name: series[name] for name in names[:kept]} | {f"{len(names) - kept} others": rest}


def _accounts(figures: Figures) -> str:
    rows = [account_cells(usage) for usage in figures.accounts]
    shown = [index for index in range(len(COLUMNS)) if any(row[index] for row in rows)]
    head = "".join(f"<th>{COLUMNS[index].title.capitalize()}</th>" for index in shown)
    body = "".join(
        f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
        for cells in ([escaped(row[index] or "-") for index in shown] for row in rows)
    )
    return f'<h2>Accounts</h2><div class="wide"><table><tr>{head}</tr>{body}</table></div><p>{LEGEND}</p>'
