import asyncio
import socket
from types import SimpleNamespace

from msgspec.structs import replace

from edgesched._protocol.advert import Profile
from edgesched._protocol.wire import Leadership, PeerStatus
from edgesched._security import rotation
from edgesched_agent.cluster.backend_conflict import BackendConflict
from edgesched_agent.cluster.keyring import Keyring
from edgesched_agent.cluster.peer_election import PeerElection
from edgesched_agent.config.settings import Settings
from edgesched_agent.node.local import LocalNode
from edgesched_agent.node.uplink import Uplink
from edgesched_agent.node.warnings import log_only
from edgesched_agent.storage.identity import settle_identity
from edgesched_agent.storage.record_store import RecordStore

PROFILE = Profile(
    name="a",
    boot="b",
    started_at=0,
    version="",
    addresses=(),
    mqtt_port=0,
    coordinates=True,
    cpus=1,
    memory_bytes=1,
    devices=(),
)


def test_a_slow_peer_does_not_undo_what_a_quick_one_has_shown(tmp_path):
    async def story():
        node = LocalNode(await settle_identity(Settings(state_dir=tmp_path)), PROFILE)
        keyring = Keyring(node, tmp_path, RecordStore(tmp_path), log_only)
        with socket.create_server(("127.0.0.1", 0)) as silent:
            slow = asyncio.create_task(keyring.examine((f"127.0.0.1:{silent.getsockname()[1]}",)))
            await asyncio.sleep(0)
            await keyring.take(rotation.left_out(node.identity))
        await slow
        return node.identity

    assert asyncio.run(story()).is_left_out


def test_an_election_that_is_asked_before_it_runs_still_asks_that_peer(tmp_path):
    """As the one under a new token is, while the last one winds down."""

    async def story():
        asked, records = asyncio.Queue(), RecordStore(tmp_path)
        peers = SimpleNamespace(named=[], ask=lambda peer, own: asked.put(peer))
        conflict = BackendConflict(Uplink(), records, log_only, has_etcd=False)
        node = SimpleNamespace(profile=replace(PROFILE, coordinates=False))
        election = PeerElection(node, records, peers, None, conflict, founding=False)
        election.learn(("peer:1",), "other")
        election.answer(PeerStatus("other", 0, True, ("peer:1",), 1, Leadership(1, 1)))
        running = asyncio.create_task(election.run())
        try:
            return await asyncio.wait_for(asked.get(), 5)
        finally:
            running.cancel()

    assert asyncio.run(story()) == ("peer:1",)
