"""A command's members, as the agent's `commands/leader.py` and `follower.py` play them. A gang is of two."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from edgesched._errors import Failure
from edgesched._protocol.commands import Checkpoint, Exit
from edgesched._protocol.wire import Assign, Begin, Finished, Message, Ready, Stop
from edgesched._spec.task import Timings
from tests.simulator.network import HEARTBEAT_S, Link

if TYPE_CHECKING:
    from tests.simulator.agent import Agent
    from tests.simulator.runner import Runner

# As in the agent's `commands/gang.py`. A test holds them equal.
MUSTER_S = 20.0
SILENCE_S = 15.0
STOPPED = Failure("cancelled", "the attempt was stopped")
_PREEMPTED = Failure("cancelled", "the attempt was preempted")
_UNMUSTERED = Failure("lost", "the gang did not come together")
_PARTED = Failure("lost", "the link within the gang ended")
_NO_CHECKPOINT = Failure("data_lost", "cannot restore the checkpoint")
_FAILURES = (*[None] * 14, Failure("crashed", "it was killed"), Failure("exited", "it exited with 1"))
_WORK_S = (0.05, 0.5, 1.5, 3.0)
_EXIT_S = (0.001, 0.05, 0.5)


class Member:
    """One node's processes. A checkpoint's size counts the attempts that led to it."""

    def __init__(self, runner: Runner, assign: Assign) -> None:
        assert assign.launch is not None
        self._runner, self._assign, self._launch = runner, assign, assign.launch
        self._site, self._process, self._random = runner.site, runner.process, runner.site.timeline.random
        self._progress = assign.launch.checkpoint.size_bytes if assign.launch.checkpoint else 0
        self._link: Link | None = None
        self._is_ready = self._has_begun = self._has_ended = self._is_over = False
        self._failure: Failure | None = None
        self._process.after(3 * self._site.network.delay_s(), self._prepare)

    def _prepare(self) -> None:
        self._is_ready = self._runner.store.gather(self._assign)
        if self._is_ready:
            self._step()
        else:
            self._end(_NO_CHECKPOINT)

    def _begin(self) -> None:
        self._has_begun = True
        work_s = self._random.choice(_WORK_S) / (1 + self._progress)
        work_s = self._site.durations_s.get(self._assign.task.id, work_s)
        self._process.after(work_s, self._end, self._random.choice(_FAILURES))

    def _signal(self, why: Failure = STOPPED) -> None:
        self._process.after(self._random.choice(_EXIT_S) * self._has_begun, self._end, why)

    def _end(self, failure: Failure | None) -> None:
        if not self._has_ended:
            self._has_ended, self._failure = True, failure
            self._step()

    def _save(self) -> Checkpoint:
        packed = Checkpoint(f"{self._assign.attempt:030x}{self._launch.rank:02x}", self._progress + 1)
        self._runner.store.save(packed)
        return packed

    def _use(self, link: Link) -> None:
        self._link, link.on_message, link.on_close = link, self._hear, self._parted
        for message in link.unread:
            self._hear(message)
        if link.closed:
            self._parted()
        self._beat(link)
        self._step()

    def _beat(self, link: Link) -> None:
        if not link.closed:
            link.beat(timeout_s=SILENCE_S)
            self._process.after(HEARTBEAT_S, self._beat, link)

    def _finished(self, failure: Failure | None, checkpoints: tuple[Checkpoint | None, ...] = ()) -> Finished:
        number, refused = self._assign.attempt, failure is _UNMUSTERED
        exit = Exit(int(failure is not None) if self._has_begun else None, checkpoints)
        preempted, failure = failure is _PREEMPTED, None if refused else failure
        return Finished(number, (), failure, Timings(), refused, preempted=preempted, exit=exit)

    def _report(self, finished: Finished) -> None:
        self._is_over = True
        if self._link:
            self._link.close()
        self._runner.report(finished)

    def _step(self) -> None:
        raise NotImplementedError

    def _hear(self, message: Message) -> None:
        raise NotImplementedError

    def _parted(self) -> None:
        raise NotImplementedError


class Leader(Member):
    def __init__(self, runner: Runner, assign: Assign) -> None:
        super().__init__(runner, assign)
        self._is_alone = len(self._launch.members) == 1
        self._cause: Failure | None = None
        self._other_is_ready, self._other_has_ended = self._is_alone, False
        self._other_has_saved = self._is_abandoned = False
        self._other_failure: Failure | None = None
        self._checkpoints: list[Checkpoint | None] = [None] * len(self._launch.members)
        if not self._is_alone:
            self._process.after(MUSTER_S, self._call_the_roll)

    def stop(self) -> None:
        self._is_abandoned = True
        self._halt(STOPPED)
        self._step()

    def preempt(self) -> None:
        self._halt(_PREEMPTED)

    def serve(self, link: Link) -> None:
        if self._cause or self._link:
            link.close()
        else:
            self._use(link)

    def _call_the_roll(self) -> None:
        if self._link is None:
            self._halt(_UNMUSTERED)

    def _halt(self, cause: Failure) -> None:
        self._cause = self._cause or cause
        if self._link:
            self._link.send(Stop(self._assign.attempt))
        self._signal()

    def _hear(self, message: Message) -> None:
        if not isinstance(message, Finished):
            self._other_is_ready = True
        elif self._other_has_ended and message.exit:
            self._other_has_saved, self._checkpoints[1] = True, message.exit.checkpoints[1]
        else:
            self._other_ended(message.failure)
        self._step()

    def _parted(self) -> None:
        self._other_has_saved = True
        if not (self._other_has_ended or self._has_begun):
            self._halt(_UNMUSTERED)
        if not self._other_has_ended:
            self._other_ended(_PARTED)
        self._step()

    def _other_ended(self, failure: Failure | None) -> None:
        self._other_has_ended, self._other_failure = True, failure
        if failure:
            self._halt(failure)

    def _step(self) -> None:
        if self._is_over:
            return
        if self._has_ended:
            if self._failure and not self._cause:
                self._halt(self._failure)
            if self._is_abandoned and not self._other_has_ended:
                self._other_has_ended, self._other_failure = True, STOPPED
            if self._link is None or self._other_has_ended:
                self._conclude()
        elif self._is_ready and self._other_is_ready and not (self._has_begun or self._cause):
            self._site.judge.started(self._assign)
            if self._link:
                self._site.timeline.note("gang started", self._process.name, self._assign.task.id)
                self._link.send(Begin(self._process.host, 0))
            self._begin()

    def _conclude(self) -> None:
        failure = self._verdict()
        may_be_retried = failure and failure.code in ("crashed", "lost") and self._assign.task.retries
        if (failure is _PREEMPTED or may_be_retried) and self._has_begun and not self._is_abandoned:
            if self._checkpoints[0] is None:
                self._checkpoints[0] = self._save()
                if self._link:
                    self._link.send(Ready())
            if self._link and not self._other_has_saved:
                return
        self._report(self._finished(failure, tuple(self._checkpoints)))

    def _verdict(self) -> Failure | None:
        ends = (self._failure, self._other_failure)
        if self._cause is _UNMUSTERED or (STOPPED in ends and self._cause in (_PREEMPTED, STOPPED)):
            return self._cause
        return min((one for one in ends if one), key=lambda one: one == STOPPED, default=None)


class Follower(Member):
    def __init__(self, runner: Runner, assign: Assign) -> None:
        super().__init__(runner, assign)
        self._give_up_at = self._process.now + MUSTER_S
        self._said_ready = self._said_ended = self._is_stopping = self._is_abandoned = False
        self._dialled(None)

    def stop(self) -> None:
        self._is_abandoned = True
        self._signal(_PARTED if self._has_begun else STOPPED)
        self._step()

    def _dialled(self, agent: Agent | None) -> None:
        if agent and not self._is_abandoned:
            near, far = self._site.network.connect(self._process, agent.process)
            agent.runner.serve_muster(far, self._assign.attempt)
            self._use(near)
        elif self._is_abandoned or self._process.now >= self._give_up_at:
            self._report(self._finished(_UNMUSTERED))
        else:
            dial = partial(self._site.dial, self._process, self._launch.members[0].node, self._dialled)
            self._process.after(self._random.choice((0.0, 0.25)), dial)

    def _hear(self, message: Message) -> None:
        if isinstance(message, Begin):
            if not (self._has_ended or self._is_abandoned):
                self._begin()
        elif isinstance(message, Stop):
            self._is_stopping = True
            self._signal()
        elif self._link and not self._is_over:
            finished = self._finished(self._failure, (None, self._save() if self._has_begun else None))
            self._link.send(finished)
            self._report(finished)

    def _parted(self) -> None:
        self._is_abandoned = True
        self._signal(_PARTED if self._has_begun else STOPPED)
        self._step()

    def _step(self) -> None:
        if self._is_over or self._link is None:
            return
        if self._has_ended:
            never_ran = not self._has_begun and self._failure == STOPPED and not self._is_stopping
            if not (never_ran or self._said_ended):
                self._said_ended = True
                self._link.send(self._finished(self._failure))
            if never_ran or self._is_abandoned:
                self._report(self._finished(self._failure))
        elif self._is_ready and not self._said_ready:
            self._said_ready = True
            self._link.send(Ready())
