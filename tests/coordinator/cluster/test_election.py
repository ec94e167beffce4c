"""Elections as stories: agents, the pairs that cannot reach each other, and time."""

import random

import pytest

from edgesched_coordinator.cluster.election import ASKS_AT_ONCE, Ask, Election, Follow, Lead, StepDown

STEP_S = 0.02


class Story:
    def __init__(self, names, *, bystanders=""):
        self.now = 0.0
        self.names = list(names)
        self.bystanders = bystanders
        self.agents = {}
        self.boots = {}
        self.leader_of = {}
        self.cut = set()  # (caller, callee)
        self.frozen = set()
        self.claims = []
        self.asks = 0
        self._due = []
        for name in self.names:
            self.start(name)

    def start(self, name):
        self.now += 0.001
        self.boots[name] = f"{name}@{self.now}"
        self.agents[name] = agent = Election(
            boot=self.boots[name],
            started_at=self.now,
            coordinates=name not in self.bystanders,
            addresses=(name,),
            epoch=0,
            now=self.now,
        )
        for other in self.names:
            agent.learn((other,))

    def kill(self, name):
        del self.agents[name]
        self.leader_of.pop(name, None)

    def split(self, one, other):
        self.cut |= {pair for a in one for b in other for pair in ((a, b), (b, a))}

    def run(self, seconds):
        for _ in range(round(seconds / STEP_S)):
            self.now += STEP_S
            due, self._due = self._due, []
            for name, agent, effect, until in due:
                if self.agents.get(name) is agent:
                    self._deliver(name, agent, effect, until)
            for name, agent in self.agents.items():
                leader = self.leader_of.get(name)
                if leader and not self._serves(leader, name):
                    del self.leader_of[name]
                    self._do(name, agent.lost(self.now))
                if name not in self.frozen:
                    group = frozenset(self.boots[n] for n in self.followers(name))
                    self._do(name, agent.group_changed(group) + agent.tick(self.now))
        return self

    def followers(self, name):
        return [other for other, leader in self.leader_of.items() if leader == name]

    def groups(self):
        leaders = [n for n, agent in self.agents.items() if agent.role == "leading" and n not in self.frozen]
        return {name: "".join(sorted(self.followers(name))) for name in leaders}

    def _reaches(self, name, other):
        return other in self.agents and other not in self.frozen and (name, other) not in self.cut

    def _serves(self, leader, name):
        return self._reaches(name, leader) and self.agents[leader].role == "leading"

    def _do(self, name, effects):
        for effect in effects:
            if isinstance(effect, Lead):
                self.claims.append((name, effect.epoch))
            elif not isinstance(effect, StepDown):
                self.asks += isinstance(effect, Ask)
                self._due.append((name, self.agents[name], effect, self.now + 3))

    def _deliver(self, name, agent, effect, until):
        (other,) = effect.peer
        if other in self.agents and not self._reaches(name, other) and self.now < until:
            self._due.append((name, agent, effect, until))  # silence, where a dead agent's port refuses
        elif isinstance(effect, Follow):
            if self._serves(other, name):
                self.leader_of[name] = other
                agent.welcomed(self.agents[other].epoch)
            else:
                self._do(name, agent.lost(self.now, joined=False))
        elif self._reaches(name, other):
            answer = self.agents[other].status(self.now)
            self._do(other, self.agents[other].asked_by(agent.status(self.now), self.now))
            self._do(name, agent.answered(effect.peer, answer, self.now))
        else:
            self._do(name, agent.answered(effect.peer, None, self.now))


def test_agents_that_start_together_make_one_claim():
    story = Story("abc").run(1)
    assert story.groups() == {"a": "bc"} and story.claims == [("a", 1)]


def test_the_next_senior_takes_over_from_a_dead_coordinator_at_once():
    story = Story("abcd").run(1)
    story.kill("a")
    assert story.run(0.3).groups() == {"b": "cd"}
    assert story.claims == [("a", 1), ("b", 2)]


def test_a_frozen_coordinator_is_replaced_and_follows_when_it_wakes():
    story = Story("abc").run(1)
    story.frozen = {"a"}
    assert story.run(0.7).groups() == {"b": "c"}
    story.run(1).frozen = set()
    assert story.run(4).groups() == {"b": "ac"}


def test_a_restarted_coordinator_joins_its_successor():
    story = Story("abc").run(1)
    story.kill("a")
    story.run(1).start("a")
    assert story.run(1).groups() == {"b": "ac"}


def test_each_side_of_a_split_has_a_coordinator_and_the_larger_stays():
    story = Story("abcde").run(1)
    story.split("ab", "cde")
    assert story.run(3).groups() == {"a": "b", "c": "de"}
    story.cut.clear()
    assert story.run(6).groups() == {"c": "abde"}


def test_the_winner_of_a_merge_takes_the_highest_epoch_plus_one():
    story = Story("abc").run(1)
    story.split("ab", "c")
    assert story.run(3).agents["c"].epoch == 2
    story.cut.clear()
    assert story.run(6).groups() == {"a": "bc"}
    assert story.agents["a"].epoch == 3


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_a_flapping_node_never_displaces_the_coordinator(names):
    story = Story(names).run(1)
    for _ in range(5):
        story.split("b", "ac")
        story.run(4).cut.clear()
        assert story.run(6).groups() == {"a": names[1:]}


def test_a_coordinator_does_not_step_down_for_one_that_it_cannot_reach():
    story = Story("abc").run(1)
    story.cut = {("c", "a")}
    story.run(5)
    claims = list(story.claims)
    assert story.run(20).groups() == {"a": "b", "c": ""} and story.claims == claims


def test_a_node_that_may_not_coordinate_never_claims():
    story = Story("ab", bystanders="a").run(1)
    assert story.groups() == {"b": "a"}
    story.kill("b")
    assert story.run(10).groups() == {}
    story.start("b")
    assert story.run(3).groups() == {"b": "a"}


def test_a_whole_group_asks_nothing_and_a_failover_does_not_ask_all_pairs():
    names = [chr(0x100 + i) for i in range(120)]
    story = Story(names).run(3)
    story.asks = 0
    assert len(story.run(3).groups()) == 1 and story.asks == 0
    story.kill(names[0])
    assert list(story.run(2).groups()) == [names[1]]
    assert story.asks < len(names) * 5 * ASKS_AT_ONCE < len(names) ** 2 / 2


@pytest.mark.parametrize("seed", range(25))
def test_any_history_heals_to_one_coordinator(seed):
    chance = random.Random(seed)
    story = Story("abcde")
    for _ in range(12):
        name = chance.choice("abcde")
        match chance.randrange(4):
            case 0 if name in story.agents:
                story.kill(name)
            case 1:
                story.cut.add((name, chance.choice("abcde")))
            case 2:
                story.split(name, chance.sample("abcde", 3))
            case _ if name not in story.agents:
                story.start(name)
        story.run(chance.uniform(0, 2))
    story.cut.clear()
    for name in set("abcde") - set(story.agents):
        story.start(name)
    assert [len(followers) for followers in story.run(12).groups().values()] == [4]
