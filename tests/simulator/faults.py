"""The things that go wrong. Each one ends by itself, but for the loss of a node for good."""

from collections import Counter
from collections.abc import Callable

from tests.simulator.network import Path
from tests.simulator.node.agent import Agent
from tests.simulator.node.disk import Disk
from tests.simulator.operator import Operator
from tests.simulator.site import Site

_DURATIONS_S = (0.05, 0.3, 1.0, 2.0, 3.0, 4.5)
_FORGET_S = (0.05, 0.5, 1.0)


class Faults:
    def __init__(self, site: Site) -> None:
        self.over_at = 0.0
        self.destroyed = False
        self.gone: str | None = None  # the node that is lost for good, until another box takes its name
        self._site = site
        self._timeline = site.timeline
        self._random = site.timeline.random
        self._of_one_node = [self._kill, self._power_cut, self._stall, self._suspend, self._isolate]
        self._all = [
            *self._of_one_node,
            *(self._kill, self._split, self._split, self._one_way, self._wall, self._reset, self._loss),
            *(self._blackout, self._slow_disk, self._full_disk, self._destroy),
            *(self._failing_disk, self._damage),
        ]

    def strike(self) -> None:
        """Any fault."""
        victim = self._victim()
        self._inflict(self._random.choice(self._all), victim)

    def split_for_long(self) -> None:
        """For long enough that each side can deploy a model."""
        self._isolate(self._victim(), 2 * _DURATIONS_S[-1])

    def lose_for_good(self) -> None:
        """An operator then forgets the node, wherever it is still known, and so on both sides of a split."""
        if agent := self._site.agents.get(name := self._victim()):
            self._timeline.note("fault: node lost for good", name)
            self.gone = name
            agent.crash(power=True)
            self._site.replace_disk(name)
            self._keep_forgetting(name)

    def replace_node(self) -> None:
        name, self.gone = self.gone, None
        self._timeline.note("forgotten node replaced", name)
        Agent(self._site, name)

    def _keep_forgetting(self, name: str) -> None:
        if self.gone:
            Operator(self._site).forget(name, via=self._victim())
            again_at = self._timeline.now + self._random.choice(_FORGET_S)
            self._site.checker.trouble([name], again_at)
            self._timeline.at(again_at, None, self._keep_forgetting, name)

    def _victim(self) -> str:
        """Coordinators get more than their share."""
        leaders = [name for name, agent in self._site.agents.items() if agent.leader]
        return self._random.choice(leaders if leaders and self._timeline.chance(0.5) else self._site.names)

    def flap(self, victim: str) -> None:
        self._timeline.counts["flap"] += 1
        self._inflict(self._random.choice(self._of_one_node), victim)

    def _inflict(self, fault: Callable[[str, float], None], victim: str) -> None:
        fault(victim, self._random.choice(_DURATIONS_S) * self._random.uniform(0.7, 1.3))

    def _lasts(self, what: str, names: list[str], seconds: float, end: Callable[[], object]) -> None:
        until = self._timeline.now + seconds
        self._timeline.note(f"fault: {what}", "".join(names), f"for {seconds:.2f} s")
        self._site.checker.trouble(names, until)
        self._timeline.at(until, None, end)
        self.over_at = max(self.over_at, until)

    def _crash(self, what: str, name: str, seconds: float, *, power: bool) -> None:
        if agent := self._site.agents.get(name):
            agent.crash(power=power)
            self._lasts(what, [name], seconds, lambda: Agent(self._site, name))

    def _kill(self, name: str, seconds: float) -> None:
        self._crash("kill", name, seconds, power=False)

    def _power_cut(self, name: str, seconds: float) -> None:
        self._crash("power cut", name, seconds, power=True)

    def _blackout(self, _: str, seconds: float) -> None:
        self._timeline.note("fault: power cut of all nodes", "")
        for name in self._site.names:
            self._power_cut(name, seconds * self._random.uniform(0.2, 1.0))

    def _destroy(self, name: str, seconds: float) -> None:
        site = self._site
        if not self.destroyed and name in site.agents:
            self.destroyed = True
            self._crash("disk destroyed", name, seconds, power=True)
            site.replace_disk(name)

    def _stall(self, name: str, seconds: float, *, suspended: bool = False) -> None:
        if (agent := self._site.agents.get(name)) and agent.process.running:
            agent.process.stall(seconds, suspended=suspended)
            self._lasts("suspend" if suspended else "stall", [name], seconds, lambda: None)

    def _suspend(self, name: str, seconds: float) -> None:
        self._stall(name, seconds, suspended=True)

    def _cut(self, what: str, side: list[str], paths: list[Path], seconds: float) -> None:
        if paths:
            self._site.network.cut.update(paths)
            self._site.checker.trouble(
                {name for path in paths for name in path}, self._timeline.now + seconds
            )
            self._lasts(what, side, seconds, lambda: self._site.network.mend(paths))

    def _outward(self, side: list[str]) -> list[Path]:
        return [(one, other) for one in side for other in self._site.names if other not in side]

    def _side_of(self, name: str) -> list[str]:
        return [other for other in self._site.names if other == name or self._timeline.chance(0.3)]

    def _partition(self, side: list[str], seconds: float) -> None:
        paths = self._outward(side)
        self._cut("partition", side, paths + [(other, one) for one, other in paths], seconds)

    def _isolate(self, name: str, seconds: float) -> None:
        self._partition([name], seconds)

    def _split(self, name: str, seconds: float) -> None:
        self._partition(self._side_of(name), seconds + 1.5)

    def _one_way(self, name: str, seconds: float) -> None:
        paths = [path for path in self._outward([name]) if self._timeline.chance(0.7)]
        if self._timeline.chance(0.5):
            paths = [(other, one) for one, other in paths]
        self._cut("one-way partition", [name], paths, seconds)

    def _wall(self, name: str, seconds: float) -> None:
        """As a firewall does: the node can call out, and no one can call it."""
        network, paths = self._site.network, Counter((other, one) for one, other in self._outward([name]))

        def lift() -> None:
            network.walled -= paths

        network.walled += paths
        self._site.checker.trouble(self._site.names, self._timeline.now + seconds)
        self._lasts("firewall", [name], seconds, lift)
        self._reset(name, 0.0)

    def _reset(self, name: str, _: float) -> None:
        for link in list(self._site.network.links):
            if link.process.name == name != link.peer.process.name and self._timeline.chance(0.6):
                link.sever()
                self._lasts("connection reset", [name], 0.0, lambda: None)

    def _loss(self, _: str, seconds: float) -> None:
        network = self._site.network
        network.loss = 0.2
        self._lasts("packet loss", self._site.names, seconds, lambda: setattr(network, "loss", 0.0))

    def _slow_disk(self, name: str, seconds: float) -> None:
        disk = self._site.disks[name]
        disk.sync_s = self._random.choice((0.3, 1.5))
        self._lasts("slow disk", [name], seconds, lambda: setattr(disk, "sync_s", disk.usual_sync_s))

    def _full_disk(self, name: str, seconds: float) -> None:
        disk = self._site.disks[name]
        disk.full = True
        self._lasts("full disk", [name], seconds, lambda: setattr(disk, "full", False))

    def _failing_disk(self, name: str, seconds: float) -> None:
        """With a reset, so that the node may have to offer its ledger meanwhile."""
        disk = self._site.disks[name]
        disk.failing = True
        self._lasts("failing disk", [name], seconds, lambda: setattr(disk, "failing", False))
        self._reset(name, 0.0)

    def _damage(self, name: str, _: float) -> None:
        """The ledger's next use finds rows lost. That counts as the one loss that two copies allow for."""
        disk = self._site.disks[name]

        def lose_rows() -> None:
            lost = Disk(self._timeline, name)
            lost.is_real = False
            for table in (disk.ledger.tasks, disk.ledger.results):
                for key in [key for key in table if self._timeline.chance(0.5)]:
                    del table[key]
                    disk.ledger.read.pop(key, None)
            lost.rows = {key: row for key, row in disk.index().items() if row}
            self._site.checker.disks.append(lost)
            if self._timeline.chance(0.5):
                self._site.lose_votes(name)
            self._site.checker.trouble([name], self._timeline.now)

        if not self.destroyed:
            self.destroyed, disk.damage = True, lose_rows
            self._lasts("damaged ledger", [name], 0.0, lambda: None)
