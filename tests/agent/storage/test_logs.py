import asyncio
import contextlib
import os
import random
import socket
import time
from types import SimpleNamespace

import pytest

from edgesched._errors import TaskError, failure_of
from edgesched._protocol.records import OPERATOR_SERVICE
from edgesched._protocol.wire import End, ReadLog, Ready
from edgesched._spec import limits
from edgesched._transport.link import Link
from edgesched_agent.storage.logs import archive, segments
from edgesched_agent.storage.logs.archive import Logs
from tests.support.system.disks import needs_mounts, small_disk

KIB = 1024


def assign(attempt=1, rank=0):
    return SimpleNamespace(
        service="cam", task=SimpleNamespace(id=".."), attempt=attempt, launch=SimpleNamespace(rank=rank)
    )


@contextlib.asynccontextmanager
async def running(folder):
    logs = Logs(folder, SimpleNamespace(profile=SimpleNamespace(name="a")))
    async with asyncio.timeout(30), asyncio.TaskGroup() as group:
        saving = group.create_task(logs.run())
        await asyncio.sleep(0)
        yield logs
        saving.cancel()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def read(logs, attempt=1, service=OPERATOR_SERVICE, into=None, **fields):
    """Each message that has data, through a real link."""
    loop, printed = asyncio.get_running_loop(), [] if into is None else into
    ours, theirs = [(await loop.create_connection(Link, sock=end))[1] for end in socket.socketpair()]

    async def serve():
        try:
            await logs.serve(theirs, ReadLog("cam", "..", attempt, **fields), service)
        except TaskError as error:
            theirs.refuse(failure_of(error))

    server = asyncio.create_task(serve())
    try:
        await ours.expect(Ready)
        while not isinstance(message := await ours.receive(), End):
            printed += [message] if message.data else []
    finally:
        ours.close()
        await server
        theirs.close()
    return printed


def text(printed):
    return b"".join(message.data for message in printed)


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("logs/*/*"))


async def print_all(logs, data, attempt=1):
    writer = logs.open(assign(attempt))
    for at in range(0, len(data), 16 * KIB):
        writer.write(1, data[at : at + 16 * KIB])
        await until(lambda: not writer.backlog)
    writer.close()
    await until(lambda: not writer.backlog)


def test_a_follower_that_comes_early_gets_each_byte_once_and_so_does_a_reader_after_a_restart(tmp_path):
    chance = random.Random(6)
    writes = [(chance.choice((1, 2)), chance.randbytes(chance.choice((1, 80, 300_000)))) for _ in range(60)]
    expected = b"".join(data for _, data in writes)

    async def story():
        async with running(tmp_path) as logs:
            follower = asyncio.create_task(read(logs, follow=True))
            await asyncio.sleep(0.02)
            writer = logs.open(assign())
            for stream, data in writes:
                writer.write(stream, data)
                await asyncio.sleep(chance.choice((0, 0.002)))
            assert text(await read(logs)) == expected
            writer.close()
            followed = await follower
        async with running(tmp_path) as logs:
            assert text(await read(logs, offset=3_000_001)) == expected[3_000_001:]
            return followed, await read(logs)

    for printed in asyncio.run(story()):
        assert text(printed) == expected
        assert text(one for one in printed if one.stream == 2) == b"".join(d for s, d in writes if s == 2)


def test_a_burst_that_outruns_the_disk_is_saved_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_BACKLOG_BYTES", 64 * KIB)
    monkeypatch.setattr(archive, "_TURN_BYTES", 64 * KIB)
    data = random.Random(2).randbytes(2000 * KIB)

    async def story():
        async with running(tmp_path) as logs:
            writer = logs.open(assign())
            writer.write(1, data)
            writer.close()
            await until(lambda: not writer.backlog)
            return await read(Logs(tmp_path, node=None))

    assert text(asyncio.run(story())) == data


def test_a_long_log_keeps_its_start_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 16 * KIB)
    monkeypatch.setattr(limits, "LOG_BYTES", 100 * KIB)
    data = random.Random(1).randbytes(400 * KIB)

    async def story():
        async with running(tmp_path) as logs:
            await print_all(logs, data)
            return await read(logs)

    printed = asyncio.run(story())
    assert all(data[one.offset - len(one.data) : one.offset] == one.data for one in printed)
    assert (printed[0].offset, printed[-1].offset) == (16 * KIB, len(data))
    assert 64 * KIB < stored_bytes(tmp_path) <= 100 * KIB


