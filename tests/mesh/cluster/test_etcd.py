"""What only a mesh on etcd does. test_back_ends.py has what it shares with the built-in back end."""

import contextlib
import json

import pytest

import edgesched
from tests.support.harness import wait_for
from tests.support.mesh import hold_task, refusal, release, started
from tests.support.system import network as networks
from tests.support.system.etcd import Etcd


def echo(number, **more):
    return {"id": f"echo-{number}", "function": "echo", "args": [number]} | more


def warns(mesh, text):
    return any(text in warning for warning in mesh.status()["warnings"])


def test_a_member_may_hang_or_die_and_every_node_s_disk_may_be_lost(site, tmp_path):
    with Etcd(tmp_path / "etcd") as etcd:
        site.add("a", etcd.flag)
        site.ready()
        login = site["a"].add_service("camera")
        with site["a"].connect() as mesh:
            gate = mesh.submit(hold_task(tmp_path, "gate", id="gate"))
            assert gate.accepted(30)
            with etcd.frozen(0):  # the one in use
                assert mesh.submit(echo(0, after=["gate"])).accepted(60)
                wait_for(lambda: warns(mesh, etcd.urls[0].removeprefix("http://")), "a warning")
            leader = etcd.leader()
            tasks = [mesh.submit(echo(number, after=["gate"])) for number in range(1, 50)]
            etcd.kill(leader)
            tasks += [mesh.submit(echo(number, after=["gate"])) for number in range(50, 100)]
            assert all(task.accepted(60) for task in tasks)
        site["a"].kill()
        site.add("b", etcd.flag)
        release(tmp_path, "gate")
        with site["b"].connect() as mesh:
            assert [mesh.task(f"echo-{n}").result(60).outputs for n in range(100)] == [
                [n] for n in range(100)
            ]
        with edgesched.connect(credential=login["credential"], peer=site["b"].address) as service:
            assert service.submit(echo(7)).result(30).outputs == [7]
        site["b"].kill()


def test_a_node_that_is_stopped_during_a_failover_finishes_its_task_first(site, tmp_path):
    with Etcd(tmp_path / "etcd", 1) as etcd:
        a = site.add("a", etcd.flag)
        site.ready()
        b = site.add("b", etcd.flag)
        site.ready()
        with b.connect() as mesh:
            mesh.submit(hold_task(tmp_path, "once", needs={"node": "b"}, retries=0))
            started(tmp_path, "once")
        a.kill()
        wait_for(lambda: "lost the coordinator" in b.log, "b to miss a")
        b.process.terminate()
        wait_for(lambda: "waiting up to" in b.log or not b.alive, "the handover")
        release(tmp_path, "once")
        assert b.process.wait(30) == 0 and "no handover" not in b.log


@pytest.mark.skipif(not networks.available(), reason="network namespaces need root")
def test_a_minority_accepts_nothing_while_the_majority_goes_on(site, tmp_path):
    with networks.Network() as network, contextlib.ExitStack() as stack:
        # A subnet each, so that the nodes can find each other only through etcd.
        hosts = [(network.add(host, subnet), network.prefix(host)) for subnet, host in enumerate("abc", 1)]
        etcd = stack.enter_context(Etcd(tmp_path / "etcd", hosts=hosts))
        for host in "abc":
            stack.callback(network.add_agent(site, host, etcd.flag).kill)
        with network.inside("a"):
            lone = site.coordinator()
        other = next(agent for agent in site.agents.values() if agent is not lone)
        with network.inside(lone.name):
            minority = stack.enter_context(lone.connect())
        assert minority.submit(echo(1)).result(30).outputs == [1]

        network.unplug(lone.name)
        doomed = [minority.submit(hold_task(tmp_path, str(d), id=str(d), durable=d)) for d in (True, False)]
        wait_for(lambda: "no longer coordinating" in lone.log, "the lease to lapse")
        for task in doomed:
            with pytest.raises(TimeoutError):
                task.accepted(0.2)
        assert not list(tmp_path.glob("*.started"))
        with network.inside(lone.name), pytest.raises(edgesched.Unreachable, match="etcd is unreachable"):
            edgesched.connect(state_dir=lone.state_dir, timeout=2)
        with network.inside(other.name), other.connect() as majority:
            assert majority.task("echo-1").result(30).outputs == [1]
            assert majority.submit(echo(2)).result(30).outputs == [2]
            assert refusal(majority.task("True").result, 30).code == "not_found"

        network.mend(lone.name)
        for task in doomed:  # its client sends it again
            release(tmp_path, task.id)
            assert task.result(60).attempts == 1
        assert minority.status()["coordinator"] != lone.name


def test_a_mesh_moves_to_etcd_and_back_with_its_tasks_and_never_has_a_rival(site, tmp_path):
    def restart(name, *flags):
        token = site[name].token
        site[name].kill()
        return site.add(name, *flags, token=token)

    with Etcd(tmp_path / "etcd", 1) as etcd:
        site.start("a", "b")
        with site["a"].connect() as mesh:
            mesh.submit(echo(1)).result(30)
            assert mesh.submit(hold_task(tmp_path, "gate", id="gate", retries=9)).accepted(30)
            assert mesh.submit(echo(2, after=["gate"])).accepted(30)
        early = restart("b", etcd.flag)
        wait_for(lambda: "runs this mesh without etcd" in early.log, "b to hold back")
        assert etcd.list_keys() == []
        with restart("a", etcd.flag).connect() as mesh:
            wait_for(lambda: mesh.status()["ledger"] == ["(etcd)"], "the move")
            assert mesh.task("echo-1").result(30).outputs == [1]
            assert mesh.submit(echo(3, after=["gate"])).accepted(30)
        wait_for(lambda: any(key.endswith("/echo-2") for key in etcd.list_keys()), "the waiting task to move")

        stranger = site.add("c", f"--peer={site['a'].address}")
        assert stranger.process.wait(30) == 2
        assert "the same --etcd" in stranger.log and "coordinating" not in stranger.log

        site["a"].end(), site["b"].end()
        assert not any(key.endswith("/coordinator") for key in etcd.list_keys())  # the lease was given up
        left_out = restart("b")
        wait_for(lambda: "so it will not coordinate" in left_out.log, "b to hold back")
        left = site["a"].cli("leave-etcd", etcd.flag)
        assert "Moved 4 tasks" in left.stdout, left.stderr
        assert [key.rpartition("/")[2] for key in etcd.list_keys()] == ["format", "head"]
    restart("a")
    assert site.ready()["coordinator"] == "a"
    release(tmp_path, "gate")
    with site["b"].connect() as mesh:
        assert [mesh.task(f"echo-{n}").result(60).outputs for n in (1, 2, 3)] == [[1], [2], [3]]


def test_status_says_what_a_filling_etcd_needs_until_it_is_compacted(site, tmp_path):
    with Etcd(tmp_path / "etcd", 1, f"--quota-backend-bytes={8 << 20}") as etcd:
        site.add("a", etcd.flag)
        with site["a"].connect() as mesh:
            assert not warns(mesh, "quota")
            for _ in range(45):
                written = json.loads(etcd.ctl("put", "theirs", "x" * 100_000, "--write-out=json"))
            wait_for(lambda: warns(mesh, "--auto-compaction-retention"), "a warning")
            assert "of its quota of 8" in site["a"].cli("doctor", etcd.flag).stdout
            assert mesh.submit(echo(1)).result(30).outputs == [1]
            etcd.ctl("compact", "--physical", str(written["header"]["revision"]))
            wait_for(lambda: mesh.submit({"function": "pid"}).result(30) and not warns(mesh, "quota"))
