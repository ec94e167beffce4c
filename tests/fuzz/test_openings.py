"""Nothing that a service sends after its login may disturb the agent. `Site` fails on any traceback."""

import asyncio
import contextlib
import hashlib
import json

import msgpack
import msgspec
import pytest

from edgesched._errors import TaskError
from edgesched._protocol import wire
from edgesched._protocol.records import Service
from edgesched._security.credential import parse_credential
from edgesched._transport.dial import connect
from edgesched._transport.link import LinkClosed
from tests.fuzz.mutation import draws, garbled, reshaped
from tests.fuzz.targets import ADVERT, MESSAGES, TASKS, plain
from tests.support.harness import Site

DIGEST = hashlib.sha256(b"data").hexdigest()
REF = "data-" + "0" * 32
REQUESTS = [
    *(wire.GetStatus(), wire.ListTasks(5), wire.ListData(), wire.ListServices()),
    *(wire.Describe("a"), wire.Explain("a"), wire.Cancel("a"), wire.Locate("a/0"), wire.DeleteData(REF)),
    *(wire.ChooseHolders("a", 1, 4), wire.ForgetNode("a"), wire.RevokeService("camera")),
    wire.ChangeRights("camera", ("source",), ("monitor",)),
    wire.AddService(Service("more", "default", (), "1", "hash")),
]
TALKS = [
    *([wire.Attach("a"), wire.Call(1, request)] for request in REQUESTS),
    *([wire.Attach(None), message] for message in (wire.Watch(1, "a"), *MESSAGES[:4])),
    *[[wire.Upload(4, "uint8", (4,), "stored", 60.0), wire.Chunk(b"data"), wire.End(DIGEST)]] * 8,
    [wire.Download(DIGEST, REF)],
    [wire.PeerStatus("0", 1.0, True, ("127.0.0.1:1",), 99, wire.Leadership(1, 9))],
    [wire.Join(ADVERT, 99, (), (), (), ())],
    [wire.Tunnel()],
    [wire.Sample(1)],
]


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        site.start("a")
        site.context = parse_credential(site["a"].add_service("camera")["credential"]).context()
        yield site
        with site["a"].connect() as mesh:
            assert mesh.submit({"function": "echo", "args": [1]}).result(60).outputs == [1]
            status = mesh.status()
        assert (status["epoch"], len(status["nodes"])) == (1, 1)
        assert " left: " not in site["a"].log


async def say(site, opening, *messages):
    """Returns the types of the answers, up to the moment that the agent has read it all."""
    link, answers = await connect([site["a"].address], site.context), set()
    link.send(wire.Hello(wire.PROTOCOL, "1", msgspec.Raw(opening)))
    for message in messages:
        link.send(msgspec.Raw(message))
    link.listen(lambda answer: answers.add(type(answer)))
    with contextlib.suppress(LinkClosed, TaskError):
        for _ in range(4):  # a ping overtakes what waits for a thread
            await link.round_trip()
    link.close()
    return answers


def test_openings_and_what_follows(site):
    async def talk():
        answers = set()
        for draw in draws(400):
            parts = [plain(message) for message in draw.choice(TALKS)]
            index = draw.randrange(len(parts))
            packed = [msgpack.packb(part) for part in parts]
            packed[index] = garbled(draw, msgpack.packb(reshaped(draw, parts[index]))) or b"\xc0"
            answers |= await say(site, *packed)
        return answers

    answers = asyncio.run(talk())
    assert {wire.Attached, wire.Reply, wire.Ready, wire.Refused} <= answers
    assert not answers & {wire.PeerStatus, wire.Welcome}


def test_tasks_that_get_past_the_parser(site):
    """Binding, placement, the ledger and the workers meet them too."""

    async def submit():
        link = await connect([site["a"].address], site.context)
        link.send(wire.Hello(wire.PROTOCOL, "1", msgspec.Raw(msgspec.msgpack.encode(wire.Attach(None)))))
        codes = set()
        for number, draw in enumerate(draws(1500)):
            task = draw.choice(TASKS) | {"id": f"t{number}"}
            task = task | {"function": "echo"} if "function" in task else task
            link.send(wire.Submit(number, f"t{number}", json.dumps(reshaped(draw, task, False)).encode()))
            while not isinstance(answer := await link.receive(), wire.Ended):
                pass
            codes.add(answer.report.error.code if answer.report.error else None)
        link.close()
        return codes

    assert {None, "invalid", "forbidden", "unplaceable"} <= (codes := asyncio.run(submit()))
    assert "crashed" not in codes
