"""Why a task went where it did, or why it waits."""

from rich.text import Text

from edgesched._protocol.views import CandidateView, Exclusion, Explanation
from edgesched_agent.cli.table import Cell, Column, table
from edgesched_agent.cli.terminal import plain, prose, state_text
from edgesched_agent.config.escaping import printable_lines

_DEVICES_NAMED = 8


def explanation_lines(explanation: Explanation) -> list[Text]:
    task = explanation.task
    lines = [plain(f"Task {task.id} ({task.kind} {task.name}): ") + state_text(task.state)]
    lines += prose(Text(printable_lines(explanation.summary)))
    if explanation.candidates:
        lines += [Text(), *_candidates(explanation.candidates)]
    if explanation.excluded:
        lines += [Text(), Text("Excluded:", "bold"), *_exclusions(explanation.excluded)]
    return lines


def _candidates(candidates: list[CandidateView]) -> list[Text]:
    terms = list(dict.fromkeys(term for candidate in candidates for term in candidate.terms_ms))
    columns = [
        Column("DEVICE"),
        *(Column(term.upper(), right=True) for term in (*terms, "score")),
        Column(""),
    ]
    rows: list[list[Cell]] = []
    for candidate in candidates:
        style = "bold green" if candidate.chosen else ""
        values = [*(candidate.terms_ms.get(term, 0.0) for term in terms), candidate.score_ms]
        rows.append(
            [
                plain(candidate.device, style),
                *(Text(f"{ms:.{2 if ms < 1000 else 0}f}", style or ("" if ms else "dim")) for ms in values),
                Text("chosen" * candidate.chosen, style),
            ]
        )
    return [*table(columns, rows), Text("Predicted milliseconds. The score is their sum.", "dim")]


def _exclusions(excluded: list[Exclusion]) -> list[Text]:
    by_reason: dict[str, list[str]] = {}
    for exclusion in excluded:
        by_reason.setdefault(exclusion.why, []).append(exclusion.device)
    lines = []
    for why, devices in by_reason.items():
        more = f" and {len(devices) - _DEVICES_NAMED:,} more" if len(devices) > _DEVICES_NAMED else ""
        lines += prose(plain(f"  {', '.join(devices[:_DEVICES_NAMED])}{more}: {why}"))
    return lines
