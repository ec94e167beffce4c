"""The lease and what it writes, on a real etcd with its default limits."""

import asyncio
import contextlib
import random
import secrets
import sys
from unittest.mock import Mock

import pytest

from edgesched._protocol.wire import Commit, More, Query, Row
from edgesched._spec.limits import MIB
from edgesched_agent.cluster.etcd import lease as leases
from edgesched_agent.cluster.etcd import open_cluster
from edgesched_agent.cluster.etcd.chunked_values import ChunkedValues
from edgesched_agent.cluster.etcd.client import Unavailable
from edgesched_agent.cluster.etcd.lease import Claimant, Deposed, MeshKeys, put
from edgesched_agent.cluster.etcd.lease_election import LeaseElection
from edgesched_agent.cluster.etcd.ledger import EtcdLedger
from edgesched_agent.config.settings import AgentError, Settings
from edgesched_agent.config.values import as_etcd
from edgesched_agent.storage.record_store import RecordStore
from tests.support.system.etcd import Etcd, certificates

QUICK = ("--heartbeat-interval=20", "--election-timeout=100")


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd"), 1, *QUICK) as etcd:
        yield etcd


@pytest.fixture(autouse=True)
def long_leases(monkeypatch):
    """Nothing renews them here."""
    monkeypatch.setattr(leases, "TTL_S", 120)


def on_keys(urls, story, **files):
    """Runs the story on a mesh of its own."""

    async def run():
        cluster = open_cluster(Settings(state_dir=None, etcd=as_etcd(",".join(urls)), **files))
        try:
            return await story(MeshKeys(cluster, secrets.token_hex(8)))
        finally:
            await cluster.close()

    return asyncio.run(run())


async def take(keys, earlier=None):
    if earlier:
        await earlier.give_up()
    assert await keys.read_holder() is None
    return await keys.claim(Claimant("a", "boot", ()), 0)


async def values(folder):
    return [value async for page in folder.read(bytes) for value in page]


@contextlib.asynccontextmanager
async def serving(lease, folder):
    """The pages that it offers, and a way to send it a commit or a question."""
    ledger, told, offers = EtcdLedger(lease, RecordStore(folder), 1), asyncio.Queue(), []

    async def ask(request):
        ledger.send(request if isinstance(request, Commit | More) else Query(1, request))
        return await told.get()

    async with asyncio.TaskGroup() as group:
        running = group.create_task(ledger.run(told.put_nowait))
        offers.append(await told.get())
        while not offers[-1].last:
            offers.append(await ask(More()))
        yield offers, ask
        running.cancel()


@contextlib.asynccontextmanager
async def holder(lease, folder):
    """What it offers, and a way to commit."""
    async with serving(lease, folder) as (offers, ask):

        async def commit(rows=(), drops=()):
            return (await ask(Commit(1, tuple(rows), tuple(drops)))).problem

        yield [row for offer in offers for row in offer.rows], commit


def test_rows_past_etcd_s_limits_come_back_whole_with_their_ages_and_leave_nothing_behind(etcd, tmp_path):
    big = Row("camera", "a/b c", b"1", 5.0, random.Random(1).randbytes(16 * MIB))
    small = [Row("camera", f"{n:03}", b"1", 1000.0, b"x" * n) for n in range(300)]

    async def story(keys):
        lease = await take(keys)
        async with holder(lease, tmp_path) as (_, commit):
            assert await commit([*small, big, small[0]]) is None
        async with holder(await take(keys, lease), tmp_path) as (rows, commit):
            assert [(row.id, row.body) for row in rows] == [(row.id, row.body) for row in [*small, big]]
            assert 1000 <= rows[0].age_s < 1120 and 5 <= rows[-1].age_s < 125
            await commit([Row(big.service, big.id, b"2", 0.0, b"done")], [(r.service, r.id) for r in small])
        return keys.prefix.decode()

    prefix = on_keys(etcd.urls, story)
    assert etcd.list_keys(prefix + "tasks") == [prefix + "tasks/camera/a%2Fb%20c"]


