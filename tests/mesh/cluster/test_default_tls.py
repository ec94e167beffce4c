"""The MQTT and HTTP ports with no flag, as real clients on another host find them."""

import http.client
import json
import select
import shlex
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import psutil
import pytest
from cryptography import x509
from paho.mqtt import client as mqtt
from paho.mqtt.properties import PacketTypes, Properties
from selenium.webdriver.common.by import By

from edgesched._security.public_authority import server_pem
from edgesched._security.token import parse_token
from edgesched_agent.config.tls import in_memory
from edgesched_agent.mqtt.broker.rules import NODE_USER
from tests.support.harness import COMMAND, ROOT, Site, clean_environment, wait_for
from tests.support.mesh import MqttService
from tests.support.rotation import cli, done
from tests.support.system import network as networks
from tests.support.system.browser import chromium, sign_in

pytestmark = pytest.mark.skipif(not networks.available(), reason="network namespaces need root")

ECHO = {"function": "echo", "args": [{"data": 7}]}
PUBLIC = "203.0.113.5"


@pytest.fixture(scope="module")
def lan(tmp_path_factory):
    """`a` coordinates, and is bound to one address. `b` has a public address too. Tests run on `client`."""
    with networks.Network() as network, Site(tmp_path_factory.mktemp("lan")) as site:
        site.network, site.hosts = network, {host: network.add(host) for host in ("a", "b", "client")}
        network.run("b", f"ip address add {PUBLIC}/32 dev eth0")
        network.run("client", f"ip route add {PUBLIC} dev eth0")
        site.add("a", "--http-port=0", prefix=network.prefix("a"), bind=site.hosts["a"])
        network.add_agent(site, "b", "--http-port=0", "--no-coordinate")
        with network.inside("client"):
            site.nodes = {node["name"]: node for node in site.ready()["nodes"]}
            site.ca = site.folder / "ca.pem"
            site.ca.write_text(site["a"].cli("ca").stdout)
            yield site


def run(*argv):
    return subprocess.run(list(map(str, argv)), capture_output=True, text=True, timeout=60, check=False)


def add_service(lan, *words):
    return done(lan["a"], "service", "add", *words)


def mqtt_service(lan, node, login, ca=None):
    return MqttService(lan.nodes[node]["mqtt_port"], login, ca=ca, host=lan.hosts[node])


def plain_http(lan):
    return closing(http.client.HTTPConnection(lan.hosts["b"], lan.nodes["b"]["http_port"], timeout=30))


def get(connection, path, login=None, **headers):
    connection.request(
        "GET", path, headers=headers | ({"Authorization": f"Bearer {login['password']}"} if login else {})
    )
    reply = connection.getresponse()
    return reply.status, reply.headers, reply.read().decode()


def warnings(lan):
    with lan["a"].connect() as mesh:
        return "\n".join(mesh.status()["warnings"])


def test_the_authority_is_the_same_on_each_node_and_with_only_a_credential(lan):
    environment = clean_environment(EDGESCHED_CREDENTIAL=add_service(lan, "remote")["credential"])
    printed = lan["a"].cli("ca", "--peer", lan["a"].address, env=environment)
    assert "edgesched.internal" in printed.stderr
    asked = printed.stdout
    assert asked == json.loads(lan["b"].cli("ca", "--json").stdout)["certificate"] == lan.ca.read_text()
    assert asked.startswith("-----BEGIN CERTIFICATE-----\n")


def test_paho_mosquitto_and_curl_trust_each_node(lan):
    login = add_service(lan, "secure")
    for name, node in lan.nodes.items():
        host, port = lan.hosts[name], node["http_port"]
        with mqtt_service(lan, name, login, lan.ca) as service:
            assert service.run(ECHO)["state"] == "succeeded"
            way = [
                "-h",
                host,
                "-p",
                node["mqtt_port"],
                "--cafile",
                lan.ca,
                "-u",
                "secure",
                "-P",
                login["password"],
            ]
            run(
                "mosquitto_pub",
                *way,
                "-q",
                1,
                "-t",
                "edgesched/v1/default/submit/secure",
                "-m",
                json.dumps(ECHO),
            ).check_returncode()
            assert service.final()[1]["state"] == "succeeded"
        curl = ["curl", "-sSf", "--noproxy", "*", "--cacert", lan.ca, "-u", f"secure:{login['password']}"]
        for known_as in (host, name, f"{name}.local", "edgesched.internal"):
            got = run(*curl, "--connect-to", f"::{host}:", f"https://{known_as}:{port}/v2")
            assert "edgesched" in got.stdout, got.stderr
        assert "cryptography" not in str(psutil.Process(lan[name].process.pid).memory_maps())


