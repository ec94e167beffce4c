"""A simulation, or a comparison of several, as one HTML page with no scripts and nothing from outside it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from edgesched_agent.cli.simulation import comparison, summary
from edgesched_agent.cli.simulation.figures import Figures, Timeline, Waits
from edgesched_agent.cli.simulation.plots import COLOURS, STYLE, Bar, bars, escaped, stacked
from edgesched_agent.cli.table import Column

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
# On a narrow screen, each row of a table of accounts becomes a block of figures under their titles.
_STYLE = """:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em;
  overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin: 1.8em 0 .2em }
dl { display: grid; grid-template-columns: max-content auto; gap: .1em 1.5em }
dt { font-weight: 600 } dd { margin: 0 } .legend { font-size: 13px }
table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { text-align: right; padding: .2em .4em; border-bottom: 1px solid #8884 }
tr > :first-child { text-align: left }
.accounts td, .accounts thead th { white-space: nowrap }
.compared { table-layout: fixed } .compared thead { position: sticky; top: 0; background: Canvas }
.compared th[colspan] { padding-top: 1em } .best { font-weight: 700; background: #009e7330 }
@media (max-width: 860px) {
  .wide { overflow-x: auto }
  .accounts thead { display: none }
  .accounts tr { display: grid; grid-template-columns: repeat(auto-fill, minmax(6.5em, 1fr));
    padding: .4em 0; border-bottom: 1px solid #8884 }
  .accounts tr > * { text-align: left; border: 0; padding-left: 0 } .accounts th { grid-column: 1 / -1 }
  .accounts td::before { content: attr(data-title); display: block; font-size: 12px; opacity: .75 }
}"""
_MOST_BARS = 40


def report_html(
    title: str, policies: Sequence[Figures], timelines: Mapping[str, Timeline], warnings: list[str]
) -> str:
    """The timelines are by policy, and all run to the end of the longest simulation."""
    if names := " and ".join(one.policy for one in policies):
        title += f" under {names}"
    parts = [
        f"{_HEAD}<style>{_STYLE}\n{STYLE}</style><title>{escaped(title)}</title></head>",
        f"<body><h1>{escaped(title)}</h1>",
        *(f"<p><b>Warning:</b> {escaped(warning)}</p>" for warning in warnings),
        *(_compared(policies) if len(policies) > 1 else _alone(policies[0])),
        *_over_time(timelines, max(one.end_s for one in policies), policies[0].devices),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _alone(figures: Figures) -> Iterator[str]:
    items = "".join(f"<dt>{name}</dt><dd>{escaped(text)}</dd>" for name, text in summary.overview(figures))
    yield f"<dl>{items}</dl>"
    if not figures.by_account:
        return
    yield _accounts("Waits", summary.WAIT_COLUMNS, summary.wait_rows(figures), summary.WAIT_LEGEND)
    waits = {account: _bars(one.wait, figures) for account, one in figures.by_account.items()}
    yield _longest("Waits by account", ("median", "p90"), waits)
    by_size = {_sizes(most): one for most, one in figures.wait_by_devices.items()}
    by_size |= {"debug work": figures.debug_wait} if figures.debug_wait else {}
    waits = {f"{name} ({one.jobs:,})": _bars(one, figures) for name, one in by_size.items()}
    yield bars("Waits by job size (and number of jobs)", ("median", "p90"), waits)
    budgets = [*map(summary.budget_cells, figures.accounts)]
    yield _accounts("Budgets", summary.BUDGET_COLUMNS, budgets, summary.BUDGET_LEGEND)
    hours = {}
    for one in figures.accounts:
        if one.asked_hours:
            amounts = (one.asked_hours, one.owed_hours, one.allocated_hours + one.unallocated_hours)
            hours[one.account] = [(amount, f"{amount:,.1f} h") for amount in amounts]
    if hours:
        yield _longest("Hours asked for, owed and received", ("asked for", "owed", "received"), hours)


def _compared(policies: Sequence[Figures]) -> Iterator[str]:
    names = [one.policy for one in policies]
    if medians := {
        account: [_bars(one.by_account[account].wait, one)[0] for one in policies]
        for account in policies[0].by_account
        if all(account in one.by_account for one in policies)
    }:
        yield _longest("Median wait by account", names, medians)
    head = "".join(f"<th>{escaped(name)}</th>" for name in names)
    yield f'<h2>Side by side</h2><div class="{"wide" * (len(names) > 2)}">'
    yield f'<table class="compared" style="min-width:{7 * len(names) + 6}em">'
    yield f"<thead><tr><td></td>{head}</tr></thead><tbody>"
    for account, lines in comparison.sections(policies):
        yield f'<tr><th colspan="{len(names) + 1}">{escaped(account)}</th></tr>'
        for title, cells, best in lines:
            marked = (
                ('<td class="best">* ' if n == best else "<td>") + escaped(one) for n, one in enumerate(cells)
            )
            yield f"<tr><td>{title}</td>{'</td>'.join(marked)}</td></tr>"
    yield f'</tbody></table></div><p class="legend">{comparison.legend(policies)}</p>'


def _over_time(timelines: Mapping[str, Timeline], end_s: float, devices: int) -> Iterator[str]:
    """Each policy's plot has the same axes and colours."""
    hours = Counter[str]()
    for timeline in timelines.values():
        hours.update({account: round(sum(means)) for account, means in timeline.devices.items()})
    accounts = sorted(hours) if len(hours) <= len(COLOURS) else [name for name, _ in hours.most_common()]

    def plots(title: str, by_policy: dict[str, dict[str, list[float]]], most: float = 0) -> Iterator[str]:
        tops = [sum(values) for series in by_policy.values() for values in zip(*series.values(), strict=True)]
        for policy, series in by_policy.items():
            yield stacked(title + f": {policy}" * (len(timelines) > 1), series, end_s, most or max(tops))

    in_use = {policy: _largest(one, accounts) for policy, one in timelines.items() if accounts}
    yield from plots(f"Devices in use, of {devices:,}", in_use, devices)
    dirty = [(policy, one) for policy, one in timelines.items() if one.carbon_g_per_kwh]
    yield from plots("Carbon in the power", {n: {"g of CO2 a kWh": one.carbon_g_per_kwh} for n, one in dirty})
    kilograms = {policy: [grams / 1000 for grams in one.carbon_g_per_hour] for policy, one in dirty}
    yield from plots("Carbon emitted", {n: {"kg of CO2 an hour": each} for n, each in kilograms.items()})


def _bars(waits: Waits, figures: Figures) -> list[Bar]:
    """The median and the p90."""
    return [(span.least_s, str(span)) for span in summary.spans(waits, figures)[:2]]


def _longest(title: str, names: Sequence[str], groups: dict[str, list[Bar]]) -> str:
    if len(groups) > _MOST_BARS:
        title += f", for the {_MOST_BARS} with the most"
        groups = dict(sorted(groups.items(), key=lambda group: max(group[1]), reverse=True)[:_MOST_BARS])
    return bars(title, names, groups)


def _sizes(most: int) -> str:
    return {1: "up to 1 device", 2: "2 devices"}.get(most, f"{most // 2 + 1} to {most} devices")


def _largest(timeline: Timeline, accounts: list[str]) -> dict[str, list[float]]:
    """As many as there are colours, the last of them for all the rest."""
    series = {
        name: timeline.devices.get(name) or [0.0] * len(timeline.carbon_g_per_hour) for name in accounts
    }
    if len(series) <= len(COLOURS):
        return series
    kept = len(COLOURS) - 1
    rest = [sum(values) for values in zip(*(series[name] for name in accounts[kept:]), strict=True)]
    return {name: series[name] for name in accounts[:kept]} | {f"{len(accounts) - kept} others": rest}


def _accounts(title: str, columns: Sequence[Column], rows: list[list[str | None]], legend: str) -> str:
    shown = {n: one.title.capitalize() for n, one in enumerate(columns) if n and any(row[n] for row in rows)}
    head = "".join(f"<th>{name}</th>" for name in ("Account", *shown.values()))
    body = "".join(
        f"<tr><th>{escaped(row[0] or '')}</th>"
        + "".join(f'<td data-title="{name}">{escaped(row[n] or "-")}</td>' for n, name in shown.items())
        + "</tr>"
        for row in rows
    )
    return (
        f'<h2>{title}</h2><table class="accounts"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
        f'<p class="legend">{legend}</p>'
    )
