"""Results on a real etcd, held to the answers of the ledger in memory."""

import asyncio
import random
from itertools import count

import pytest
from msgspec.structs import replace

from edgesched._protocol.wire import ANY_SERVICE, ByKey, ByNumber, Commit, Latest, Query, Row, Survey
from edgesched._spec.limits import KIB, MIB, RETENTION_S
from edgesched_agent.cluster.etcd import ledger as ledgers
from edgesched_agent.cluster.etcd.client import Unavailable
from edgesched_agent.cluster.etcd.lease import Deposed, delete
from edgesched_agent.cluster.etcd.results import EtcdResults
from tests.agent.cluster.test_etcd_ledger import etcd, long_leases, on_keys, serving, take  # noqa: F401
from tests.support.memory_ledger import MemoryLedger, key_of

FAILED, SUCCEEDED = b"\1", b"\3"


@pytest.fixture
def run(etcd):  # noqa: F811
    return lambda story: on_keys(etcd.urls, story)


def result(number, size_bytes=0, service="s", **more):
    payload = (random.Random(number).randbytes(size_bytes), b"second") if size_bytes else ()
    return replace(Row(service, f"t{number}", SUCCEEDED, 0.0, b"body", number, payload), **more)


def ageless(rows):
    return sorted((replace(row, age_s=0.0) for row in rows), key=lambda row: row.number)


async def whole(ask, keys):
    rows = []
    while keys:
        found = await ask(ByKey(tuple(keys), True))
        rows, keys = [*rows, *found.rows], keys[found.answered :]
    return ageless(rows)


async def stored(keys):
    found = await keys.client.range(keys.prefix, keys.prefix[:-1] + b"0", keys_only=True)
    return {one.key.removeprefix(keys.prefix) for one in found.kvs} - {b"coordinator", b"format", b"head"}


def test_it_answers_as_a_node_does_and_offers_only_unfinished_tasks(run, tmp_path):
    draw, numbers, model = random.Random(1), count(1), MemoryLedger()
    names = [(service, f"{stem}{n}") for service in ("s", "s2") for stem in ("t", "t/+ ") for n in range(60)]

    def results(most):
        return tuple(
            result(
                next(numbers),
                size_bytes := draw.choice([0, 0, 2 * KIB]),
                service,
                id=task_id,
                rank=draw.choice([FAILED, SUCCEEDED]),
                body=draw.randbytes(draw.choice([10] * 30 + [20 * KIB])),
                is_read=bool(size_bytes) and draw.random() < 0.2,
            )
            for service, task_id in draw.sample(names, draw.randrange(most))
        )

    async def story(keys):
        lease, copies = None, ()
        for _ in range(6):
            async with serving(lease := await take(keys, lease), tmp_path) as (offers, ask):
                offered = {key_of(row) for offer in offers for row in offer.rows}
                assert offered == model.tasks.keys() and offers[-1].has_results == bool(model.results)
                ended, copies = results(150), (*copies[:3], *results(20))
                unfinished = sorted(set(draw.sample(names, 40)) - set(map(key_of, ended)))
                rows = (*(Row(*key, b"\0", 0.0, b"waiting") for key in unfinished), *ended)
                marks = Commit(1, (), (), (), tuple(draw.sample(names, 50)))
                for commit in (marks, Commit(2, rows, ()), Commit(3, (), (), copies)):
                    got, expected = await ask(commit), model.commit(commit, 0.0)
                    assert replace(got, clashes=tuple(sorted(got.clashes))) == expected
                for question in (
                    ByKey(tuple(names), False),
                    ByKey(tuple(names[:50]), True),
                    ByKey(((ANY_SERVICE, "t1"), ("s", "absent"), (ANY_SERVICE, "t")), True),
                    ByNumber((3, 10**9, 1, 40)),
                ):
                    got, expected = await ask(question), model.answer(Query(1, question), 0.0)
                    assert (ageless(got.rows), got.answered) == (ageless(expected.rows), expected.answered)
                assert not (await ask(Survey())).problem

    run(story)


def test_the_latest_are_listed_by_service_and_state(run, tmp_path):
    rows = [
        result(n, service="ab"[n % 2], rank=FAILED if n % 3 == 0 else SUCCEEDED, age_s=1e4 - 10 * n)
        for n in range(1, 300)
    ]

    async def story(keys):
        async with serving(await take(keys), tmp_path) as (_, ask):
            for start in range(0, len(rows), 2):
                await ask(Commit(1, tuple(rows[start : start + 2]), ()))
            for question in (Latest("a", 90, False), Latest("b", 500, True), Latest(ANY_SERVICE, 7, True)):
                expected = MemoryLedger(rows).answer(Query(1, question), 0.0)
                assert await ask(question) == expected

    run(story)


