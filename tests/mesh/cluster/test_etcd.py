"""What only a mesh on etcd does. test_back_ends.py has what it shares with the built-in back end."""

import contextlib
import json

import msgspec
import pytest

import edgesched
from edgesched._spec import limits
from edgesched_agent.cluster.etcd.chunked_values import ChunkedValues
from edgesched_agent.cluster.etcd.lease import MeshKeys, put
from tests.agent.cluster.test_etcd_ledger import on_keys, take
from tests.support.harness import wait_for
from tests.support.mesh import MqttService, hold_task, refusal, release, started
from tests.support.system import network as networks
from tests.support.system.etcd import Etcd, certificates

LARGE = "x" * 400_000


def echo(number, **more):
    return {"id": f"echo-{number}", "function": "echo", "args": [number]} | more


def warns(mesh, text):
    return any(text in warning for warning in mesh.status()["warnings"])


def store_format_1(etcd, prefix, outputs):
    """Each result is a row among the tasks, with its outputs in it."""
    rows, pack = {}, msgspec.msgpack.encode
    for task_id, value in outputs.items():
        output = ["json", [len(data := json.dumps(value).encode())], data, None, False, None, None]
        record = {"service_account": "default", "account": "default", "fingerprint": bytes(32), "attempts": 1}
        record["task"] = {"id": task_id, "kind": "function", "entry": "echo"}
        record["report"] = [task_id, "succeeded", "a", "a/cpu0", 1, [output]]
        rows[f"operator/{task_id}".encode()] = pack(
            ["operator", task_id, b"\3" + bytes(12), 0.0, pack(record)]
        )

    async def story(keys):
        lease = await take(keys := MeshKeys(keys.client, prefix.split("/")[2]))
        await ChunkedValues(lease, "tasks").write(rows)
        await lease.write([put(keys.format_key, b"1")])
        await lease.give_up()

    on_keys(etcd.urls, story)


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


def test_more_results_than_the_coordinator_remembers_outlast_it_and_keep_their_ids(site, tmp_path):
    count = limits.CACHED_RESULTS + 500
    with Etcd(tmp_path / "etcd", 1) as etcd:
        site.add("a", etcd.flag)
        site.ready()
        with site["a"].connect() as mesh:
            large = mesh.submit(echo("large", args=[LARGE])).result(30)
            for task in [mesh.submit(echo(number)) for number in range(count)]:
                task.result(120)
        with site["a"].connect() as mesh:
            assert mesh.task("echo-0").result(30).outputs == [0]
        assert not any("/echo-" in key for key in etcd.list_keys() if "/tasks/" in key)
        site["a"].kill()
        with site.add("b", etcd.flag).connect() as mesh:  # with an empty disk
            assert mesh.submit(echo("large", args=[LARGE])).result(60).outputs == large.outputs
            assert refusal(mesh.submit(echo(1, args=[2])).result, 30).code == "conflict"
            assert refusal(mesh.task("never").result, 30).code == "not_found"
            assert f"echo-{count - 1}" in site["b"].cli("tasks", "--json").stdout
            for number in range(0, count, 7):
                assert mesh.task(f"echo-{number}").result(30).outputs == [number]
        site["b"].kill()


def test_a_service_that_reads_nothing_is_refused_before_etcd_is_full_and_loses_nothing(site, tmp_path):
    text = {"dtype": "json", "data": LARGE}
    with Etcd(tmp_path / "etcd", 1, f"--quota-backend-bytes={32 << 20}") as etcd:
        site.add("a", etcd.flag)
        site.ready()
        with MqttService(site.mqtt_port("a"), site["a"].add_service("camera")) as service:
            for number in range(80):
                if (report := service.run(echo(number, args=[text])))["state"] != "succeeded":
                    break
        assert number > 10 and "room" in report["error"]["message"], report
        assert etcd.ctl("alarm", "list") == ""
        with site["a"].connect() as mesh:
            assert mesh.submit(echo("other")).result(30).outputs == ["other"]
            assert mesh.task("camera/echo-0").result(30).outputs == [LARGE]
        site["a"].kill()


