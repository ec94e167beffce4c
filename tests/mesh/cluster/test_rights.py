"""Rights that change while a service is connected."""

import http.client
import json
from contextlib import closing

import edgesched
from tests.support.mesh import MqttService, hold_task, refusal, release, started

COMMAND = {"kind": "command", "argv": ["true"]}


def test_allow_and_deny_hold_on_open_connections_and_lose_no_result(site, tmp_path):
    a = site.add("a", "--http-port=0")
    (node,) = site.ready()["nodes"]
    login = a.add_service("trainer")

    def change(*words):
        done = a.cli("service", *words, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["allow"]

    def is_limited_to_its_account():
        web.request("GET", "/page/overview", headers={"Authorization": f"Bearer {login['password']}"})
        return json.loads(web.getresponse().read())["account"] == "default"

    with (
        MqttService(node["mqtt_port"], login) as service,
        edgesched.connect(credential=login["credential"], peer=a.address) as mesh,
        closing(http.client.HTTPConnection("127.0.0.1", node["http_port"], timeout=30)) as web,
    ):
        service.send("submit", hold_task(tmp_path, "held", id="held"))
        started(tmp_path, "held")
        assert is_limited_to_its_account()
        assert change("allow", "trainer", "monitor,command") == ["command", "monitor"]
        assert not is_limited_to_its_account()
        release(tmp_path, "held")
        assert service.final()[0] == "held"
        assert service.run(COMMAND)["state"] == "succeeded"
        mesh.submit(COMMAND).result(60)
        assert change("deny", "trainer", "command", "monitor") == []
        assert service.run(COMMAND)["error"]["code"] == "forbidden"
        assert refusal(lambda: mesh.submit(COMMAND).result(60)).code == "forbidden"
        assert is_limited_to_its_account() and service.events.empty()
