"""What must hold for any bytes at all. A coverage-guided fuzzer can call each `check_` as it is."""

import asyncio
import hmac
import math
import random

import msgpack
import msgspec

from edgesched._errors import Failure, TaskError, failure_of
from edgesched._protocol import wire
from edgesched._protocol.advert import Advert, Device, DeviceLoad, Load, Profile
from edgesched._security.token import Token
from edgesched._spec.dtypes import ITEM_BYTES
from edgesched._spec.schema import parse_task, readable_id
from edgesched._spec.task import Output, Report, Task, Timings, program_key
from edgesched._text import is_task_id
from edgesched._transport.link import Link
from edgesched_agent.mqtt.adverts import open_advert
from edgesched_agent.mqtt.login import BadLogin, read_login
from tests.support.mesh import scale_task

TASKS = [
    scale_task(id="a", source="k", options=["-DX"], local_size=2, retries=1, timeout_s=2.5, priority=-1),
    {"kernel": "matmul", "args": [{"dtype": "complex64", "data": [[1, 2], [3, 4]], "shape": [2]}]},
    {"kernel": "k", "args": [{"mode": "inout", "dtype": "uint8", "base64": "AAAA", "keep": True}]},
    {"id": "b", "function": "echo", "args": [{"data": {"x": [1, None]}}, {"ref": "a/0"}], "after": ["a"]},
    {"function": "f", "args": [{"dtype": "json", "base64": "e30="}, {"dtype": "bytes", "data": "text"}]},
    {"function": "f", "args": [{"dtype": "bool", "data": [True, 0]}, {"dtype": "float16", "data": "NaN"}]},
    {"function": "f", "needs": {"device_type": "GPU", "count": 0.5, "labels": {"a": "b"}}, "near": "a"},
    {"kind": "function", "function": "f", "prefer": {"a": "b"}, "account": "a/b", "deadline_ms": 9},
]
TOKEN = Token("default", bytes(32))
ADVERT = Advert(
    Profile(
        name="a",
        boot="0",
        started_at=1.0,
        version="1",
        addresses=("127.0.0.1:1",),
        mqtt_port=2,
        coordinates=True,
        cpus=2,
        memory_bytes=1,
        devices=(Device("a/cpu0", "cpu", "x", 1),),
    ),
    Load(devices={"a/cpu0": DeviceLoad(1.0)}),
)
MESSAGES = [
    wire.Hello(1, "1", msgspec.Raw(msgspec.msgpack.encode(wire.Attach("a")))),
    wire.Ping(1),
    wire.Pong(1),
    wire.Changed(ADVERT),
    wire.Chunk(b"data"),
    wire.Call(1, wire.ListTasks(5)),
    wire.Reply(1, {"a": [1, 2.5]}),
    wire.Offer((wire.Row("s", "t", b"\1", 1.0, b"body"),), True),
    wire.Finished(1, (Output("uint8", (1,), b"x"),), Failure("crashed", "why"), Timings()),
]


def plain(message):
    return msgpack.unpackb(msgspec.msgpack.encode(message))


def framed(body):
    return len(body).to_bytes(4) + body


def check_task(payload):
    """Returns whether it was taken."""
    found = readable_id(payload)
    assert found is None or is_task_id(found)
    try:
        task = parse_task(payload, "drawn")
    except TaskError as error:
        assert error.code in ("invalid", "too_large") and len(error.message) < 2000
        msgspec.json.encode(Report(found, "rejected", error=failure_of(error)))
        return False
    assert task.id == (found or "drawn")
    # A task that a member could not decode would cut every node that it was sent to off.
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(task, order="sorted"), type=Task) == task
    program_key(task)
    for arg in task.args:
        assert arg.dtype is None or arg.dtype in ITEM_BYTES
        if arg.data is not None:
            assert len(arg.data) == ITEM_BYTES[arg.dtype] * math.prod(arg.shape)
    return True


def check_advert(payload):
    """As a whole message, and as the content of one that a node of another version signed."""
    assert open_advert(payload, TOKEN) in (None, ADVERT)
    signature = hmac.digest(TOKEN.derive("advert"), payload, "sha256")
    signed = msgspec.msgpack.encode({"advert": msgspec.Raw(payload), "signature": signature})
    return open_advert(signed, TOKEN) is not None


class _Wire(asyncio.Transport):
    def __init__(self):
        super().__init__()
        self.closed = self.paused = False

    def write(self, data):
        pass

    def is_closing(self):
        return self.closed

    def abort(self):
        self.closed = True

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False


async def _heard(chunks):
    link, transport, heard = Link(), _Wire(), []
    link.connection_made(transport)
    link.listen(lambda message: heard.append(msgspec.msgpack.encode(message)))
    for chunk in chunks:
        for _ in range(10_000):
            if transport.closed or not transport.paused:
                break
            await asyncio.sleep(0)
        else:
            raise AssertionError("the link never reads again")
        while chunk and not transport.closed:
            room = link.get_buffer(len(chunk))
            count = min(len(room), len(chunk))
            room[:count], chunk = chunk[:count], chunk[count:]
            link.buffer_updated(count)
    link.connection_lost(None)
    return heard, link.closed.result()


async def check_frames(stream):
    """However the bytes are cut, the same messages arrive, and the link ends for the same reason."""
    draw = random.Random(len(stream))
    cuts = sorted(draw.randrange(len(stream) + 1) for _ in range(draw.choice([1, 3, 40])))
    heard, reason = await _heard([stream])
    assert await _heard([stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == (
        heard,
        reason,
    )
    assert "internal error" not in reason
    return bool(heard)


async def check_login(stream):
    """What is passed on is one whole packet."""

    async def read(data):
        reader = asyncio.StreamReader()
        reader.feed_data(data)
        reader.feed_eof()
        return (await read_login(reader)).packet, await reader.read()

    try:
        login, _ = await read(stream)
    except BadLogin:
        return False
    assert (await read(login + b"next"))[1] == b"next"
    return True
