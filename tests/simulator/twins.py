"""A service that gives one id to a different task on each side of a split, and then names that id."""

from edgesched._spec.task import Arg, Task
from tests.simulator.client import Client
from tests.simulator.node.disk import TWIN
from tests.simulator.site import Site

_GATE_S = 5.0
_MOST_SIDES = 3


class Twins:
    def __init__(self, site: Site, clients: list[Client]) -> None:
        self._site, self._clients = site, clients
        self._hosts: list[str] = []

    def submit_if_split(self) -> None:
        """Called often. A reader waits for its gate too, so that it often starts after the sides have met."""
        site, chance = self._site, self._site.timeline.chance
        leaders = [name for name, agent in site.agents.items() if agent.leader and agent.process.running]
        for host in leaders if len(leaders) > 1 else ():
            if host in self._hosts or (side := len(self._hosts)) == _MOST_SIDES:
                continue
            self._hosts.append(host)
            self._clients.append(client := Client(site, f"w{side}", "W", [], host))
            client.submit(Task(TWIN, "function", "f", priority=side))
            site.durations_s[gate := f"gate{side}"] = _GATE_S
            client.submit(Task(gate, "function", "f"))
            args, after = (Arg("in", None, None, ref=f"{TWIN}/0"),), (gate,) * chance(0.8)
            client.submit(Task(f"reader{side}", "function", "f", args=args, after=after, durable=chance(0.8)))
