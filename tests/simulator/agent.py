"""An agent's part in the election and as a member, as `succession.py` and `membership.py` play it."""

from collections import deque
from functools import partial

from edgesched._protocol import wire
from edgesched._protocol.advert import Advert, Device, Load, Profile
from edgesched._protocol.records import Member, Record
from edgesched_coordinator.cluster.election import (
    RETRY_S,
    TICK_S,
    Ask,
    Effect,
    Election,
    Follow,
    Lead,
    StepDown,
)
from edgesched_coordinator.cluster.registry import Registry
from tests.simulator.disk import Ledger
from tests.simulator.leader import Leader
from tests.simulator.network import Link
from tests.simulator.runner import Runner
from tests.simulator.site import Site
from tests.simulator.timeline import Process

_LISTEN_S = 0.5
_ANSWER_S = 3.0
_WELCOME_S = 5.0
_NAME_AGAIN_S = 0.2
_GIB = 1 << 30


class Agent:
    def __init__(self, site: Site, name: str) -> None:
        timeline = site.timeline
        self.site = site
        self.name = name
        self.process = process = Process(timeline, name, name)
        self.disk = disk = site.disks[name]
        self.profile = profile = _profile(
            name, timeline.now + self._wall_clock_error_s(), timeline.now, site.gpus[name]
        )
        self.registry = Registry(disk.records)
        self.epoch = disk.epoch
        self.ledger = Ledger(process, disk, site.judge.disk_changed)
        self.runner = Runner(site, process, profile, self._send)
        self.leader: Leader | None = None
        self.has_followed = False
        self.election = Election(
            boot=profile.boot,
            started_at=profile.started_at,
            coordinates=True,
            addresses=profile.addresses,
            epoch=disk.epoch,
            now=process.now,
            listen_s=_LISTEN_S,
        )
        self._membership: _Membership | None = None
        self._role = 0  # rises with each new role, which cancels what the last one had begun
        self._timer = 0
        self._saving = False
        for known in self.registry.profiles():
            self.election.learn(known.addresses, known.boot)
        for other in site.names:
            self.election.learn((other,))
        site.agents[name] = self
        site.dark.discard(name)
        process.after(0.0, self._tick, 0)

    def crash(self, *, power: bool) -> None:
        self.ledger.crash()
        self.process.end()
        self.site.judge.crashed_at[self.name] = self.site.timeline.now
        del self.site.agents[self.name]
        if power:
            self.site.dark.add(self.name)
        for link in [link for link in self.site.network.links if link.process is self.process]:
            if power:
                link.vanish()
            else:
                link.close()

    def merge(self, records: tuple[Record, ...]) -> None:
        if news := self.registry.merge(records):
            self._save_soon()
            for record in news:
                if isinstance(record.value, Member) and (profile := record.value.profile):
                    self.election.learn(profile.addresses, profile.boot)
            if self.leader:
                self.leader.on_records(news)

    def see_epoch(self, epoch: int) -> None:
        if epoch > self.epoch:
            self.epoch = epoch
            self._save_soon()

    def apply(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Ask(peer):
                    self.site.dial(self.process, peer[0], partial(self._ask, peer))
                case Follow(peer):
                    self._end_role()
                    self._follow(self._role, peer)
                case Lead(epoch):
                    self.see_epoch(epoch)
                    if self.leader:
                        self.leader.raise_epoch(epoch)
                    else:
                        self._lead(epoch)
                case StepDown(successor):
                    self.site.judge.stepped_down(self.name, successor[0])
                    if self.leader:
                        self.leader.close(successor)
                        self.leader = None

    def _wall_clock_error_s(self) -> float:
        timeline = self.site.timeline
        if timeline.chance(0.7):
            return 0.0
        timeline.note("wrong wall clock", self.name)
        return timeline.random.uniform(-1e9, 1e9)

    def _send(self, message: wire.Message) -> None:
        if self._membership:
            self._membership.link.send(message)

    def _save_soon(self) -> None:
        if not self._saving:
            self._saving = True
            self.process.after(2 * self.disk.sync_s, self._save)

    def _save(self) -> None:
        if self.disk.full:
            self.process.after(5.0, self._save)
        else:
            self._saving = False
            self.disk.records, self.disk.epoch = self.registry.records(), self.epoch

    def _tick(self, timer: int) -> None:
        if timer != self._timer:
            return
        if effects := self.election.tick(self.process.now):
            self.apply(effects)
        if self.leader:
            self.leader.tick()
        elif self._membership and self._membership.welcomed:
            self._membership.link.beat()
        self.process.after(RETRY_S if self.election.role == "seeking" else TICK_S, self._tick, timer)

    def _ask(self, peer: wire.Addresses, other: "Agent | None") -> None:
        network, timeline = self.site.network, self.site.timeline
        waiting = True

        def answered(standing: wire.PeerStatus | None) -> None:
            nonlocal waiting
            if waiting:
                waiting = False
                self.apply(self.election.answered(peer, standing, self.process.now))

        def answer(other: Agent, ours: wire.PeerStatus) -> None:
            theirs = other.election.standing(other.process.now)
            other.apply(other.election.asked_by(ours, other.process.now))
            if (other.name, self.name) in network.cut or timeline.chance(network.loss):
                timeline.counts["probe vanished"] += 1
            else:
                timeline.at(timeline.now + network.delay_s(), self.process, answered, theirs)

        if other is None:
            return answered(None)
        ours = self.election.standing(self.process.now)
        timeline.at(timeline.now + network.delay_s(), other.process, answer, other, ours)
        return self.process.after(_ANSWER_S, answered, None)

    def _end_role(self) -> None:
        self._role += 1
        if membership := self._membership:
            self._membership = None
            membership.link.close()
            self.runner.disown()

    def _lead(self, epoch: int) -> None:
        self._end_role()
        self.site.timeline.note("failover" if self.has_followed else "claim", self.name, f"epoch {epoch}")
        self.leader = Leader(self, epoch)
        near, far = self.site.network.connect(self.process, self.process)
        self._membership = _Membership(self, near)
        self.leader.admit(far, *self._join_messages())

    def _follow(self, role: int, peer: wire.Addresses) -> None:
        if role == self._role:
            self.site.dial(self.process, peer[0], partial(self._join, role, peer))

    def _join(self, role: int, peer: wire.Addresses, other: "Agent | None") -> None:
        if role != self._role:
            return
        if other is None:
            self._lost((), joined=False)
            return
        near, far = self.site.network.connect(self.process, other.process)
        far.on_message = partial(other._serve_join, far)
        membership = self._membership = _Membership(self, near)
        near.on_close = partial(self._on_left, membership, peer)
        near.send(self._join_messages())
        self.process.after(_WELCOME_S, membership.give_up_unless_welcomed)

    def _serve_join(self, link: Link, opening: tuple[wire.Join, list[wire.Running]]) -> None:
        if self.leader:
            self.leader.admit(link, *opening)
        else:
            link.send(wire.Moved(self.election.standing(self.process.now).leader))
            link.close()

    def _join_messages(self) -> tuple[wire.Join, list[wire.Running]]:
        running = self.runner.attempts.report(self.process.now)
        stock, advert = self.runner.store.inventory(), Advert(self.profile, Load())
        records = self.registry.records()
        seen = self.runner.attempts.seen()
        join = wire.Join(advert, self.epoch, records, stock.holdings, stock.blobs, (), len(running), seen)
        return join, running

    def _on_left(self, membership: "_Membership", peer: wire.Addresses) -> None:
        if membership is self._membership:
            self._end_role()
            if membership.refused:
                self.process.after(_NAME_AGAIN_S, self._follow, self._role, peer)
            else:
                self._lost(membership.successor, joined=membership.welcomed)

    def _lost(self, successor: wire.Addresses, *, joined: bool) -> None:
        self.apply(self.election.lost(self.process.now, successor=successor, joined=joined))
        self._timer += 1
        self.process.after(RETRY_S / 2, self._tick, self._timer)


class _Membership:
    def __init__(self, agent: Agent, link: Link) -> None:
        self.link = link
        self.welcomed = self.refused = False
        self.successor: wire.Addresses = ()
        self._agent = agent
        self._next_page: int | None = 0
        self._for_ledger: deque[wire.More | wire.Commit | wire.Release] = deque()
        self._busy = False
        link.on_message = self._on_message

    def give_up_unless_welcomed(self) -> None:
        if not self.welcomed:
            self.link.abort()

    def _on_message(self, message: wire.Message) -> None:
        agent = self._agent
        match message:
            case wire.Commit() | wire.More() | wire.Release():
                self._for_ledger.append(message)
                agent.site.judge.ledger_queue(agent.name, self._for_ledger)
                self._work()
            case wire.Assign():
                agent.runner.assign(message)
            case wire.Stop(attempt):
                agent.runner.stop(attempt)
            case wire.Preempt(attempt, grace_s):
                agent.runner.preempt(attempt, grace_s)
            case wire.Keep():
                agent.runner.store.keep(message)
            case wire.Settled(attempts):
                agent.runner.attempts.settle(attempts)
            case wire.Discard(ref, digest):
                agent.runner.store.discard(ref, digest)
            case wire.Records(records):
                agent.merge(records)
            case wire.Welcome(coordinator, epoch):
                agent.has_followed |= coordinator != agent.name
                agent.election.welcomed(epoch)
                agent.see_epoch(epoch)
                if not self.welcomed:
                    self.welcomed = True
                    self._on_message(wire.More())
            case wire.Moved(addresses):
                self.successor = addresses
                self.link.close()
            case wire.Refused():
                self.refused = True

    def _work(self) -> None:
        if self._busy or self.link.closed or not self._for_ledger:
            return
        request, ledger = self._for_ledger.popleft(), self._agent.ledger
        self._busy = True
        if self._next_page is not None:  # whatever comes during the offer is taken for More
            ledger.page(self._next_page, self._offer)
        else:
            assert not isinstance(request, wire.More)
            ledger.write(request, partial(self._written, request))

    def _offer(self, rows: tuple[wire.Row, ...], next_page: int | None) -> None:
        self._next_page, self._busy = next_page, False
        self.link.send(wire.Offer(rows, last=next_page is None))
        self._work()

    def _written(self, request: wire.Commit | wire.Release, problem: str | None) -> None:
        if isinstance(request, wire.Commit):
            self.link.send(wire.Committed(request.number, problem))
        self._busy = False
        self._work()


def _profile(name: str, started_at: float, now: float, gpus: int) -> Profile:
    return Profile(
        name=name,
        boot=f"{name}@{now:.6f}",
        started_at=started_at,
        version="0",
        addresses=(name,),
        mqtt_port=0,
        coordinates=True,
        cpus=2,
        memory_bytes=4 * _GIB,
        devices=(
            Device(f"{name}/cpu0", "cpu", "Cortex", 4 * _GIB),
            *(Device(f"{name}/gpu{index}", "gpu", "gpu", 0) for index in range(gpus)),
        ),
        functions=("f",),
    )
