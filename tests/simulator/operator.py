"""An operator, who applies policies, changes a service and drains nodes at whichever coordinator answers."""

from msgspec.structs import replace

from edgesched._protocol.records import Drain, Member, Rules, Service
from edgesched._spec.policy import Account, Policy
from tests.simulator.site import Site

ACCOUNTS = ("default/one", "default/two", "default")


class Operator:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._random = site.timeline.random

    def act(self) -> None:
        if self._site.timeline.chance(0.3):
            return self.apply_policy()
        name = self._random.choice(self._site.names)
        self.publish("drain", Drain(name, True))
        undrain_at = self._site.timeline.now + self._random.choice((0.3, 1.0, 3.0))
        return self._site.timeline.at(undrain_at, None, self.publish, "undrain", Drain(name, False))

    def apply_policy(self) -> None:
        choice = self._random.choice
        share = choice((0.1, 0.5, 0.75))
        accounts = {
            "default": Account(),
            ACCOUNTS[0]: Account(share=share, max_devices=choice((None, None, 2.0))),
            ACCOUNTS[1]: Account(share=1 - share),
        }
        policy = Policy(
            window_s=choice((4.0, 20.0, 60.0)),
            max_min_runtime_s=choice((0.3, 1.0, 5.0)),
            grace_s=choice((0.0, 0.5)),
            accounts=accounts,
        )
        self.publish("policy applied", Rules(policy))

    def change_service(self) -> None:
        """At every coordinator, so that the sides of a split disagree."""
        for agent in list(self._site.agents.values()):
            if not (agent.leader and agent.process.running):
                continue
            known = agent.leader.registry.service("spare")
            rights = self._random.choice(((), ("source",), ("command",), ("source", "command")))
            if known is None or known.revoked:
                service = Service("spare", "default", rights, f"{self._random.getrandbits(64):x}", "")
            else:
                service = replace(known, rights=rights, revoked=self._site.timeline.chance(0.3))
            self.publish("service changed", service, via=agent.name)

    def undrain_all(self) -> None:
        """An earlier word to undrain may have found no coordinator, or have lost in a merge."""
        for agent in list(self._site.agents.values()):
            for name in sorted(agent.leader.inside.cluster.drains) if agent.leader else ():
                self.publish("undrain", Drain(name, False))

    def forget(self, name: str, via: str) -> None:
        """As the command does, it needs a coordinator that knows of the node and does not see it up."""
        leader = (agent := self._site.agents.get(via)) and agent.process.running and agent.leader
        if leader and leader.registry.profile(name) and name not in leader.members:
            self._site.checker.forgotten.add(name)
            self.publish("forget", Member(name, None), via)

    def publish(self, what: str, value: Rules | Drain | Member | Service, via: str | None = None) -> None:
        """At any coordinator, or only at the one on the node `via`."""
        agents = [agent for name, agent in self._site.agents.items() if via in (None, name)]
        if leaders := [agent.leader for agent in agents if agent.leader and agent.process.running]:
            self._site.timeline.note(what, "operator", value.name)
            self._random.choice(leaders).record(value)
