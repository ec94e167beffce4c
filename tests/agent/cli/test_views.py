import logging

import pytest

from edgesched._protocol.views import DeviceView, LinkView, NodeView, QueueView, StatusView
from edgesched_agent.cli import terminal
from edgesched_agent.cli.views.status import status_lines
from edgesched_agent.config.log_format import _OneLine

MODEL = "cpu-skylake-avx512-Intel(R) Xeon(R) Platinum 8488C CPU @ 2.40GHz"
LABEL = "[red]x\x1b]0;title\x07"


def node(name, up):
    device = DeviceView(
        id=f"{name}/gpu0",
        type="gpu",
        name=MODEL,
        memory_bytes=24 << 30,
        opencl=True,
        reserved=1,
        running=1,
        queued=12,
        load_percent=97 if up else None,
        memory_used_bytes=12 << 30 if up else None,
        temperature_c=88 if up else None,
    )
    return NodeView(
        name=name,
        state="ready" if up else "down",
        version="0.1.0",
        address="192.168.100.123:7420",
        mqtt_port=1883,
        labels={"note": LABEL},
        functions=["decode", "encode"],
        cpus=8,
        memory_bytes=128 << 30,
        cpu_percent=41 if up else None,
        memory_used_bytes=100 << 30 if up else None,
        temperature_c=51 if up else None,
        rtt_ms=0.31 if up else None,
        stored_bytes=5 << 20,
        devices=[device],
    )


STATUS = StatusView(
    mesh="plant",
    coordinator="inspection-1",
    epoch=3,
    broker="mosquitto",
    nodes=[node("inspection-1", True), node("camera-3", False)],
    links=[LinkView(nodes=("camera-3", "inspection-1"), rtt_ms=0.31, bytes_per_s=110e6)],
    queue=QueueView(waiting=12, running=1, succeeded=120_000, failed=2, cancelled=0),
    warnings=["camera-3: " + "the disk is nearly full, " * 8],
)


@pytest.mark.parametrize("columns", [80, 100, 120])
def test_status_fits_the_terminal_and_keeps_what_matters(monkeypatch, columns):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setattr(terminal.stdout, "_width", columns)
    lines = status_lines(STATUS)
    assert max(line.cell_len for line in lines) <= columns
    text = "\n".join(line.plain for line in lines)
    for part in ("1 of 2 nodes ready", "192.168.100.123:7420", "12.0/24.0 GiB", "88°C", "97%", "12 queued"):
        assert part in text


def test_piped_status_cuts_nothing_and_obeys_no_label(capsys):
    terminal.show(status_lines(STATUS))
    text = capsys.readouterr().out
    assert MODEL in text
    assert r"note=[red]x\x1b]0;title\x07  decode encode" in text
    assert "\x1b" not in text


def test_a_log_event_is_one_line():
    record = logging.makeLogRecord({"name": "edgesched_agent", "levelname": "INFO", "msg": "a\nb\x1b[2J"})
    assert _OneLine().format(record).endswith(r" info    a\nb\x1b[2J")
