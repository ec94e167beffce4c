"""Takes a stopped mesh out of etcd: its tasks and records move to one node's state folder."""

import asyncio
import secrets
import time

from edgesched._protocol.records import Holders
from edgesched._protocol.wire import Commit
from edgesched._security.rotation import origin_of
from edgesched._state_dir import IDENTITY_FILE, Identity, read_state
from edgesched_agent.cluster.etcd import open_cluster
from edgesched_agent.config.settings import AgentError, Settings
from edgesched_agent.storage.ledger_file import LedgerDamaged, LedgerFile, LedgerUnwritable
from edgesched_agent.storage.record_store import RecordStore
from edgesched_coordinator.ledger.rows import Key, supersedes
from edgesched_coordinator.usage.records import USAGE_SERVICE


async def leave_etcd(settings: Settings, *, abandon: bool) -> int:
    """Returns how many tasks moved. Safe to repeat: etcd is emptied last. Raises AgentError."""
    identity = read_state(settings.state_dir / IDENTITY_FILE, Identity)
    if identity is None:
        raise AgentError(f"no agent has run with the state folder {settings.state_dir}", 2)
    records, file = RecordStore(settings.state_dir), LedgerFile(settings.state_dir)
    try:
        if abandon:
            await _take_charge(records, identity.name)
            return 0
        await file.open()
        return await _move(settings, identity, records, file)
    except (LedgerDamaged, LedgerUnwritable, OSError) as error:
        raise AgentError(f"cannot write to {settings.state_dir}: {error}. etcd is unchanged") from None
    finally:
        await file.close()


async def _move(settings: Settings, identity: Identity, records: RecordStore, file: LedgerFile) -> int:
    client = open_cluster(settings)
    from edgesched_agent.cluster.etcd.client import EtcdError
    from edgesched_agent.cluster.etcd.lease import TTL_S, Claimant, Deposed, MeshKeys
    from edgesched_agent.cluster.etcd.ledger import EtcdLedger

    keys = MeshKeys(client, origin_of(identity))
    claimant, give_up_at = Claimant(identity.name, secrets.token_hex(8), ()), time.monotonic() + TTL_S + 2
    try:
        while (holder := await keys.read_holder()) and time.monotonic() < give_up_at:
            await asyncio.sleep(0.2)  # a killed one's lease lingers
        if keys.is_new:
            raise AgentError("this etcd has nothing of this mesh; check --etcd, or pass --abandon", 2)
        if holder or not (lease := await keys.claim(claimant, records.epoch)):
            who = holder.name if holder else "another node"
            raise AgentError(f"{who} still coordinates; stop every agent of the mesh first", 2)
        renewing = asyncio.create_task(lease.keep(lambda: claimant, lambda problem: None))
        try:
            ledger, tasks = EtcdLedger(lease, records, 0), set[Key]()
            ranks = {(row.service, row.id): row.rank async for row in file.rows()}
            await ledger.read_records()
            async for rows in ledger.rows():
                news = [row for row in rows if supersedes(row.rank, ranks.get((row.service, row.id), b""))]
                await file.commit(Commit(0, tuple(news), ()))
                tasks.update((row.service, row.id) for row in rows if row.service != USAGE_SERVICE)
            await ledger.results.load()
            async for rows in ledger.results.all():
                await file.commit(Commit(0, (), (), rows))
                tasks.update((row.service, row.id) for row in rows)
            records.see_epoch(lease.epoch)
            await _take_charge(records, identity.name)
            await ledger.erase()
            return len(tasks)
        finally:
            renewing.cancel()
            await asyncio.gather(renewing, return_exceptions=True)  # if it was deposed, `erase` has said so
            await lease.give_up()
    except (EtcdError, Deposed) as error:
        raise AgentError(f"{error}. Try again; if etcd is gone for good, pass --abandon") from None
    finally:
        await client.close()


async def _take_charge(records: RecordStore, name: str) -> None:
    """The other nodes wait for this one, since their records still say that etcd has the ledger."""
    records.merge([records.registry.draft(Holders((name,)), name)])
    await records.save()
