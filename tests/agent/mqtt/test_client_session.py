"""What a service's session does with more messages than it can read, or send."""

import asyncio
import json
from types import SimpleNamespace

from edgesched._protocol.records import Service
from edgesched._spec.limits import KIB, LOADED_RESULTS, MIB
from edgesched._spec.task import Output, Report
from edgesched_agent.config.settings import Settings
from edgesched_agent.mqtt.gateway import client_session
from edgesched_agent.mqtt.gateway.coordinator import LocalAgent
from edgesched_agent.mqtt.gateway.subscription import Message, Subscription
from edgesched_coordinator.cluster.registry import Registry


def test_a_full_backlog_refuses_new_tasks_and_keeps_the_order_of_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(client_session, "_MOST_BACKLOG_BYTES", 2 * KIB)

    async def story():
        submitted, replies = asyncio.Queue(), asyncio.Queue()
        coordinator = SimpleNamespace(
            registry=Registry(),
            opened=asyncio.Event(),
            scheduler=SimpleNamespace(knows=lambda key: key == ("cam", "known")),
            submit=lambda request, *_: submitted.put_nowait(request.key[1]),
        )

        def subscribe(topics, on_message):
            subscription = Subscription("", topics, on_message, lambda _: asyncio.Future(), None, [])
            subscription.publish = lambda topic, payload: replies.put(json.loads(payload))
            return subscription

        def submit(task_id):
            task = json.dumps({"id": task_id, "function": "f"}).encode()
            session.subscription.on_message(Message("submit/cam", task, False))

        agent = LocalAgent(SimpleNamespace(context=None), Settings(state_dir=tmp_path), None, None)
        service = Service("cam", "default", (), "1", "")
        session = client_session.ClientSession(coordinator, agent, service, subscribe, lambda: False)
        async with asyncio.timeout(30), asyncio.TaskGroup() as group:
            running = group.create_task(session.run())
            for task_id in ("one", "two", "known", "excess"):
                submit(task_id)
            refusal = await replies.get()
            assert (refusal["id"], refusal["error"]["code"]) == ("excess", "overloaded")
            assert submitted.empty()
            coordinator.opened.set()
            assert [await submitted.get(), await submitted.get()] == ["one", "two"]
            submit("later")
            assert await submitted.get() == "later" and replies.empty()
            running.cancel()

    asyncio.run(story())


def test_large_results_are_loaded_no_faster_than_a_slow_broker_takes_them(tmp_path):
    ids = [f"r{number}" for number in range(100)]  # more than may wait to be sent

    async def story():
        loaded, published, opened = [], asyncio.Queue(1), asyncio.Event()

        async def find(request):
            return request.service.name, request.task_id

        async def result(key):
            loaded.append(key[1])
            return Report(key[1], "succeeded", outputs=(Output("bytes", (MIB,), bytes(MIB)),))

        def subscribe(topics, on_message):
            subscription = Subscription("", topics, on_message, lambda _: asyncio.Future(), None, [])
            subscription.publish = lambda topic, payload: published.put(topic.rpartition("/")[2])
            return subscription

        opened.set()
        scheduler = SimpleNamespace(has_stored_payload=lambda key: True)
        coordinator = SimpleNamespace(
            registry=Registry(), opened=opened, scheduler=scheduler, ask=find, result=result
        )
        agent = LocalAgent(SimpleNamespace(context=None), Settings(state_dir=tmp_path), None, None)
        service = Service("cam", "default", (), "1", "")
        session = client_session.ClientSession(coordinator, agent, service, subscribe, lambda: False)
        async with asyncio.timeout(30), asyncio.TaskGroup() as group:
            running = group.create_task(session.run())
            for task_id in (*ids, ids[-1]):
                session.subscription.on_message(
                    Message("fetch/cam", b'{"id": "%b"}' % task_id.encode(), False)
                )
            for _ in range(3 * len(ids)):
                await asyncio.sleep(0)
            assert len(loaded) == 1 + LOADED_RESULTS
            assert sorted([await published.get() for _ in ids]) == sorted(ids) and loaded == ids
            running.cancel()

    asyncio.run(story())
