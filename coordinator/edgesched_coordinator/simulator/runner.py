"""Runs attempts as the agent's `runner.py` does, with made-up workers."""

from collections.abc import Callable

from edgesched._advert import Profile
from edgesched._errors import Failure
from edgesched._task import Output, Timings
from edgesched._wire import Assign, Finished, Message
from edgesched_coordinator.attempts import Attempts
from edgesched_coordinator.simulator.site import Site
from edgesched_coordinator.simulator.store import Store
from edgesched_coordinator.simulator.timeline import Process, Violation

_RUN_S = (0.002, 0.02, 0.2, 0.8, 2.5)
_STOP_S = (0.001, 0.5, 2.0)  # a worker may take a while to die
_FAILURES = (*[None] * 10, Failure("crashed", "the worker died"), Failure("raised", "the function raised"))
_STOPPED = Failure("cancelled", "the attempt was stopped")


class Runner:
    def __init__(
        self, site: Site, process: Process, profile: Profile, send: Callable[[Message], None]
    ) -> None:
        self.attempts = Attempts(profile)
        self.store = Store(site, process, send)
        self._site = site
        self._process = process
        self._profile = profile
        self._send = send
        self._random = site.timeline.random
        self._active: dict[int, Assign] = {}

    def assign(self, assign: Assign) -> None:
        site, name = self._site, self._profile.name
        if not self.attempts.admit(assign, self._process.now):
            site.timeline.note("refusal", name, assign.task.id)
            self._send(Finished(assign.attempt, (), None, Timings(), refused=True))
            return
        self._active[assign.attempt] = assign
        demands = [one.demand for one in self._active.values()]
        if sum(d.count for d in demands) > 1.000001 or sum(d.cpus for d in demands) > self._profile.cpus:
            raise Violation("not overcommitted", f"{name} runs {demands}")
        site.judge.started(assign)
        self.store.pin(assign)
        if assign.sources:
            self._process.after(3 * site.network.delay_s(), self._run, assign)
        else:
            self._run(assign)

    def stop(self, number: int) -> None:
        self.attempts.stop(number)
        self._process.after(self._random.choice(_STOP_S), self._finish, number, _STOPPED)

    def disown(self) -> None:
        for number in self.attempts.coordinator_lost():
            self.stop(number)

    def _run(self, assign: Assign) -> None:
        if assign.attempt not in self._active:
            return
        if self.store.gather(assign):
            run_s, failure = self._random.choice(_RUN_S), self._random.choice(_FAILURES)
            if not assign.task.durable:  # so that it is often still there, unreported, after a failover
                run_s += 2.0
            self._process.after(run_s, self._finish, assign.attempt, failure, run_s)
        else:
            self._finish(assign.attempt, Failure("data_lost", "no holder answers"))

    def _finish(self, number: int, failure: Failure | None, run_s: float = 0.0) -> None:
        if (assign := self._active.pop(number, None)) is None:
            return
        self.store.unpin(assign)
        outputs = () if failure else (Output("bytes", (8,), number.to_bytes(8)),)  # no two attempts agree
        finished = Finished(number, outputs, failure, Timings(run=run_s * 1000))
        if self.attempts.finish(finished, self._process.now):
            self._send(finished)