def test_of_two_claims_one_wins_and_a_deposed_holder_can_neither_write_nor_confirm(etcd):
    async def story(keys):
        await keys.read_holder()
        claims = await asyncio.gather(*(keys.claim(Claimant(name, name, ()), 6) for name in "ab"))
        (old,) = filter(None, claims)
        new = await take(keys, old)
        assert (old.epoch, new.epoch) == (7, 8)
        for attempt in (ChunkedValues(old, "tasks").write({b"late": b"1"}), old.confirm()):
            with pytest.raises(Deposed):
                await attempt
        assert await values(ChunkedValues(new, "tasks")) == []

    on_keys(etcd.urls, story)


def test_a_request_that_is_held_up_cannot_undo_a_later_one(etcd, monkeypatch):
    async def story(keys):
        lease, transact, sent = await take(keys), keys.client.transact, []
        monkeypatch.setattr(keys.client, "transact", lambda *args: sent.append(args) or transact(*args))
        for value in (b"old", b"new"):
            await ChunkedValues(lease, "tasks").write({b"one": value})
        assert (await transact(*sent[1])).succeeded and not (await transact(*sent[0])).succeeded
        assert await values(ChunkedValues(lease, "tasks")) == [b"new"]

    on_keys(etcd.urls, story)


def test_a_large_value_that_is_cut_short_leaves_the_old_one_and_its_parts_are_swept(etcd, monkeypatch):
    async def story(keys):
        lease = await take(keys)
        folder, write = ChunkedValues(lease, "tasks"), lease.write
        await folder.write({b"one": b"a" * MIB})
        before = etcd.list_keys(keys.prefix.decode())

        async def last_write(operations):
            await write(operations)
            await lease.give_up()

        monkeypatch.setattr(lease, "write", last_write)
        with pytest.raises(Deposed):
            await folder.write({b"one": b"b" * 3 * MIB})
        assert len(etcd.list_keys(keys.prefix.decode())) > len(before)
        assert await values(ChunkedValues(await take(keys), "tasks")) == [b"a" * MIB]
        assert etcd.list_keys(keys.prefix.decode()) == before

    on_keys(etcd.urls, story)


def test_the_history_of_etcd_s_other_users_is_kept(tmp_path):
    async def story(keys):
        async with holder(await take(keys), tmp_path) as (_, commit):
            for number in range(33):
                assert await commit([Row("s", "same", b"1", 0.0, bytes([number]) * 8 * MIB)]) is None

    with Etcd(tmp_path / "etcd", 1, *QUICK) as shared:
        shared.ctl("put", "theirs", "old"), shared.ctl("put", "theirs", "new")
        on_keys(shared.urls, story)
        assert shared.ctl("get", "theirs", "--rev=2").split() == ["theirs", "old"]


def test_an_etcd_that_is_compacted_lasts_and_a_full_one_says_what_to_do(tmp_path):
    async def story(keys):
        async with holder(await take(keys), tmp_path) as (_, commit):
            for number in range(80):  # twice the quota
                assert await commit([Row("s", "same", b"1", 0.0, bytes([number]) * 200_000)]) is None
                await asyncio.sleep(0.01)  # etcd frees pages in the background
                if number % 4 == 3:
                    small.ctl("compact", "--physical", str((await keys.client.range(b"any")).header.revision))
            for number in range(100):
                if problem := await commit([Row("s", str(number), b"1", 0.0, bytes(MIB))]):
                    return problem
        return None

    with Etcd(tmp_path / "etcd", 1, *QUICK, f"--quota-backend-bytes={8 * MIB}") as small:
        assert "quota is used up" in on_keys(small.urls, story)


