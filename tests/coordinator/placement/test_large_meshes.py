"""What is done differently once there are many nodes must come to the same."""

import math
import random
from collections import Counter
from itertools import pairwise

import pytest
from msgspec.structs import replace

from edgesched._protocol.records import Drain, Holders, Member, Record
from edgesched._protocol.wire import Assign, Leadership, PeerStatus, Running
from edgesched._spec.policy import NO_POLICY
from edgesched_coordinator.cluster.election import (
    ASKS_AT_ONCE,
    CANDIDATES,
    PATIENCE_S,
    Ask,
    Election,
    Lead,
    place_in_line,
    stagger_s,
)
from edgesched_coordinator.cluster.registry import MANY_NODES, Registry
from edgesched_coordinator.effects import Send
from edgesched_coordinator.fairshare import live_arbiter
from edgesched_coordinator.fairshare.conversion import host_of
from edgesched_coordinator.fairshare.engine.host_groups import HostGroups
from edgesched_coordinator.fairshare.engine.jobs import WHOLE, Host, Room, Shape
from edgesched_coordinator.fairshare.engine.packing import Packer
from edgesched_coordinator.lifecycle.lifecycle import ADOPTION_WAIT_S
from edgesched_coordinator.placement import feasibility, queues
from edgesched_coordinator.placement.feasibility import slots_for
from edgesched_coordinator.state.nodes import Node
from edgesched_coordinator.state.tariffs import Tariffs
from tests.support.fairshare import RunningMesh
from tests.support.scheduler import FakeMesh, profile_of

NAMES = ["a", *(f"n{number}" for number in range(39))]
DRAIN = Record(1, "a", Drain("n1", True))


def member(name, counter=1):
    return Record(counter, "a", Member(name, profile_of(name)))


def test_each_of_many_devices_is_found_when_it_is_the_only_free_one():
    mesh = FakeMesh(NAMES, gpus=1)
    gpu = {"needs": {"device_type": "gpu"}}
    devices = [mesh.submit(f"t{number}", **gpu) for number in range(len(NAMES))]
    while len(mesh.running) < len(NAMES):  # some chose to wait for a node that is nearer
        mesh.wait(1)
    assert len({mesh.device(task_id) for task_id in mesh.running}) == len(devices)
    for number in reversed(range(len(NAMES))):
        assert mesh.submit(f"next{number}", **gpu) is None
        freed = mesh.device(f"t{number}")
        mesh.wait(5)
        mesh.finish(f"t{number}")
        assert mesh.device(f"next{number}") == freed


def test_the_one_warm_or_preferred_node_among_many_is_seen():
    mesh = FakeMesh(NAMES, warm=False)
    mesh.submit("cold")
    mesh.cancel("cold")
    mesh.join("warm")
    mesh.join("liked", warm=False, labels={"room": "7"})
    assert mesh.submit("one") == "warm/cpu0"
    assert mesh.submit("two", prefer={"room": "7"}) == "liked/cpu0"


def test_a_shortlist_of_hosts_gives_the_allocations_that_all_would():
    chance, packer, alike = random.Random(1), Packer(Tariffs(NO_POLICY)), HostGroups()
    usable, dislike_ms = [(0, 1), (0, 1), (1,), None], [0.0, 0.0, 5.0]
    hosts = [
        Host(
            str(n), Room([WHOLE] * 2, 4000, 8), lambda _, n=n: usable[n % 4], lambda _, n=n: dislike_ms[n % 3]
        )
        for n in range(60)
    ]
    for host in hosts:
        alike.file(host)
    lengths = []
    for _ in range(150):
        devices, share = chance.choice([(0, WHOLE), (1, 250), (1, 500), (1, WHOLE), (2, WHOLE)])
        shape = Shape(devices, share, chance.choice([1, 1, 2]), chance.choice([0, 1000]))
        packer.note(shape)
        shortlist = alike.shortlist(shape, lambda host: True)
        lengths.append(len(shortlist))
        allocations = packer.place(shape, hosts, 0.0)
        assert packer.place(shape, shortlist, 0.0) == allocations
        for host, taken in allocations or ():
            host.room.add(shape, taken, -1)
            alike.file(host)
    assert lengths[0] < 10


def test_equal_records_of_many_nodes_are_not_traded():
    records = [DRAIN, *map(member, NAMES)]
    node, coordinator = Registry(records), Registry(reversed(records))
    sent, roll = node.summary()
    assert sent == coordinator.records_for(roll) == (DRAIN,)
    assert node.nodes_beyond((DRAIN,)) == ()
    few = Registry(records[: MANY_NODES + 1])
    assert few.summary() == (few.records(), None)


