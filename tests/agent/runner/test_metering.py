from types import SimpleNamespace

import pytest

from edgesched._protocol.advert import Device, Profile
from edgesched._protocol.records import Record, Rules, Service
from edgesched._protocol.wire import Demand, Infer, Terms
from edgesched._spec.policy import HOUR_S, Forecast, Policy, Power
from edgesched._spec.task import Task
from edgesched_agent.runner import metering
from edgesched_agent.storage.record_store import RecordStore
from edgesched_coordinator.usage.report import statement
from edgesched_coordinator.usage.store import UsageStore

NEW_YEAR = 1735689600.0  # 2025-01-01T00:00Z
CARBON = Forecast((0, HOUR_S), (100, 300), daily=True)
POLICY = Policy(power=(Power(nodes="*", watts=500, price_per_hour=Forecast((0,), (2,)), carbon=CARBON),))


class MeterHarness:
    def __init__(self, folder, monkeypatch, *types):
        self.now, self.sent = 0.0, []
        monkeypatch.setattr(metering, "monotonic", lambda: self.now)
        monkeypatch.setattr(metering, "time", SimpleNamespace(time=lambda: NEW_YEAR + self.now))
        devices = tuple(Device(f"a/{kind}0", kind, kind, 0) for kind in types)
        fields = {"started_at": 0, "version": "", "addresses": (), "mqtt_port": 0, "coordinates": True}
        profile = Profile(name="a", boot="b", cpus=8, memory_bytes=1, devices=devices, **fields)
        records = RecordStore(folder)
        records.merge(Record(1, "a", one) for one in (Rules(POLICY), Service("cam", "vision", (), "", "")))
        self.meter = metering.NodeMeter(profile, records, lambda used: self.sent.append((used, self.now)))

    def begin(self, account, kind, device, demand, **terms):
        task, attempt = Task("t", kind, "program"), object()
        assign = SimpleNamespace(
            attempt=attempt, account=account, task=task, device=device, demand=demand, terms=Terms(**terms)
        )
        self.meter.began(assign)
        return assign

    def an_hour_later(self):
        self.now += HOUR_S
        self.meter.report()

    def usage(self):
        store = UsageStore()
        for used, at in self.sent:
            store.merge(*used.rows, at)
        (period,) = statement(store.records(), (0, 2 * NEW_YEAR), {}, lambda _: True, NEW_YEAR, by_age=False)
        return {one.account: one for one in period.accounts}


def test_each_kind_is_counted_in_its_pool_and_billed_at_the_time(tmp_path, monkeypatch):
    harness = MeterHarness(tmp_path, monkeypatch, "cpu", "gpu")
    harness.begin("two", "command", "a/gpu0", Demand(1, 0, 4, 0, others=("a/gpu1",)), jumped=True)
    half = harness.begin("half", "opencl", "a/gpu0", Demand(0.5, 0, 0, 0), allocated=False)
    harness.begin("kernel", "opencl", "a/cpu0", Demand(0.25, 0, 0, 0))
    harness.begin("function", "function", "a/cpu0", Demand(0, 0, 3, 0))
    harness.begin("asker", "model", "a/cpu0", Demand(0, 0, 0, 0, 1))
    harness.an_hour_later()
    harness.meter.ended(half)
    harness.meter.served(Infer(1, "r", None, service="cam"), "a/gpu0", 4, HOUR_S / 4)
    harness.meter.served(Infer(2, "r", None, service="operator"), "a/cpu0", 4, HOUR_S / 4)
    harness.an_hour_later()
    harness.meter.rejoined()
    assert {
        name: (one.allocated_hours, one.unallocated_hours, one.debug_hours, one.core_hours, one.carbon_g)
        for name, one in harness.usage().items()
    } == {
        "two": (4, 0, 4, 0, 400),
        "half": (0, 0.5, 0, 0, 25),
        "kernel": (0, 0, 0, 4, 0),
        "function": (0, 0, 0, 6, 0),
        "vision": (0.25, 0, 0, 0, 37.5),
        "default": (0, 0, 0, 1, 0),
    }
    assert (harness.usage()["two"].energy_kwh, harness.usage()["two"].cost) == (2, 8)


def test_a_node_with_no_accelerator_bills_its_cores_and_is_silent_when_idle(tmp_path, monkeypatch):
    harness = MeterHarness(tmp_path, monkeypatch, "cpu")
    harness.an_hour_later()
    assign = harness.begin("x", "function", "a/cpu0", Demand(0, 0, 2, 0))
    harness.now += HOUR_S
    harness.meter.ended(assign)
    harness.an_hour_later()
    harness.an_hour_later()
    assert len(harness.sent) == 1
    assert harness.usage()["x"].cost == pytest.approx(0.5)
