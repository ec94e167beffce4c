"""Each fault that the simulator has found, as a scenario; and proof that each fails without its fix.

Those that show in one coordinator alone are told in `tests/coordinator` instead: late offers, expiry and
release in `ledger/test_ledger.py`, and commands in `lifecycle/test_commands.py`.
"""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from edgesched_coordinator.ledger.recovery import Recovery
from edgesched_coordinator.lifecycle import adoption, membership
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.node import gang
from edgesched_coordinator.node.ledger_holder import LedgerHolder
from edgesched_coordinator.tasks.attempts import TaskAttempts
from edgesched_coordinator.tasks.dispatch_history import DispatchHistory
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
    text = SCENARIOS["preempted_before_it_began"]
    bare, known = tmp_path / "bare.txt", tmp_path / "known.txt"
    bare.write_text("".join(line for line in text.splitlines(True) if not line.startswith(" ")))
    known.write_text(due := f"{KNOWN_FAILURE}a coordinates\nstart a\n    b coordinates\nsettle\n")
    command = [sys.executable, "-m", "tests.simulator.scenario", "--rewrite", bare, known]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    assert (bare.read_text(), known.read_text()) == (text, due)


def start_before_the_offers_are_in(patch):
    real = Lifecycle._may_start

    def may_start(self, *args):
        with pytest.MonkeyPatch.context() as meanwhile:
            meanwhile.setattr(self._replication, "offering", set())
            return real(self, *args)

    patch.setattr(Lifecycle, "_may_start", may_start)


def trust_a_nodes_word_however_old(patch):
    patch.setattr(membership, "_VOUCH_S", math.inf)


def let_one_node_vouch_for_two_rows(patch):
    real = Recovery.take
    patch.setattr(Recovery, "take", lambda self: [(row, at, False) for row, at, _ in real(self)])


def keep_the_first_of_two_equal_rows(patch):
    real = Recovery.merge

    def merge(self, row, now):
        first = self.offered.get(key := (row.service, row.id))
        is_news = real(self, row, now)
        if first and not is_news:
            self.offered[key] = first
        return is_news

    patch.setattr(Recovery, "merge", merge)


def tell_attempts_apart_by_their_nodes(patch):
    real = DispatchHistory.compare

    def compare(self, theirs, dispatches):
        if not (theirs.mark and any(boot == theirs.mark[0] for boot, _ in self._known)):
            real(self, theirs, dispatches)

    patch.setattr(DispatchHistory, "compare", compare)


def forget_rivals_at_any_preemption(patch):
    real = TaskAttempts.note_preemption
    patch.setattr(TaskAttempts, "note_preemption", lambda self, has_begun: real(self, has_begun=True))


def ignore_an_adopted_attempts_checkpoint(patch):
    patch.setattr(adoption, "_take_checkpoints", lambda *_: None)


@pytest.mark.parametrize(
    ("name", "plant"),
    [
        ("returning_node_already_ran_the_task", start_before_the_offers_are_in),
        ("unsent_attempt_was_made_on_the_other_side", start_before_the_offers_are_in),
        ("frozen_coordinator_has_stale_word", trust_a_nodes_word_however_old),
        ("two_rows_name_different_attempts", let_one_node_vouch_for_two_rows),
        ("equal_rows_and_one_tells_of_a_start", keep_the_first_of_two_equal_rows),
        ("both_sides_chose_the_same_node", tell_attempts_apart_by_their_nodes),
        ("preempted_before_it_began", forget_rivals_at_any_preemption),
        ("adopted_attempt_brings_its_checkpoint", ignore_an_adopted_attempts_checkpoint),
    ],
)
def test_without_its_fix_a_scenario_starts_its_task_again(name, plant, monkeypatch):
    plant(monkeypatch)
    played = play(SCENARIOS[name])
    assert sum(line.startswith("t starts") for line in transcript(played)) == 2, played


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
        return real(self, *args) if self._next_page is None else self.read([], None)

    monkeypatch.setattr(LedgerHolder, "failed", failed)
    assert "VIOLATION never reopens" in play(SCENARIOS["unreadable_ledger_holds_a_result"])


def test_a_sweep_that_overlooks_checkpoints_is_caught(monkeypatch):
    monkeypatch.setattr("edgesched_coordinator.scheduler.checkpoint_files", lambda _: ())
    assert "VIOLATION blobs kept" in play(SCENARIOS["checkpoint_outlasts_the_sweeps"])
