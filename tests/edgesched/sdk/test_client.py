"""A client before a coordinator that refuses tasks as each test says."""

import asyncio

import uvloop

from edgesched._errors import Failure, Unreachable
from edgesched._protocol import wire
from edgesched._sdk.client import Client, PendingTask
from edgesched._sdk.target import Target
from edgesched._sdk.task_builder import TaskBuilder
from edgesched._security.certificates import mint
from edgesched._security.token import Token
from edgesched._spec.task import Report
from edgesched._transport.link import Link

CREDENTIAL = mint(Token("test", bytes(32)), "node", "node")


def submit(tasks, refusal_of, *, patient=True, close_after=None):
    """The outcome of each task, and the ids in the order that they were sent."""
    sent = []

    async def main():
        ended, enough = asyncio.Queue(), asyncio.Event()

        def on_message(link, message):
            if isinstance(message, wire.Hello):
                link.send(wire.Attached(()))
            elif isinstance(message, wire.Submit):
                sent.append(message.id)
                failure = (code := refusal_of(sent)) and Failure(code, "as scripted")
                report = Report(message.id, "rejected" if code else "succeeded", error=failure)
                link.send(wire.Ended(message.number, report))
                if len(sent) == close_after:
                    link.ping(lambda _: enough.set())

        def on_open(link):
            link.listen(lambda message: on_message(link, message))

        server = await asyncio.get_running_loop().create_server(
            lambda: Link(on_open), "127.0.0.1", 0, ssl=CREDENTIAL.context(server=True)
        )
        client = Client(Target(CREDENTIAL, ((f"127.0.0.1:{server.sockets[0].getsockname()[1]}",),)), 30)
        await client.connection.open()
        pendings = [PendingTask.of(TaskBuilder(task), patient=patient) for task in tasks]
        for pending in pendings:
            pending.on_end = lambda: ended.put_nowait(None)
            client.start(pending)
        if close_after:
            await enough.wait()
            await client.close(gently=False)
        for _ in pendings:
            await ended.get()
        await client.close(gently=False)
        server.close()
        return [pending.outcome for pending in pendings]

    return uvloop.run(asyncio.wait_for(main(), 30)), sent


def test_patient_tasks_are_sent_again_in_order_until_the_mesh_has_room():
    ids = [f"t{n}" for n in range(600)]
    tasks = [{"id": one, "function": "f"} for one in ids]
    outcomes, sent = submit(tasks, lambda sent: "overloaded" if len(sent) <= len(ids) else None)
    assert ([outcome.id for outcome in outcomes], sent) == (ids, 2 * ids)


def test_a_task_that_needs_a_refused_one_follows_it():
    tasks = [{"id": "a", "function": "f"}, {"id": "b", "function": "f", "after": ["a"]}]
    outcomes, sent = submit(tasks, lambda sent: {1: "overloaded", 2: "not_found"}.get(len(sent)))
    assert ([outcome.state for outcome in outcomes], sent) == (["succeeded"] * 2, ["a", "b", "a", "b"])


def test_any_other_task_is_refused_at_once():
    (outcome,), sent = submit([{"function": "f"}], lambda sent: "overloaded", patient=False)
    assert (outcome.code, len(sent)) == ("overloaded", 1)


def test_closing_ends_the_tasks_that_wait_to_be_sent_again():
    outcomes, _ = submit([{"function": "f"}] * 3, lambda sent: "overloaded", close_after=3)
    assert list(map(type, outcomes)) == [Unreachable] * 3
