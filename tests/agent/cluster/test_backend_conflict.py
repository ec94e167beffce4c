import asyncio

from edgesched._protocol.records import ETCD, Holders
from edgesched._protocol.wire import PeerStatus
from edgesched_agent.cluster import backend_conflict
from edgesched_agent.cluster.backend_conflict import BackendConflict
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import Warnings
from edgesched_agent.storage.record_store import RecordStore


def status(epoch, *, etcd):
    return PeerStatus("boot", 0.0, True, ("127.0.0.1:1",), epoch, None, (), etcd=etcd)


def test_an_objection_lapses_and_takes_only_its_own_warning_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(backend_conflict, "_REMEMBERED_S", 0)

    async def story():
        warnings = Warnings()
        warnings.warn("rival", "two coordinators share the site's broker")
        conflict = BackendConflict(Uplink(), RecordStore(tmp_path), warnings.warn, has_etcd=False)
        assert conflict.accepts(status(1, etcd=False), status(2, etcd=False)) and not conflict.objection
        assert not conflict.accepts(status(1, etcd=False), status(2, etcd=True))
        assert "the same --etcd" in conflict.objection and conflict.objection in warnings.shown()
        await asyncio.sleep(0.01)  # a later timer than the objection's
        assert not conflict.objection and warnings.shown() == ("two coordinators share the site's broker",)

    asyncio.run(story())


def test_a_node_without_etcd_is_warned_for_as_long_as_the_records_say_that_etcd_has_the_ledger(tmp_path):
    async def story():
        warnings, records = Warnings(), RecordStore(tmp_path)
        conflict = BackendConflict(Uplink(), records, warnings.warn, has_etcd=False)
        records.merge([records.registry.draft(Holders((ETCD,)), "a")])
        assert "leave-etcd" in conflict.objection and warnings.shown() == (conflict.objection,)
        records.merge([records.registry.draft(Holders(("a",)), "a")])
        assert not conflict.objection and not warnings.shown()

    asyncio.run(story())