def test_mbedtls_trusts_a_node_whatever_its_clock_says(lan, tmp_path):
    source, client = ROOT / "tests/support/system/mbedtls_client.c", tmp_path / "client"
    run("cc", source, "-o", client, "-lmbedtls", "-lmbedx509", "-lmbedcrypto").check_returncode()
    argv = [client, lan.ca, lan.hosts["b"], lan.nodes["b"]["mqtt_port"]]
    for date in ("1970-01-01 00:00:05", "2099-01-01 00:00:00"):
        assert (shaken := run("faketime", date, *argv, "edgesched.internal")).returncode == 0, shaken.stdout
    assert run(*argv, "b").returncode == 0
    assert all("handshake" in run(*argv, other).stdout for other in ("a.local", "a"))


def test_mosquitto_and_paho_verify_a_node_by_its_own_names_alone(lan, tmp_path):
    login, port = add_service(lan, "named"), lan.nodes["b"]["mqtt_port"]
    own = ["b", "B", "b.local", socket.gethostname().partition(".")[0]]
    (hosts := tmp_path / "hosts").write_text(f"{lan.hosts['b']} {' '.join(own)} a b.example.com\n")
    with_hosts = ["unshare", "-m", "sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$@"', "-"]
    script = "import sys, paho.mqtt.client as m; c = m.Client(m.CallbackAPIVersion.VERSION2)"
    paho = [sys.executable, "-c", f"{script}; c.tls_set('{lan.ca}'); c.connect(sys.argv[1], {port})"]
    mosquitto = ["mosquitto_pub", "-p", port, "--cafile", lan.ca, "-u", "named", "-P", login["password"]]
    for client in (paho, [*mosquitto, "-n", "-t", "edgesched/v1/default/ack/named", "-h"]):
        names = (*own, "a", "b.example.com")
        assert [name for name in names if run(*with_hosts, *client, name).returncode == 0] == own


def test_a_new_address_verifies_and_a_public_one_does_by_name(lan):
    def shake_hands(address, name):
        with socket.create_connection((address, lan.nodes["b"]["http_port"]), 30) as plain:
            ssl.create_default_context(cafile=lan.ca).wrap_socket(plain, server_hostname=name).close()

    shake_hands(PUBLIC, "edgesched.internal")
    with pytest.raises(ssl.SSLCertVerificationError, match="IP address mismatch"):
        shake_hands(PUBLIC, PUBLIC)
    lan.network.run("b", "ip address add 10.77.1.99/24 dev eth0")
    shake_hands("10.77.1.99", "10.77.1.99")


def test_the_commands_that_service_add_prints_use_tls(lan, tmp_path):
    printed = cli(lan["a"], "service", "add", "reader").stdout.replace("\\\n", "")
    fetch, subscribe = (line.strip() for line in printed.splitlines() if line.startswith("  "))
    assert fetch == "edgesched ca > ca.pem"
    subprocess.run([*shlex.split(subscribe), "-E"], cwd=lan.folder, check=True, timeout=30)


def test_plain_logins_from_the_network_are_refused_with_the_fix_and_shown(lan):
    old, scraper = add_service(lan, "old-camera"), add_service(lan, "scraper", "--allow=monitor")
    node = {"username": NODE_USER, "password": parse_token(lan["a"].token).derive("broker").hex()}
    for login in (old, node, {"username": "\x1b[2J<b>stranger", "password": "x"}):
        with mqtt_service(lan, "b", login) as service:
            assert service.first_event == "Not authorized"

    def reason_in_mqtt_5(most_bytes):
        client, answers = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5), []
        client.username_pw_set("old-camera", old["password"])
        client.on_connect = lambda _, __, ___, code, properties: answers.append((code, properties))
        asked = Properties(PacketTypes.CONNECT)
        asked.MaximumPacketSize = most_bytes
        client.connect(lan.hosts["b"], lan.nodes["b"]["mqtt_port"], properties=asked)
        ((code, properties),) = wait_for(lambda: client.loop(0.1) and answers)
        assert code == "Not authorized"
        return getattr(properties, "ReasonString", "")

    assert "`edgesched ca`" in reason_in_mqtt_5(1000) and reason_in_mqtt_5(100) == ""
    with plain_http(lan) as web:
        for path in ("/v2", "/metrics", "/page/overview"):
            for login in (scraper, {"password": "wrong"}, None):
                status, headers, text = get(web, path, login)
                assert status == 403 and "WWW-Authenticate" not in headers
                assert "`edgesched ca`" in text and "plaintext" in text
        assert get(web, "/v2/health/live")[0] == 200
    wait_for(lambda: "scraper (HTTP from 10.77.1.3)" in warnings(lan))
    assert "old-camera (MQTT from 10.77.1.3)" in (shown := warnings(lan)) and "stranger" not in shown

    with lan.network.inside("b"), MqttService(lan.nodes["b"]["mqtt_port"], old) as service:
        assert service.run(ECHO)["state"] == "succeeded"
    cli(lan["a"], "service", "allow", "old-camera", "plaintext").check_returncode()
    wait_for(lambda: "old-camera" not in warnings(lan))


