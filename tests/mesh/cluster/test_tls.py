"""TLS on the MQTT port and HTTP, and what revoking does to connections there."""

import http.client
import json
import shutil
import socket
import ssl
import subprocess

import pytest

from edgesched._security.token import parse_token
from edgesched_agent.config.tls import load_certificate
from edgesched_agent.mqtt.broker.rules import NODE_USER
from tests.support.harness import COMMAND, Site, clean_environment, wait_for
from tests.support.mesh import MqttService
from tests.support.system.site_broker import certify


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("tls")) as site:
        site.files = certify(site.folder / "files")
        flags = [f"--tls-cert={site.files}/cert.pem", f"--tls-key={site.files}/key.pem", "--http-port=0"]
        site.add("a", *flags)
        (site.node,) = site.ready()["nodes"]
        yield site


def https(site, ca):
    context = ssl.create_default_context(cafile=ca)
    return http.client.HTTPSConnection("127.0.0.1", site.node["http_port"], context=context, timeout=30)


def get(connection, login):
    connection.request("GET", "/v2", headers={"Authorization": f"Bearer {login['password']}"})
    reply = connection.getresponse()
    assert json.loads(reply.read())
    return reply.status


def test_both_ports_speak_tls_and_revoking_cuts_that_service_alone(secure):
    ca, a = secure.files / "ca.pem", secure["a"]
    leaky, sound = a.add_service("leaky"), a.add_service("sound")
    cut, kept = https(secure, ca), https(secure, ca)
    with MqttService(secure.node["mqtt_port"], leaky, ca=ca) as service:
        assert service.run({"function": "echo", "args": [{"data": 7}]})["state"] == "succeeded"
        assert get(cut, leaky) == get(kept, sound) == 200
        assert a.cli("service", "revoke", "leaky").returncode == 0
        service.await_event("disconnected")
    assert cut.sock.recv(1) == b""
    assert get(kept, sound) == 200 and get(kept, leaky) == 401
    cut.close()
    kept.close()


def test_the_node_advertises_through_its_own_mqtt_port(secure):
    token = parse_token(secure["a"].token)
    login = {"username": NODE_USER, "password": token.derive("broker").hex()}
    with MqttService(secure.node["mqtt_port"], login, ca=secure.files / "ca.pem") as node:
        node.subscribe("nodes/+")
        assert node.receive()[0] == "a"


@pytest.mark.parametrize("port", ["mqtt_port", "http_port"])
def test_plain_text_gets_no_answer(secure, port):
    with socket.create_connection(("127.0.0.1", secure.node[port]), 30) as plain:
        plain.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: box\r\n\r\n")
        assert plain.recv(64)[:1] in (b"", b"\x15")  # or an alert


def test_a_renewed_certificate_is_used_once_its_key_is_there_too(secure, tmp_path):
    def shakes_hands(ca):
        for port in ("mqtt_port", "http_port"):
            with socket.create_connection(("127.0.0.1", secure.node[port]), 30) as plain:
                ssl.create_default_context(cafile=ca).wrap_socket(plain, server_hostname="127.0.0.1").close()

    renewed = certify(tmp_path)
    shutil.copy(renewed / "cert.pem", secure.files)
    shakes_hands(secure.files / "ca.pem")
    with secure["a"].connect() as mesh:
        wait_for(lambda: any("earlier certificate stays" in text for text in mesh.status()["warnings"]))
    shutil.copy(renewed / "key.pem", secure.files)
    shakes_hands(shutil.copy(renewed / "ca.pem", secure.files))


def test_a_bad_file_is_named(tmp_path):
    certify(tmp_path)
    lock = ["openssl", "pkey", "-in", "key.pem", "-aes256", "-passout", "pass:secret", "-out", "locked.pem"]
    subprocess.run(lock, cwd=tmp_path, check=True)
    (tmp_path / "cut.pem").write_text((tmp_path / "cert.pem").read_text()[:200])
    for cert, key, cause in [
        ("none.pem", "key.pem", "none.pem: cannot read it"),
        ("key.pem", "cert.pem", "key.pem: it holds no certificate"),
        ("cert.pem", "cert.pem", "cert.pem: it holds no private key"),
        ("cert.pem", "ca.key", "ca.key is not the key of"),
        ("cert.pem", "locked.pem", "locked.pem: it is encrypted"),
        ("cut.pem", "key.pem", "damaged"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load_certificate(tmp_path / cert, tmp_path / key)
    argv = [*COMMAND, "agent", "--bind=127.0.0.1", "--state-dir=s", "--tls-cert=cert.pem", "--tls-key=ca.key"]
    options = {"cwd": tmp_path, "env": clean_environment(), "capture_output": True, "text": True}
    refused = subprocess.run(argv, check=False, timeout=60, **options)
    assert refused.returncode == 2 and "is not the key of" in refused.stderr
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(("ending", "encoding"), [("\r", "utf-8"), ("\r\n", "utf-16")])
def test_a_pair_loads_however_it_was_saved(tmp_path, ending, encoding):
    pair = certify(tmp_path) / "cert.pem", tmp_path / "key.pem"
    for path in pair:
        path.write_text("# Zürich\n" + path.read_text(), encoding, newline=ending)
    assert isinstance(load_certificate(*pair), ssl.SSLContext)