def test_records_of_many_nodes_that_differ_reach_both_sides():
    node, coordinator = Registry(map(member, NAMES)), Registry(map(member, NAMES))
    assert node.summary() == coordinator.summary()
    node.merge([member("ours"), member("n1", 2)])
    coordinator.merge([member("theirs"), member("n2", 2)])
    answer = coordinator.records_for(node.summary()[1])
    node.merge(answer)
    assert len(coordinator.merge(node.nodes_beyond(answer))) == 2
    assert node.summary() == coordinator.summary()


def test_forgotten_nodes_do_not_make_a_mesh_large():
    registry = Registry(map(member, NAMES))
    registry.merge(Record(2, "a", Member(name, None)) for name in NAMES[3:])
    assert registry.size() == 3


def follower_of_a_thousand():
    election = Election(boot="own", started_at=1, coordinates=True, addresses=("own",), epoch=1, now=0)
    for number in range(1000):
        election.learn((str(number),), str(number))
    election.answered(("0",), PeerStatus("0", 0, True, ("0",), 1, Leadership(1, 1000)), 0)
    assert election.role == "following"
    return election


def test_a_junior_node_holds_back_and_is_slow_to_claim():
    election, wait_s = follower_of_a_thousand(), stagger_s(900)
    assert election.lost(0, seniors=900) == election.tick(wait_s - 0.1) == []
    assert Ask(("0",)) in election.tick(wait_s)
    election.tick(wait_s + PATIENCE_S + 1)
    assert election.role == "seeking"
    assert election.tick(60) == [Lead(2)]


def test_a_senior_node_claims_without_asking_everyone_and_probes_slowly():
    election = follower_of_a_thousand()
    effects, asked = election.lost(0, seniors=1), 0
    while effects:
        if isinstance(effect := effects.pop(0), Ask):
            effects += election.answered(effect.peer, None, 0)
            asked += 1
    assert election.role == "leading" and asked <= CANDIDATES + ASKS_AT_ONCE + 1
    probe = election.tick(0.1)
    assert len(probe) == ASKS_AT_ONCE
    assert not any(election.answered(ask.peer, None, 0.2) for ask in probe)
    assert election.tick(1) == []  # alone, it may be one of hundreds that call
    election.group_changed(frozenset(map(str, range(500))))
    assert len(probe := election.tick(5)) == ASKS_AT_ONCE
    assert not any(election.answered(ask.peer, None, 5.1) for ask in probe)
    assert len(election.tick(5.3)) == ASKS_AT_ONCE


def test_when_no_one_answers_fifty_nodes_claim_one_by_one_and_juniors_call_few_at_once():
    def claims_at(seniors):
        election = Election(boot="own", started_at=1, coordinates=True, addresses=("own",), epoch=1, now=0)
        for number in range(49):
            election.learn((str(number),), str(number))
        election.answered(("0",), PeerStatus("0", 0, True, ("0",), 1, Leadership(1, 50)), 0)
        election.lost(0, seniors=seniors)
        for tick in range(1, 400):
            effects = election.tick(tick / 20)
            if Lead(2) in effects:
                return tick / 20
            assert len(effects) <= 2
        return math.inf

    times_s = [claims_at(seniors) for seniors in range(10, 50, 4)]
    assert all(later - earlier >= 0.9 for earlier, later in pairwise(times_s)) and times_s[-1] < 15


def test_a_junior_that_has_found_a_live_senior_asks_no_further():
    election = Election(boot="own", started_at=1, coordinates=True, addresses=("own",), epoch=1, now=0)
    for number in range(49):
        election.learn((str(number),), str(number))
    election.answered(("0",), PeerStatus("0", 0, True, ("0",), 1, Leadership(1, 50)), 0)
    election.lost(0, seniors=30)
    asks, asked = election.tick(0.5), []
    while asks:
        (name,) = peer = asks.pop(0).peer
        asked.append(name)
        asks += election.answered(
            peer, None if name == "0" else PeerStatus(name, 0, True, peer, 1, None), 0.5
        )
    assert len(asked) <= 3


def after_a_failover_of_a_thousand():
    """The old coordinator and the most junior node each ran a task, and the junior holds data."""
    mesh = FakeMesh(["a", "b", "c", "junior"])
    for name in ("a", "junior"):
        mesh.submit(name, near=name)
    ref = mesh.store("junior", 4 << 20)
    nodes = mesh.cluster.nodes
    nodes |= {f"n{number}": Node(profile_of(f"n{number}")) for number in range(996)}
    nodes["junior"].profile = replace(nodes["junior"].profile, started_at=1)
    running = mesh.take_over("b")
    assert [assign.device for assign in running.values()] == ["a/cpu0", "junior/cpu0"]
    mesh.join("b")
    mesh.join("c")
    return mesh, running, ref


