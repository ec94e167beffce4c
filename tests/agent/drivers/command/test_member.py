"""A command on one node: what it gets, how it ends, and what it leaves."""

import asyncio
import os
import pwd
import signal
import sys
from pathlib import Path

import psutil
import pytest

from edgesched._spec.policy import Account
from edgesched_agent.drivers.command import cgroup
from edgesched_agent.storage.logs import archive as log_archive
from edgesched_agent.storage.logs.archive import Logs
from edgesched_agent.storage.logs.segments import Cursor
from edgesched_agent.storage.snapshots.folder import LIMIT_BYTES
from tests.support.commands import new_harness
from tests.support.harness import is_gone

# Prints the id of a process that has left its parent and its session, and ignores SIGTERM.
STRAY = "(setsid sh -c 'trap \"\" TERM; echo $$; exec sleep 60' &); "
# The child says `ready`: a SIGTERM from before its fork, or before it drops the trap, would miss it.
ON_TERM = "trap '{}' TERM; (echo ready; exec sleep 60) & wait"


def stray_of(attempt):
    return psutil.Process(int(attempt.first_line()))


def test_it_gets_its_variables_and_none_of_the_agents_settings(harness, monkeypatch):
    monkeypatch.setenv("EDGESCHED_TOKEN", "secret")
    monkeypatch.setenv("EDGESCHED_STATE_DIR", "/secret")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    script = "env >/dev/stdout; cat; touch file; echo oops >/dev/stderr"
    attempt = harness.start(script, gpus=["gpu1", "gpu2"], env={"MINE": "a b", "CUDA_VISIBLE_DEVICES": "0"})
    assert (attempt.end().failure, attempt.end().exit.code, attempt.text(2)) == (None, 0, "oops\n")
    seen = dict(line.partition("=")[::2] for line in attempt.text().splitlines())
    expected = {"MINE": "a b", "CUDA_VISIBLE_DEVICES": "1,2", "EDGESCHED_DEVICES": "a/gpu1,a/gpu2"}
    expected |= {"NODE_RANK": "0", "NNODES": "1", "MASTER_ADDR": "127.0.0.1", "EDGESCHED_ATTEMPT": "1"}
    assert expected.items() <= seen.items()
    assert not seen.keys() & {"EDGESCHED_TOKEN", "EDGESCHED_STATE_DIR"}
    harness.until(lambda: not Path(seen["PWD"]).exists())


def test_ends_are_told_as_a_shell_tells_them(harness):
    cases = [
        ({"script": "exit 3"}, "exited", 3, "sh exited with code 3"),
        ({"script": "kill -SEGV $$"}, "crashed", 139, "SIGSEGV"),
        ({"script": "kill 0"}, "crashed", 143, "SIGTERM"),
        ({"argv": ["no-such-program"]}, "exited", 127, "no such program in PATH"),
        ({"argv": ["/no/program"]}, "exited", 127, "No such file"),
        ({"argv": ["/etc/passwd"]}, "exited", 126, "Permission denied"),
        ({"argv": ["true"], "cwd": "/no/folder"}, "exited", 126, "cannot enter the folder '/no/folder'"),
        ({"script": "sleep 60", "timeout_s": 0.1}, "timeout", 143, "timeout_s of 0.1"),
    ]
    for attempt, (fields, code, exit_code, words) in [(harness.start(**case[0]), case) for case in cases]:
        end = attempt.end()
        assert (end.failure.code, end.exit.code) == (code, exit_code), fields
        assert words in end.failure.message
        assert (words in attempt.text(2)) == ("argv" in fields)


def test_all_that_it_printed_arrives(harness):
    attempt = harness.start("seq 300000")
    attempt.end()
    assert attempt.text().split() == [str(n) for n in range(1, 300001)]


@pytest.mark.parametrize("with_cgroup", [True, False])
def test_a_stop_ends_even_a_detached_process(harness, monkeypatch, with_cgroup):
    if not with_cgroup:
        monkeypatch.setattr(cgroup, "path_for", lambda name: None)
    harness.apply(grace_s=0.1)
    attempt = harness.start(STRAY + "sleep 60")
    stray = stray_of(attempt)
    attempt.stop()
    assert attempt.end().failure.code == "cancelled"
    assert is_gone(stray)


