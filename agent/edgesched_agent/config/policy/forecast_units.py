"""Tells from a column's title what it measures, and in which unit."""

import re
import unicodedata
from typing import Literal

Quantity = Literal["carbon", "a price", "something else"]
WANTED: dict[str, Quantity] = {"carbon": "carbon", "price_per_hour": "a price", "price_per_kwh": "a price"}
_KWH = {"wh": 1e-3, "kwh": 1.0, "mwh": 1e3, "gwh": 1e6}
_GRAMS = {"g|gr|grams?": 1.0, "kg|kilograms?": 1e3, "lbs?|pounds?": 453.59237, "t|tonnes?": 1e6}
_HOURS = {"h|hr|hours?|hourly": 1.0, "s|sec|second": 1 / 3600, "min|minute": 1 / 60, "d|day": 24.0}
_CENTS = "(?:c|ct|p|[o\xf6\xf8]re)(?: \u20ac)? (?:per|[km]wh)|cents?|centimes?|\xa2|pence"
_MONEY = "prices?|preis|prix|costs?|tariff|lmp|eur|euros?|usd|gbp|chf|[dns][koe]k|[$\u20ac\xa3\xa5]"
_OTHER = (
    "%|percent|percentage|pct|share|free|renewables?|temp|temperature|[kmg]?w|watts?|load|demand|consumption"
    "|generation|power|energy|usage|utili[sz]ation|wind|solar"
)


def quantity(title: str) -> Quantity | None:
    """None if the title does not say."""
    words = _words(title)
    is_per_energy = names_energy(title)
    if _has(words, _MONEY) or (is_per_energy and _has(words, _CENTS)):
        return "a price"
    if _has(words, "intensity|moer|ci") or (is_per_energy and _has(words, "|".join([*_GRAMS, "co2|carbon"]))):
        return "carbon"
    if is_per_energy and _has(words, "per"):
        return None
    if is_per_energy or _has(words, _OTHER):
        return "something else"
    return "carbon" if _has(words, "carbon|co2|emissions?|g") else None


def names_energy(title: str) -> bool:
    return _has(_words(title), "|".join(_KWH))


def scale(title: str, key: str) -> float:
    """What turns the column's numbers into the unit of the policy's key. ValueError if nothing does."""
    if (found := quantity(title)) not in (None, WANTED[key]):
        raise ValueError(f"holds {found}, not {WANTED[key]}")
    words = _words(title)
    kwh = _unit(words, _KWH)
    if key == "carbon":
        # The mass nearest to the energy: `GR` or `T` elsewhere in a title may be a place or a time.
        before = re.split(r"\b[kmg]?wh\b", words)[0].split()
        grams = next(filter(None, (_unit(word, _GRAMS) for word in [*before[::-1], words])), None)
        if _has(words, "tons?|mt|mg|per (?:s|h|hr|hour|day|[kmg]?j)") or (
            (grams is None or kwh is None) and (grams or 1, kwh or 1) != (1, 1)
        ):
            raise ValueError("has no clear unit; state one such as g/kWh, kg/MWh, t/MWh or lb/MWh")
        return (grams or 1) / (kwh or 1)
    money, per = 0.01 if _has(words, _CENTS) else 1.0, words.partition(" per ")[2]
    if key == "price_per_kwh":
        if per and kwh is None:
            raise ValueError("is not a price of energy; give the price of a device's time as price_per_hour")
        return money / (kwh or 1)
    if kwh:
        raise ValueError("is a price of energy, not of a device's hour; give it as price_per_kwh, with watts")
    hours = _unit(per, _HOURS)
    if per and hours is None and (_has(per, "week|month|year") or not _has(per, "gpu|device")):
        raise ValueError("is not a price for a second, minute, hour or day")
    return money / (hours or 1)


def _words(title: str) -> str:
    """`gCO2eq/kWh` becomes `g co2 per kwh`."""
    text = unicodedata.normalize("NFKC", title[:500]).lower().replace("/", " per ")
    text = re.sub(r"co2(?:[-_ ]?eq?(?![a-z]))?", " co2 ", text)
    text = re.sub(r"(per)?([kmg]wh)", r" \1 \2 ", text)
    return " ".join(re.findall(r"[^\W_]+|[%$\u20ac\xa2\xa3\xa5]", text))


def _has(words: str, pattern: str) -> bool:
    return re.search(rf"(?<!\S)(?:{pattern})(?!\S)", words) is not None


def _unit(words: str, sizes: dict[str, float]) -> float | None:
    return next((size for pattern, size in sizes.items() if _has(words, pattern)), None)
