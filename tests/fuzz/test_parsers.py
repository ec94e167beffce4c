import asyncio
import json
from collections import Counter

import msgpack
import pytest

from edgesched_agent.mqtt.adverts import sign_advert
from tests.fuzz import targets
from tests.fuzz.mutation import draws, garbled, reshaped

HARD_VALUES = {
    "a map as a key": b"\x81\x80\x01",
    "a list that claims 2^32 items": b"\xdd\xff\xff\xff\xff",
    "a map that claims 2^32 items": b"\xdf\xff\xff\xff\xff",
    "a timestamp beyond any calendar": b"\xc7\x0c\xff\0\0\0\0\x7f" + b"\xff" * 7,
    "deep nesting": b"\x91" * 100_000 + b"\0",
    "a key that is not UTF-8": b"\x81\xa1\xff\x01",
}
LOGINS = [
    b"\x10\x14\0\x04MQTT\x04\xc2\0\x1e\0\x02id\0\x01u\0\x01p",
    b"\x10\x18\0\x06MQIsdp\x03\x84\0\x1e\0\x01i\0\x01t\0\x01w\0\x01u",
    b"\x10\x24\0\x04MQTT\x05\x86\0\x1e\x0c\x26\0\x01k\0\x01v\x11\0\0\0\x09\0\x01i\0\0\x01t\0\x01w\0\x01u",
]


def fuzz(check, payloads):
    taken = Counter()
    for payload in payloads:
        try:
            taken[check(payload)] += 1
        except Exception as error:
            error.add_note(f"the input was {payload!r}")
            raise
    assert min(taken[True], taken[False]) > taken.total() / 50, "the inputs are too alike to show much"


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.mark.parametrize("binary", [False, True], ids=["json", "msgpack"])
def test_tasks(binary):
    def payload(draw):
        task = reshaped(draw, draw.choice(targets.TASKS), binary)
        return garbled(draw, msgpack.packb(task) if binary else json.dumps(task).encode())

    fuzz(targets.check_task, map(payload, draws(4000)))


@pytest.mark.parametrize("case", HARD_VALUES)
def test_values_that_cost_a_decoder_dear(run, case):
    value = HARD_VALUES[case]
    assert not targets.check_task(b"\x82\xa8function\xa1f\xa4args\x91\x81\xa4data" + value)
    assert not targets.check_advert(value)
    assert not run(targets.check_frames(targets.framed(b"\x93\xa5Reply\x01" + value)))


def test_adverts():
    signed = msgpack.unpackb(sign_advert(targets.ADVERT, targets.TOKEN))

    def payload(draw):
        return garbled(draw, msgpack.packb(reshaped(draw, draw.choice([signed, signed["advert"]]))))

    fuzz(targets.check_advert, map(payload, draws(2000)))


def test_frames(run):
    messages = [targets.plain(message) for message in targets.MESSAGES]

    def stream(draw):
        chosen = draw.choices(messages, k=draw.choice([0, 2, 40]))
        chosen.insert(draw.randrange(len(chosen) + 1), reshaped(draw, draw.choice(messages)))
        return garbled(draw, b"".join(targets.framed(msgpack.packb(message)) for message in chosen))

    fuzz(lambda data: run(targets.check_frames(data)), map(stream, draws(1000)))


def test_logins(run):
    assert all(run(targets.check_login(login)) for login in LOGINS)
    payloads = (garbled(draw, draw.choice(LOGINS)) for draw in draws(2000))
    fuzz(lambda data: run(targets.check_login(data)), payloads)
