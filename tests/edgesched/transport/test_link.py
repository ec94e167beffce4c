"""Frames over real TLS, on both event loops that a link may meet."""

import asyncio
import gc
import random
import threading
import tracemalloc
import weakref

import pytest
import uvloop
from msgspec import Raw, msgpack

from edgesched._errors import TaskError
from edgesched._protocol.wire import Chunk, Hello
from edgesched._security.certificates import mint
from edgesched._security.token import Token
from edgesched._spec import limits
from edgesched._transport.blob_stream import receive_blob
from edgesched._transport.dial import connect
from edgesched._transport.framing import LENGTH, FrameBuffer
from edgesched._transport.link import Link, LinkClosed

CREDENTIAL = mint(Token("test", bytes(32)), "node", "node")


async def linked():
    opened = asyncio.Queue()
    server = await asyncio.get_running_loop().create_server(
        lambda: Link(opened.put_nowait), "127.0.0.1", 0, ssl=CREDENTIAL.context(server=True)
    )
    link = await connect([f"127.0.0.1:{server.sockets[0].getsockname()[1]}"], CREDENTIAL.context())
    server.close()
    return link, await opened.get()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("seed", range(3))
def test_messages_of_any_size_arrive_whole_and_outlive_their_buffer(run, seed):
    draw = random.Random(seed)
    sizes = draw.choices([0, 1, 2030, 16_380, 65_530, 131_060, 600_000, 5_000_000], k=30)
    sent = [Hello(1, "1", Raw(msgpack.encode("an opening"))), *(Chunk(draw.randbytes(n)) for n in sizes)]

    async def main():
        one, other = await linked()
        one.send(sent[0])
        heard = [await other.receive()]
        for message in sent[1:]:
            one.send(message)
        one.close()
        heard += [await other.receive() for _ in sizes]
        assert heard == sent
        with pytest.raises(LinkClosed):
            await other.receive()

    run(main())


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_closed_link_and_its_buffers_go_without_a_garbage_collection(run):
    async def main():
        one, other = await linked()
        one.close()
        await other.closed
        await asyncio.sleep(0)
        assert other.info("peercert")
        left = [weakref.ref(one), weakref.ref(other)]
        del one, other
        async with asyncio.timeout(10):
            while any(link() for link in left):
                await asyncio.sleep(0.01)

    gc.disable()
    try:
        run(main())
    finally:
        gc.enable()


def test_each_end_keeps_to_its_own_limit_on_a_message():
    async def main():
        one, other = await linked()
        one.frame_bytes, other.frame_bytes = 2000, 1000
        with pytest.raises(TaskError, match="too_large"):
            one.send(Chunk(bytes(2000)))
        one.send(Chunk(b"short"))
        assert await other.receive() == Chunk(b"short")
        one.send(Chunk(bytes(1000)))
        with pytest.raises(LinkClosed, match="over the limit"):
            await other.receive()

    asyncio.run(main())


def test_announcing_a_long_frame_claims_little_memory_and_an_empty_buffer_keeps_none():
    buffer = FrameBuffer()
    buffer.room(LENGTH.size)[: LENGTH.size] = LENGTH.pack(left := limits.FRAME_BYTES)
    buffer.filled(LENGTH.size)
    assert buffer.take() is None and len(buffer.room(100_000)) <= 2 * limits.MIB
    tracemalloc.start()
    try:
        while left:
            buffer.filled(count := len(buffer.room(left)))
            left -= count
        assert len(buffer.take()) == limits.FRAME_BYTES
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()


def test_a_broken_transfer_ends_only_after_its_last_write():
    """The caller then rewinds the file for another holder."""
    may_write, written = threading.Event(), []

    def write(data):
        may_write.wait(30)
        written.append(data)

    async def main():
        one, other = await linked()
        one.send(Chunk(b"half"))
        one.close()
        receiving = asyncio.create_task(receive_blob(other, write, 8))
        await other.closed
        await asyncio.wait([receiving], timeout=0.1)
        assert not receiving.done()
        may_write.set()
        with pytest.raises(LinkClosed):
            await receiving
        assert written == [b"half"]

    uvloop.run(main())


def test_a_write_that_fails_does_not_hide_that_the_transfer_was_cancelled():
    began, may_fail = threading.Event(), threading.Event()

    def write(data):
        began.set()
        may_fail.wait(10)
        raise OSError("the disk is full")

    async def main():
        one, other = await linked()
        one.send(Chunk(b"half"))
        receiving = asyncio.create_task(receive_blob(other, write, 8))
        await asyncio.to_thread(began.wait, 10)
        receiving.cancel()
        await asyncio.sleep(0.01)
        may_fail.set()
        await asyncio.wait([receiving])
        one.close()
        assert receiving.cancelled()

    uvloop.run(main())


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("turns", range(6))
def test_both_ends_may_close_at_any_moment(run, turns):
    async def main():
        errors = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        one, other = await linked()
        await one.round_trip()
        one.close()
        for _ in range(turns):
            await asyncio.sleep(0)
        other.close()
        await asyncio.sleep(0.02)
        return errors, other.info("peername")[0]

    assert run(main()) == ([], "127.0.0.1")
