"""Times as users type them, and the calendar's periods between two of them. All are in UTC."""

from datetime import UTC, datetime, timedelta

from edgesched._text import quoted
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.quantities import parse_duration

UNITS = ("hour", "day", "week", "month")
MOST_PERIODS = 1000
_LATEST_S = 253_370_764_800.0  # the year 9999


def parse_time(text: str, now_s: float) -> float:
    """A Unix time, from a date or from how long ago it was."""
    text = text.strip()
    try:
        if text[-1:].isdigit() and "-" not in text:  # a bare number might be a year, a date or seconds
            raise ValueError
        if "-" not in text:
            return max(0.0, now_s - parse_duration(text))
        moment = datetime.fromisoformat(f"{text}-01" if len(text) == len("2025-03") else text.upper())
        return min(_LATEST_S, max(0.0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()))
    except (ValueError, OverflowError):
        examples = "2025-03-31, 2025-03-31T14:00 or 12h for that long ago"
        raise ValueError(f"{quoted(text)} is not a time such as {examples}") from None


def edges(since_s: float, until_s: float, unit: str | None) -> tuple[float, ...]:
    """The first and last periods may be cut short."""
    if since_s >= until_s:
        raise BadInput(f"the period would end at {time_text(until_s)}, and start at {time_text(since_s)}")
    found, moment = [since_s], datetime.fromtimestamp(since_s, UTC)
    while unit and (moment := _next(moment, unit)).timestamp() < until_s:
        found.append(moment.timestamp())
        if len(found) > MOST_PERIODS:
            raise BadInput(f"that is over {MOST_PERIODS:,} periods; give a later --since, or a longer --by")
    return (*found, until_s)


def time_text(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(unix_s, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _next(moment: datetime, unit: str) -> datetime:
    hour = moment.replace(minute=0, second=0, microsecond=0)
    day = hour.replace(hour=0)
    return {
        "hour": hour + timedelta(hours=1),
        "day": day + timedelta(days=1),
        "week": day + timedelta(days=7 - day.weekday()),
        "month": (day.replace(day=1) + timedelta(days=32)).replace(day=1),
    }[unit]
