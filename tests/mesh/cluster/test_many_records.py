"""Real agents that know of so many nodes that a Join has only a digest of them."""

import asyncio

from edgesched._protocol.records import Member, Record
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
