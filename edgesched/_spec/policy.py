"""How an operator shares the mesh among accounts, as read from a policy file. Part of a stored format."""

from msgspec import Struct

HOUR_S = 3600.0
DAY_S = 24 * HOUR_S


class Account(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """With neither budget, it has an equal part of what its siblings leave."""

    share: float | None = None  # of its parent's time
    hours: float | None = None  # of a device, in a window
    max_devices: float | None = None
    max_device_hours: float | None = None
    run_as: str | None = None
    folders: tuple[str, ...] = ()  # in which its services' commands may write


class Forecast(Struct, frozen=True, cache_hash=True):
    """Each value holds from its time until the next."""

    times_s: tuple[float, ...]
    values: tuple[float, ...]
    daily: bool = False  # the times are of each day; otherwise the last value holds for ever


class Power(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What one busy device takes, on the nodes whose names match. None leaves it to an earlier rule."""

    nodes: str
    watts: float | None = None
    price_per_hour: Forecast | None = None
    price_per_kwh: Forecast | None = None  # on top of that
    carbon: Forecast | None = None  # gCO2/kWh


class Policy(Struct, frozen=True, omit_defaults=True, kw_only=True):
    window_s: float = 7 * DAY_S
    max_min_runtime_s: float = 8 * HOUR_S
    debug_runtime_s: float = 900.0
    grace_s: float = 10.0
    accounts: dict[str, Account] = {}  # each one's parent is here too
    power: tuple[Power, ...] = ()
    ms_per_joule: float = 0.0
    ms_per_cent: float = 0.0
    ms_per_gram_co2: float = 0.0


NO_POLICY = Policy()
