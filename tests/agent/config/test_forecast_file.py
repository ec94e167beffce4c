import re
from datetime import UTC, datetime

import pytest

from edgesched._spec.policy import Forecast
from edgesched_agent.cli.simulation.warnings import forecast_warnings, policy_warnings
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.policy.reader import checked_policy, read_policy
from edgesched_agent.config.policy.writer import policy_toml
from edgesched_coordinator.state.tariffs import Tariffs


def unix(*parts):
    return datetime(*parts, tzinfo=UTC).timestamp()


DAY = unix(2026, 3, 14)
DATED, DAILY = Forecast((DAY, DAY + 43200), (100, 300)), Forecast((0, 43200), (100, 300), daily=True)


@pytest.fixture
def given(tmp_path):
    def given(text, key="carbon", options=""):
        (tmp_path / "f.csv").write_text(text)
        value = f'{{ file = "f.csv", {options} }}' if options else '"f.csv"'
        (tmp_path / "p.toml").write_text(f'[nodes."*"]\nwatts = 500\n{key} = {value}\n')
        return read_policy(str(tmp_path / "p.toml"))

    return given


@pytest.fixture
def read(given):
    return lambda text, key="carbon", options="": getattr(given(text, key, options).policy.power[0], key)


def two(title, first, second):
    return f"{title};carbon\n{first};100\n{second};300\n"


@pytest.mark.parametrize(
    "cells",
    [
        ("time", int(DAY), int(DAY + 43200)),
        ("timestamp_ms", int(DAY) * 1000, int(DAY + 43200) * 1000),
        ("ts", int(DAY) * 10**9, int(DAY + 43200) * 10**9),
        ("time", 2026031400, 2026031412),
        ("time", "20260314T0000Z", "2026-03-14T12"),
        ("time", "2026-03-14", "2026-03-14t04:00:00.000-0800"),
        ("time", "2026-03-13 24:00", "2026/03/14 12:00:00 UTC"),
        ("time", "46095", "46095,5"),
        ("time", "3/14/2026 0:00", "3/14/26 12:00 PM"),
        ("time", "14/03/2026", "14/03/2026 12:00"),
        ("Zeit", "14.03.2026 00:00", "14.03.26, 12:00"),
        ("time", "14-Mar-26 12 AM", "Sat, 14 March 2026 12:00:00 GMT"),
        ("Start date", "Mar 14, 2026 12:00 AM", "Mar 14, 2026 12:00 PM"),
        ("Date (GMT+5:30)", "2026-03-14 05:30", "2026-03-14 17:30"),
        ("Time (America/New_York)", "2026-03-13 20:00", "2026-03-14 08:00"),
        (
            "MTU (CET/CEST)",
            "14.03.2026 01:00 - 14.03.2026 13:00",
            "14.03.2026 13:00 - 15.03.2026 01:00 (CET)",
        ),
        ("date;time", "2026-03-14;00:00", "2026-03-14;12:00"),
        ("hour;date", "0;3/14/2026", "12;3/14/2026"),
        ("time;timezone", "2026-03-14 09:00;Asia/Tokyo", "2026-03-14 21:00;Asia/Tokyo"),
        ("HourDK;HourUTC", "2026-03-14 01:00;2026-03-14 00:00", "2026-03-14 13:00;2026-03-14 12:00"),
        ("Period to;Period from", "2026-03-14 12:00;2026-03-14 00:00", "2026-03-15 00:00;2026-03-14 12:00"),
    ],
    ids=str,
)
def test_dates_in_any_form(read, cells):
    assert read(two(*cells)) == DATED


@pytest.mark.parametrize(
    "text",
    [
        two("minute", 0, 720),
        two("Time (h)", 0, 12),
        two("hour_of_day", 0, 12),
        two("Time of day", 0, 43200),
        "00:00 UTC,100\n12:00 UTC,300\n",
        "start,end,actual\n00:00,12:00,100\n12:00,00:00,300\n",
        two("time_ms", 0, 43_200_000),
        two("time", "12 am", "12 pm"),
        two("time", "00:00-12:00", "12:00 - 23:59"),
        two("Time (UTC-5)", "19:00", "07:00"),
        two("time", "01:00+01:00", "04:00:00-08:00"),
        "carbon,when\n100,00:00\n300,12:00\n",
        "date,2026-03-14\ntime,carbon\n00:00,100\n12:00,300\n",
        "time,carbon\nh,kg/kWh\n0,0.1\n12,0.3\n",
    ],
)
def test_times_of_day_in_any_form(read, text):
    assert read(text) == DAILY


def test_the_hours_of_a_day_need_no_unit(read):
    text = "time,carbon\n" + "".join(f"{hour},{100 + hour}\n" for hour in range(24))
    assert read(text) == Forecast(tuple(range(0, 86400, 3600)), tuple(range(100, 124)), daily=True)