def test_the_task_of_a_node_that_holds_back_is_not_run_again():
    mesh, running, _ = after_a_failover_of_a_thousand()
    mesh.wait(ADOPTION_WAIT_S + 0.1)
    assert list(mesh.running) == ["a"]
    mesh.wait(stagger_s(999))
    assert list(mesh.running) == ["a"]
    mesh.join("junior", running=[Running(running["junior"], 10_000, None)])
    assert mesh.cluster.running[mesh.task("junior")].number == running["junior"].attempt


def test_the_data_of_a_node_that_holds_back_is_waited_for():
    mesh, _, ref = after_a_failover_of_a_thousand()
    mesh.submit("reader", function="f", args=[{"ref": ref}])
    mesh.wait(stagger_s(999) + 60)  # the minute begins once it has had time to come
    assert "reader" not in mesh.reports
    mesh.wait(stagger_s(999) + 1)
    assert mesh.code("reader") == "data_lost"


def registry_of(profiles, holders):
    records = [Record(1, "a", Member(profile.name, profile)) for profile in profiles]
    return Registry([*records, Record(1, "a", Holders(holders))])


def test_likely_candidates_ask_each_other_however_late_they_were_learned():
    gone = [replace(profile_of(f"n{number}"), started_at=number) for number in range(40)]
    live = [replace(profile_of(name), started_at=100 + number) for number, name in enumerate("abc")]
    registry = registry_of(gone + live, ("a", "b", "c"))
    election = Election(boot="c", started_at=102, coordinates=True, addresses=("c:1",), epoch=1, now=0)
    for profile in registry.profiles():
        election.learn(profile.addresses, profile.boot)
    election.answered(("a:1",), PeerStatus("a", 100, True, ("a:1",), 1, Leadership(1, 3)), 0)
    seniors, candidates = place_in_line(live[2], registry)
    effects, b = (
        election.lost(0, seniors=seniors, candidates=candidates),
        PeerStatus("b", 101, True, ("b:1",), 1),
    )
    while effects:
        ask = effects.pop(0)
        assert isinstance(ask, Ask), "it claimed ahead of its senior"
        effects += election.answered(ask.peer, b if ask.peer == b.addresses else None, 0)


def test_a_senior_node_gives_way_to_any_that_it_has_heard_from():
    election = follower_of_a_thousand()
    effects = election.lost(0, seniors=1)
    effects += election.asked_by(PeerStatus("900", 0, True, ("900",), 1), 0)
    while effects:
        ask = effects.pop(0)
        assert isinstance(ask, Ask), "it claimed ahead of its senior"
        effects += election.answered(ask.peer, None, 0)


def test_the_first_that_may_coordinate_do_not_hold_back_behind_those_that_may_not():
    profiles = [replace(profile_of(f"n{n}"), started_at=n, coordinates=n >= 900) for n in range(1000)]
    registry = registry_of(profiles, ("n100",))
    assert [place_in_line(profiles[n], registry)[0] for n in (100, 101, 900, 999)] == [0, 101, 0, 999]


def saturated(kind, accounts):
    mesh = RunningMesh(NAMES, gpus=1)
    if accounts:
        mesh.apply()
    for number in range(len(NAMES) + 6):
        account = ("big", "small")[number % 2] if accounts else "default"
        mesh.add(f"t{number}", 1000, kind=kind, account=account, durable=False, timeout_s=2000)
    mesh.run(3)
    assert len(mesh.active) == len(NAMES)
    return mesh


def unplug(mesh, name):
    mesh.active = {key: ran for key, ran in mesh.active.items() if key[0] != name}
    mesh.leave(name)


@pytest.mark.parametrize("accounts", [False, True])
@pytest.mark.parametrize("kind", ["opencl", "command"])
def test_a_join_or_a_departure_looks_at_no_other_node(kind, accounts, monkeypatch):
    mesh, seen = saturated(kind, accounts), set()
    monkeypatch.setattr(queues, "slots_for", lambda task, node: seen.add(node.name) or slots_for(task, node))
    monkeypatch.setattr(live_arbiter, "host_of", lambda node: seen.add(node.name) or host_of(node))
    mesh.join("new", gpus=2)
    unplug(mesh, "n7")
    assert [node for node, _ in mesh.active].count("new") == 2
    mesh.join("n7", gpus=1)
    assert seen == {"new", "n7"} and len(mesh.active) == len(NAMES) + 2


