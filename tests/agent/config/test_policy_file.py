import re

import pytest

from edgesched._spec.policy import Account, Forecast, Policy, Power
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.policy.reader import read_policy
from edgesched_coordinator.state.tariffs import Tariffs
from tests.mesh.test_manual import blocks

CARBON = '[nodes."*"]\nwatts = 1000\ncarbon = "grid.csv"\n'
NEW_YEAR = 1735689600.0  # 2025-01-01T00:00Z


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **forecasts):
        for name, rows in forecasts.items():
            (tmp_path / f"{name}.csv").write_text(rows)
        (tmp_path / "policy.toml").write_bytes(text.encode(encoding))
        return read_policy(str(tmp_path / "policy.toml"))

    return read


def test_the_manual_s_policy_shows_the_defaults(read):
    (text,) = blocks("docs/reference/policy.md", "toml")
    inspection = Account(
        share=0.5, max_devices=4, max_device_hours=400, run_as="vision", folders=("/srv/inspection",)
    )
    price, carbon = Forecast((0,), (0.4,)), Forecast((0,), (250,))
    assert read(text).policy == Policy(
        accounts={"vision": Account(share=0.6), "vision/inspection": inspection},
        power=(
            Power(
                nodes="gpu-*",
                watts=300,
                price_per_hour=price,
                price_per_kwh=Forecast((0,), (0.25,)),
                carbon=carbon,
            ),
        ),
    )


def test_our_keys_may_be_in_any_case_but_names_keep_theirs(read):
    text = (
        '[FairShare]\r\nGrace = 0\r\n[Accounts.R-D]\r\nBudget = "500 H"\r\n[Nodes."GPU-*"]\r\nWatts = 1\r\n'
    )
    assert read(text, "utf-16").policy == Policy(
        grace_s=0, accounts={"R-D": Account(hours=500)}, power=(Power(nodes="GPU-*", watts=1),)
    )


