"""A replica's server, with a worker that answers only when told to."""

import asyncio

import pytest
import uvloop

from edgesched._protocol.wire import Infer
from edgesched._spec.models import Signature, Tensor, Version
from edgesched_agent.serving import server
from edgesched_agent.serving.messages import Done, Loaded, Ran

SCALAR = (Tensor("x", "uint8", (), b"1"),)


class FakeWorker:
    has_unread_answer = False

    def __init__(self):
        self.ended = asyncio.get_running_loop().create_future()
        self.runs = []
        self.run, self.kill = self.runs.append, self.ended.set_result


def serving(provider):
    replica = server.Server(Version(token="t", files=()), provider == "CPU", bool, bool, lambda *_: None)
    replica.attach(worker := FakeWorker(), Loaded(Signature(), provider, None))
    return replica, worker


def test_a_bundle_that_hangs_is_stopped_and_its_requests_may_go_again(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(server, "monotonic", lambda: now[0])
    monkeypatch.setattr(server, "HUNG_S", 0.01)

    async def main():
        (replica, worker), answers = serving("CPU"), []
        for number, budget_ms in enumerate([None, 100, None]):
            replica.submit(Infer(number, "r", budget_ms, SCALAR), None, answers.append)
        now[0] += 0.0001
        worker.on_ran(Ran((Done(),), 0.1))
        assert [len(run.works) for run in worker.runs] == [1, 2]
        now[0] += 1
        replica.detach(worker, await asyncio.wait_for(worker.ended, 5))
        assert [answer.failure.code for answer in answers[1:]] == ["crashed", "crashed"]

    uvloop.run(main())


@pytest.mark.parametrize(("provider", "is_spared"), [("TensorRT", True), ("MIGraphX", True), ("CUDA", False)])
def test_a_run_that_may_be_compiling_is_not_taken_for_hung_nor_a_first_run_for_usual(
    monkeypatch, provider, is_spared
):
    now = [0.0]
    monkeypatch.setattr(server, "monotonic", lambda: now[0])
    monkeypatch.setattr(server, "HUNG_S", 0.001)
    monkeypatch.setattr(server, "_WATCH_S", 0.001)

    async def main():
        (replica, worker), answers = serving(provider), []
        for budget_ms, takes_s in [(None, 20), (100, 0.01)]:
            replica.submit(Infer(0, "r", budget_ms, SCALAR), None, answers.append)
            now[0] += takes_s
            worker.on_ran(Ran((Done(),), takes_s * 1000))
        assert [answer.failure for answer in answers] == [None, None]
        for budget_ms in (100, None):
            replica.submit(Infer(0, "r", budget_ms, SCALAR), None, answers.append)
        now[0] += 400
        await asyncio.wait([worker.ended], timeout=0.05 if is_spared else 5)
        assert worker.ended.done() != is_spared
        now[0] += 201
        assert (await asyncio.wait_for(worker.ended, 5)).code == "timeout"

    uvloop.run(main())


@pytest.mark.parametrize("is_running", [False, True])
def test_a_replaced_worker_is_stopped_as_soon_as_it_has_answered(is_running):
    async def main():
        (replica, old), answers = serving("CPU"), []
        if is_running:
            replica.submit(Infer(0, "r", None, SCALAR), None, answers.append)
        replica.attach(new := FakeWorker(), Loaded(Signature(), "CPU", None))
        if is_running:
            assert not old.ended.done()
            old.on_ran(Ran((Done(),), 0.1))
            assert [answer.failure for answer in answers] == [None]
        assert old.ended.done() and not new.ended.done()

    uvloop.run(main())