def test_a_commit_that_is_cut_anywhere_leaves_the_task_or_its_whole_result_and_all_expires(run, tmp_path):
    row = result(1, 2 * MIB, body=bytes(MIB))

    async def story(keys):
        lease = None
        for allowed in range(1, 20):
            lease = await take(keys, lease)
            write, writes = lease.write, count(1)

            async def write_and_die(operations, lease=lease, write=write, writes=writes, allowed=allowed):
                await write(operations)
                if next(writes) == allowed:
                    await lease.give_up()

            try:
                async with serving(lease, tmp_path) as (_, ask):
                    await ask(Commit(1, (Row("s", "t1", b"\0", 0.0, b"waiting"),), ()))
                    lease.write = write_and_die
                    await ask(Commit(2, (row,), ()))
            except* Deposed:
                pass
            async with serving(lease := await take(keys, lease), tmp_path) as (offers, ask):
                found = await whole(ask, [("s", "t1")])
                assert found == [row] or (offers[0].rows and not found)
            results = EtcdResults(lease)
            await results.load()
            assert not await results.expire()
            lease._clock_offset_s += RETENTION_S + 1
            assert await results.expire()
            assert await stored(keys) <= {b"tasks/s/t1"}
            if found:
                break
        assert found and allowed > 3

    run(story)


def test_results_expire_by_themselves_with_their_payloads_and_marks(run, tmp_path, monkeypatch):
    old = [result(n, n % 2 * 2 * KIB, age_s=RETENTION_S - 1000) for n in range(1, 700)]
    young = result(700, 2 * KIB)

    async def story(keys):
        async with serving(lease := await take(keys), tmp_path) as (_, ask):
            await ask(Commit(1, tuple(old), (), (), tuple(map(key_of, old[:100]))))
            await ask(Commit(2, (young,), ()))
            assert len(await whole(ask, list(map(key_of, old)))) == len(old)
            assert 0 <= (await ask(ByNumber((1,)))).rows[0].age_s - old[0].age_s < 120
            lease._clock_offset_s += 2000
            async with asyncio.timeout(30):
                while len(await stored(keys)) > 5:
                    await ask(Survey())
            assert await whole(ask, list(map(key_of, [*old, young]))) == [young]

    monkeypatch.setattr(ledgers, "_EXPIRE_S", 0.05)
    run(story)


def test_read_payloads_make_room_and_unread_ones_fill_it(run, tmp_path):
    rows = [result(n, MIB) for n in range(1, 7)]
    names = list(map(key_of, rows))

    async def story(keys):
        async with serving(lease := await take(keys), tmp_path) as (_, ask):
            assert not (await ask(Commit(1, (*rows, result(9, service="other")), (), (), names[:3]))).full
        async with serving(await take(keys, lease), tmp_path) as (_, ask):
            keys.client.free_bytes = 6 * MIB
            assert not (await ask(Commit(2, (), ()))).full
            assert [bool(row.payload) for row in await whole(ask, names)] == [False] * 2 + [True] * 4
            keys.client.free_bytes = 2 * MIB
            assert (await ask(Commit(3, (), ()))).full == ("s",)
            assert await whole(ask, names) == [*(replace(row, payload=()) for row in rows[:3]), *rows[3:]]
            assert not (await ask(Commit(4, (), (), (), names[3:5]))).full

    run(story)


@pytest.mark.parametrize("lands", [True, False])
def test_failed_requests_are_reported_and_a_commit_may_be_sent_again(run, tmp_path, lands):
    row = result(1, 2 * KIB)

    async def story(keys):
        async with serving(lease := await take(keys), tmp_path) as (_, ask):
            transact = lease._transact_patiently

            async def unanswered(*request):
                if lands:
                    await transact(*request)
                raise Unavailable("etcd is unreachable")

            lease._transact_patiently = unanswered
            assert "unreachable" in (await ask(Commit(1, (row,), ()))).problem
            assert "unreachable" in (await ask(ByKey((("s", "t1"),), False))).problem
            lease._transact_patiently = transact
            assert not (await ask(Commit(2, (row,), ()))).problem
            assert await whole(ask, [("s", "t1")]) == [row]
            assert sum(key.startswith(b"log/") for key in await stored(keys)) == 1 + lands

            await lease.write([delete(keys.prefix + b"results-parts/", keys.prefix + b"results-parts0")])
            assert "results/t1/s/0000000000000001" in (await ask(ByKey((("s", "t1"),), True))).problem

    run(story)
