import asyncio

from edgesched._protocol.records import Service
from edgesched_agent.node import plain_logins
from edgesched_agent.node.warnings import Warnings
from edgesched_coordinator.cluster.registry import Registry


def test_the_warning_is_bounded_and_passes(monkeypatch, caplog):
    monkeypatch.setattr(plain_logins, "_SHOWN_S", 0.2)
    warnings = Warnings()
    refusals = plain_logins.PlainRefusals(Registry(), warnings.warn)

    async def story():
        for n in range(1000):
            refusals.add(None, "MQTT", f"10.0.{n // 250}.{n % 250}")
        assert len(caplog.records) == 1
        for n in range(100):
            refusals.add(Service(f"s{n}", "default", (), str(n), ""), "HTTP", "10.0.0.1")
        (shown,) = warnings.shown()
        assert " more; " in shown and len(shown) < 700
        while warnings.shown():
            await asyncio.sleep(0.02)

    asyncio.run(asyncio.wait_for(story(), 30))
