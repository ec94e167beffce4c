"""Gangs, over real links."""

import asyncio
import sys

import psutil

from edgesched_coordinator.node import gang

MEET = """
import os, socket, time
master, rank = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), os.environ["NODE_RANK"]
if rank == "0":
    server = socket.create_server(master)
    print(*sorted(server.accept()[0].recv(1).decode() for _ in range(int(os.environ["NNODES"]) - 1)))
else:
    for _ in range(2000):
        with socket.socket() as client:
            if client.connect_ex(master) == 0:
                client.send(rank.encode())
                break
        time.sleep(0.01)
"""
SAVE = "echo $NODE_RANK >$EDGESCHED_CHECKPOINT_DIR/rank; "
WAIT = "echo $$; exec sleep 60"


def running(harness, script, on="ab", **fields):
    attempt = harness.start(script, on=on, **fields)
    for rank in range(len(on)):
        attempt.first_line(rank)
    return attempt


def test_members_meet_at_the_master_address_whoever_is_assigned_first(harness):
    attempt = harness.start(argv=[sys.executable, "-c", MEET], on="abc", ranks=[2])
    harness.wait(asyncio.sleep(0.1))  # rank 2 calls rank 0, which has no part yet
    attempt.assign(0)
    attempt.assign(1)
    assert [attempt.end(rank).failure for rank in range(3)] == [None] * 3
    assert attempt.text() == "1 2\n"


def test_nothing_starts_unless_all_come(harness, monkeypatch):
    monkeypatch.setattr(gang, "RENDEZVOUS_S", 0.3)
    headless, short = (harness.start("echo ran", on="abc", ranks=ranks) for ranks in ([1], [0, 1]))
    assert short.end().refused and headless.end(1) and short.end(1)
    assert "did not report" in short.text(2)
    assert short.text() == short.text(rank=1) == headless.text(rank=1) == ""


def test_a_member_that_cannot_get_ready_says_why(harness):
    (harness.nodes[1].context.settings.state_dir / "commands").touch()
    attempt = harness.start("echo ran", on="ab")
    assert "rank 1 on b: cannot make the command's folder" in attempt.end().failure.message
    assert attempt.text() == ""


def test_one_failure_stops_the_others_and_gives_its_code(harness):
    attempt = harness.start(f"[ $NODE_RANK = 1 ] && exit 5; {WAIT}", on="abc")
    end = attempt.end()
    assert (end.failure.message, end.exit.code) == ("rank 1 on b: sh exited with code 5", 5)
    assert attempt.end(2).exit.code == 143


def test_success_needs_all(harness):
    end = harness.start("[ $NODE_RANK = 0 ] || { sleep 0.3; exit 4; }", on="ab").end()
    assert (end.failure.code, end.exit.code) == ("exited", 4)


def test_each_rank_resumes_from_its_own_checkpoint_even_one_that_had_ended(harness):
    first = running(harness, SAVE + "echo; [ $NODE_RANK = 1 ] || sleep 60")
    first.preempt(30)
    assert first.end().preempted
    script = "cat $EDGESCHED_CHECKPOINT_DIR/rank"
    second = harness.start(script, on="ca", checkpoints=first.end().exit.checkpoints)
    assert second.end().failure is None
    assert (second.text(), second.text(rank=1)) == ("0\n", "1\n")


def test_a_stop_does_not_wait_for_a_slower_member_to_pack(harness):
    attempt = running(harness, SAVE + WAIT)
    cache, slow = harness.nodes[0].context.store.cache, harness.nodes[1].context.uplink.joined
    slow.clear()
    attempt.preempt(30)
    harness.until(lambda: cache.inventory(0).holdings)
    harness.call(harness.nodes[0].runner.stop, attempt.number)
    assert attempt.end().exit.checkpoints[1] is None
    harness.call(slow.set)


def test_a_crash_is_retried_with_every_checkpoint(harness):
    attempt = running(harness, SAVE + WAIT, retries=1)
    psutil.Process(int(attempt.first_line(1))).kill()
    end = attempt.end()
    assert (end.failure.code, end.exit.code) == ("crashed", 137)
    assert len(set(end.exit.checkpoints) - {None}) == 2


def test_the_loss_of_a_link_stops_both_sides(harness):
    attempt = running(harness, SAVE + WAIT, retries=1)
    leader = harness.nodes[0].runner._drivers["command"]._shells[attempt.number]
    harness.call(leader._links[1].abort, "cut")
    assert [attempt.end(rank).failure.code for rank in (0, 1)] == ["lost", "lost"]
    assert attempt.end().exit.checkpoints[0] and attempt.end(1).exit.checkpoints[1]


def test_a_silent_member_is_lost(harness, monkeypatch):
    attempt = running(harness, WAIT)
    monkeypatch.setattr(gang, "SILENCE_S", 0.5)
    leader = harness.nodes[0].runner._drivers["command"]._shells[attempt.number]
    harness.call(leader._links[1].hold)
    assert "rank 1 on b: the link to it ended: silent" in attempt.end().failure.message


def test_it_goes_on_without_a_coordinator(harness, tmp_path):
    attempt = running(harness, "echo; until [ -e go ]; do sleep 0.01; done", cwd=str(tmp_path))
    for node in harness.nodes:
        harness.call(node.runner.disown)
    (tmp_path / "go").touch()
    assert attempt.end().failure is None


def test_a_stop_reaches_members_that_wait_to_begin(harness):
    attempt = harness.start("echo ran", on="abc", ranks=[0, 1])
    attempt.stop()
    assert attempt.end().exit.code is attempt.end(1).exit.code is None
