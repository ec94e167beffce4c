"""The router, over real links, against agents that answer as each test says."""

import asyncio
import contextlib
import functools
import gc
import random
import sys

import pytest
import uvloop

from edgesched._errors import Failure, TaskError
from edgesched._protocol.wire import Hello, Infer, Inferred, Ready, Routes, Withdraw
from edgesched._routing import choice, connections, inflight, router, routes
from edgesched._routing.request import Request
from edgesched._routing.router import Router
from edgesched._security.certificates import mint
from edgesched._security.token import Token
from edgesched._spec import limits
from edgesched._spec.models import Route, Routing, Tensor
from edgesched._transport.link import Link

CREDENTIAL = mint(Token("test", bytes(32)), "node", "node")
LONG_MS = 30_000


def echo(request):
    return Inferred(request.number, 1, request.inputs, request.raw)


def silent(request):
    return None


def failing(code):
    return lambda request: Inferred(request.number, 1, failure=Failure(code, "as scripted"))


class Scripted:
    def __init__(self, name, script, run_ms):
        self.name, self.script, self.run_ms = name, script, run_ms
        self.asked, self.withdrawn, self.links = [], [], []
        self.refusal = None

    async def listen(self, port=0):
        self.server = await asyncio.get_running_loop().create_server(
            lambda: Link(self._on_open), "127.0.0.1", port, ssl=CREDENTIAL.context(server=True)
        )
        self.port = self.server.sockets[0].getsockname()[1]
        self.route = Route(self.name, self.name, "cpu", (f"127.0.0.1:{self.port}",), self.run_ms)

    def die(self):
        self.server.close()
        for link in self.links:
            link.abort("killed")

    def _on_open(self, link):
        self.links.append(link)
        link.frame_bytes = limits.INFERENCE_FRAME_BYTES
        link.listen(functools.partial(self._on_message, link))

    def _on_message(self, link, message):
        match message:
            case Hello():
                link.refuse(self.refusal) if self.refusal else link.send(Ready())
            case Infer() as request:
                self.asked.append(request)
                if answer := self.script(request):
                    link.send(answer)
            case Withdraw(number):
                self.withdrawn.append(number)


class Caller:
    def __init__(self):
        self.router, self.agents = Router(CREDENTIAL.context(), None), []

    async def serve(self, *scripts):
        """Each agent is thought far quicker than the next, so they are tried in order."""
        self.agents = [Scripted("abc"[n], script, 100.0 * 3**n) for n, script in enumerate(scripts)]
        for agent in self.agents:
            await agent.listen()
        self.tell(*self.agents)
        self.router.prepare("m")
        await until(lambda: all(connection.is_open for connection in self.router.routes.connections.values()))
        return self.agents

    def tell(self, *agents, version=1):
        self.router.update(Routes((Routing("m", version, tuple(agent.route for agent in agents)),)))

    def ask(self, model="m", **fields):
        return asyncio.ensure_future(self.router.infer(Request(model, **{"raw": b"x"} | fields)))

    async def error(self, **fields):
        with pytest.raises(TaskError) as caught:
            await self.ask(**fields)
        return caught.value

    def spend_the_budget(self):
        while self.router.routes.find(Request("m")).choice.take_extra():
            pass


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


@pytest.fixture
def run_caller():
    """Runs a coroutine function with a `Caller`. No callback may raise, and no request may be left over."""

    async def run(scenario):
        caller, faults = Caller(), []
        asyncio.get_running_loop().set_exception_handler(lambda _, fault: faults.append(fault))
        try:
            await asyncio.wait_for(scenario(caller), 40)
            assert not (
                faults or caller.router._inflight or caller.router.routes.waiting or caller.router._bytes
            )
        finally:
            await caller.router.close()
            for agent in caller.agents:
                agent.die()

    return lambda scenario: uvloop.run(run(scenario))


@pytest.mark.parametrize(
    ("codes", "asked", "outcome"),
    [
        (["invalid"], [1, 0, 0], "invalid"),
        (["raised"], [1, 0, 0], "raised"),
        (["lost", "overloaded"], [1, 1, 1], "c"),
        (["overloaded"] * 3, [1, 1, 1], "overloaded"),
        (["crashed"], [1, 1, 0], "b"),
        (["crashed"] * 2, [1, 1, 0], "crashed"),
        (["deadline_missed"], [1, 1, 0], "b"),
        (["deadline_missed"] * 2, [1, 1, 0], "deadline_missed"),
    ],
)
def test_which_failures_are_tried_elsewhere(run_caller, codes, asked, outcome):
    @run_caller
    async def _(caller):
        agents = await caller.serve(*[*map(failing, codes), echo, echo][:3])
        caller.spend_the_budget()
        try:
            got = (await caller.ask(deadline_ms=LONG_MS)).node
        except TaskError as error:
            got = error.code
        assert (got, [len(agent.asked) for agent in agents]) == (outcome, asked)


