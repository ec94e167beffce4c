"""Carries out what a real member of a gang decides, with made-up processes and links."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from edgesched._errors import STOPPED, Failure, TaskError
from edgesched._protocol.commands import Checkpoint, RankCheckpoint
from edgesched._protocol.wire import Assign, Finished, JoinGang, LogCopied
from edgesched_coordinator.node import gang
from edgesched_coordinator.node import gang_effects as do
from tests.simulator.network import HEARTBEAT_S, Link
from tests.simulator.node.store import Store
from tests.simulator.site import Site
from tests.simulator.timeline import Alarm, Process

if TYPE_CHECKING:
    from tests.simulator.node.agent import Agent

_NO_CHECKPOINT = Failure("data_lost", "cannot restore the checkpoint")
_ENDS = (
    *[gang.End(None, 0)] * 14,
    gang.End(Failure("crashed", "it was killed"), 137),
    gang.End(Failure("exited", "it exited with 1"), 1),
)
_WORK_S = (0.05, 0.5, 1.5, 3.0)
_DISK_S = (0.0, 0.0, 0.02, 0.3)  # to unpack or pack a checkpoint
_SAVE_EVERY_S, _SAVES_WHILE_RUNNING = 0.7, 3
_EXIT_S = (0.001, 0.05, 0.5)
_PROMPT_EXIT_S = 0.5


class Command:
    """One node's part. A checkpoint's size counts the attempts that led to it."""

    def __init__(
        self, site: Site, process: Process, store: Store, assign: Assign, report: Callable[[Finished], None]
    ) -> None:
        assert assign.launch is not None
        self._site, self._process, self._store, self._report = site, process, store, report
        self._assign, self._launch, self._random = assign, assign.launch, site.timeline.random
        self._sources = [assign.launch.checkpoint] if assign.launch.checkpoint else []
        self._progress = sum(source.size_bytes for source in self._sources)
        self._member: Any = gang.member_of(assign, store.cache)
        self._alarm = Alarm(process, partial(self._tell, self._member.wake))
        self._links: dict[int, Link] = {}  # by rank
        self._is_running = self._is_over = False
        self._serial = 0
        site.checker.logs.opened(assign)
        self._tell(self._member.start)

    def stop(self) -> None:
        self._after(_PROMPT_EXIT_S, self._copy_log, LogCopied(self._assign.attempt))
        self._tell(self._member.stop)

    def preempt(self, grace_s: float, protected: bool) -> None:
        self._tell(self._member.preempt, grace_s, protected)

    def save(self) -> None:
        self._store.save(self._next_checkpoint())

    def killed(self) -> None:
        """With its agent, which finds the folder when it starts again."""
        if self._is_running and self._serial:
            self._store.save(self._next_checkpoint(), at_next_start=True)
            self._site.timeline.note("checkpoint left on disk", self._process.host, self._assign.task.id)

    def serve(self, link: Link, rank: int) -> None:
        try:
            self._member.admit(rank)
        except TaskError:
            link.close()
        else:
            self._talk(link, rank)

    def _tell(self, event: Callable[..., list[do.Effect]], *args: object) -> None:
        for effect in event(*args, self._process.now):
            self._carry_out(effect)
        self._alarm.set(self._member.wake_at)

    def _carry_out(self, effect: do.Effect) -> None:
        site, member, random = self._site, self._member, self._random
        match effect:
            case do.Dial():
                site.dial(self._process, self._launch.members[0].node, self._dialled)
            case do.Prepare():
                self._store.need(self._assign.attempt, self._sources)
                self._after(3 * site.network.delay_s() + random.choice(_DISK_S), self._prepare)
            case do.ChooseAddress():
                self._tell(member.address_chosen, dict.fromkeys((0, *self._links), self._process.host), 0)
            case do.Run():
                self._run()
            case do.Terminate() if self._is_running:
                self._after(random.choice(_EXIT_S), self._exit, gang.End(STOPPED, 143))
            case do.Save():
                self._after(random.choice(_DISK_S), self._save)
            case do.Flush():
                self._after(2 * site.network.delay_s(), self._tell, member.flushed)
            case do.Send(rank, message):
                self._links[rank].send(message)
            case do.Report(finished):
                self._is_over = True
                for link in self._links.values():
                    link.close()
                self._copy_log()
                self._report(finished)

    def _after(self, delay_s: float, step: Callable[..., None], *args: object) -> None:
        """A step that is still under way at the report is abandoned."""
        self._process.after(delay_s, lambda: self._is_over or step(*args))

    def _copy_log(self, then: LogCopied | None = None) -> None:
        agent = self._site.agents[self._process.host]
        agent.logs.keep((self._assign.attempt, self._launch.rank), agent.name)
        if then:
            agent.send(then)

    def _dialled(self, agent: Agent | None) -> None:
        if self._is_over:
            return
        if agent is None:
            self._tell(self._member.dial_failed, "no answer")
            return
        near, far = self._site.network.connect(self._process, agent.process)
        self._tell(self._member.connected)
        self._talk(near, 0)
        agent.runner.serve_peer(far, JoinGang(self._assign.attempt, self._launch.rank))

    def _talk(self, link: Link, rank: int) -> None:
        self._links[rank] = link
        link.on_message = partial(self._tell, self._member.received, rank)
        for message in link.unread:
            link.on_message(message)
        on_close = partial(self._tell, self._member.disconnected, rank, "closed")
        if link.closed:
            on_close()
        else:
            link.on_close = on_close
            self._beat(link)

    def _beat(self, link: Link) -> None:
        if not link.closed:
            link.beat(timeout_s=gang.SILENCE_S)
            self._process.after(HEARTBEAT_S, self._beat, link)

    def _prepare(self) -> None:
        if is_ready := self._store.gather(self._sources, self._assign.task.id):
            self._site.checker.member_ready(self._assign)
        self._store.need(self._assign.attempt, ())
        self._tell(self._member.prepared, None if is_ready else _NO_CHECKPOINT)

    def _run(self) -> None:
        self._is_running = True
        self._site.checker.member_started(self._assign)
        work_s = self._random.choice(_WORK_S) / (1 + self._progress)
        work_s = self._site.durations_s.get(self._assign.task.id, work_s)
        self._after(0.0, self._tell, self._member.started)
        if self._assign.task.id not in self._site.durations_s:  # a scenario says when to save
            self._after(_SAVE_EVERY_S, self._save_while_running)
        self._after(work_s, self._exit, self._random.choice(_ENDS))

    def _exit(self, end: gang.End) -> None:
        if self._is_running:
            self._is_running = False
            self._site.checker.member_exited(self._assign, end.failure)
            self._tell(self._member.exited, end)

    def _save(self) -> None:
        self._store.save(owned := self._next_checkpoint())
        self._tell(self._member.saved, owned.saved)

    def _save_while_running(self) -> None:
        if self._is_running:
            self.save()
            if self._serial < _SAVES_WHILE_RUNNING:
                self._after(_SAVE_EVERY_S, self._save_while_running)

    def _next_checkpoint(self) -> RankCheckpoint:
        assign, rank, self._serial = self._assign, self._launch.rank, self._serial + 1
        digest = f"{assign.attempt:028x}{rank:02x}{self._serial:02x}"
        saved = Checkpoint(digest, self._progress + 1, assign.attempt, assign.dispatches, self._serial)
        return RankCheckpoint(assign.service, assign.task.id, rank, saved, assign.fingerprint)
