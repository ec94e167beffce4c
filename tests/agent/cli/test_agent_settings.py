from pathlib import Path

import pytest

from edgesched._security.token import new_token
from edgesched_agent.config.exits import BadInput
from edgesched_agent.config.settings import SETTINGS, Settings
from edgesched_agent.config.sources import resolve

TOKEN = new_token("site")


def config(tmp_path, text, encoding="utf-8"):
    (tmp_path / "agent.toml").write_bytes(text.encode(encoding))
    return str(tmp_path / "agent.toml")


def test_flags_variables_and_keys_say_the_same(tmp_path):
    expected = Settings(
        state_dir=tmp_path / "state",
        name="camera-3",
        token=TOKEN,
        mesh="site",
        bind="127.0.0.1",
        port=1,
        mqtt_port=2,
        peers=("127.0.0.1:7420", "127.0.0.2:9"),
        labels={"zone": "north", "Rack": "7"},
        devices=(("npu", 2, ""),),
        functions={"blur": "filters.blur:apply"},
        coordinate=False,
        cache_bytes=2 << 30,
        log_level="debug",
    )
    flags = {
        "state_dir": str(tmp_path / "state"),
        "name": "camera-3",
        "token": TOKEN.text(),
        "mesh": "site",
        "bind": "127.0.0.1",
        "port": "1",
        "mqtt_port": "2",
        "peer": ("127.0.0.1", "127.0.0.2:9"),
        "label": ("zone=north", "Rack=7"),
        "device": ("NPU:2",),
        "function": ("blur=filters.blur:apply",),
        "no_coordinate": True,
        "cache_size": "2GiB",
        "log_level": "DEBUG",
    }
    variables = {
        f"EDGESCHED_{key.upper()}": ",".join(value) if isinstance(value, tuple) else str(value)
        for key, value in flags.items()
    }
    text = f"""
        state-dir = "state"
        Name = "camera-3"
        token = "{TOKEN.text()}"
        mesh = "site"
        bind = "127.0.0.1"
        port = 1
        mqtt_port = 2
        peers = ["127.0.0.1", "127.0.0.2:9"]
        label = {{ zone = "north", Rack = 7 }}
        device = {{ npu = 2 }}
        function = ["blur=filters.blur:apply"]
        no_coordinate = true
        cache_size = "2 gib"
        log_level = "debug"
    """.replace("\n", "\r\n")
    assert resolve(flags, {}, None) == expected
    assert resolve({}, variables, None) == expected
    assert resolve({}, {}, config(tmp_path, text, "utf-16")) == expected


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    file = config(tmp_path, 'name = "file"\nport = 1\nmqtt_port = 2\nno_coordinate = true')
    variables = {
        "EDGESCHED_NAME": "variable",
        "EDGESCHED_PORT": "3",
        "EDGESCHED_MQTT_PORT": "",
        "EDGESCHED_NO_COORDINATE": "false",
    }
    settings = resolve({"name": "flag"}, variables, file)
    assert (settings.name, settings.port, settings.mqtt_port, settings.coordinate) == ("flag", 3, 2, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mqt_port = 1", "unknown key 'mqt_port'; did you mean 'mqtt_port'"),
        ("port = 70000", "port: '70000' must be a port"),
        ("port = true", "port: 'true' must be a port"),
        ("port = 1883", "both 1883"),
        ("port = 1\nPORT = 2", "'port' is given twice"),
        ('name = "a/b"', "name: 'a/b' must be 1 to 63"),
        ('name = ["a"]', "not a list"),
        ('bind = "eth0"', "must be an IPv4 address"),
        ('peer = "127.0.0.1:0"', "the port must be"),
        ('peer = "127.0.0.1"\npeers = []', "either peer or peers"),
        ('label = ["zone"]', "must be KEY=VALUE"),
        ('label = ["a=1", "a=2"]', "'a' is given twice"),
        ('device = "gpu"', "must be TYPE:COUNT"),
        ('device = "gpu:0"', "the count of gpu must be"),
        ('function = "f=module"', "must be module:callable"),
        ('no_coordinate = "perhaps"', "true or false"),
        ('cache_size = "-1GiB"', "is not a size"),
        ('log_level = "warn"', "did you mean 'warning'"),
        (f'token = "{TOKEN.text()}"\nmesh = "other"', "for the mesh 'site', not 'other'"),
        ('name = "a"\nport = = 1', "line 2, column 8"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        resolve({}, {}, config(tmp_path, text))


def test_every_setting_is_documented():
    page = (Path(__file__).parents[3] / "docs/reference/settings.md").read_text()
    for setting in SETTINGS:
        assert f"| `{setting.flag}" in page
        assert f"| `{setting.key}` | `{setting.variable}` |" in page
