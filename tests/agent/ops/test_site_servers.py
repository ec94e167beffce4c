import asyncio
import codecs
import subprocess

import pytest

from edgesched_agent.config.sources import resolve
from edgesched_agent.ops.doctor import certificates, servers
from edgesched_agent.ops.doctor.context import gather_context
from tests.support.harness import wait_for
from tests.support.system import etcd, network
from tests.support.system.site_broker import SiteMosquitto, certify, free_port


def context(folder, **flags):
    given = {"state_dir": folder / "state", "bind": "127.0.0.1"} | flags
    return gather_context(resolve({key: str(value) for key, value in given.items() if value}, {}, None))


def told(findings):
    return [f"{one.level}: {one.message} / {one.fix}" for one in findings]


def test_the_site_s_broker(tmp_path):
    stranger = certify(tmp_path / "other")
    (tmp_path / "wrong").write_text("guess")
    with SiteMosquitto(tmp_path / "broker") as broker:
        good = {"broker": broker.url, "broker_ca": broker.ca, "broker_password_file": broker.password_file}
        for change, start, words in (
            ({}, "ok", "passes the agents' messages"),
            ({"broker_password_file": tmp_path / "wrong"}, "failure", "refused the login / Check the user"),
            ({"broker_ca": stranger / "ca.pem"}, "failure", "not trusted"),
            ({"mesh": "another"}, "failure", "edgesched service acl"),
            ({"broker": f"mqtts://agents@127.0.0.1:{free_port()}"}, "failure", "connection refused"),
        ):
            (line,) = told(asyncio.run(servers.check_broker(context(tmp_path, **good | change))))
            assert line.startswith(start) and words in line, line


@pytest.mark.skipif(not network.available(), reason="namespaces need root")
def test_bound_to_loopback_it_leaves_other_hosts_alone(tmp_path):
    async def check(far):
        return await servers.check_broker(far) + await servers.check_etcd(far)

    with network.Network() as net, net.inside("switch"):  # where a mistake could reach nothing
        lines = told(
            asyncio.run(check(context(tmp_path, broker="mqtt://10.77.1.9", etcd="http://10.77.1.9")))
        )
    assert len(lines) == 2 and all(line.startswith("warning: 10.77.1.9 was not contacted") for line in lines)


def test_etcd(tmp_path):
    tls = etcd.certificates(tmp_path / "tls")
    with etcd.Etcd(tmp_path / "etcd", 2, tls=tls) as cluster:
        good = {"etcd": cluster.urls[0], "etcd_ca": tls / "ca.pem"}
        good |= {"etcd_cert": tls / "node.pem", "etcd_key": tls / "node.key"}

        def check(**change):
            return told(asyncio.run(servers.check_etcd(context(tmp_path, **good | change))))

        def levels(**change):
            return [line.partition(":")[0] for line in check(**change)]

        urls = f"{cluster.urls[0]},https://127.0.0.1:{free_port()}"
        wait_for(lambda: levels() == ["ok", "warning"], "the member to serve")
        assert "has never been compacted" in check()[1]
        cluster.ctl("put", "any", "thing"), cluster.ctl("compact", "2")
        wait_for(lambda: levels(etcd=urls) == ["ok", "warning"], "one member of two to serve")
        assert levels() == ["ok"]
        assert "--etcd-cert" in check(etcd_cert=None, etcd_key=None)[0]
        assert "is not the key of" in check(etcd_key=tls / "server.key")[0]
        cluster.kill(1)
        assert levels() == ["failure"]


def test_certificates_and_keys(tmp_path):
    own, other = certify(tmp_path / "own"), certify(tmp_path / "other")
    cert, key = own / "cert.pem", own / "key.pem"

    def check(**change):
        files = {"tls_cert": cert, "tls_key": key} | change
        return [
            line for line in told(certificates.check_files(context(tmp_path, **files))) if line[:2] != "ok"
        ]

    cert.write_bytes(codecs.BOM_UTF8 + cert.read_bytes().replace(b"\n", b"\r\n"))
    assert check() == []
    assert "is not the key of" in check(tls_key=other / "key.pem")[0]
    assert "No such file" in check(tls_key=own / "missing")[0]
    assert "holds no PEM certificate" in check(tls_cert=key)[0]
    old = ["openssl", "req", "-x509", "-key", key, "-subj", "/CN=box", "-days", "2", "-out", own / "old.pem"]
    subprocess.run(["faketime", "2020-01-01 12:00", *old], check=True)
    assert "expired on 2020-01-0" in check(tls_cert=own / "old.pem")[0]
    key.chmod(0o644)
    assert check()[0].startswith("warning: every user may read --tls-key")
