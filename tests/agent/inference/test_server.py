"""A replica's server, with a worker that answers only when told to."""

import asyncio

import uvloop

from edgesched._models import Signature, Tensor, Version
from edgesched._wire import Infer
from edgesched_agent.inference import server
from edgesched_agent.inference.messages import Done, Loaded, Ran


class Puppet:
    has_spoken = False

    def __init__(self):
        self.ended = asyncio.get_running_loop().create_future()
        self.runs = []
        self.run, self.kill = self.runs.append, self.ended.set_result


def test_a_handful_that_hangs_is_stopped_and_its_requests_may_go_again(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(server, "monotonic", lambda: now[0])
    monkeypatch.setattr(server, "HUNG_S", 0.01)

    async def main():
        replica, worker, answers = (
            server.Server(Version(token="t", files=()), bool, bool, lambda *_: None),
            Puppet(),
            [],
        )
        replica.attach(worker, Loaded(Signature((), ()), "cpu", None))
        scalar = (Tensor("x", "uint8", (), b"1"),)
        for number, budget_ms in enumerate([None, 100, None]):
            replica.submit(Infer(number, "r", budget_ms, scalar), None, answers.append)
        now[0] += 0.0001
        worker.on_ran(Ran((Done(),), 0.1, None))
        assert [len(run.works) for run in worker.runs] == [1, 2]
        now[0] += 1
        replica.detach(worker, await asyncio.wait_for(worker.ended, 5))
        assert [answer.failure.code for answer in answers[1:]] == ["crashed", "crashed"]

    uvloop.run(main())
