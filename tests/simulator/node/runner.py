"""Carries out what the real `Attempts` decides, with made-up workers."""

from collections.abc import Callable

from edgesched._errors import STOPPED, Failure
from edgesched._protocol.advert import Profile
from edgesched._protocol.wire import Assign, Finished, JoinGang, Message
from edgesched._spec.task import Output, Timings
from edgesched_coordinator.node import attempts
from tests.simulator.network import Link
from tests.simulator.node.command import Command
from tests.simulator.node.store import LARGE, Store
from tests.simulator.site import Site
from tests.simulator.timeline import Alarm, Process, Violation

_RUN_S = (0.002, 0.02, 0.2, 0.8, 2.5)
_STOP_S = (0.001, 0.5, 2.0)  # a worker may take a while to die
_FAILURES = (*[None] * 10, Failure("crashed", "the worker died"), Failure("raised", "the function raised"))


class Runner:
    def __init__(
        self, site: Site, process: Process, profile: Profile, send: Callable[[Message], None]
    ) -> None:
        self.store = Store(site, process, send)
        self.attempts = attempts.Attempts(profile, self.store.cache)
        self._site = site
        self._process = process
        self._profile = profile
        self._send = send
        self._random = site.timeline.random
        self._alarm = Alarm(process, lambda: self._carry_out(self.attempts.wake(process.now)))
        self.active: dict[int, Assign] = {}
        self._commands: dict[int, Command] = {}

    def assign(self, assign: Assign) -> None:
        self._carry_out(self.attempts.assign(assign, self._process.now))
        if assign.attempt not in self.active:
            self._site.checker.refused(self._profile.name, assign)

    def stop(self, number: int) -> None:
        self._carry_out(self.attempts.stop(number))

    def preempt(self, number: int, grace_s: float, *, protected: bool = False) -> None:
        self._carry_out(self.attempts.preempt(number, grace_s, protected, self._process.now))

    def serve_peer(self, link: Link, opening: JoinGang) -> None:
        link.on_message = link.unread.append
        self._carry_out(self.attempts.peer_called((link, opening.rank), opening.attempt, self._process.now))

    def save(self, task_id: str) -> None:
        for number, command in self._commands.items():
            if self.active[number].task.id == task_id:
                command.save()

    def killed(self) -> None:
        for command in self._commands.values():
            command.killed()

    def disown(self) -> None:
        self._carry_out(self.attempts.coordinator_lost())

    def _carry_out(self, effects: list[attempts.Effect]) -> None:
        for effect in effects:
            match effect:
                case attempts.StartAttempt(assign):
                    self._start(assign)
                case Message():
                    self._send(effect)
                case attempts.RecordEnd(assign, finished):
                    self._site.checker.ended(assign, finished)
                case attempts.StopAttempt(assign) if assign.launch:
                    self._commands[assign.attempt].stop()
                case attempts.StopAttempt(assign):
                    self._process.after(self._random.choice(_STOP_S), self._finish, assign.attempt, STOPPED)
                case attempts.PreemptJob(assign, grace_s, protected):
                    self._commands[assign.attempt].preempt(grace_s, protected)
                case attempts.AnswerPeer((Link() as link, int(rank)), Assign(number)):
                    self._commands[number].serve(link, rank)
                case attempts.AnswerPeer((Link() as link, _), None):
                    link.close()
        self._alarm.set(self.attempts.wake_at)

    def _start(self, assign: Assign) -> None:
        self.active[assign.attempt] = assign
        self._site.checker.admitted(assign)
        self._check_room()
        self._site.processes_changed(self._profile.name)
        if assign.launch:
            command = Command(self._site, self._process, self.store, assign, self._report)
            self._commands[assign.attempt] = command
            return
        if not assign.sources:
            self._site.checker.started(assign)
        self.store.need(assign.attempt, assign.sources.values())
        self._process.after(3 * self._site.network.delay_s() if assign.sources else 0.0, self._run, assign)

    def _check_room(self) -> None:
        held = dict.fromkeys((device.id for device in self._profile.devices), 0.0)
        for one in self.active.values():
            for device in (one.device, *one.demand.others):
                held[device] += one.demand.count
        cpus = sum(one.demand.cpus for one in self.active.values())
        if max(held.values()) > 1.000001 or cpus > self._profile.cpus + 1e-6:
            raise Violation("not overcommitted", f"{self._profile.name} holds {held} and {cpus} cpus")

    def _run(self, assign: Assign) -> None:
        if assign.attempt not in self.active:
            return
        if self.store.gather(assign.sources.values(), assign.task.id):
            if assign.sources:
                self._site.checker.started(assign)
            run_s, failure = self._random.choice(_RUN_S), self._random.choice(_FAILURES)
            if self._site.brisk:
                run_s = min(run_s, 0.004)
            if not assign.task.durable:  # so that it is often still there, unreported, after a failover
                run_s += 2.0
            run_s = self._site.durations_s.get(assign.task.id, run_s)
            self._process.after(run_s, self._finish, assign.attempt, failure, run_s)
        else:
            away = Failure("data_lost", "no holder answers")
            self._report(Finished(assign.attempt, (), away, Timings(), lacked_input=True))

    def _finish(self, number: int, failure: Failure | None, run_s: float = 0.0) -> None:
        if number in self.active:
            data = number.to_bytes(8) * (1 if self.active[number].task.id[-1] in "0369" else 256)
            outputs = () if failure else (Output("bytes", (len(data),), data),)  # no two attempts agree
            if outputs and self.active[number].task.id.startswith(LARGE):
                outputs = (self.store.make_output(self.active[number]),)
            self._report(Finished(number, outputs, failure, Timings(run=run_s * 1000)))

    def _report(self, finished: Finished) -> None:
        del self.active[finished.attempt]
        self._commands.pop(finished.attempt, None)
        self.store.need(finished.attempt, ())
        self._carry_out(self.attempts.finish(finished, self._process.now))
