"""Each fault that the simulator has found, as a scenario; and proof that each fails without its fix.

Those that show in one coordinator alone are told in `tests/coordinator` instead: late offers, expiry and
release in `ledger/test_ledger.py`, and commands in `lifecycle/test_commands.py`.
"""

import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from edgesched._protocol.attempts import Voter
from edgesched_coordinator.ledger import rows
from edgesched_coordinator.lifecycle import checkpoints, dispatch, membership, reconciler, votes
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.node import gang, voter
from edgesched_coordinator.node.ledger_holder import LedgerHolder
from tests.simulator.scenario import KNOWN_FAILURE, play

FOLDER = Path(__file__).with_name("scenarios")
SCENARIOS = {file.stem: file.read_text() for file in sorted(FOLDER.glob("*.txt"))}


class KnownFailure(Exception):
    pass


def case(name):
    is_known = SCENARIOS[name].startswith(KNOWN_FAILURE)
    marks = pytest.mark.xfail(is_known, reason="a fault yet to be fixed", raises=KnownFailure, strict=True)
    return pytest.param(name, marks=marks)


def transcript(text):
    return [line.strip() for line in text.splitlines() if line.startswith(" ")]


@pytest.mark.parametrize("name", [case(name) for name in SCENARIOS])
def test_a_scenario_gives_its_transcript(name):
    text = SCENARIOS[name]
    played = play(text)
    if text.splitlines()[0].removeprefix(KNOWN_FAILURE) in transcript(played):
        raise KnownFailure(played)
    assert played == text


def test_rewriting_restores_a_transcript_and_leaves_a_known_failure_alone(tmp_path):
    text = SCENARIOS["cut_off_node_lacks_the_votes"]
    bare, known = tmp_path / "bare.txt", tmp_path / "known.txt"
    bare.write_text("".join(line for line in text.splitlines(True) if not line.startswith(" ")))
    known.write_text(due := f"{KNOWN_FAILURE}a coordinates\nstart a\n    b coordinates\nsettle\n")
    command = [sys.executable, "-m", "tests.simulator.scenario", "--rewrite", bare, known]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    assert (bare.read_text(), known.read_text()) == (text, due)


def let_any_voter_decide(patch):
    patch.setattr(votes, "is_majority", lambda voters, nodes: bool(nodes))


def grant_every_claim(patch):
    patch.setattr(voter, "_gives_way", lambda *_: True)


def take_a_new_file_for_the_old(patch):
    patch.setattr(votes, "Voter", lambda node, *_: Voter(node))


def need_no_vote_once_the_voters_are_forgotten(patch):
    real = votes.Votes.is_quorum

    def is_quorum(self, voters, nodes):
        return all(one.forgotten for one in voters.members) or real(self, voters, nodes)

    patch.setattr(votes.Votes, "is_quorum", is_quorum)


def take_a_wiped_voter_for_forgotten(patch):
    real = votes.Votes.is_quorum

    def is_quorum(self, voters, nodes):
        rest = self._remaining(voters)
        members = tuple(replace(one, forgotten=one.node not in rest) for one in voters.members)
        return real(self, replace(voters, members=members), nodes)

    patch.setattr(votes.Votes, "is_quorum", is_quorum)


@pytest.mark.parametrize(
    ("name", "plant"),
    [
        ("cut_off_node_lacks_the_votes", let_any_voter_decide),
        ("frozen_coordinator_wakes_alone", let_any_voter_decide),
        ("voter_refuses_a_second_attempt", grant_every_claim),
        ("only_voter_loses_its_votes", take_a_new_file_for_the_old),
        ("every_voter_is_forgotten", need_no_vote_once_the_voters_are_forgotten),
        ("one_voter_forgotten_and_one_wiped", take_a_wiped_voter_for_forgotten),
    ],
)
def test_without_its_fix_a_scenario_starts_its_task_again(name, plant, monkeypatch):
    plant(monkeypatch)
    played = play(SCENARIOS[name])
    assert sum(line.startswith("t starts") for line in transcript(played)) == 2, played


def test_unless_an_adopted_attempt_brings_its_history_a_preemption_costs_a_try(monkeypatch):
    real = dispatch.assignments
    monkeypatch.setattr(reconciler.Reconciler, "_for_holders", lambda *_: None)  # they would bring it later
    monkeypatch.setattr(
        dispatch, "assignments", lambda *args: [replace(one, claim=None) for one in real(*args)]
    )
    assert "client: t lost" in transcript(play(SCENARIOS["adopted_attempt_brings_its_checkpoint"]))


