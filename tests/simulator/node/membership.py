"""Drives the member's core over one simulated link."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from edgesched._protocol import wire
from edgesched._protocol.advert import Advert, Load
from edgesched_coordinator.node.ledger_holder import (
    Disconnect,
    Read,
    ReadPage,
    Reopen,
    Tidy,
    Unreadable,
    Write,
)
from edgesched_coordinator.node.member import Beat, Effect, Joined, Member, Transfer
from edgesched_coordinator.node.voter import CastVotes
from tests.simulator.network import Link

if TYPE_CHECKING:
    from tests.simulator.node.agent import Agent


class Membership:
    def __init__(self, agent: Agent, link: Link) -> None:
        runner = agent.runner
        self.member = Member(
            agent.name, agent.records, runner.store.cache, runner, agent.serving, agent.process.now
        )
        self.link = link
        self._agent = agent
        link.on_message = self._on_message

    def join(self) -> tuple[wire.Join, list[wire.Running]]:
        agent = self._agent
        return self.member.join(
            Advert(agent.profile, Load(disk_free_bytes=1 << 36)),
            (),
            (),
            agent.site.votes[agent.name].id,
            agent.process.now,
        )

    def beat(self) -> None:
        self._carry_out(self.member.beat(self._agent.process.now))

    def _on_message(self, message: wire.Message) -> None:
        self._carry_out(self.member.received(message))
        self._agent.site.checker.ledger_queue(self._agent.name, self.member.ledger.waiting)

    def _cast(self, answers: list[wire.Voted]) -> None:
        for claim in filter(None, (answer.granted for answer in answers)):
            self._agent.site.checker.granters[claim.attempt.number].add(self._agent.name)
        self._carry_out(self.member.votes.cast(answers))

    def _carry_out(self, effects: Sequence[Effect]) -> None:
        agent, link = self._agent, self.link
        for effect in () if link.closed else effects:
            match effect:
                case Beat():
                    link.beat()
                case wire.Message():
                    link.send(effect)
                case Write() | Read() | ReadPage() | Tidy() | Reopen():
                    agent.ledger.do(effect, self.member.ledger, self._carry_out)
                case CastVotes(votes):
                    agent.site.votes[agent.name].cast(agent.process, votes, self._cast)
                case Transfer(wire.Keep() as keep):
                    agent.runner.store.keep(keep)
                case Transfer(wire.Measure(peer)) if agent.site.network.can_dial(agent.name, peer.node):
                    link.send(wire.Measured(peer.node, agent.site.network.rtt_ms, None))
                case Transfer(wire.Neighbours() as neighbours):
                    agent.logs.set_neighbours(neighbours)
                case Joined(_, by_another):
                    agent.has_followed |= by_another
                case Unreadable(str()):
                    agent.site.timeline.counts["ledger unreadable"] += 1
                case Disconnect():
                    link.abort()