def test_a_slow_request_is_copied_and_the_loser_withdrawn(run_caller):
    @run_caller
    async def _(caller):
        a, _ = await caller.serve(silent, echo)
        assert (await caller.ask()).node == "b"
        await until(lambda: a.withdrawn)
        assert a.withdrawn == [a.asked[0].number]


def test_a_long_run_is_neither_death_nor_copied_beyond_the_budget(run_caller, monkeypatch):
    monkeypatch.setattr(connections, "_DEAD_S", 0.5)

    @run_caller
    async def _(caller):
        a, b = await caller.serve(silent, echo)
        caller.spend_the_budget()
        asking = caller.ask()
        await asyncio.sleep(1.0)
        a.links[0].send(echo(a.asked[0]))
        assert ((await asking).node, len(a.links), b.asked) == ("a", 1, [])


@pytest.mark.parametrize("fault", ["dead", "frozen", "frozen worker"])
def test_a_lost_replicas_request_needs_no_budget(run_caller, fault):
    @run_caller
    async def _(caller):
        a, _ = await caller.serve(silent, echo)
        caller.spend_the_budget()
        asking = caller.ask(deadline_ms=LONG_MS if fault == "frozen worker" else None)
        await until(lambda: a.asked)
        if fault == "dead":
            a.die()
        elif fault == "frozen":
            a.links[0].hold()
        assert (await asking).node == "b"


def test_the_replica_decides_and_no_answer_comes_after_the_deadline(run_caller):
    @run_caller
    async def _(caller):
        (a,) = await caller.serve(silent)
        outcomes = []
        caller.router.start(Request("m", raw=b"x", deadline_ms=50), outcomes.append)  # its run takes 100
        await until(lambda: outcomes and a.withdrawn)
        assert 0 < a.asked[0].budget_ms < 50
        a.links[0].send(echo(a.asked[0]))
        await a.links[0].round_trip()
        assert [outcome.code for outcome in outcomes] == ["deadline_missed"]


def test_a_passed_over_replica_gets_a_copy_that_nobody_waits_for(run_caller):
    @run_caller
    async def _(caller):
        _, b = await caller.serve(echo, silent)
        caller.router.routes.find(Request("m")).estimates[1].sent_at -= 60_000
        assert (await caller.ask(deadline_ms=LONG_MS)).node == "a"
        await until(lambda: b.asked)
        assert b.asked[0].budget_ms is None  # so it yields to others, and is never counted as a miss


def test_a_request_waits_for_a_node_to_return_but_not_for_ever(run_caller, monkeypatch):
    @run_caller
    async def _(caller):
        (a,) = await caller.serve(echo)
        a.die()
        assert (await caller.error(deadline_ms=30)).code == "deadline_missed"
        asking = caller.ask()
        await until(lambda: caller.router.routes.waiting)
        await a.listen(a.port)
        assert (await asking).node == "a"
        a.die()
        monkeypatch.setattr(inflight, "_TIMEOUT_MS", 200)
        error = await caller.error()
        assert error.code == "lost"
        assert "no replica of model 'm' answers" in error.message
        a.refusal = Failure("forbidden", "revoked")
        await a.listen(a.port)
        assert (await caller.error(deadline_ms=LONG_MS)).code == "forbidden"


def test_a_request_may_be_kept_to_some_devices(run_caller):
    @run_caller
    async def _(caller):
        a, b = await caller.serve(echo, echo)
        b.route = Route("b", "a", "a/gpu1", a.route.addresses, 100 * a.run_ms)  # a slower replica beside a's
        caller.tell(a, b)
        assert (await caller.ask(node="a")).device == "cpu"
        assert (await caller.ask(node="a", devices=frozenset({"a/gpu1"}))).device == "a/gpu1"