def test_the_policy_settles_what_a_file_leaves_open(read):
    text = two("Local time", "03/04/2026 00:00", "03/04/2026 12:00")
    assert read(text, options='day_first = true, time_zone = "Europe/Berlin"').times_s[0] == unix(
        2026, 4, 2, 22
    )
    assert read(text, options='day_first = false, time_zone = "-08:00"').times_s[0] == unix(2026, 3, 4, 8)
    text = "Datetime (UTC),Zone,gCO\u2082eq/kWh (direct),Carbon intensity (Life cycle),Low carbon %\n"
    text += "2026-03-14 00:00:00,DE,1,100,5\n2026-03-14 12:00:00,DE,2,300,5\n"
    assert read(text, options='column = "life cycle"') == DATED
    with pytest.raises(BadInput, match=r"\(direct\)', 'Carbon intensity \(Life cycle\)'; choose"):
        read(text)


@pytest.mark.parametrize("step", [1, -1])
def test_the_hour_that_comes_twice_when_clocks_go_back(read, step):
    rows = [f"25.10.2026 {hour}:00,{value}\n" for value, hour in enumerate((1, 2, 2, 3))]
    forecast = read("time,carbon\n" + "".join(rows[::step]), options='time_zone = "Europe/Berlin"')
    assert forecast == Forecast(tuple(unix(2026, 10, 24, 23) + 3600 * n for n in range(4)), (0, 1, 2, 3))


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("carbon", "time,kgCO2e/kWh\n0,0.4", 400),
        ("carbon", "time,Emissions (kg CO2/MWh)\n0,400", 400),
        ("carbon", "time,tCO2/MWh\n0,0.4", 400),
        ("carbon", "time,co2_lbs_per_mwh\n0,1000", 453.59237),
        ("carbon", "point_time,value,units\n0,1000,lbs_co2_per_mwh", 453.59237),
        ("carbon", "Marginal rate in lb/MWh\ntime,moer\n0,1000", 453.59237),
        ("carbon", "time,carbon_index,carbon_intensity,price\n0,low,40,9", 40),
        ("price_per_hour", "time,price (cents/h)\n0,40", 0.4),
        ("carbon", "time,GR intensity (kg/kWh)\n0,0.4", 400),
        ("price_per_kwh", "time,Price (C$/MWh)\n0,40", 0.04),
        ("price_per_hour", "00:00,$0.25\n12:00,$1", 0.25),
        ("price_per_hour", "time,USD per day\n0,48", 2),
        ("price_per_hour", "time,price\n0,-$0.25", -0.25),
        ("price_per_hour", "00:00,-0.25\n12:00,1", -0.25),
        ("price_per_kwh", "time,Day-ahead Price [EUR/MWh],Currency\n0,-68.5,EUR", -0.0685),
        ("price_per_kwh", "Datum von;Deutschland/Luxemburg [\u20ac/MWh]\n0;1.068,50", 1.0685),
        ("price_per_kwh", "time,Agile Import price (p/kWh)\n0,22.5", 0.225),
    ],
)
def test_values_are_turned_into_the_key_s_unit(read, key, text, value):
    assert read(text, key).values[0] == pytest.approx(value)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("carbon", "time,price_per_hour\n0,1", "the column 'price_per_hour' holds a price, not carbon"),
        ("carbon", "time,Carbon price (EUR/t)\n0,70", "holds a price"),
        ("carbon", "time,Carbon-free energy (%)\n0,70", "holds something else"),
        ("carbon", "time,Load [MW]\n0,70", "holds something else"),
        ("carbon", "time,CO2 (kg)\n0,70", "has no clear unit"),
        ("carbon", "time,value,unit\n0,1,g/kWh\n9,1,kg/kWh", "the units 'g/kWh', 'kg/kWh'"),
        ("price_per_hour", "time,gCO2/kWh\n0,1", "holds carbon, not a price"),
        ("price_per_hour", "time,Price (EUR/MWh)\n0,1", "give it as price_per_kwh"),
        ("price_per_hour", "time,price_per_month\n0,1", "not a price for a second"),
        ("price_per_hour", "time,USD/GPU/month\n0,1", "not a price for a second"),
        ("carbon", "time,gCO2/MJ\n0,1", "has no clear unit"),
        ("carbon", two("half_hour", 0, 24), "has no unit"),
        ("price_per_kwh", "time,price_per_hour\n0,1", "is not a price of energy"),
        ("carbon", two("time", 0, 12), "the column 'time' has no unit, and as seconds"),
        ("carbon", two("time", 0, 0.5), "would last 0.5 s"),
        ("carbon", "t,carbon\n" + "".join(f"{n},1\n" for n in range(8760)), "would last 8759 s"),
        ("carbon", "t,carbon\n" + "".join(f"{60 * n},1\n" for n in range(168)), "would last 10020 s"),
        ("carbon", two("date;hour;minute", "2026-03-14;0;0", "2026-03-14;11;30"), "the column of times"),
        ("carbon", two("time", 0, int(DAY)), "not Unix time"),
        ("carbon", two("time", "03/04/2026", "04/04/2026"), "may be 03 April or 04 March"),
        ("carbon", two("time", "3/14/2026", "15/3/2026"), "the other way round"),
        ("carbon", two("time", "2026-02-28", "2026-02-30"), "row 3, column time: '2026-02-30' is not a time"),
        ("carbon", two("Time (CST)", "00:00", "12:00"), "the time zone 'CST'"),
        ("carbon", two("time", "2026-03-14 00:00 IST", "2026-03-14 12:00 IST"), "the time zone 'IST'"),
        ("carbon", two("Time (Europe/Paris)", "00:00", "12:00"), "needs a fixed offset"),
        ("carbon", two("Hour ending", 1, 2), "holds the ends of periods"),
        ("carbon", two("date;hour", "2026-03-14;1", "2026-03-14;24"), "goes up to 24"),
        ("carbon", two("time", "06:00-09:00", "17:00-06:00"), "ends when no row starts"),
        ("carbon", "00:00,100\ntime,carbon\n12:00,300", "row 1 looks like data"),
        ("carbon", "time,carbon\n00:00,100\n12:00,", "row 3, column carbon: it is empty"),
    ],
    ids=lambda text: text[:40],
)
def test_what_would_be_misread_is_refused(read, key, text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read(text, key)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("time,carbon,weekday,\n00:00,100,Mon,5", "the columns 'weekday', 4 are not read"),
        ("time,north\n00:00,100", "the column 'north' is read as carbon"),
        ("time,carbon\n2026-03-14,100\n2026-03-15,n/e", "no value in the row 3"),
        ("hour,carbon\n" + "".join(f"{n},9\n" for n in range(1, 25)), "hour 1 is read as starting at 01:00"),
        ("All times in PST\ntime,carbon\n00:00,100", "though 'PST' is above the header"),
        (two("time", 0, 10020), "is read as seconds"),
    ],
    ids=range(6),
)
def test_what_is_left_unread_is_named(given, text, warning):
    (said,) = given(text).warnings
    assert warning in said


