"""Who may vote on a task with no retries, once voters have been forgotten or have lost their files."""

import pytest

from edgesched._protocol.records import OPERATOR_SERVICE, Member
from edgesched._protocol.wire import Running
from edgesched_coordinator import events
from tests.support.scheduler import FakeMesh, task_of


@pytest.mark.parametrize("voters", ["ab", "abc"])
@pytest.mark.parametrize("is_wiped", [True, False])
def test_forgetting_one_voter_does_not_make_up_for_another_that_has_lost_its_votes(voters, is_wiped):
    mesh = FakeMesh(voters, vote_file="old")
    mesh.submit("first", needs={"node": "b"})
    mesh.submit("t", argv=["x"], after=["first"])
    mesh.take_over("b")
    mesh.join("b", vote_file="new" if is_wiped else "old")
    for name in voters[2:]:
        mesh.join(name, vote_file="old")
    mesh.wait(2)
    mesh.handle(events.Recorded(Member("a", None)))
    mesh.finish("first")
    mesh.wait(70)
    assert (mesh.code("t") == "lost" and not mesh.running) if is_wiped else "t" in mesh.running


def test_a_voter_is_named_with_its_file_while_its_join_still_waits_for_the_ledger():
    mesh = FakeMesh("ac")
    mesh.submit("earlier", needs={"node": "c"})
    assign = mesh.running["earlier"][1]
    mesh.finish("earlier")
    mesh.take_over("a")
    mesh.join("a", vote_file="of a"), mesh.wait(2)
    mesh.slow.add("a")
    mesh.join("c", vote_file="of c", running=[Running(assign, 1.0, None)])
    mesh.handle(events.Submit(OPERATOR_SERVICE, task_of("t", argv=["x"]), None, is_fresh=True))
    assert not mesh.cluster.nodes["c"].up
    voters = mesh.table.tasks["operator", "t"].attempts.voters.members
    assert [(one.node, one.file_id) for one in voters] == [("a", "of a"), ("c", "of c")]