def test_keys_of_a_newer_format_are_refused(etcd):
    async def story(keys):
        await keys.client.transact([], [put(keys.format_key, b"3")])
        await keys.read_holder()

    with pytest.raises(AgentError, match="format 3, from a newer edgesched"):
        on_keys(etcd.urls, story)


def test_a_damaged_row_is_named(etcd, tmp_path):
    async def story(keys):
        lease = await take(keys)
        await ChunkedValues(lease, "tasks").write({b"camera/frame-1": b"no row"})
        return [rows async for rows in EtcdLedger(lease, RecordStore(tmp_path), 1).rows()]

    with pytest.raises(AgentError, match="tasks/camera/frame-1 in etcd is damaged"):
        on_keys(etcd.urls, story)


def test_tls_works_past_proxy_variables_and_each_mistake_is_named(etcd, tmp_path, monkeypatch):
    ours, theirs = certificates(tmp_path / "ours"), certificates(tmp_path / "theirs")
    good = {"etcd_ca": ours / "ca.pem", "etcd_cert": ours / "node.pem", "etcd_key": ours / "node.key"}
    with Etcd(tmp_path / "etcd", 1, *QUICK, tls=ours) as secure:
        monkeypatch.setenv("grpc_proxy", etcd.urls[0])  # which is no proxy
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert on_keys(secure.urls, take, **good).epoch == 1
        notepad = {name: tmp_path / name for name in good}
        for name, path in notepad.items():
            path.write_text(good[name].read_text(), "utf-8-sig", newline="\r\n")
        assert on_keys(secure.urls, take, **notepad).epoch == 1
        for urls, files, named in [
            (secure.urls, good | {"etcd_ca": theirs / "ca.pem"}, "not signed by --etcd-ca"),
            (secure.urls, {"etcd_ca": good["etcd_ca"]}, "--etcd-cert"),
            ([secure.urls[0].replace("https", "http")], {}, "check http or https"),
            ([etcd.urls[0].replace("http", "https")], good, "http"),
            (etcd.urls, good, "need https://"),
            (etcd.urls + secure.urls, good, "mixes"),
            (secure.urls, good | {"etcd_key": theirs / "node.key"}, "is not the key of"),
            (secure.urls, good | {"etcd_ca": ours / "ca.key"}, "holds no certificate"),
            (secure.urls, good | {"etcd_ca": ours / "absent"}, "absent: .*[Nn]o such file"),
        ]:
            with pytest.raises((AgentError, Unavailable), match=named):
                on_keys(urls, take, **files)


def test_a_missing_aetcd_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "aetcd", None)
    monkeypatch.delitem(sys.modules, "edgesched_agent.cluster.etcd.client")
    with pytest.raises(AgentError, match=r"pip install 'edgesched\[etcd\]'"):
        open_cluster(Settings(state_dir=None))


def test_an_agent_that_is_stopped_while_it_steps_down_does_stop(etcd, tmp_path):
    async def story(keys):
        node, uplink, records = Mock(), Mock(has_followed=True), RecordStore(tmp_path)
        node.origin, node.token.generation = secrets.token_hex(8), 0
        node.profile.configure_mock(name="a", boot="boot", addresses=())
        stepping_down, terms = asyncio.Event(), []

        async def lead(epoch, on_group, ledger):
            terms.append(epoch)
            assert len(terms) == 1, "it went on after it was stopped"
            await election._lease.give_up()
            async with asyncio.TaskGroup() as group:
                group.create_task(leader())

        async def leader():
            try:
                await asyncio.sleep(30)
            finally:
                stepping_down.set()
                await asyncio.sleep(0.05)

        election = LeaseElection(
            keys.client, node, uplink, records, Mock(), Mock(), Mock(lead=lead), Mock(), Mock(), founding=True
        )
        running = asyncio.create_task(election.run())
        async with asyncio.timeout(30):
            await stepping_down.wait()
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running

    on_keys(etcd.urls, story)