def test_unless_the_voters_are_asked_an_attempt_that_had_no_votes_is_lost(monkeypatch):
    monkeypatch.setattr(votes.Votes, "may_have_granted", lambda *_: True)
    assert "client: t lost" in transcript(play(SCENARIOS["attempt_without_votes_spends_no_try"]))


def test_unless_it_waits_for_the_holders_a_lone_node_calls_a_task_that_succeeded_lost(monkeypatch):
    monkeypatch.setattr(reconciler.Reconciler, "_for_holders", lambda *_: None)
    assert "c: failed" in transcript(play(SCENARIOS["lone_node_waits_before_it_says_lost"]))


def test_unless_its_node_tells_the_next_coordinator_an_attempt_that_never_began_counts(monkeypatch):
    monkeypatch.setattr(membership, "uncount_stopped", lambda *_: None)
    assert "t: 1" in transcript(play(SCENARIOS["stopped_before_it_begins"]))


def test_without_its_fix_half_a_gang_is_sent(monkeypatch):
    monkeypatch.setattr(Lifecycle, "block", lambda *_: None)
    monkeypatch.setattr(Lifecycle, "pause", lambda *_: None)
    assert "VIOLATION whole gangs" in play(SCENARIOS["gang_member_leaves_during_the_write"])


def test_without_its_fix_a_stopped_gang_keeps_its_gpu_for_a_silent_member(monkeypatch):
    monkeypatch.setattr(gang.Leader, "_waits_for", lambda _, ranks: bool(ranks))
    while_silent, _, _ = play(SCENARIOS["stopped_gang_has_a_silent_member"]).partition("\nheal\n")
    assert "client: gang cancelled" in transcript(while_silent)
    assert "next starts on a" not in transcript(while_silent)


def test_a_node_that_takes_an_unreadable_ledger_for_empty_loses_a_result(monkeypatch):
    real = LedgerHolder.failed

    def failed(self, *args):
        return real(self, *args) if self._next_page is None else self.read([], None, False)

    monkeypatch.setattr(LedgerHolder, "failed", failed)
    assert "VIOLATION never reopens" in play(SCENARIOS["unreadable_ledger_holds_a_result"])


def test_dropping_a_checkpoint_that_is_needed_is_caught(monkeypatch):
    monkeypatch.setattr(
        "edgesched_coordinator.lifecycle.checkpoints.Checkpoints._older",
        lambda self, key, _: list(self._cluster.catalog.checkpoints.get(key, {}).values()),
    )
    assert "VIOLATION checkpoint kept" in play(SCENARIOS["checkpoint_outlasts_the_sweeps"])


def test_dropping_the_checkpoint_of_a_renamed_command_is_caught(monkeypatch):
    def of_its_id(cluster, owner):
        held = cluster.catalog.checkpoints
        ids = {one.id for one in held.get(owner, {}).values()}
        return [one for own in held.values() for one in own.values() if one.id in ids]

    monkeypatch.setattr(checkpoints, "_held", of_its_id)
    assert "VIOLATION checkpoint kept" in play(SCENARIOS["checkpoint_follows_a_renamed_command"])


def test_a_resume_that_overlooks_the_recorded_checkpoint_is_caught(monkeypatch):
    monkeypatch.setattr("edgesched_coordinator.lifecycle.checkpoints.newest", lambda *_: ())
    assert "VIOLATION never goes back" in play(SCENARIOS["recorded_checkpoint_outlives_its_node"])


def test_failing_a_command_for_a_checkpoint_that_was_never_copied_is_caught(monkeypatch):
    monkeypatch.setattr(checkpoints, "fall_back", lambda *_: False)
    assert "VIOLATION falls back" in play(SCENARIOS["preempted_checkpoint_goes_with_its_node"])


def test_losing_checkpoints_with_the_coordinator_is_caught(monkeypatch):
    real = rows._encode

    def encode(record):
        return real(replace(record, history=replace(record.history, checkpoints=(), copied=())))

    monkeypatch.setattr(rows, "_encode", encode)
    monkeypatch.setattr(checkpoints, "_held", lambda *_: [])
    assert "VIOLATION resumes" in play(SCENARIOS["checkpoint_outlives_the_coordinator"])
