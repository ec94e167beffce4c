"""Large tasks wait with their client, and not in the coordinator, while ids are looked up."""

import asyncio
from types import SimpleNamespace

import msgspec

from edgesched._errors import TaskError
from edgesched._protocol import wire
from edgesched._protocol.records import OPERATOR_SERVICE
from edgesched._spec.limits import MIB
from edgesched_agent.cluster.leader.requests import _Client
from edgesched_coordinator.cluster.registry import Registry
from edgesched_coordinator.effects import Answer


def test_a_link_is_not_read_until_its_large_task_is_decided():
    body = msgspec.msgpack.encode({"function": "f", "args": [{"dtype": "bytes", "data": bytes(MIB)}]})

    async def story():
        submitted, is_read, sent = asyncio.Queue(), asyncio.Event(), []
        link = SimpleNamespace(hold=is_read.clear, go_on=is_read.set, send=sent.append)
        leader = SimpleNamespace(
            registry=Registry(),
            scheduler=SimpleNamespace(check_room=lambda key, is_fresh: None),
            submit=lambda *asked: submitted.put_nowait(asked),
        )
        async with asyncio.timeout(30), asyncio.TaskGroup() as group:
            _Client(leader, link, OPERATOR_SERVICE, None, group).on_message(wire.Submit(7, "t", body))
            request, then = await submitted.get()
            assert not is_read.is_set()
            then(Answer(request, error=TaskError("conflict", "its id is taken")))
            await is_read.wait()
        assert [ended.report.error.code for ended in sent] == ["conflict"]

    asyncio.run(story())