@pytest.mark.parametrize("header", ["time,hourly_rate", "timestamp,rate_per_hour", "time,day_ahead"])
def test_of_two_columns_one_has_the_values_whatever_its_title(read, header):
    assert read(f"{header}\n00:00,100\n12:00,300\n", "price_per_hour") == DAILY


def test_a_year_of_quarter_hours_is_read(read):
    times = tuple(DAY + 900 * n for n in range(366 * 96))
    assert read("time,carbon\n" + "".join(f"{at:.0f},250\n" for at in times)).times_s == times


def test_prices_that_look_like_those_of_a_megawatt_hour_get_a_warning(given):
    assert "add /MWh" in given("time,price\n00:00,85\n", "price_per_kwh").warnings[0]
    assert not given("time,JPY/kWh\n00:00,25\n", "price_per_kwh").warnings


def test_a_negative_price_of_energy_is_billed_and_survives_policy_show(given, tmp_path):
    file = given("time,EUR/MWh\n00:00,300\n12:00,-20\n", "price_per_kwh")
    tariffs = Tariffs(file.policy)
    assert tariffs.bill(tariffs.of("n"), 0, 86400).cost == pytest.approx(0.5 * 12 * (0.3 - 0.02))
    assert not file.warnings
    for policy in (file.policy, given("time,price\n00:00,-1\n", "price_per_hour").policy):
        (tmp_path / "shown.toml").write_text(policy_toml(policy, {}))
        assert read_policy(str(tmp_path / "shown.toml")).policy == checked_policy(policy) == policy


def test_a_forecast_that_does_not_cover_the_time_is_named(given):
    policy = given(two("time", "2026-03-14", "2026-03-14 12:00")).policy
    assert not [*forecast_warnings(policy, DAY, DAY + 86400)]
    assert "ends 2 d too early" in next(forecast_warnings(policy, DAY, DAY + 3 * 86400))
    assert "starts 3 h late" in next(forecast_warnings(policy, DAY - 10800, DAY))


def test_keys_of_a_policy_that_would_not_do_what_they_seem_to(tmp_path):
    text = "fairshare.window = 7\n[nodes.a]\ncarbon = 90\n[nodes.'*']\ncarbon = 0.4\nprice_per_kwh = 1\n"
    (tmp_path / "p.toml").write_text(text)
    file = read_policy(str(tmp_path / "p.toml"))
    said = "\n".join([*file.warnings, *policy_warnings(file.policy, ["a", "b"], 2)])
    for warning in (
        "read as 7 s",
        "carbon for 'a' has no effect",
        "price_per_kwh but no watts",
        "not kilograms",
    ):
        assert warning in said