def test_routes_are_awaited_kept_and_replaced(run_caller):
    @run_caller
    async def _(caller):
        early = caller.ask()
        await until(lambda: caller.router.routes.waiting)
        a, b = await caller.serve(echo, echo)
        await early
        assert "did you mean 'm'" in (await caller.error(model="M")).message
        assert (await caller.error(version=2)).code == "not_found"
        assert (await caller.ask(node="b")).node == "b"
        caller.tell()
        assert (await caller.ask(node="a")).node == "a"
        caller.tell(b)  # as a new coordinator would, before `a` has rejoined
        b.script = failing("lost")
        assert ((await caller.ask()).node, len(b.asked) > 1) == ("a", True)
        b.script = echo
        caller.tell(version=2)
        await until(a.links[0].closed.done)
        asking = caller.ask()
        await until(lambda: caller.router.routes.waiting)
        caller.tell(b, version=2)
        assert (await asking).node == "b"
        caller.router.update(Routes(()))
        assert (await caller.error()).code == "not_found"


def test_the_last_routes_soon_do_not_count_as_replicas(run_caller, monkeypatch):
    monkeypatch.setattr(routes, "_REJOIN_MS", 50.0)

    @run_caller
    async def _(caller):
        (a,) = await caller.serve(echo)
        caller.tell()
        await until(lambda: not caller.router.routes.has_replica("m"))
        assert (await caller.ask()).node == "a"
        caller.tell(a)
        assert caller.router.routes.has_replica("m")
        caller.tell(version=2)
        assert not caller.router.routes.has_replica("m")


def test_an_unused_models_links_are_closed(run_caller, monkeypatch):
    monkeypatch.setattr(routes, "_SWEEP_S", 0.05)

    @run_caller
    async def _(caller):
        (a,) = await caller.serve(echo)
        monkeypatch.setattr(routes, "_UNUSED_MS", 0)
        await until(a.links[0].closed.done)
        assert (await caller.ask()).node == "a"


def test_a_request_may_exceed_the_usual_frame_and_limits_refuse(run_caller, monkeypatch):
    monkeypatch.setattr(limits, "FRAME_BYTES", 2 * limits.MIB)
    monkeypatch.setattr(limits, "INFERENCE_BYTES", 6 * limits.MIB)
    monkeypatch.setattr(router, "OPEN_REQUESTS", 1)

    @run_caller
    async def _(caller):
        (a,) = await caller.serve(echo)
        inputs = (Tensor("x", "uint8", (5_000_000,), random.Random(1).randbytes(5_000_000)),)
        assert (await caller.ask(inputs=inputs, raw=None)).outputs == inputs
        assert (await caller.error(inputs=inputs * 2)).code == "too_large"
        a.script = silent
        asking = caller.ask()
        assert (await caller.error()).code == "overloaded"
        asking.cancel()
        await until(lambda: a.withdrawn)


def test_a_full_replica_is_spared_the_requests_that_it_has_said_it_would_refuse(run_caller, monkeypatch):
    monkeypatch.setattr(choice, "_FULL_MS", LONG_MS)
    full = Failure("deadline_missed", "as scripted")

    async def scenario(caller):
        (agent,) = await caller.serve(
            lambda request: Inferred(request.number, 1, failure=full, short_ms=LONG_MS)
        )
        for _ in range(5):
            assert (await caller.error(deadline_ms=LONG_MS)).code == "deadline_missed"
        assert len(agent.asked) == 1
        agent.script = echo
        await caller.ask(deadline_ms=3 * LONG_MS)
        await caller.ask(deadline_ms=LONG_MS / 3)
        await caller.ask(deadline_ms=LONG_MS, raw=b"another size")
        await caller.ask()
        assert len(agent.asked) == 5

    run_caller(scenario)


def test_after_a_crash_a_request_asks_to_run_alone(run_caller):
    @run_caller
    async def _(caller):
        first, second = await caller.serve(failing("crashed"), echo)
        await caller.ask()
        assert (first.asked[0].alone, second.asked[0].alone) == (False, True)


@pytest.mark.parametrize("deadline_ms", [None, 1e-6])
def test_a_failed_request_is_freed_without_the_garbage_collector(run_caller, deadline_ms):
    @run_caller
    async def _(caller):
        await caller.serve(failing("invalid"))
        payload = bytes(1000)
        before = sys.getrefcount(payload)
        gc.disable()
        try:
            for _ in range(10):
                with contextlib.suppress(TaskError):
                    await caller.router.infer(Request("m", raw=payload, deadline_ms=deadline_ms))
            await asyncio.sleep(0)
            assert sys.getrefcount(payload) == before
        finally:
            gc.enable()