def test_logs_go_when_the_node_has_too_many_or_they_are_old(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "NODE_LOG_BYTES", 50 * KIB)

    async def story():
        async with running(tmp_path) as logs:
            for attempt in (1, 2, 3):
                await print_all(logs, bytes(16 * KIB), attempt)
            await until(lambda: len(list(tmp_path.glob("logs/*"))) == 2)
            with pytest.raises(TaskError, match="deleted"):
                await read(logs, 1)
        for attempt, age_s in ((2, limits.RETENTION_S + 1), (3, 3600)):
            dated_s = time.time() - age_s
            folder = tmp_path / "logs" / archive._name("cam", "..", attempt)
            for path in (folder, *folder.iterdir()):
                os.utime(path, (dated_s, dated_s))
        async with running(tmp_path) as logs:
            await until(lambda: len(list(tmp_path.glob("logs/*"))) == 1)
            assert len(text(await read(logs, 3))) == 16 * KIB

    asyncio.run(story())


@pytest.mark.parametrize(
    ("damage", "kept", "cause"),
    [
        (lambda data: data[:-20], b"one", "end is missing"),
        (lambda data: data.replace(b"two", b"twx"), b"one", "end is missing"),
        (lambda data: data.replace(b"log-1", b"lug-1"), b"", "end is missing"),
    ],
)
def test_a_damaged_log_gives_what_is_sound_and_says_so(tmp_path, damage, kept, cause):
    async def story():
        async with running(tmp_path) as logs:
            writer = logs.open(assign())
        writer.write(1, b"one")  # as commands do, while their agent stops
        writer.write(2, b"two")
        writer.close()
        assert text(await read(Logs(tmp_path, node=None))) == b"onetwo"
        (path,) = tmp_path.glob("logs/*/*")
        path.write_bytes(damage(path.read_bytes()))
        printed = []
        with pytest.raises(TaskError, match=cause):
            await read(Logs(tmp_path, node=None), into=printed)
        assert text(printed) == kept

    asyncio.run(story())


def test_a_service_reads_only_its_own(tmp_path):
    async def story():
        async with running(tmp_path) as logs:
            await print_all(logs, b"mine")
            assert text(await read(logs, service=SimpleNamespace(name="cam"))) == b"mine"
            with pytest.raises(TaskError, match="forbidden"):
                await read(logs, service=SimpleNamespace(name="other"))

    asyncio.run(story())


@needs_mounts
def test_on_a_full_disk_the_end_waits_in_memory_until_there_is_room(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_BACKLOG_BYTES", 64 * KIB)
    monkeypatch.setattr(archive, "_RETRY_S", 0.01)

    async def story(disk):
        async with running(disk.folder) as logs:
            writer = logs.open(assign())
            writer.write(1, b"start")
            await until(lambda: not writer.backlog)
            disk.fill()
            for _ in range(1000):
                writer.write(1, bytes(KIB))
            writer.write(2, b"end")
            writer.close()
            await until(lambda: writer.appender.failing)
            meanwhile = text(await read(logs))
            disk.free()
            await until(lambda: not writer.backlog)
        assert text(await read(Logs(disk.folder, node=None))) == meanwhile
        return meanwhile

    with small_disk(tmp_path / "disk") as disk:
        kept = asyncio.run(story(disk))
    assert kept.replace(b"\0", b"") == b"startend"
    assert 32 * KIB < len(kept) < 64 * KIB


def test_each_rank_has_its_own_log_and_a_released_one_is_found_by_its_node(tmp_path):
    async def main():
        async with running(tmp_path) as logs:
            for rank in (0, 1):
                writer = logs.open(assign(rank=rank))
                writer.write(1, b"%d" % rank)
                writer.close()
            await until(lambda: not logs._live)
            assert [text(await read(logs, rank=rank, node="ab"[rank])) for rank in (0, 1)] == [b"0", b"1"]
            assert text(await read(logs, rank=2, node="a")) == b"0"
            with pytest.raises(TaskError, match="not_found"):
                await read(logs, rank=2, node="c")
            name = archive._name("cam", "..", 1)
            assert logs._takes(name, "a") and not logs._takes(name, "b")

    asyncio.run(main())
