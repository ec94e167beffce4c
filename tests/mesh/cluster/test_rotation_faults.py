"""Rotations with nodes that are off, die halfway or are not who they say; with etcd and the site's broker."""

import asyncio
import shutil
import signal
from contextlib import closing

import pytest

from edgesched._protocol import wire
from edgesched._security.certificates import mint
from edgesched._security.rotation import origin_of
from edgesched._security.token import new_token, parse_token
from edgesched._transport.dial import connect, dial
from edgesched_agent.cli import rotation
from edgesched_agent.cli.commands import token as token_command
from edgesched_agent.config.exits import Failed
from tests.support.harness import wait_for
from tests.support.inference_drills import ReplicaFaults
from tests.support.mesh import MqttService, hold_task, release, started
from tests.support.rotation import ECHO, accepts, await_left_out, await_ready, cli, done, names, secrets_in
from tests.support.system.etcd import Etcd
from tests.support.system.site_broker import SiteMosquitto


async def offer(agent):
    """The command's first half. Its links stay open."""
    plan = await rotation._survey(agent.state_dir, None)
    plan.token = parse_token(plan.identity.token).successor(origin_of(plan.identity))
    await rotation._offer(plan, plan.token, False)
    return plan


def test_nodes_that_were_off_are_told_and_rejoin_with_their_data(site):
    site.start("a", "b", "c", "d")
    a, b, c, d = site.agents.values()
    old = a.token
    with a.connect() as mesh:
        ref = mesh.put(b"kept", node="c")
    c.kill()
    d.kill()
    assert done(a, "token", "--rotate", "--dry-run")["token"] is None
    assert a.token == old
    report = done(a, "token", "--rotate")
    assert (names(report), names(report, "left_out"), report["token"]) == (["a", "b"], ["c", "d"], b.token)
    assert "replaced without c, d" in " ".join(done(a, "status")["warnings"])
    assert "token --rejoin" in c.cli("doctor", "--bind=127.0.0.1").stdout

    c.start()
    await_left_out(c)
    refused = c.cli("run", "--", "true")
    assert refused.returncode and "token --rejoin" in refused.stderr
    assert "token --rejoin" in cli(c, "token", "--rotate").stderr
    assert not accepts(c, old)
    assert all("out of date" in cli(c, command).stderr for command in ("token", "ca"))
    assert "another mesh" in cli(c, "token", "--rejoin", input=new_token("default").text()).stderr
    done(c, "token", "--rejoin", input=f"\ufeff{a.token}\r\n")  # as Windows saves it
    site.add("d")  # with the new token
    b.kill()
    b.start()  # with the old one
    await_ready(a, "a", "b", "c", "d")
    with c.connect() as mesh:
        assert bytes(mesh.get(ref)) == b"kept"
        assert not [warning for warning in mesh.status()["warnings"] if "token" in warning]
    assert "older" in cli(c, "token", "--rejoin", input=old).stderr
    assert names(done(c, "token", "--rotate")) == ["a", "b", "c", "d"]


def test_another_key_under_a_known_name_gets_nothing(site):
    site.start("a", "b", "c")
    a, c = site["a"], site["c"]
    c.kill()
    shutil.rmtree(c.state_dir)
    c.start()
    site.ready()
    report = done(a, "token", "--rotate")
    assert (names(report), names(report, "left_out")) == (["a", "b"], ["c"])
    assert "first saw" in report["left_out"][0]["reason"]
    await_left_out(c)
    assert secrets_in(site.folder, a.token) == ["a/identity.json", "b/identity.json"]


def test_connections_that_the_old_token_opened_end_and_its_offers_go(site):
    a = site.start("a")["a"]
    old = parse_token(a.token)
    context = mint(old, "node", "node").context()
    planted = old.successor(mint(old, "node", "node").fingerprint).text()

    async def rotate_under_them():
        silent = await connect((a.address,), context)
        tunnel = await dial((a.address,), context, wire.Tunnel())
        await tunnel.expect(wire.Ready)
        offering = await dial((a.address,), context, wire.OfferToken(planted, ()))
        await offering.expect(wire.TokenStored)
        await rotation.rotate(a.state_dir, None, force=True, dry_run=False)
        await asyncio.wait_for(asyncio.gather(silent.closed, tunnel.closed, offering.closed), 10)

    asyncio.run(rotate_under_them())
    assert a.token != old.text()
    assert secrets_in(site.folder, planted) == []


def test_a_rotation_that_is_cut_short_ends_on_one_token(site):
    site.start("a", "b", "c")
    a, b, c = site.agents.values()
    old = a.token

    async def cut_short():
        with closing(await offer(b)), pytest.raises(Failed, match="another rotation"):
            await rotation.rotate(c.state_dir, None, force=False, dry_run=False)
        assert {a.token, b.token, c.token} == {old}
        with closing(await offer(b)) as plan:
            c.kill()
            plan.links["a"].send(wire.Ready())
            await plan.links["a"].expect(wire.Ready)
        return plan.token.text()

    new = asyncio.run(cut_short())
    wait_for(lambda: b.token == new, "b to see that a has switched")
    a.kill()
    c.start()
    await_ready(b, "b", "c")
    wait_for(lambda: c.token == new, "c to save the token")


