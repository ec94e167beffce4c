"""A quick batch of seeds, and proof that the simulator can fail: bugs planted in the real code."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from edgesched._protocol.attempts import Fate
from edgesched._protocol.data import deleted_ref
from edgesched._protocol.records import Service
from edgesched._protocol.wire import Committed, Release
from edgesched._spec.models import Model
from edgesched._transport import link
from edgesched_coordinator.cluster import concurrent, election, registry
from edgesched_coordinator.data import log_ring
from edgesched_coordinator.data.blob_cache import BlobCache, StoreClock
from edgesched_coordinator.data.replication import Replication
from edgesched_coordinator.deployments import controller, group
from edgesched_coordinator.deployments.replica_planner import ReplicaPlanner
from edgesched_coordinator.effects import Send
from edgesched_coordinator.ledger import recovery, replication
from edgesched_coordinator.ledger.lookups import Lookups
from edgesched_coordinator.ledger.merging import Merging
from edgesched_coordinator.ledger.renaming import Renaming
from edgesched_coordinator.ledger.repair import Repair
from edgesched_coordinator.ledger.results import Results
from edgesched_coordinator.ledger.table import Table
from edgesched_coordinator.lifecycle import checkpoints, dispatch, reconciler, votes
from edgesched_coordinator.lifecycle.lifecycle import Lifecycle
from edgesched_coordinator.lifecycle.logs import UncopiedLogs
from edgesched_coordinator.lifecycle.outputs import UncopiedOutputs
from edgesched_coordinator.lifecycle.prerequisites import Relinking
from edgesched_coordinator.node import gang
from edgesched_coordinator.node.attempts import Attempts
from edgesched_coordinator.node.ledger_holder import LedgerHolder
from edgesched_coordinator.node.replicas import NodeReplicas
from edgesched_coordinator.placement import binding
from edgesched_coordinator.requests.submissions import Submissions
from edgesched_coordinator.requests.tasks import TaskRequests
from edgesched_coordinator.state.capacity import Reservations
from edgesched_coordinator.state.nodes import Node
from edgesched_coordinator.tasks.attempts import Preassignment
from tests.simulator import network
from tests.simulator.history import replay_command, run
from tests.simulator.node.agent import Agent
from tests.simulator.scenario import play
from tests.simulator.timeline import Violation

SEEDS = range(320)
OF_SHARED_SITES = (
    *("changes kept", "no false conflict", "stays revoked"),
    *("checkpoint copied", "checkpoint kept", "failure copied"),
    *("log copied first", "logs replaced"),
    "whole gangs",
    "gangs start together",
    "gangs succeed together",
)
OF_SITES_WITH_MODELS = (
    *("commands apart from replicas", "device memory", "requests answered", "always served"),
    *("enough replicas", "current version", "true routes", "nothing left"),
)
MUST_OCCUR = [
    *("fault: kill", "fault: power cut", "fault: power cut of all nodes", "fault: disk destroyed"),
    *("fault: partition", "fault: one-way partition", "fault: firewall", "fault: connection reset"),
    *("fault: stall", "fault: suspend", "fault: slow disk", "fault: full disk", "wrong wall clock", "flap"),
    *("fault: failing disk", "ledger unreadable", "fault: damaged ledger", "ledger salvaged"),
    *("fault: node lost for good", "forget", "forgotten node replaced"),
    *("name still taken", "usage written"),
    *("packet resent", "probe vanished", "unsynced write dropped", "write failed", "blob evicted"),
    *("failover", "adoption", "groups merged", "result copied", "refusal", "release", "withdrawn"),
    *(
        "result evicted",
        "payload dropped",
        "out of room",
        "large output passed on",
        "told overloaded",
        "told lost",
        "told cancelled",
        "told dependency_failed",
    ),
    *("told conflict", "input discarded", "policy applied", "drain", "undrain", "calm history"),
    *("gang of 2 started", "gang of 3 started", "told timeout"),
    *("command preempted", "function preempted", "resumed from a checkpoint", "told exited"),
    *("preassigned attempt sent", "log copied first", "time to live counted"),
    *("conflict of a model", "conflict of a service"),
    *("checkpoint recorded", "checkpoint dropped", "checkpoint left on disk", "failed with a checkpoint"),
    *("data acknowledged with 2 copies", "deleted while a holder was down", "put again after a deletion"),
    *("output passed on", "output of a twin passed on"),
    *("model deployed", "model redeployed", "model rolled back", "model removed", "deploy given up"),
    *("deploy refused: invalid", "deploy refused: unplaceable", "change of a model sent again"),
    *(
        "replica on a gpu",
        "replica on a cpu",
        "load failed",
        "replica's worker died",
        "replica died too often",
    ),
    *("answered after retiring", "stragglers refused", "second worker for other threads"),
    *("opencl beside a replica", "function beside a replica", "model task run"),
]


@pytest.mark.timeout(400)  # hundreds of histories, beside other tests
def test_a_quick_batch_passes_and_meets_every_fault_and_path():
    totals = Counter()
    for seed in SEEDS:
        try:
            totals += run(seed)
        except Exception as error:
            error.add_note(f"seed {seed}; replay with: {replay_command(seed)}")
            raise
    assert [what for what in MUST_OCCUR if not totals[what]] == []


def test_a_seed_replays_alike_whatever_the_hash_seed():
    script = "from tests.simulator.history import run\nfor s in range(20): run(s, print)"
    one, other = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": salt})
        for salt in "12"
    )
    assert one == other and b"FAILOVER" in one


def test_the_replay_command_prints_a_trace():
    command = [sys.executable, *replay_command(3).split()[1:]]
    trace = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    assert "HEALED" in trace and trace.endswith("seed 3 passed\n")


def test_simulated_heartbeats_keep_the_real_times():
    assert (network.HEARTBEAT_S, network.FAILURE_TIMEOUT_S) == (link.HEARTBEAT_S, link.FAILURE_TIMEOUT_S)


def acknowledge_at_one_copy(patch):
    patch.setattr(replication, "COPIES", 1)


def trust_a_preassignment_before_it_is_synced(patch):
    patch.setattr(Preassignment, "once_recorded", lambda _, then: then(2))


def release_before_the_holders_catch_up(patch):
    def release(self, may_release, now):
        for name in sorted(self.to_release.keys() - self.offering):
            del self.to_release[name]
            self._emit(Send(name, Release()))
        return []

    patch.setattr(replication.LedgerReplication, "release", release)


def release_before_results_are_copied(patch):
    patch.setattr(Repair, "may_release", lambda *_: True)


def forget_an_id_with_its_result(patch):
    patch.setattr(Submissions, "_look_up", lambda self, one, keys, now: self._looked_up(one, None, now))


def ask_one_holder_before_repair_has_settled(patch):
    patch.setattr(Lookups, "_one_will_do", lambda self: bool(self._repair.complete))


def drop_unread_results_to_make_room(patch):
    real = replication.LedgerReplication.write

    def write(self, key, *more):
        real(self, key, *more)
        self.mark_read(key)

    patch.setattr(replication.LedgerReplication, "write", write)


def drop_one_of_two_tasks_with_one_id(patch):
    patch.setattr(Renaming, "move", lambda *_: None)


def restore_a_task_s_prerequisites_by_id_alone(patch):
    real = Relinking.look_up

    def look_up(self, task, now):
        task.graph.fingerprints.clear()
        real(self, task, now)

    patch.setattr(Relinking, "look_up", look_up)


def accept_a_resent_task_against_whatever_has_the_id(patch):
    real = TaskRequests._prerequisite
    patch.setattr(
        TaskRequests,
        "_prerequisite",
        lambda self, one, *more: real(self, replace(one, prerequisites={}), *more),
    )


def load_an_output_from_whatever_has_the_id(patch):
    real = Results._loaded

    def loaded(self, key, at, fingerprint, then, problem, now):
        task = self._table.get(at, now)
        real(self, key, at, task.ledger.fingerprint if task else fingerprint, then, problem, now)

    patch.setattr(Results, "_loaded", loaded)


def send_a_task_without_the_outputs_that_it_names(patch):
    patch.setattr(binding, "with_outputs", lambda spec, reports: spec)


def let_a_later_attempt_beat_a_result(patch):
    patch.setattr(recovery, "supersedes", lambda rank, other: (rank[1:5], rank) > (other[1:5], other))


def keep_the_first_of_two_results(patch):
    patch.setattr(recovery, "supersedes", lambda rank, other: not other[0] and rank > other)
    count_only_the_winning_sides_runs(patch)  # or the recounted result would lose, and be recounted for ever


def start_without_a_vote(patch):
    patch.setattr(votes.Votes, "appoint", lambda *_: None)


def keep_waiting_for_a_forgotten_voter(patch):
    patch.setattr(votes.Votes, "strike_forgotten", lambda *_: False)


def never_ask_a_node_about_an_attempt(patch):
    patch.setattr(reconciler.Reconciler, "_can_answer", lambda *_: False)


def count_only_the_winning_sides_runs(patch):
    patch.setattr(Merging, "replace_result", lambda *_: None)


def take_every_attempt_in_doubt_for_a_run(patch):
    patch.setattr(Attempts, "fate", lambda *_: Fate.FAILED)


def admit_anything(patch):
    patch.setattr(Reservations, "fits", lambda *_: True)


def ignore_pins(patch):
    patch.setattr(BlobCache, "pin", lambda *_: None)


def let_the_newer_term_win(patch):
    def outranks(one, other):
        return (one.term.since_epoch, one.boot) > (other.term.since_epoch, other.boot)

    patch.setattr(election, "_outranks", outranks)


def never_look_for_other_groups(patch):
    patch.setattr(election.Election, "_probe", lambda *_: [])


def take_any_number_of_tasks(patch):
    patch.setattr(Table, "check_room", lambda *_: None)


def record_a_checkpoint_that_has_one_copy(patch):
    real = Replication.is_safe
    patch.setattr(Replication, "is_safe", lambda self, one: bool(one.checkpoint) or real(self, one))
    patch.setattr(checkpoints, "_has_two", lambda *_: True)


def fail_a_command_before_its_checkpoint_is_copied(patch):
    patch.setattr(checkpoints, "ensure", lambda *_: True)


def drop_a_checkpoint_before_the_next_is_copied(patch):
    real = checkpoints.Checkpoints._review_live

    def review(self, task, now):
        newest = checkpoints.newest(self._cluster, task)
        self._drop(
            [
                one
                for one in checkpoints._held(self._cluster, checkpoints._owner(task))
                if one.saved not in newest
            ]
        )
        real(self, task, now)

    patch.setattr(checkpoints.Checkpoints, "_review_live", review)


def drop_the_checkpoint_of_a_failed_task(patch):
    def review(self, key, ended, now):
        self._drop(checkpoints._held(self._cluster, key))

    patch.setattr(checkpoints.Checkpoints, "_review_ended", review)


def send_every_member_the_part_of_rank_0(patch):
    real = dispatch.assignments
    patch.setattr(dispatch, "assignments", lambda one, *more: real(one, *more)[:1] * (1 + len(one.followers)))


def plan_as_if_nothing_were_held(patch):
    real = Node.add

    def add(self, attempt):
        real(self, attempt)
        self.reservations = Reservations(self.profile)
        return attempt

    patch.setattr(Node, "add", add)


def begin_once_any_rank_is_ready(patch):
    real = gang.Leader.received

    def received(self, rank, message, now):
        self._ready |= self._joined
        return real(self, rank, message, now)

    patch.setattr(gang.Leader, "received", received)


def wait_for_no_other_rank(patch):
    patch.setattr(gang.Leader, "_waits_for", lambda *_: False)
    patch.setattr(gang, "verdict", lambda ends, cause: (ends[0], None))


def answer_a_failed_write_as_synced(patch):
    real = LedgerHolder._refuse

    def refuse(self, problem):
        return [Committed(one.number) if isinstance(one, Committed) else one for one in real(self, problem)]

    patch.setattr(LedgerHolder, "_refuse", refuse)


def release_a_hold_before_its_worker_has_exited(patch):
    real = NodeReplicas._set_hold

    def set_hold(self, hosted, hold):
        real(self, hosted, hold)
        self._account.set_holds({id_: one for id_, one in self._account.holds.items() if not one.stopping})

    patch.setattr(NodeReplicas, "_set_hold", set_hold)


def restart_a_worker_before_the_last_has_exited(patch):
    real = NodeReplicas.died
    patch.setattr(NodeReplicas, "died", lambda self, id_, *more: real(self, id_, *more) + self.exited(id_))


def stop_a_retired_replica_at_once(patch):
    patch.setattr(NodeReplicas, "_stop_if_idle", lambda self, hosted, _: self._stop(hosted))


def take_a_loading_replica_for_ready(patch):
    patch.setattr(group.Group, "ready", property(lambda self: self.placed))


def never_restart_a_worker(patch):
    patch.setattr(NodeReplicas, "exited", lambda *_: [])


def keep_surplus_replicas(patch):
    patch.setattr(ReplicaPlanner, "_trim", lambda *_: [])


def never_retire_a_replica(patch):
    patch.setattr(NodeReplicas, "retire", lambda *_: [])


def send_routes_only_for_a_new_version(patch):
    real = controller._destinations
    patch.setattr(controller, "_destinations", lambda routes: [one[:2] for one in real(routes)])


def keep_the_hold_of_a_stopped_replica(patch):
    real = NodeReplicas._set_hold

    def set_hold(self, hosted, hold):
        real(self, hosted, hold or hosted.hold)
        hosted.hold = hold

    patch.setattr(NodeReplicas, "_set_hold", set_hold)


def keep_only_the_greater_of_two_changes(patch):
    patch.setattr(registry, "merged", lambda *both: max(both, key=concurrent._rank))


def keep_only_the_versions_of_one_side(patch):
    patch.setitem(concurrent._COMBINE, Model, lambda models, _: models[0])


def take_the_rights_of_one_side(patch):
    patch.setitem(concurrent._COMBINE, Service, lambda services, _: services[0])


def take_another_writer_s_change_for_a_conflict(patch):
    real = concurrent._replaces
    patch.setattr(concurrent, "_replaces", lambda one, other: one.writer == other.writer and real(one, other))


def give_a_result_before_its_output_is_copied(patch):
    patch.setattr(UncopiedOutputs, "checked", lambda self, attempt, finished, now: finished)


def acknowledge_a_put_at_one_copy(patch):
    real = Replication.ensure
    patch.setattr(Replication, "ensure", lambda self, held, *more: real(self, held, *more) or bool(held.home))


def never_replace_a_lost_copy(patch):
    patch.setattr(Replication, "_repair", lambda *_: None)


def delete_with_no_tombstone(patch):
    def ensure(self, held, *more, real=Replication.ensure):
        if held.purpose != "deleted":
            return real(self, held, *more)
        self.discard(self._catalog.known(deleted_ref(held.ref), more[1]))
        return True

    patch.setattr(Replication, "ensure", ensure)


def drop_a_copy_that_is_not_surplus(patch):
    def review(self, files, now, real=Replication.review):
        real(self, files, now)
        for ref in list(self._catalog.refs("result")):
            self._drop(self._catalog.known(ref, now), self._catalog.holders(ref)[1:])

    patch.setattr(Replication, "review", review)


def count_a_time_to_live_by_the_date(patch):
    dates_s = []  # at each agent's start

    def wall_clock_error_s(self, real=Agent._wall_clock_error_s):
        dates_s.append((error_s := real(self)) + self.site.timeline.now)
        return error_s

    def start(self, stamps_s, now, real=StoreClock.__init__):
        real(self, dates_s[-1:], now)

    patch.setattr(Agent, "_wall_clock_error_s", wall_clock_error_s)
    patch.setattr(StoreClock, "__init__", start)


def give_a_result_before_its_log_is_copied(patch):
    patch.setattr(UncopiedLogs, "hold", lambda *_: None)


def tell_a_node_its_neighbours_only_once(patch):
    def tick(self, real=log_ring.LogRing.tick):
        told = set(self._told)
        return [send for send in real(self) if send.node not in told]

    patch.setattr(log_ring.LogRing, "tick", tick)


def leave_the_last_node_without_a_next(patch):
    def tick(self, real=log_ring.LogRing.tick):
        return [one for one in real(self) if not one.message.after or one.message.after.node > one.node]

    patch.setattr(log_ring.LogRing, "tick", tick)


def pass_on_an_output_before_it_is_recorded(patch):
    patch.setattr(Lifecycle, "_must_await_record", lambda *_: False)


@pytest.mark.parametrize(
    ("plant", "check"),
    [
        (keep_only_the_greater_of_two_changes, "changes kept"),
        (keep_only_the_versions_of_one_side, "changes kept"),
        (take_the_rights_of_one_side, "stays revoked"),
        (take_another_writer_s_change_for_a_conflict, "no false conflict"),
        (give_a_result_before_its_output_is_copied, "copied first"),
        (acknowledge_a_put_at_one_copy, "copied first"),
        (never_replace_a_lost_copy, "copies replaced"),
        (delete_with_no_tombstone, "stays deleted"),
        (drop_a_copy_that_is_not_surplus, "data kept"),
        (count_a_time_to_live_by_the_date, "time to live"),
        (give_a_result_before_its_log_is_copied, "log copied first"),
        (tell_a_node_its_neighbours_only_once, "logs replaced"),
        (leave_the_last_node_without_a_next, "log copied first"),
        (pass_on_an_output_before_it_is_recorded, "one content"),
        (acknowledge_at_one_copy, "synced first"),
        (trust_a_preassignment_before_it_is_synced, "synced first"),
        (release_before_the_holders_catch_up, "released safely"),
        (release_before_results_are_copied, "released safely"),
        (forget_an_id_with_its_result, "id stays taken"),
        (ask_one_holder_before_repair_has_settled, "never reopens"),
        (drop_unread_results_to_make_room, "unread kept"),
        (drop_one_of_two_tasks_with_one_id, "both kept"),
        (restore_a_task_s_prerequisites_by_id_alone, "own prerequisite"),
        (accept_a_resent_task_against_whatever_has_the_id, "own prerequisite"),
        (load_an_output_from_whatever_has_the_id, "own prerequisite"),
        (send_a_task_without_the_outputs_that_it_names, "inputs bound"),
        (let_a_later_attempt_beat_a_result, "never reopens"),
        (keep_the_first_of_two_results, "merge laws"),
        (answer_a_failed_write_as_synced, "synced first"),
        (start_without_a_vote, "starts once"),
        (keep_waiting_for_a_forgotten_voter, "forget ends the wait"),
        (never_ask_a_node_about_an_attempt, "lost for a cause"),
        (count_only_the_winning_sides_runs, "runs counted"),
        (take_every_attempt_in_doubt_for_a_run, "no try for nothing"),
        (admit_anything, "not overcommitted"),
        (ignore_pins, "blobs kept"),
        (let_the_newer_term_win, "not displaced"),
        (never_look_for_other_groups, "one coordinator"),
        (take_any_number_of_tasks, "bounded"),
        (record_a_checkpoint_that_has_one_copy, "checkpoint copied"),
        (fail_a_command_before_its_checkpoint_is_copied, "failure copied"),
        (drop_a_checkpoint_before_the_next_is_copied, "checkpoint kept"),
        (drop_the_checkpoint_of_a_failed_task, "checkpoint kept"),
        (send_every_member_the_part_of_rank_0, "whole gangs"),
        (plan_as_if_nothing_were_held, "no refusal in calm"),
        (release_a_hold_before_its_worker_has_exited, "commands apart from replicas"),
        (restart_a_worker_before_the_last_has_exited, "device memory"),
        (stop_a_retired_replica_at_once, "requests answered"),
        (take_a_loading_replica_for_ready, "always served"),
        (never_restart_a_worker, "enough replicas"),
        (keep_surplus_replicas, "enough replicas"),
        (never_retire_a_replica, "current version"),
        (send_routes_only_for_a_new_version, "true routes"),
        (keep_the_hold_of_a_stopped_replica, "nothing left"),
        (begin_once_any_rank_is_ready, "gangs start together"),
        (wait_for_no_other_rank, "gangs succeed together"),
    ],
)
def test_a_planted_bug_is_caught(plant, check, monkeypatch):
    plant(monkeypatch)
    caught_by = set()
    seeds = SEEDS[1::2] if check in OF_SHARED_SITES else SEEDS
    seeds = range(5, 7 * len(SEEDS), 7) if check == "forget ends the wait" else seeds
    for seed in SEEDS[3::4] if check in OF_SITES_WITH_MODELS else seeds:
        try:
            run(seed)
        except Violation as violation:
            if violation.check == check:
                return
            caught_by.add(violation.check)
    pytest.fail(f"the check {check!r} never failed; these did: {sorted(caught_by)}")


def test_a_node_that_calls_every_attempt_in_doubt_unstarted_is_caught(monkeypatch):
    """Too few seeds lead there."""
    monkeypatch.setattr(Attempts, "fate", lambda *_: Fate.UNSTARTED)
    story = Path(__file__).with_name("scenarios") / "node_is_asked_before_it_offers_the_result.txt"
    assert "VIOLATION starts once" in play(story.read_text())
