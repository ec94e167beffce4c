"""`token --rotate` and `forget --revoke` on a running mesh. test_rotation_faults.py has what can go wrong."""

import ssl
from contextlib import closing
from http.client import HTTPSConnection

import pytest

import edgesched
from edgesched._security.token import parse_token
from edgesched_agent.mqtt.broker.rules import NODE_USER
from tests.support.harness import wait_for
from tests.support.mesh import MqttService, hold_task, release, started
from tests.support.rotation import ECHO, accepts, await_left_out, done, names, secrets_in


def over_https(port, ca, login):
    """The status of a request that the node passes on to the coordinator."""
    context = ssl.create_default_context(cafile=ca)
    with closing(HTTPSConnection("127.0.0.1", port, timeout=30, context=context)) as web:
        web.request("GET", "/page/overview", headers={"Authorization": f"Bearer {login['password']}"})
        return web.getresponse().status


def test_a_coordinator_that_is_up_is_revoked_and_the_work_goes_on(site, tmp_path):
    site.start("a")
    a, b, c = site["a"], site.add("b", "--label=kept=yes", "--http-port=0"), site.add("c", "--label=kept=yes")
    old, login = a.token, done(a, "service", "add", "camera")
    port, web = next((n["mqtt_port"], n["http_port"]) for n in site.ready()["nodes"] if n["name"] == "b")
    old_ca, new_ca = tmp_path / "old.pem", tmp_path / "new.pem"
    old_ca.write_text(done(a, "ca")["certificate"])
    assert over_https(web, old_ca, login) == 200
    loop = f"echo >> {tmp_path}/gang$NODE_RANK; until [ -e {tmp_path}/held.go ]; do sleep 0.05; done"
    gang = {
        "kind": "command",
        "argv": ["sh", "-c", loop],
        "gang_size": 2,
        "needs": {"labels": {"kept": "yes"}, "cpus": 0.1},
    }
    with b.connect() as mesh:
        running = [
            mesh.submit(hold_task(tmp_path, "held", id="held", needs={"node": "c"})),
            mesh.submit(gang),
        ]
        queued = mesh.submit(ECHO | {"after": ["held"]})
        assert queued.accepted(30)
        first_run = started(tmp_path, "held")
        wait_for(lambda: (tmp_path / "gang0").exists() and (tmp_path / "gang1").exists(), "the gang")

        report = done(b, "forget", "a", "--revoke")
        assert (names(report), report["left_out"], report["need_credential"]) == (["b", "c"], [], ["camera"])
        assert old == a.token != b.token == c.token

        release(tmp_path, "held")
        assert [task.result(30).attempts for task in running] == [1, 1]
        assert queued.result(30).outputs == [7]
        assert started(tmp_path, "held") == first_run
        assert (tmp_path / "gang0").read_text() == (tmp_path / "gang1").read_text() == "\n"
        status = mesh.status()
        assert (names(status), status["warnings"]) == (["b", "c"], [])

    assert accepts(b, b.token)
    assert not any(accepts(node, old, role) for node in (b, c) for role in ("node", "service"))
    await_left_out(a)
    assert secrets_in(site.folder, b.token) == ["b/identity.json", "c/identity.json"]
    as_node = {"username": NODE_USER, "password": parse_token(old).derive("broker").hex()}
    assert report["need_certificate_of"] == ["b", "c"]
    new_ca.write_text(done(c, "ca")["certificate"])
    assert over_https(web, new_ca, login) == 200
    with pytest.raises(ssl.SSLCertVerificationError):
        over_https(web, old_ca, login)
    with MqttService(port, as_node) as revoked, MqttService(port, login, ca=new_ca) as camera:
        assert revoked.first_event != "ready"
        assert camera.run({"function": "echo", "args": [{"data": 7}]})["state"] == "succeeded"
    with pytest.raises(edgesched.TaskError, match="service credential"):
        edgesched.connect(credential=login["credential"], peer=b.address)
    renewed = done(b, "service", "credential", "camera")["credential"]
    with edgesched.connect(credential=renewed, peer=c.address) as service:
        assert service.submit(ECHO).result(30).outputs == [7]