def test_shares_that_reach_100_only_on_paper_are_not_over(read):
    text = "".join(f'accounts.a{n}.budget = "{share}%"\n' for n, share in enumerate((33, 56, 11)))
    assert len(read(text).policy.accounts) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'accounts.a.budget="60%"\naccounts.b.budget="41%"',
            "accounts.b.budget: the budgets at the top add up to 101%",
        ),
        ('accounts.a.budget="100%"\naccounts.b.budget="1h"', "add up to 100% and 1h"),
        ('[accounts]\na.budget="10h"\n"a/b".budget="50%"\n"a/c".budget="6h"', "add up to 11h, over its 10h"),
        ('[accounts]\na.budget="10h"\n"a/b".budget="50%"\n"a/b/c".budget="6h"', "6h, over its 5h"),
        ('[accounts."a/b"]', 'accounts."a/b": its parent is missing; add [accounts.a]'),
        ("[accounts.a.b]", 'as [accounts."a/b"]'),
        ('[accounts."a b"]', "an account is names joined"),
        ("accounts.a.budget=60", "accounts.a.budget: 60 is not a share"),
        ('accounts.a.budget="-5%"', "is not a share"),
        ('accounts.a.budgte="5%"', "accounts.a: unknown key 'budgte'; did you mean 'budget'"),
        ("accounts.a.max_devices=-1", "accounts.a.max_devices: expected `float` >= 0"),
        ("accounts.a.max_devices=true", "max_devices: expected `float`, got `bool`"),
        ('nodes.a.watts="300"', "nodes.a.watts: expected `float`, got `str`; write it without quotes"),
        ('accounts.a.run_as="a b"', "not the name of a Unix user"),
        ('accounts.a.folders=["~/work"]', "accounts.a.folders: '~/work' must be a whole path"),
        ('accounts.a.folders=["/srv/*"]', "must be a whole path"),
        ('accounts.a.folders="/srv/a"', "accounts.a.folders: expected `array`"),
        ('accounts.a.folders=["/srv/"]\naccounts.b.folders=["/srv/b"]', "is in, a folder of a; give it"),
        ("[[accounts]]", "accounts: expected `table`, got `array`"),
        ("[acounts]", "did you mean 'accounts'"),
        ('fairshare.window="7 fortnights"', "fairshare.window: '7 fortnights' is not a duration"),
        ("fairshare.window=0", "must be from 1 s"),
        ('fairshare.max_min_runtime="9h"', "fairshare.max_min_runtime: '9h' must be from 0 s to 8 h"),
        ("placement.ms_per_cent=nan", "placement.ms_per_cent: expected `float` >= 0"),
        ("nodes.a.carbon=inf", "nodes.a.carbon: expected `float` <= 1000000000"),
        ('nodes.a.carbon="0,25"', "nodes.a.carbon: '0,25' must be a number without quotes"),
        (
            'nodes.a.carbon={file="a", colum="b"}',
            "nodes.a.carbon: unknown key 'colum'; did you mean 'column'",
        ),
        ('nodes.a.carbon={column="b"}', "nodes.a.carbon: missing key `file`"),
        ("nodes.a.carbon={times_s=[1, 1], values=[1, 2]}", "nodes.a.carbon: times_s must rise"),
        ("nodes.a.carbon={times_s=[1], values=[-1]}", "carbon cannot be negative"),
        ("nodes.a.carbon={times_s=[1], values=[]}", "lists of one length"),
        ('accounts.a.max_device_hours="5%"', "accounts.a.max_device_hours: '5%' is not hours"),
        (CARBON, 'nodes."*".carbon: grid.csv: cannot read it'),
        ("".join(f"[accounts.a{n}]\n" for n in range(2001)), "accounts: expected `table` of length <= 2000"),
    ],
    ids=lambda text: text[:30],
)
def test_an_invalid_policy_is_refused_with_its_key_and_cause(read, text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read(text)


@pytest.mark.parametrize(
    "grid",
    [
        "time,carbon\n00:00,400.5\n13:00,100\n",
        "Grid mix\n\nHour;gCO2/kWh\n13;100\n24;400,5\n",
        "time_s,g\n0,400.5\n46800,100\n",
        "zone,price,Carbon intensity,Time\nDE,9,400.5,12:00 AM\nDE,9,100,1:00:00 PM\n",
        "0,400.5\n46800,100\n",
    ],
)
def test_a_daily_forecast(read, grid):
    assert read(CARBON, grid=grid).policy.power[0].carbon == Forecast((0, 46800), (400.5, 100), daily=True)


def test_timestamps_set_the_start_and_seconds_count_from_it(read):
    given = read(
        CARBON + 'price_per_hour = "price.csv"',
        grid="time,carbon\n2025-01-01T02:00+01:00,100\n2025-01-01 00:00,400\n",
        price="time,price\n0,1\n90000,3\n",
    )
    tariffs = Tariffs(given.policy, given.start_s)
    assert given.start_s == NEW_YEAR
    assert tariffs.bill(tariffs.of("a"), 0, 26 * 3600) == pytest.approx((26, 25 + 3, 400 + 25 * 100))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("time,carbon\n01/02/2025 00:00,1\n", "row 2, column time: '01/02/2025 00:00' may be"),
        ("time,carbon\n00:00,1\n3600,2\n", "row 3, column time: '3600' is not a clock time"),
        ("time,carbon\n25:00,1\n", "not a time of day"),
        ("time,carbon\n0,1\n0,2\n", "row 3, column time: a row above has the same time"),
        ("time,carbon\n0,-1\n", "row 2, column carbon: '-1' must be from 0"),
        ("time,north,south\n0,1,2\n", "cannot tell the column"),
        ("time,carbon\n", "no rows"),
    ],
)
def test_a_bad_forecast_is_refused(read, grid, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read(CARBON, grid=grid)
