"""What is accepted is not lost."""

import json
import signal

import numpy as np
import pytest

import edgesched
from tests.support import drills
from tests.support.harness import wait_for
from tests.support.mesh import MqttService, hold_task, refusal, release, started
from tests.support.system import network as networks


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_running_work_is_adopted_and_runs_once(site, tmp_path, number):
    site.start("a", "b", "c")
    login = site["a"].add_service("camera")
    with site["a"].connect() as mesh, MqttService(site.mqtt_port("b"), login) as service:
        earlier = service.run({"id": "earlier", "function": "pid"})
        long = mesh.submit(hold_task(tmp_path, "long", needs={"node": "c"}, retries=0))
        service.send("submit", hold_task(tmp_path, "brief", id="brief", needs={"node": "b"}, retries=0))
        big = mesh.submit({"function": "size", "args": [np.zeros(3 << 20, np.uint8)], "after": [long.id]})
        assert big.accepted(30) and service.receive()[1]["copies"] == 2
        started(tmp_path, "long"), started(tmp_path, "brief")

        site["a"].process.send_signal(number)
        release(tmp_path, "brief")  # it ends while there is no coordinator to tell
        service.await_event("ready")
        service.send("fetch", {"id": "earlier"})
        assert service.final()[1] == earlier
        service.send("fetch", {"id": "brief"})
        assert service.final()[1]["outputs"] == [{"dtype": "json", "data": "brief"}]
        assert mesh.explain(long.id)["task"]["state"] == "running"
        release(tmp_path, "long")
        assert long.result(30).attempts == 1 and big.result(60).outputs == [3 << 20]
        assert len(started(tmp_path, "long")) == len(started(tmp_path, "brief")) == 1
        assert refusal(mesh.task("never").result, 30).code == "not_found"


def test_a_lone_node_accepts_with_one_copy_and_a_task_that_is_not_durable_with_none(site):
    site.start("a")
    with MqttService(site.mqtt_port("a"), site["a"].add_service("camera")) as service:
        for durable, copies in ((True, 1), (False, 0)):
            service.send("submit", {"function": "pid", "durable": durable})
            assert service.receive()[1]["copies"] == copies
            assert service.final()[1]["state"] == "succeeded"


def test_a_failover_takes_new_tasks(site):
    assert len(drills.failover(site.start("a", "b"), signal.SIGKILL, trials=2)) == 2


def test_agents_dying_one_after_another_lose_no_task(site):
    figures = drills.churn(site.start(*"abcde"), tasks=800, every_s=2.5, per_s=100)
    assert figures["of the coordinator"] >= 1


def test_everything_outlives_a_power_cut(site, tmp_path):
    drills.blackout(site.start("a", "b", "c"), tmp_path, tasks=30)


@pytest.mark.skipif(not networks.available(), reason="network namespaces need root")
def test_a_split_heals_to_one_coordinator_and_one_result_for_each_id(site):
    with networks.Network() as network:
        drills.split(site, network, tasks=10)


def test_a_flooding_service_is_refused_and_another_is_served(site, tmp_path):
    site.start("a", "b")
    logins = [site["a"].add_service(name) for name in ("flood", "quiet")]
    with MqttService(site.mqtt_port("b"), logins[0]) as flood, site["a"].connect() as operator:
        nap = {"function": "nap", "args": [{"data": 0.2}], "durable": False, "priority": 9}
        for number in range(11_500):
            flood.send("submit", nap | {"id": str(number)})
        while (reply := flood.receive()[1])["state"] != "rejected":
            pass
        assert reply["error"] | {"message": ""} == {"code": "overloaded", "message": "", "retryable": True}
        with MqttService(site.mqtt_port("b"), logins[1]) as quiet:
            assert quiet.run({"function": "pid"})["state"] == "succeeded"
        status = operator.status()
        assert 9_000 < status["queue"]["waiting"] <= 10_000 and status["epoch"] == 1


def test_map_waits_at_the_bound_and_keeps_a_chain_in_order(site):
    site.start("a")
    with site["a"].connect() as mesh:
        tasks = (
            {"function": "echo", "args": [n], "durable": False, "after": [str(n - 1)], "id": str(n)}
            for n in range(10_300)
        )
        mesh.submit({"id": "-1", "function": "nap", "args": [3]})
        assert [r.outputs[0] for r in mesh.map(tasks, max_in_flight=20_000)] == list(range(10_300))


def test_a_node_whose_workers_keep_dying_is_set_aside(site):
    site.add("a", "--function=fragile=tests.support.user_code.functions:die")
    site.add("b", "--function=fragile=tests.support.user_code.functions:pid", "--label=second=choice")
    site.ready()
    with site["a"].connect() as mesh:
        task = {"function": "fragile", "avoid": {"second": "choice"}}
        results = [mesh.submit(task).result(60) for _ in range(5)]
        assert [(r.node, r.attempts) for r in results] == [("b", 2)] * 3 + [("b", 1)] * 2
        wait_for(lambda: any("a/cpu0 is set aside" in warning for warning in mesh.status()["warnings"]))

        doomed = mesh.submit(task | {"needs": {"node": "a"}})
        error = refusal(doomed.result, 60)
        assert (error.code, error.retryable, mesh.explain(doomed.id)["task"]["attempts"]) == (
            "crashed",
            False,
            3,
        )


def test_a_handle_with_large_arrays_waits_through_an_outage_and_closing_needs_no_mesh(site, tmp_path):
    site.start("a")
    with edgesched.connect(state_dir=site["a"].state_dir, timeout=2) as mesh:
        site["a"].kill()
        task = mesh.submit({"function": "echo", "args": [np.ones(2 << 20, np.uint8)]})
        with pytest.raises(edgesched.Unreachable):
            mesh.status()
        site["a"].start()
        assert task.result(60).outputs[0].sum() == 2 << 20
        assert mesh.submit(hold_task(tmp_path, "left")).accepted(30)
        site["a"].kill()


def test_tasks_that_come_faster_than_they_can_be_read_are_all_answered(site):
    site.start("a")
    argument = {"dtype": "int32", "data": [1.0] * 1_000_000}
    payload = json.dumps({"function": "size", "args": [argument], "durable": False})
    with MqttService(site.mqtt_port("a"), site["a"].add_service("flood")) as service:
        for _ in range(40):
            service.send("submit", payload)
        replies = [service.final()[1] for _ in range(40)]
    assert {reply.get("error", {}).get("code") for reply in replies} == {None, "overloaded"}


@pytest.mark.parametrize("size", [1, 2 << 20])
def test_closing_says_so_when_a_task_could_not_be_sent(site, size):
    site.start("a")
    mesh = edgesched.connect(state_dir=site["a"].state_dir, timeout=2)
    site["a"].kill()
    task = mesh.submit({"function": "size", "args": [bytes(size)]})
    with pytest.raises(edgesched.Unreachable, match="cannot reach"):
        mesh.close()
    with pytest.raises(edgesched.Unreachable, match="closed"):
        task.result(30)
