import asyncio
import random

import pytest
import uvloop

from edgesched._transport.framing import LENGTH
from edgesched_agent.process.channel import Channel


@pytest.mark.parametrize("seed", range(5))
def test_frames_arrive_whole_however_they_are_cut(seed):
    chance = random.Random(seed)
    sizes = [65530, *chance.choices([0, 1, 300, 65528, 65532, 65533, 200_000, 2_000_000], k=20)]
    messages = [chance.randbytes(size) for size in sizes]
    stream = memoryview(b"".join(LENGTH.pack(len(message)) + message for message in messages))

    async def main():
        received = asyncio.Queue()
        channel = Channel(lambda message: received.put_nowait(bytes(message)))
        channel.far_end.setblocking(False)
        sent = 0
        while sent < len(stream):
            piece = stream[sent : sent + chance.choice([1, 3, 70_000, 500_000])]
            await asyncio.get_running_loop().sock_sendall(channel.far_end, piece)
            await asyncio.sleep(0)
            sent += len(piece)
        assert [await asyncio.wait_for(received.get(), 30) for _ in messages] == messages
        channel.close()

    uvloop.run(main())
