"""The rules of a rotation, with commands and nodes that die at any step, and splits between them."""

import random
from dataclasses import dataclass, replace

import msgspec
import pytest

from edgesched._keys import Keys
from edgesched._security import rotation
from edgesched._security.token import Token, new_token, parse_token
from edgesched._state_dir import Identity, TokenOffer

ORIGIN = "ab" * 16
FIRST = Token("site", bytes(32), ORIGIN, 1)
SEEDS = 300


def identity_with(token):
    return Identity(token=token.text(), name="a", node_credential="", operator_credential="")


def offer_of(token, identity):
    """Its marks stand in for its certificate."""
    retired = rotation.retired_by(token, identity)
    return TokenOffer(token.text(), " ".join(rotation.marks(token, retired)), "", retired, ())


AT_FIRST = identity_with(FIRST)


@dataclass
class Node:
    name: str
    key: str
    side: int = 0
    memory: Identity = AT_FIRST
    disk: Identity = memory
    offerer: object = None


class Story:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.nodes = [Node(name, name) for name in "abcde"[: self.random.randint(2, 5)]]
        self.pins = {}
        self.hear_records()
        self.impostor = self.nodes[-1] if self.random.random() < 0.3 else None
        if self.impostor:
            self.impostor.key = "forged"
            self.hear_records()
        self.holders = {}  # by token: the nodes that have stored it
        self.reported = []  # the tokens that a command has printed
        self.commands = {}
        self.was_split = False

    def hear_records(self):
        self.pins |= rotation.new_pins(self.pins, {one.name: Keys("", one.key, "") for one in self.nodes}, "")

    def command(self, own, revoked, number):
        """Yields wherever something else may happen."""
        old, known = own.memory.token, [node.name for node in self.nodes]
        new = replace(parse_token(old).successor(ORIGIN), secret=self.random.randbytes(32))
        near = [node for node in self.nodes if node.side == own.side and node.name != revoked]
        if any(
            rotation.shows(node.memory.node_credential.encode(), parse_token(old), "retired") for node in near
        ):
            return
        stored = self.holders[new.text()] = []
        for node in self.random.sample(near, len(near)):
            yield
            if node.memory.token != old or node.memory.is_left_out:
                continue
            if rotation.objection(node.name, node.key, self.pins, revoked):
                continue
            assert node is not self.impostor, "an impostor got the token"
            if node.offerer in self.commands:
                return
            node.offerer = number
            node.memory = node.disk = rotation.offered(node.memory, offer_of(new, node.memory))
            stored.append(node)
        if own not in stored or not rotation.are_enough([node.name for node in stored], known, revoked):
            return
        for node in stored:
            yield
            offer = next((one for one in node.memory.offers if one.token == new.text()), None)
            if node.offerer == number and offer:
                node.memory = rotation.switched(node.memory, offer)
                yield
                node.disk = node.memory
        if any(node.disk.token == new.text() for node in stored):
            self.reported.append(new.text())

    def meet(self, node, peer):
        if node.memory.token != peer.memory.token and not node.memory.is_left_out:
            node.memory = node.disk = rotation.after_seeing(node.memory, peer.memory.node_credential.encode())

    def step(self, number):
        draw, node = self.random.random(), self.random.choice(self.nodes)
        if draw < 0.1 and not node.memory.is_left_out:
            revoked = self.random.choice([None, *(one.name for one in self.nodes if one is not node)])
            self.commands[number] = self.command(node, revoked, number)
        elif draw < 0.16:  # it restarts
            node.memory, node.offerer = node.disk, None
        elif draw < 0.18:
            node.side, self.was_split = 1 - node.side, True
        elif draw < 0.3:
            self.meet(node, self.random.choice([one for one in self.nodes if one.side == node.side]))
        elif self.commands:
            chosen = self.random.choice(list(self.commands))
            if draw > 0.96 or next(self.commands[chosen], "ended") == "ended":
                del self.commands[chosen]

    def run(self):
        for number in range(self.random.randint(5, 60)):
            self.step(number)
        for _ in range(3):
            for node in self.nodes:
                for peer in self.nodes:
                    self.meet(node, peer)
        working = {node.memory.token for node in self.nodes if not node.memory.is_left_out}
        assert working, "every node has stopped"
        assert not (self.reported and FIRST.text() in working), "the old token still works"
        used = {node.memory.token for node in self.nodes} - {FIRST.text()}
        if len(used) == 1 == sum(map(bool, self.holders.values())):
            (token,) = used
            assert all(node.memory.token == token for node in self.holders[token]), "a holder did not switch"
        return bool(self.reported)


def test_whatever_dies_at_whichever_step_the_old_token_ends_and_the_mesh_goes_on():
    assert sum(Story(seed).run() for seed in range(SEEDS)) > SEEDS / 5


def _offers_are_ignored(identity, certificate, after_seeing=rotation.after_seeing):
    return after_seeing(msgspec.structs.replace(identity, offers=()), certificate)


@pytest.mark.parametrize(
    ("name", "bug", "caught"),
    [
        ("new_pins", lambda pins, claimed, authority: claimed, "impostor"),
        ("retired_by", lambda token, identity: (), "old token"),
        ("after_seeing", _offers_are_ignored, "did not switch|has stopped"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, name, bug, caught):
    monkeypatch.setattr(rotation, name, bug)
    with pytest.raises(AssertionError, match=caught):
        all(Story(seed).run() is not None for seed in range(SEEDS))


def test_a_node_takes_only_a_later_token_of_its_own_mesh():
    second, rival = FIRST.successor(ORIGIN), FIRST.successor(ORIGIN)
    assert parse_token(second.text()) == second != rival
    identity = rotation.switched(identity_with(FIRST), offer_of(second, identity_with(FIRST)))
    tokens = (FIRST, second, rival, second.successor(ORIGIN), new_token("site"), second.successor("cd" * 16))
    relations = [rotation.compare(token, identity) for token in tokens]
    assert relations == ["earlier", "same", "later", "later", "foreign", "foreign"]
    assert rotation.compare(second, rotation.switched(identity, offer_of(rival, identity))) == "earlier"


def test_a_copy_of_the_revoked_node_s_disk_gets_nothing():
    pins = {name: Keys("", key, "") for name, key in {"a": "1", "b": "2", "copy": "2"}.items()}
    assert [name for name in pins if not rotation.objection(name, pins[name].node, pins, "b")] == ["a"]


def test_a_node_that_is_cut_off_does_not_leave_out_the_rest():
    assert not rotation.are_enough("a", "abc", None)
    assert rotation.are_enough("a", "abc", "c")
