"""Joining, from both ends of the link, in the cases that the fault simulator's small meshes do not meet."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from edgesched._errors import Failure, TaskError
from edgesched._protocol import records, wire
from edgesched._protocol.advert import Advert, Load
from edgesched_coordinator.cluster.registry import MANY_NODES
from edgesched_coordinator.data.blob_cache import BlobCache
from edgesched_coordinator.effects import Send
from edgesched_coordinator.node.attempts import Attempts
from edgesched_coordinator.node.leader import Dropped, Term
from edgesched_coordinator.node.ledger_holder import Disconnect
from edgesched_coordinator.node.member import Member, NameTaken
from edgesched_coordinator.node.records import NodeRecords
from edgesched_coordinator.scheduler import Scheduler
from tests.support.scheduler import profile_of


def knowing(names):
    known = [records.Record(1, "a", records.Member(name, profile_of(name))) for name in names]
    return NodeRecords(known, 0, lambda: None)


def term_of(known):
    return Term(
        profile_of("a"), known, Scheduler("a", known.registry, 0.0, restarted=True, first_number=0), 1
    )


def joining(profile, known=None):
    cache = BlobCache(0, lambda change: None)
    runner = SimpleNamespace(attempts=Attempts(profile, cache), disown=lambda: None)
    serving = SimpleNamespace(reports=tuple, take_routes=lambda routes: None)
    member = Member(profile.name, known or knowing([]), cache, runner, serving, 0.0)
    return member, member.join(Advert(profile, Load()), (), (), "", 0.0)[0]


def admit(term, link, profile):
    return list(term.admit(link, joining(profile)[1], (), 0.0))


@pytest.mark.parametrize(
    ("profile", "problem"),
    [
        (replace(profile_of("b"), boot="another"), "the node at b:1 is already named 'b'"),
        (replace(profile_of("a"), boot="another"), "the coordinator is already named 'a'"),
        (replace(profile_of("c"), etcd=True), "every node of a mesh has --etcd"),
    ],
)
def test_a_node_is_refused(profile, problem):
    term = term_of(knowing([]))
    admit(term, "link", profile_of("b"))
    with pytest.raises(TaskError, match=problem):
        admit(term, "other link", profile)
    assert term.links == {"b": "link"}


def test_a_node_that_connects_again_outlasts_its_old_link():
    term = term_of(knowing([]))
    admit(term, "old", profile_of("b"))
    assert admit(term, "new", profile_of("b"))[0] == Dropped("b", "old")
    assert list(term.left("b", "old", 0.0)) == []
    assert term.links == {"b": "new"}


def test_in_a_large_mesh_a_member_sends_only_the_records_of_nodes_that_its_coordinator_lacks():
    shared = [f"n{number}" for number in range(MANY_NODES + 1)]
    ours, theirs = knowing(shared), knowing([*shared, "stranger"])
    term, (member, join) = term_of(ours), joining(profile_of("n0"), theirs)
    assert join.records == ()
    sent = [one.message for one in term.admit("link", join, (), 0.0) if isinstance(one, Send)]
    (answer,) = [one for message in sent for one in member.received(message) if isinstance(one, wire.Records)]
    assert [record.value.name for record in answer.records] == ["stranger"]
    term.received("n0", answer, 0.0)
    assert ours.registry.profile("stranger")


def test_a_member_waits_for_its_name_and_then_gives_it_up():
    member, _ = joining(profile_of("b"))
    member.received(wire.Refused(Failure("conflict", "b is taken")))
    ending = member.leave()
    assert ending.rejoin_in_s(1.0, coordinating=False) == 0.2
    with pytest.raises(NameTaken, match="b is taken"):
        ending.rejoin_in_s(3.0, coordinating=False)


def test_a_member_that_is_never_welcomed_goes_back_to_the_election():
    member, _ = joining(profile_of("b"))
    assert not member.beat(4.9)
    assert member.beat(5.0) == [Disconnect("the coordinator does not answer")]
    assert member.leave().rejoin_in_s(5.0, coordinating=False) is None