def test_the_results_that_format_1_kept_among_the_tasks_are_stored_anew(site, tmp_path):
    with Etcd(tmp_path / "etcd", 1) as etcd:
        site.add("a", etcd.flag)
        site.ready()
        site["a"].end()
        prefix = next(key for key in etcd.list_keys() if key.endswith("/format")).removesuffix("format")
        store_format_1(etcd, prefix, {f"echo-{number}": number for number in range(600)} | {"large": LARGE})
        site["a"].start()
        wait_for(lambda: not etcd.list_keys(prefix + "tasks/operator/"), "the results to move")
        assert etcd.ctl("get", prefix + "format", "--print-value-only").strip() == "2"
        site["a"].end()
        site["a"].start()
        with site["a"].connect() as mesh:
            assert mesh.task("large").result(30).outputs == [LARGE]
            assert all(mesh.task(f"echo-{n}").result(30).outputs == [n] for n in range(600))
        site["a"].kill()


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
            mesh.submit(echo(4, args=[LARGE])).result(30)
            assert mesh.submit(hold_task(tmp_path, "gate", id="gate", retries=9)).accepted(30)
            assert mesh.submit(echo(2, after=["gate"])).accepted(30)
        early = restart("b", etcd.flag)
        wait_for(lambda: "runs this mesh without etcd" in early.log, "b to hold back")
        assert etcd.list_keys() == []
        with restart("a", etcd.flag).connect() as mesh:
            wait_for(lambda: mesh.status()["ledger"] == ["(etcd)"], "the move")
            assert mesh.task("echo-1").result(30).outputs == [1]
            assert mesh.task("echo-4").result(30).outputs == [LARGE]
            assert mesh.submit(echo(3, after=["gate"])).accepted(30)
        wait_for(lambda: any(key.endswith("/echo-2") for key in etcd.list_keys()), "the waiting task to move")
        wait_for(lambda: sum("/results/" in key for key in etcd.list_keys()) == 3, "the results to move")

        stranger = site.add("c", f"--peer={site['a'].address}")
        assert stranger.process.wait(30) == 2
        assert "the same --etcd" in stranger.log and "coordinating" not in stranger.log

        site["a"].end(), site["b"].end()
        assert not any(key.endswith("/coordinator") for key in etcd.list_keys())  # the lease was given up
        left_out = restart("b")
        wait_for(lambda: "so it will not coordinate" in left_out.log, "b to hold back")
        left = site["a"].cli("leave-etcd", etcd.flag)
        assert "Moved 5 tasks" in left.stdout, left.stderr
        assert [key.rpartition("/")[2] for key in etcd.list_keys()] == ["format", "head"]
    restart("a")
    assert site.ready()["coordinator"] == "a"
    release(tmp_path, "gate")
    with site["b"].connect() as mesh:
        assert [mesh.task(f"echo-{n}").result(60).outputs for n in (1, 2, 3)] == [[1], [2], [3]]
        assert mesh.task("echo-4").result(30).outputs == [LARGE]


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


@pytest.mark.parametrize("access", ["plain", "certificate ignored", "certificate demanded"])
def test_a_service_s_code_runs_only_if_etcd_would_refuse_it(site, tmp_path, access):
    tls = None if access == "plain" else certificates(tmp_path / "tls")
    with Etcd(tmp_path / "etcd", 1, tls=tls, login=access == "certificate demanded") as etcd:
        flags = [etcd.flag]
        if tls:
            flags += [f"--etcd-ca={tls}/ca.pem", f"--etcd-cert={tls}/node.pem", f"--etcd-key={tls}/node.key"]
        a = site.add("a", *flags)
        site.ready()
        login = a.add_service("trainer", "--allow=command")
        findings = json.loads(a.cli("doctor", "--json", "--bind=127.0.0.1", *flags).stdout)["findings"]
        advised = {one["check"] for one in findings if "--client-cert-auth" in (one["fix"] or "")}
        with (
            edgesched.connect(credential=login["credential"], peer=a.address) as service,
            a.connect() as mesh,
        ):
            command = service.submit({"argv": ["true"]})
            if access == "certificate demanded":
                assert command.result(30).node == "a" and not advised
            else:
                error = refusal(command.result, 30)
                assert error.code == "unplaceable" and "etcd takes clients" in error.message
                assert advised == {"confinement", "etcd"}
            assert service.submit(echo(1)).result(30).outputs == [1]
            assert mesh.submit({"argv": ["true"]}).result(30).node == "a"
        a.kill()
