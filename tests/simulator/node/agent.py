"""A simulated agent: the real cores of `edgesched_coordinator.node`, over a fake network, disk and clock."""

from functools import partial

from edgesched._errors import TaskError, failure_of
from edgesched._protocol import wire
from edgesched._protocol.advert import Device, Profile
from edgesched_coordinator.cluster.election import Ask, Follow, Lead, StepDown
from edgesched_coordinator.node.member import Ending, NameTaken
from edgesched_coordinator.node.records import NodeRecords
from edgesched_coordinator.node.roles import Effect, PeerRoles, RaiseEpoch
from tests.simulator.network import HEARTBEAT_S, Link
from tests.simulator.node.disk import Ledger
from tests.simulator.node.leader import Leader
from tests.simulator.node.logs import Logs
from tests.simulator.node.membership import Membership
from tests.simulator.node.runner import Runner
from tests.simulator.node.serving import Serving
from tests.simulator.site import Site
from tests.simulator.timeline import Alarm, Process

_ANSWER_S = 3.0
_RESTART_S = 1.0
_DATE_S = 1.8e9
_GIB = 1 << 30


class Agent:
    def __init__(self, site: Site, name: str) -> None:
        timeline = site.timeline
        self.site = site
        self.name = name
        self.process = process = Process(timeline, name, name)
        self.disk = disk = site.disks[name]
        self._date_s = _DATE_S + self._wall_clock_error_s()
        self.profile = profile = _profile(
            name, self.wall_s, timeline.now, site.gpus[name], site.gpu_bytes[name]
        )
        self.records = NodeRecords(disk.records, disk.epoch, self._save_soon)
        self.ledger = Ledger(process, disk, site.checker.disk_changed)
        self.logs = Logs(site, process)
        self.runner = Runner(site, process, profile, self.send)
        self.serving = Serving(site, process, profile, self.runner, self.send)
        self.leader: Leader | None = None
        self.has_followed = False
        named = [(other,) for other in site.names]
        self.roles = PeerRoles(lambda: self.profile, self.records, named, process.now, founding=False)
        self._alarm = Alarm(process, lambda: self.carry_out(self.roles.wake(process.now)))
        self._membership: Membership | None = None
        self._role = 0  # rises with each new role, which cancels what the last one had begun
        self._role_began_at = 0.0
        self._saving = False
        site.agents[name] = self
        site.dark.discard(name)
        self._alarm.set(self.roles.wake_at)
        process.after(HEARTBEAT_S, self._beat)

    @property
    def wall_s(self) -> float:
        return self._date_s + self.site.timeline.now

    def crash(self, *, power: bool) -> None:
        self.ledger.crash()
        self.process.end()
        self.site.checker.dead_boots.add(self.profile.boot)
        del self.site.agents[self.name]
        if power:
            self.site.dark.add(self.name)
        else:
            self.runner.killed()
        for link in [link for link in self.site.network.links if link.process is self.process]:
            if power:
                link.vanish()
            else:
                link.close()

    def send(self, message: wire.Message) -> None:
        """To the coordinator, if there is one."""
        if self._membership:
            self._membership.link.send(message)

    def carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case Ask(peer):
                    self.site.dial(self.process, peer[0], partial(self._ask, peer))
                case Follow(peer):
                    self._end_role()
                    self._join(self._role, peer)
                case Lead(epoch):
                    self._end_role()
                    what = "failover" if self.has_followed else "claim"
                    self.site.timeline.note(what, self.name, f"epoch {epoch}")
                    self.leader = Leader(self, epoch)
                    self._join(self._role, self.profile.addresses)
                case RaiseEpoch(epoch):
                    self.leader.raise_epoch(epoch)
                case StepDown(successor):
                    self.site.checker.stepped_down(self.name, successor[0])
                    self.leader.close(successor)
                    self.leader = None
        self._alarm.set(self.roles.wake_at)

    def _wall_clock_error_s(self) -> float:
        timeline = self.site.timeline
        if timeline.chance(0.7):
            return 0.0
        timeline.note("wrong wall clock", self.name)
        return timeline.random.uniform(-1e9, 1e9)

    def _save_soon(self) -> None:
        if not self._saving:
            self._saving = True
            self.process.after(2 * self.disk.sync_s, self._save)

    def _save(self) -> None:
        if self.disk.full:
            self.process.after(5.0, self._save)
        else:
            self._saving = False
            self.disk.records, self.disk.epoch = self.records.registry.records(), self.records.epoch

    def _beat(self) -> None:
        if self.leader:
            self.leader.beat()
        if self._membership:
            self._membership.beat()
        self.process.after(HEARTBEAT_S, self._beat)

    def _ask(self, peer: wire.Addresses, other: "Agent | None") -> None:
        network, timeline = self.site.network, self.site.timeline
        waiting = True

        def answered(status: wire.PeerStatus | None) -> None:
            nonlocal waiting
            if waiting:
                waiting = False
                self.carry_out(self.roles.answered(peer, status, self.process.now))

        def answer(other: Agent, ours: wire.PeerStatus) -> None:
            theirs = other.roles.status(other.process.now)
            other.carry_out(other.roles.asked_by(ours, other.process.now))
            if (other.name, self.name) in network.cut or timeline.chance(network.loss):
                timeline.counts["probe vanished"] += 1
            else:
                timeline.at(timeline.now + network.delay_s(), self.process, answered, theirs)

        if other is None:
            return answered(None)
        ours = self.roles.status(self.process.now)
        timeline.at(timeline.now + network.delay_s(), other.process, answer, other, ours)
        return self.process.after(_ANSWER_S, answered, None)

    def _end_role(self) -> None:
        self._role += 1
        self._role_began_at = self.process.now
        if self._membership:
            self._leave()

    def _leave(self) -> Ending:
        membership, self._membership = self._membership, None
        membership.link.close()
        return membership.member.leave()

    def _join(self, role: int, peer: wire.Addresses) -> None:
        if role != self._role:
            return
        if self.leader:
            self._dialled(role, peer, self)
        else:
            self.site.dial(self.process, peer[0], partial(self._dialled, role, peer))

    def _dialled(self, role: int, peer: wire.Addresses, other: "Agent | None") -> None:
        if role != self._role:
            return
        if other is None:
            self._ended(peer, Ending())
            return
        near, far = self.site.network.connect(self.process, other.process)
        near.on_close = partial(self._on_close, role, peer)
        self._membership = Membership(self, near)
        if other is self:
            self._serve_join(far, self._membership.join())
        else:
            far.on_message = partial(other._serve_join, far)
            near.send(self._membership.join())

    def _serve_join(self, link: Link, opening: tuple[wire.Join, list[wire.Running]]) -> None:
        """As the agent's listener does."""
        try:
            if self.leader:
                return self.leader.admit(link, *opening)
            link.send(wire.Moved(self.roles.status(self.process.now).leader))
        except TaskError as error:
            self.site.timeline.note("name still taken", self.name, link.peer.process.name)
            link.send(wire.Refused(failure_of(error)))
        return link.close()

    def _on_close(self, role: int, peer: wire.Addresses) -> None:
        if role == self._role:
            self._ended(peer, self._leave())

    def _ended(self, peer: wire.Addresses, ending: Ending) -> None:
        now, timeline = self.process.now, self.site.timeline
        try:
            pause_s = ending.rejoin_in_s(now - self._role_began_at, coordinating=self.leader is not None)
        except NameTaken:  # the agent exits, and its service manager starts it again
            timeline.note("gave up its name", self.name)
            self.crash(power=False)
            self.site.checker.trouble([self.name], timeline.now + _RESTART_S)
            timeline.at(timeline.now + _RESTART_S, None, Agent, self.site, self.name)
            return
        if pause_s is None:
            self.carry_out(self.roles.lost(ending, now))
        else:
            self.process.after(pause_s, self._join, self._role, peer)


def _profile(name: str, started_at: float, now: float, gpus: int, gpu_bytes: int) -> Profile:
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
            *(
                Device(f"{name}/gpu{index}", "gpu", "gpu", gpu_bytes, opencl=True, vendor="nvidia")
                for index in range(gpus)
            ),
        ),
        functions=("f",),
        providers=("CUDA", "CPU"),
    )
