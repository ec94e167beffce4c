"""Real agents that know of more than a Join can hold."""

import asyncio
import hashlib

from edgesched._protocol.data import Holding
from edgesched._protocol.records import Member, Record
from edgesched._spec import limits
from edgesched_agent.storage.blob_store import BlobStore
from edgesched_agent.storage.record_store import RecordStore
from edgesched_coordinator.cluster.registry import MANY_NODES
from tests.support.harness import wait_for


def known_to(agent):
    return {member.name for member in RecordStore(agent.state_dir).registry.values(Member)}


def test_what_only_one_side_knows_reaches_the_other(site):
    site.start("a", "b")
    everyone = {"a", "b"}
    wait_for(lambda: known_to(site["a"]) == known_to(site["b"]) == everyone, "the records to be saved")
    for agent in site.agents.values():
        agent.kill()
    for agent in site.agents.values():
        store = RecordStore(agent.state_dir)
        names = {f"{agent.name}{number}" for number in range(MANY_NODES + 1)}
        store.merge(Record(1, agent.name, Member(name, None)) for name in names)
        asyncio.run(store.save())
        everyone |= names
    for agent in site.agents.values():
        agent.start()
    wait_for(lambda: known_to(site["a"]) == known_to(site["b"]) == everyone, "the records to agree")


def test_a_node_whose_refs_fill_more_than_a_message_says_so_and_stays_up(site):
    site.start("a", "b")
    site["b"].kill()

    async def fill():
        store, digest = BlobStore(site["b"].state_dir, limits.MIB), hashlib.sha256(b"x").hexdigest()
        with store.new_file(1) as path, store.pinned(digest):
            path.write_bytes(b"x")
            await store.adopt(path, digest)
            for number in range(limits.FRAME_BYTES // limits.MIB + 1):  # a few long ones stand for many
                await store.hold(Holding(f"data-{number:032x}", "default", digest, 1, "x" * limits.MIB, (1,)))

    asyncio.run(fill())
    site["b"].start()
    wait_for(lambda: "and the limit is" in site["b"].log, "b to say why it cannot join")
    assert site["b"].end() == 0, site["b"].log
