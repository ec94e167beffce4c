"""Wall clocks that are wrong, or jump. Monotonic clocks do neither, so they are left alone."""

import json
from pathlib import Path

import pytest

from tests.support.harness import wait_for
from tests.support.mesh import MqttService, hold_task, release, started

LIBRARY = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
pytestmark = pytest.mark.skipif(LIBRARY is None, reason="faketime is not installed")
DAY_S = 86_400


class Clock:
    def __init__(self, path, date):
        self._path = path
        self.environment = {
            "LD_PRELOAD": str(LIBRARY),
            "FAKETIME_TIMESTAMP_FILE": str(path),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "TZ": "UTC",
        }
        self.set(date)

    def set(self, date):
        self._path.with_suffix(".new").write_text(f"@{date} 00:00:10")
        self._path.with_suffix(".new").replace(self._path)


def switch_off(agent):
    """faketime leaves its shared memory behind, under the id of the process that made it."""
    agent.kill()
    for name in ("faketime_shm", "sem.faketime_sem"):
        Path(f"/dev/shm/{name}_{agent.process.pid}").unlink(missing_ok=True)


def test_a_box_from_1970_founds_a_mesh_and_its_clock_may_jump(site, tmp_path):
    clock = Clock(tmp_path / "clock", "1970-01-01")
    site.add("a", environment=clock.environment)
    site.start("b")
    records = site["a"].state_dir / "records.json"
    wait_for(lambda: records.exists() and '"b"' in records.read_text(), "the records")
    profiles = [record["value"].get("profile") for record in json.loads(records.read_text())["records"]]
    assert min(profile["started_at"] for profile in profiles if profile) < DAY_S, "the clock is not faked"
    login = site["b"].add_service("camera")
    with site["b"].connect() as mesh, MqttService(site.mqtt_port("b"), login) as service:
        mesh.submit({"id": "early", "function": "echo", "args": [1]}).result(60)
        ref = mesh.put(b"kept", node="a", ttl_s=DAY_S)
        # On b, since Python's sleep hangs under faketime. It is a that keeps the deadline.
        long = mesh.submit(hold_task(tmp_path, "long", needs={"node": "b"}, deadline_ms=600_000))
        started(tmp_path, "long")
        for date in ("2090-01-01", "1999-01-01"):
            clock.set(date)
            brief = mesh.put(date.encode(), node="a", ttl_s=0.2)
            wait_for(lambda ref=brief: not (site["a"].state_dir / "refs" / f"{ref}.json").exists(), "expiry")
            assert service.run({"function": "pid", "needs": {"node": "a"}})["state"] == "succeeded"
            assert (mesh.get(ref), mesh.task("early").result(60).outputs) == (b"kept", [1])
        release(tmp_path, "long")
        assert long.result(60).attempts == 1
        assert (mesh.status()["coordinator"], mesh.status()["epoch"]) == ("a", 1)
    switch_off(site["a"])


def test_no_date_at_boot_ends_a_time_to_live(site, tmp_path):
    clock = Clock(tmp_path / "clock", "2030-01-01")
    site.add("a", environment=clock.environment)

    def reboot(date):
        switch_off(site["a"])
        clock.set(date)
        site["a"].start()
        site.ready()
        listed = site["a"].cli("data", "list", "--json")
        return {data["ref"]: round(data["ttl_s"] / DAY_S) for data in json.loads(listed.stdout)}

    with site["a"].connect() as mesh:
        mesh.submit({"id": "early", "function": "echo", "args": [1]}).result(60)
        mesh.submit({"id": "said", "argv": ["echo", "hello"]}).result(60)
        day, week = mesh.put(b"day", ttl_s=DAY_S), mesh.put(b"week", ttl_s=7 * DAY_S)
        assert reboot("1970-01-01") == {day: 1, week: 7}
        blind = mesh.put(b"stored in 1970", ttl_s=DAY_S)
        assert reboot("2090-01-01") == reboot("2030-01-03") == {day: 1, week: 7, blind: 1}
        assert mesh.task("early").result(60).outputs == [1]
        assert mesh.task("said").logs().stdout == b"hello\n"
    switch_off(site["a"])