def test_one_that_had_ended_is_not_preempted_and_leaves_nothing(harness, tmp_path):
    attempt = harness.start(STRAY + "until [ -e go ]; do sleep 0.01; done", cwd=str(tmp_path))
    stray = stray_of(attempt)
    shim = next(one for one in stray.parents() if "shim" in one.cmdline()[-1])
    (tmp_path / "go").touch()
    harness.until(lambda: not shim.is_running() or shim.children() in ([stray], []))
    attempt.preempt(0)
    assert (attempt.end().failure, attempt.end().preempted) == (None, False)
    assert is_gone(stray)


def test_its_minimum_runtime_counts_from_when_it_really_began(harness):
    attempt = harness.start("sleep 60", min_runtime_s=0.5)
    attempt.preempt(0, protected=True)
    assert attempt.end().preempted and attempt.end().timings.run >= 500


def test_the_death_of_its_shim_is_a_crash(harness):
    attempt = harness.start("sleep 60 & echo $! $PPID; wait")
    child, shim = (psutil.Process(int(word)) for word in attempt.first_line().split())
    shim.send_signal(signal.SIGKILL)
    assert attempt.end().failure.code == "crashed"
    harness.until(lambda: is_gone(child))


def test_memory_is_limited_over_the_tree_and_shared_pages_count_once(harness):
    fill, needs = "x = b'x' * (40 << 20)", {"memory_bytes": 100 << 20}
    apart = f"import os, time; os.fork(); os.fork(); {fill}; time.sleep(60)"
    shared = f"import os, time; {fill}; os.fork(); os.fork(); time.sleep(0.5)"
    greedy, modest = (
        harness.start(argv=[sys.executable, "-c", code], needs=needs) for code in (apart, shared)
    )
    assert (greedy.end().failure.code, greedy.end().exit.code) == ("too_large", 137)
    assert "needs.memory_bytes is 100" in greedy.text(2)
    assert modest.end().failure is None


def test_a_preempted_command_resumes_on_another_node(harness):
    save = "sleep 0.1; cd $EDGESCHED_CHECKPOINT_DIR; echo 7 >step; ln -s $PWD/step last; mkfifo pipe; exit 0"
    # The outer shell dies at once, and the one below it still has the whole grace time.
    first = harness.start('sh -c "$INNER"; exit 1', env={"INNER": ON_TERM.format(save)})
    first.first_line()
    first.preempt(30)
    end = first.end()
    assert end.preempted
    assert "leaves out 'pipe'" in first.text(2)
    assert [one.finished for one in harness.nodes[0].runner.attempts.report(0)] == [end]
    script = "cat $EDGESCHED_CHECKPOINT_DIR/last; echo $EDGESCHED_ATTEMPT"
    second = harness.start(script, on="b", checkpoints=end.exit.checkpoints)
    assert (second.end().failure, second.text()) == (None, "7\n2\n")


@pytest.mark.parametrize(("end", "is_kept"), [("kill -9 $$", True), ("exit 1", True), ("exit 0", False)])
def test_any_failure_keeps_a_checkpoint(harness, end, is_kept):
    attempt = harness.start(f"touch $EDGESCHED_CHECKPOINT_DIR/a; {end}")
    assert any(attempt.end().exit.checkpoints) == is_kept


def test_a_checkpoint_over_the_limit_is_refused_aloud(harness):
    script = f"truncate -s {LIMIT_BYTES + 1} $EDGESCHED_CHECKPOINT_DIR/a; " + ON_TERM.format("exit 0")
    attempt = harness.start(script)
    attempt.first_line()
    attempt.preempt(30)
    assert attempt.end().preempted and attempt.end().exit.checkpoints == (None,)
    assert "the checkpoint was not saved: it is over the limit" in attempt.text(2)


