"""Agents on a Mosquitto that is not theirs, with TLS and the printed ACL."""

import json
import queue
import signal

import psutil
import pytest

from tests.support.harness import wait_for
from tests.support.mesh import MqttService, hold_task, release, scale_task, started
from tests.support.system import network
from tests.support.system.site_broker import SiteMosquitto, certify

ECHO = {"function": "echo", "args": [{"data": 7}]}


@pytest.fixture
def broker(tmp_path):
    with SiteMosquitto(tmp_path / "broker", "max_packet_size 100000") as broker:
        yield broker


def warned(mesh, text):
    return [warning for warning in mesh.status()["warnings"] if text in warning]


def watch_health(broker, login):
    """A service that asks again at each word of `health`; and a call for the next one, None if cleared."""
    service, seen = MqttService(broker.port, login, ca=broker.ca), queue.Queue()
    service.unfinished = []

    def on_health(client, _, message):
        seen.put(message.payload)
        for task_id in service.unfinished:
            service.send("fetch", {"id": task_id})

    service._client.message_callback_add("edgesched/v1/default/health", on_health)
    service.subscribe("health")
    return service, lambda: json.loads(seen.get(timeout=30) or "null")


def answered(service, task):
    """As a service must: it publishes until it has a reply."""
    wait_for(lambda: not service._messages.empty() or (service.send("submit", task) and False), "a reply")
    while (result := service.final()[1])["id"] != task["id"]:
        pass
    return result


def test_the_main_job_and_a_failover(site, broker, tmp_path):
    a = site.add("a", *broker.flags, "--trust-broker")
    site.add("b", *broker.flags, "--trust-broker")
    assert site.ready()["broker"] == broker.url
    assert a.cli("service", "acl").stdout == broker.acl.read_text()
    service, health = watch_health(broker, broker.admit(a, "camera", "--allow=source"))
    with service:
        assert health()["coordinator"] == "a"
        assert service.run(scale_task(id="first"))["outputs"][0]["data"] == [2.5, 5, 7.5, 10]

        service.send("submit", ECHO | {"id": "retained"}, retain=True)
        service.send("fetch", {"id": "retained"})
        assert service.receive()[1]["error"]["code"] == "not_found"

        wide = scale_task(id="wide")
        wide["args"][1]["shape"] = [50_000]
        assert "the broker takes" in service.run(wide)["error"]["message"]

        service.send("submit", hold_task(tmp_path, "held", id="held", needs={"node": "b"}))
        assert service.receive()[1]["copies"] == 2
        started(tmp_path, "held")
        a.kill()
        release(tmp_path, "held")
        wait_for(lambda: health() is None)
        service.unfinished.append("held")
        service.send("fetch", {"id": "held"})
        result = service.final()[1]
        assert (result["state"], result["attempts"]) == ("succeeded", 1)
        assert site["b"].end() == 0
        wait_for(lambda: health() is None)


def test_work_outlives_an_outage_and_status_names_each_cause(site, broker, tmp_path):
    a = site.add("a", *broker.flags)
    site.ready()
    login = broker.admit(a, "camera", "--allow=source,command")
    with a.connect() as mesh:
        with MqttService(broker.port, login, ca=broker.ca) as service:
            for code in (scale_task(), {"argv": ["true"]}):
                assert "--trust-broker" in service.run(code)["error"]["message"]
            service.send("submit", hold_task(tmp_path, "held", id="held"))
            started(tmp_path, "held")
        broker.stop()
        wait_for(lambda: warned(mesh, "connection refused"))
        release(tmp_path, "held")
        assert mesh.submit(ECHO).result(30).outputs == [7]
        assert a.add_service("late")["password"]

        rules, authority = broker.acl.read_text(), broker.ca.read_text()
        broker.ca.write_text((certify(tmp_path / "other") / "ca.pem").read_text())
        broker.password_file.write_text("guess")
        broker.acl.write_text(rules.replace("user agents", "user others"))
        broker.start()
        wait_for(lambda: warned(mesh, "certificate is not trusted"))
        broker.ca.write_text(authority)
        wait_for(lambda: warned(mesh, "refused the login"))
        broker.password_file.write_bytes("open sesame\r\n\r\n".encode("utf-8-sig"))
        wait_for(lambda: warned(mesh, "edgesched service acl"))
        broker.acl.write_text(rules)
        broker.restart()
        wait_for(lambda: not warned(mesh, "broker"))

        with MqttService(broker.port, login, ca=broker.ca) as service:
            assert answered(service, hold_task(tmp_path, "held", id="held"))["attempts"] == 1
            assert "Remove its user" in a.cli("service", "revoke", "camera").stderr
            service.send("submit", hold_task(tmp_path, "revoked")).wait_for_publish(30)
        mesh.submit(ECHO).result(30)
        queue = mesh.status()["queue"]
        assert (queue["succeeded"], queue["running"], queue["waiting"]) == (3, 0, 0)

    broker.process.send_signal(signal.SIGSTOP)
    assert a.add_service("later")["password"]
    assert a.end() == 0


@pytest.mark.skipif(not network.available(), reason="network namespaces need root")
def test_of_two_coordinators_on_one_broker_only_one_runs_a_task(site, tmp_path):
    with network.Network() as net:
        net.add("box")
        with net.inside("box"), SiteMosquitto(tmp_path / "broker") as broker:
            a, b = site.add("a", *broker.flags), site.add("b", *broker.flags)
            site.ready()
            login = broker.admit(a, "camera")
            with a.connect() as left, MqttService(broker.port, login, ca=broker.ca) as service:
                port_a, port_b = (agent.address.rpartition(":")[2] for agent in (a, b))
                # b's link and its calls to a; and a's calls to b. The client of a stays.
                net.drop(
                    "box", f"tcp dport {port_b}", f"tcp dport {port_a} tcp flags syn", *links_of(b, port_a)
                )
                wait_for(lambda: "served by 'b'" in a.log and "served by 'b'" in b.log)
                assert answered(service, ECHO | {"id": "once"})["node"] == "b"
                assert left.status()["queue"]["succeeded"] == 0
                net.mend("box")
            site.ready()
            with a.connect() as mesh:
                wait_for(lambda: not warned(mesh, "split"))
            with MqttService(broker.port, login, ca=broker.ca) as service:
                assert answered(service, ECHO | {"id": "healed"})["state"] == "succeeded"


def links_of(agent, port):
    connections = psutil.Process(agent.process.pid).net_connections("tcp4")
    return [f"tcp sport {one.laddr.port}" for one in connections if one.raddr and one.raddr.port == int(port)]


def test_a_node_without_the_broker_still_works_and_is_named(site, broker):
    a = site.add("a", *broker.flags)
    site.add("b")
    site.ready()
    with a.connect() as mesh:
        wait_for(lambda: warned(mesh, "is not that of b (none)"))
        assert mesh.submit(ECHO | {"needs": {"node": "b"}}).result(30).outputs == [7]
        site["b"].kill()
        wait_for(lambda: not warned(mesh, "broker"))