def test_a_pinned_command_weighs_only_its_node(monkeypatch):
    mesh, seen, unwanted = RunningMesh(NAMES, gpus=1), set(), feasibility.unwanted
    monkeypatch.setattr(feasibility, "unwanted", lambda *args: seen.add(args[2].name) or unwanted(*args))
    for task_id in ("first", "second"):
        mesh.add(task_id, 1, needs={"node": "n9"}, retries=1, durable=False)
    assert seen == {"n9"}
    unplug(mesh, "n9")
    mesh.run(1)
    assert not mesh.active
    mesh.join("n9", gpus=2)
    assert [node for node, _ in mesh.active] == ["n9", "n9"]


def test_a_gang_that_returns_node_by_node_is_one_run():
    mesh = RunningMesh(NAMES, gpus=1)
    mesh.apply()
    mesh.add("gang", 1000, gang_size=2)
    mesh.run(1)
    gang = [ran for ran in mesh.active.values() if ran.assign.task.id == "gang"]
    for ran in gang:
        mesh.leave(ran.node)
    for ran in gang:
        FakeMesh.join(mesh, ran.node, gpus=1, running=[Running(ran.assign, 1000, None)])
    check_arbiter(mesh.inside)
    assert any(len(run.allocations) == 2 for run in mesh.inside.life.allocator.live.members)


def check_queues(inside):
    kept, fresh = inside.life.placement.queues, queues.TaskQueues(inside.cluster)
    for queue in kept.busy:
        if task := queue.head():
            slots = fresh._suited(task, inside.cluster.nodes.values())
            working = {slot for slot in slots if slot.takes_work}
            assert queue.slots == slots and set(queue.models) <= working
            assert {slot.device.name for slot in queue.models} == {slot.device.name for slot in working}
            assert queue.on_cpu == (not any(slot.is_accelerator for slot in slots))
            if len(slots) > queues.CANDIDATES:
                index = kept._index
                assert set(index.slots(queue.indexed)) == working
                assert set(index.slots(queue.indexed & index.vacant)) == {s for s in working if s.has_room()}


def check_arbiter(inside):
    if live := inside.life.allocator.live:
        up, starter = [node for node in inside.cluster.nodes.values() if node.up], live.arbiter.starter
        assert sorted(host.name for host in live.arbiter.hosts) == sorted(node.name for node in up)
        held = [attempt for members in live.members.values() for attempt in members]
        assert Counter(held) == Counter(attempt for node in up for attempt in node.attempts.values())
        assert set(starter.runs) == {*live.members, *starter.claims.values()}
        assert {allocation.host for run in starter.runs for allocation in run.allocations} <= set(
            live.arbiter.hosts
        )
        devices = sum(run.job.shape.size for run in starter.runs if run.job.shape.devices)
        assert inside.life.allocator.priorities.pools.devices.root.received.devices == pytest.approx(devices)


class Watched(RunningMesh):
    def carry_out(self, effect):
        if isinstance(effect, Send) and isinstance(effect.message, Assign):
            node = self.cluster.nodes[effect.node]
            assert node.up and not node.draining
        super().carry_out(effect)


@pytest.mark.parametrize("seed", range(6))
def test_churn_leaves_queues_and_hosts_as_a_fresh_look_would_and_loses_no_task(seed):
    chance, mesh, down, drained = random.Random(seed), Watched(NAMES, gpus=1), [], []
    if seed % 3:
        mesh.apply(5)
    for step in range(150):
        for number in range(2):
            kind = chance.choice(["opencl", "function", "command"] if seed % 2 else ["opencl", "function"])
            mesh.add(
                f"t{step}-{number}",
                chance.uniform(0.1, 4),
                kind=kind,
                gpus=1 if kind == "opencl" else chance.choice([0, 1, 1, 1]),
                account=chance.choice(["big", "small"]) if step > 40 else "small",
                min_runtime_s=chance.choice([0, 0.5]),
                retries=100,
                durable=False,
                **{"gang_size": 2} if kind == "command" and chance.random() < 0.3 else {},
            )
        name, roll = chance.choice(NAMES[1:]), chance.random()
        if roll < 0.3 and name not in down:
            down.append(name)
            unplug(mesh, name)
        elif roll < 0.6 and down:
            mesh.join(down.pop(0), gpus=chance.choice([0, 1, 1, 2]))
        elif roll < 0.65:
            mesh.join(f"new{step}", gpus=1)
        elif roll < 0.75:
            drained.append(name)
            mesh.drain(name)
        elif roll < 0.85 and drained:
            mesh.drain(drained.pop(0), False)
        check_queues(mesh.inside)
        check_arbiter(mesh.inside)
        mesh.run(0.02)
    mesh.run(60)
    assert [report.state for report in mesh.reports.values()] == ["succeeded"] * 300