def test_plaintext_works_until_it_is_denied_and_comes_with_no_other_right(lan):
    login = add_service(lan, "lamp", "--allow=plaintext")
    for words in (("allow", "lamp", "command"), ("add", "both", "--allow=plaintext,source")):
        refused = cli(lan["a"], "service", *words)
        assert refused.returncode == 2 and "cannot have both plaintext and" in refused.stderr
    with mqtt_service(lan, "b", login | {"password": "wrong"}) as wrong:
        assert wrong.first_event == "Not authorized"
    with (
        mqtt_service(lan, "b", login) as plain,
        mqtt_service(lan, "b", login, lan.ca) as secure,
        plain_http(lan) as web,
    ):
        assert plain.run(ECHO)["state"] == secure.final()[1]["state"] == "succeeded"
        assert get(web, "/v2", login)[0] == 200
        cli(lan["a"], "service", "deny", "lamp", "plaintext").check_returncode()
        assert web.sock.recv(1) == b""
        plain.await_event("Not authorized")
        assert secure.run(ECHO)["state"] == "succeeded" and secure.events.empty()


def test_a_node_bound_to_one_address_still_advertises_through_its_mqtt_port(lan):
    login = {"username": NODE_USER, "password": parse_token(lan["a"].token).derive("broker").hex()}
    with mqtt_service(lan, "a", login, lan.ca) as node:
        node.subscribe("nodes/a")
        assert node.receive()[0] == "a"
    assert "a: refused" not in warnings(lan)


def test_a_password_goes_to_a_site_s_broker_without_tls_only_by_leave(lan, site):
    (secret := site.folder / "secret").write_text("open sesame")
    with socket.create_server((lan.hosts["client"], 0)) as broker:
        flags = [f"--broker=mqtt://agents@{lan.hosts['client']}:{broker.getsockname()[1]}"]
        flags.append(f"--broker-password-file={secret}")
        own = [f"--state-dir={site.folder / 'refused'}", "--bind=127.0.0.1", "--port=0"]
        refused = run(*COMMAND, "agent", *own, *flags)
        assert refused.returncode == 2 and "mqtts://" in refused.stderr
        assert not select.select([broker], [], [], 0)[0]
        site.add("alone", *flags, "--broker-plaintext")
        broker.settimeout(30)
        with broker.accept()[0] as agent:
            assert b"open sesame" in agent.recv(4096)


@contextmanager
def website(token, name, folder):
    """Its port. It has a certificate for that name, made with the authority's key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with in_memory(server_pem(token, [name])) as path:
        context.load_cert_chain(path)
    handler = lambda *connection: SimpleHTTPRequestHandler(*connection, directory=folder)  # noqa: E731
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def test_a_browser_is_led_to_https_and_trusts_the_authority_for_local_names_alone(lan, tmp_path):
    login, place = add_service(lan, "viewer"), f"{lan.hosts['b']}:{lan.nodes['b']['http_port']}"
    with plain_http(lan) as web:
        for path in ("/", "/page/index.html"):
            assert get(web, path)[1]["Location"] == f"https://{place}/"
        assert get(web, "/", Host="a/b@c")[0] == 400
        assert get(web, "/", Host="B.local:8000")[1]["Location"].lower() == "https://b.local:8000/"
        for unlisted in ("b", PUBLIC):
            status, _, text = get(web, "/", Host=f"{unlisted}:8000")
            assert status == 403 and "https://edgesched.internal:8000/" in text
    rules = [
        f"EXCLUDE {lan.hosts['b']}",
        *(f"MAP {name} 127.0.0.1" for name in ("example.com", "x.local", PUBLIC)),
    ]
    with chromium(tmp_path / "profile", lan.ca, rules) as browser:
        browser.get(f"http://{place}/")
        assert browser.current_url == f"https://{place}/"
        sign_in(browser, login["password"])
        wait_for(lambda: browser.find_element(By.ID, "viewer").text == "viewer")

        def visit(name):
            with website(parse_token(lan["a"].token), name, tmp_path) as port:
                browser.get(f"https://{name.value}:{port}/")
                return browser.page_source

        assert "Directory listing" in visit(x509.DNSName("x.local"))
        for name in (x509.DNSName("example.com"), x509.IPAddress(ip_address(PUBLIC))):
            assert "ERR_CERT_" in visit(name)