def test_a_function_may_finish_within_the_grace_time(harness):
    quick, slow = (
        harness.start(function="eval", args=[{"data": f"__import__('time').sleep({seconds})"}])
        for seconds in (0, 60)
    )
    quick.preempt(30)
    slow.preempt(0.05)
    assert (quick.end().preempted, quick.end().failure, slow.end().preempted) == (False, None, True)
    assert slow.end() in [one.finished for one in harness.nodes[0].runner.attempts.report(0)]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch user")
def test_it_runs_as_its_accounts_user_and_keeps_its_checkpoint(harness, monkeypatch, tmp_path):
    monkeypatch.setenv("CLOUD_KEY", "secret")
    monkeypatch.delenv("TMPDIR", raising=False)
    harness.apply(accounts={"lab": Account(run_as="nobody")})
    nobody = pwd.getpwnam("nobody")
    script = "echo $(id -u) $(id -G) $HOME $CLOUD_KEY $PWD >/dev/stdout; cd $EDGESCHED_CHECKPOINT_DIR; "
    first = harness.start(script + "echo 1 >a; ln -s /etc/shadow b; kill -9 $$", retries=1)
    *seen, scratch = first.first_line().split()
    assert seen == [str(nobody.pw_uid), str(nobody.pw_gid), nobody.pw_dir]
    script = "cd $EDGESCHED_CHECKPOINT_DIR; echo 2 >>a; cat *"
    second = harness.start(script, on="b", checkpoints=first.end().exit.checkpoints)
    assert (second.end().failure, second.text()) == (None, "1\n2\n")
    harness.until(lambda: not Path(scratch).parent.exists())
    assert "Permission denied" in harness.start("true", cwd=str(tmp_path / "a")).end().failure.message


def test_it_never_runs_as_the_agent_instead(harness, tmp_path):
    harness.apply(accounts={"lab": Account(run_as="no-such-user")})
    attempt = harness.start("touch ran", cwd=str(tmp_path))
    assert (attempt.end().failure.code, attempt.end().exit.code) == ("forbidden", None)
    assert "no such user" in attempt.text(2)
    assert not (tmp_path / "ran").exists()


def test_a_stopping_agent_gives_a_grace_time(harness):
    attempt = harness.start(ON_TERM.format("sleep 0.1; echo saved; exit 0"))
    attempt.first_line()
    harness.wait(harness.nodes[0].runner.close())
    assert (attempt.end().failure.code, attempt.text()) == ("lost", "ready\nsaved\n")


def test_what_a_crash_left_is_removed_at_the_next_start(tmp_path, identity):
    left, outside, kept = tmp_path / "a/commands/1/scratch", tmp_path / "outside", tmp_path / "kept"
    for folder in (left, outside, kept):
        folder.mkdir(parents=True)
        (folder / "file").touch()
    (left / "link").symlink_to(kept)
    left.chmod(0o500)
    (tmp_path / "a/commands/2").symlink_to(outside)
    with new_harness(tmp_path, identity) as harness:
        harness.until(lambda: not list(tmp_path.glob("a/commands/*")))
    assert not outside.exists() and (kept / "file").exists()


def test_a_flood_waits_for_a_slow_disk_and_loses_nothing(harness, monkeypatch):
    monkeypatch.setattr(log_archive, "_BACKLOG_BYTES", 100_000)
    monkeypatch.setattr(log_archive, "_BURST_BYTES", 400_000)
    node, writers = harness.nodes[0], []
    logs = node.context.logs
    logs.open = lambda *args: writers.append(Logs.open(logs, *args)) or writers[0]
    attempt = harness.start("seq 200000")
    harness.until(lambda: writers and writers[0].backlog_bytes > 100_000)  # nothing saves it yet
    harness.start("true", on="b").end()
    assert writers[0].end < 200_000 and not node.finished
    saving = harness.call(asyncio.create_task, logs.run())
    assert attempt.end().exit.code == 0
    harness.until(lambda: not writers[0].backlog)
    harness.call(saving.cancel)
    (segment,) = node.context.settings.state_dir.glob("logs/*/*")
    cursor, saved = Cursor(segment.parent), b""
    while pieces := cursor.read(len(saved)):
        assert pieces[0].start == len(saved)
        saved += b"".join(piece.data for piece in pieces)
    assert saved.split() == [b"%d" % n for n in range(1, 200_001)]
