"""Runs attempts as the agent's `runner.py` does, with made-up workers."""

from collections.abc import Callable

from edgesched._errors import Failure
from edgesched._protocol.advert import Profile
from edgesched._protocol.wire import Assign, Finished, Message
from edgesched._spec.task import Output, Timings
from edgesched_coordinator.node.attempts import Attempts
from tests.simulator.command import MUSTER_S, STOPPED, Follower, Leader
from tests.simulator.network import HEARTBEAT_S, Link
from tests.simulator.site import Site
from tests.simulator.store import Store
from tests.simulator.timeline import Process, Violation

_RUN_S = (0.002, 0.02, 0.2, 0.8, 2.5)
_STOP_S = (0.001, 0.5, 2.0)  # a worker may take a while to die
_FAILURES = (*[None] * 10, Failure("crashed", "the worker died"), Failure("raised", "the function raised"))


class Runner:
    def __init__(
        self, site: Site, process: Process, profile: Profile, send: Callable[[Message], None]
    ) -> None:
        self.attempts = Attempts(profile)
        self.store = Store(site, process, send)
        self.site = site
        self.process = process
        self._profile = profile
        self._send = send
        self._random = site.timeline.random
        self._active: dict[int, Assign] = {}
        self._members: dict[int, Leader | Follower] = {}

    def assign(self, assign: Assign) -> None:
        site, name = self.site, self._profile.name
        if not self.attempts.admit(assign, self.process.now):
            site.judge.refused(name, assign)
            self._send(Finished(assign.attempt, (), None, Timings(), refused=True))
            return
        self._active[assign.attempt] = assign
        self._check_room()
        self.store.pin(assign)
        if assign.launch:
            self._members[assign.attempt] = (Follower if assign.launch.rank else Leader)(self, assign)
            return
        site.judge.started(assign)
        if assign.sources:
            self.process.after(3 * site.network.delay_s(), self._run, assign)
        else:
            self._run(assign)

    def stop(self, number: int) -> None:
        self.attempts.stop(number)
        if member := self._members.get(number):
            member.stop()
        else:
            self.process.after(self._random.choice(_STOP_S), self._finish, number, STOPPED)

    def preempt(self, number: int, grace_s: float) -> None:
        if isinstance(member := self._members.get(number), Leader):
            member.preempt()
        elif number in self._active:
            finished = Finished(number, (), STOPPED, Timings(), preempted=True)
            self.process.after(grace_s + self._random.choice(_STOP_S), self.report, finished)

    def serve_muster(self, link: Link, number: int, left_s: float = MUSTER_S) -> None:
        """The member may have got its part before this node did."""
        if isinstance(member := self._members.get(number), Leader):
            member.serve(link)
        elif left_s <= 0 or link.closed:
            link.close()
        else:
            link.on_message = link.unread.append
            self.process.after(HEARTBEAT_S, self.serve_muster, link, number, left_s - HEARTBEAT_S)

    def report(self, finished: Finished) -> None:
        if (assign := self._active.pop(finished.attempt, None)) is None:
            return
        self._members.pop(finished.attempt, None)
        self.store.unpin(assign)
        self.site.judge.ended(assign, finished)
        if self.attempts.finish(finished, self.process.now):
            self._send(finished)

    def disown(self) -> None:
        for number in self.attempts.coordinator_lost():
            self.stop(number)

    def _check_room(self) -> None:
        held = dict.fromkeys((device.id for device in self._profile.devices), 0.0)
        for one in self._active.values():
            for device in (one.device, *one.demand.others):
                held[device] += one.demand.count
        cpus = sum(one.demand.cpus for one in self._active.values())
        if max(held.values()) > 1.000001 or cpus > self._profile.cpus + 1e-6:
            raise Violation("not overcommitted", f"{self._profile.name} holds {held} and {cpus} cpus")

    def _run(self, assign: Assign) -> None:
        if assign.attempt not in self._active:
            return
        if self.store.gather(assign):
            run_s, failure = self._random.choice(_RUN_S), self._random.choice(_FAILURES)
            if self.site.brisk:
                run_s = min(run_s, 0.004)
            if not assign.task.durable:  # so that it is often still there, unreported, after a failover
                run_s += 2.0
            run_s = self.site.durations_s.get(assign.task.id, run_s)
            self.process.after(run_s, self._finish, assign.attempt, failure, run_s)
        else:
            self._finish(assign.attempt, Failure("data_lost", "no holder answers"))

    def _finish(self, number: int, failure: Failure | None, run_s: float = 0.0) -> None:
        outputs = () if failure else (Output("bytes", (8,), number.to_bytes(8)),)  # no two attempts agree
        self.report(Finished(number, outputs, failure, Timings(run=run_s * 1000)))