def test_the_last_node_revokes_the_peer_that_it_names_and_again(site):
    a = site.start("a")["a"]
    b = site.add("b", f"--peer={a.address}")
    site.ready()
    assert "another node" in cli(b, "forget", "b", "--revoke").stderr
    assert "no node" in cli(b, "forget", "x", "--revoke").stderr
    assert "goes with --revoke" in cli(b, "forget", "a", "--force").stderr
    tokens = {b.token}
    with b.connect() as mesh:
        ref = mesh.put(b"only here", node="a", copies=1)
    foreseen = cli(b, "forget", "a", "--revoke", "--dry-run").stdout
    assert "would go to:\n  b at" in foreseen and ref in foreseen and {b.token} == tokens
    for lost in ([ref], []):
        report = done(b, "forget", "a", "--revoke")
        assert report["forgotten"] and [one["ref"] for one in report["lost"]["data"]] == lost
        tokens.add(b.token)
    assert len(tokens) == 3
    await_left_out(a)
    assert a.end() == 0
    with b.connect() as mesh:
        assert mesh.submit(ECHO).result(30).outputs == [7]
        assert mesh.status()["warnings"] == []


def test_a_node_is_revoked_though_there_is_no_coordinator(site, monkeypatch):
    monkeypatch.setattr(token_command, "_REFORM_S", 0)
    monkeypatch.setattr("edgesched_agent.cli.client._TIMEOUT_S", 0.5)
    a, b = site.add("a"), site.add("b", "--no-coordinate")
    site.ready()
    a.kill()
    revoked = cli(b, "forget", "a", "--revoke")
    assert revoked.returncode == 3 and "Revoked a; now `forget` it" in revoked.stdout
    assert "only a holds cannot be named" in revoked.stdout
    assert not accepts(b, a.token)


def test_two_sides_that_both_rotated_are_joined_again_with_all_their_work(site, monkeypatch):
    # As in a very large mesh, whose other nodes must not be kept waiting for a silent one.
    monkeypatch.setattr(rotation, "backlog_s", lambda _: 40.0)
    monkeypatch.setattr(rotation, "STALL_TIMEOUT_S", 1.0)
    site.start("a", "b")
    a, b = site.agents.values()
    for side, other in ((a, b), (b, a)):
        other.process.send_signal(signal.SIGSTOP)
        side.process.send_signal(signal.SIGCONT)
        assert names(done(side, "token", "--rotate")) == [side.name]
        with side.connect() as mesh:
            assert mesh.submit(ECHO | {"id": side.name}).result(30).outputs == [7]
    a.process.send_signal(signal.SIGCONT)
    await_ready(a, "a")
    assert "replaced without b" in a.cli("status").stdout
    done(b, "token", "--rejoin", input=a.token)
    with a.connect() as mesh:
        assert [mesh.task(name).result(30).outputs for name in "ab"] == [[7], [7]]


class Rotations(ReplicaFaults):
    def _faults(self):
        return {
            "rotate": lambda: done(self.site["b"], "token", "--rotate"),
            "revoke a replica's node": lambda: done(self.site["b"], "forget", "c", "--revoke"),
        }


def test_no_inference_request_fails(site):
    assert Rotations(site).run(deadline_ms=20_000, per_s=60, between=3).failures == []


def test_with_etcd_the_ledger_stays_and_old_tokens_cannot_take_the_lease(site, tmp_path):
    with Etcd(tmp_path / "etcd", 1) as etcd:
        a = site.add("a", etcd.flag)
        site.ready()
        b, c = site.add("b", etcd.flag), site.add("c", etcd.flag)
        site.ready()
        c.kill()
        with b.connect() as mesh:
            mesh.submit(hold_task(tmp_path, "held", id="held", needs={"node": "b"}))
            assert mesh.submit(ECHO | {"id": "queued", "after": ["held"]}).accepted(30)
        started(tmp_path, "held")
        assert "--etcd-cert" in cli(b, "forget", "a", "--revoke").stdout
        await_left_out(a)
        release(tmp_path, "held")
        with b.connect() as mesh:
            assert mesh.task("queued").result(30).outputs == [7]
        stored = etcd._ctl("get", "--prefix", "/edgesched/", "--write-out=fields").stdout
        assert "/token" in stored and b.token.rpartition(".")[2][:48] not in stored
        b.kill()
        c.start()  # with only etcd to tell it
        await_left_out(c)
        assert "coordinating" not in c.log
        done(c, "token", "--rejoin", input=b.token)
        with c.connect() as mesh:
            assert mesh.task("held").result(30).attempts == 1
        c.kill()


def test_with_the_site_s_broker_services_go_on_and_its_password_is_named(site, tmp_path):
    with SiteMosquitto(tmp_path / "broker") as broker:
        a = site.add("a", *broker.flags)
        site.ready()
        b = site.add("b", *broker.flags)
        site.ready()
        with MqttService(broker.port, broker.admit(a, "camera"), ca=broker.ca) as camera:
            assert "--broker-password-file" in cli(b, "forget", "a", "--revoke").stdout
            await_left_out(a)
            task = {"id": "one", "function": "echo", "args": [{"data": 7}]}
            wait_for(
                lambda: not camera._messages.empty() or (camera.send("submit", task) and False), "a reply"
            )
            assert camera.final()[1]["node"] == "b"
