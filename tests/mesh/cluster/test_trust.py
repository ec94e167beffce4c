import asyncio

import msgspec
import numpy as np
import pytest

import edgesched
from edgesched._protocol.wire import Download, Hello, Locate, Located, PeerStatus, Tunnel
from edgesched._security.certificates import mint
from edgesched._security.credential import parse_credential
from edgesched._security.token import new_token
from edgesched._transport.dial import connect, dial
from tests.support.harness import Site, wait_for
from tests.support.mesh import refusal, scale_task


def as_service(trio, login):
    return edgesched.connect(credential=login["credential"], peer=trio["c"].address)


def test_a_credential_alone_finds_its_mesh_by_mdns(trio):
    with edgesched.connect(credential=trio["a"].add_service("finder")["credential"]) as mesh:
        assert mesh.submit({"function": "echo", "args": [1]}).result(60).outputs == [1]


def test_accounts_share_no_data_worker_or_task(trio):
    logins = [trio["a"].add_service(name, "--account", name) for name in ("red", "blue")]
    with as_service(trio, logins[0]) as red, as_service(trio, logins[1]) as blue:
        ref = red.put(np.arange(3), node="b")
        for error in (
            refusal(blue.get, ref),
            refusal(blue.delete, ref),
            refusal(blue.submit({"function": "echo", "args": [ref]}).result, 30),
        ):
            assert error.code == "not_found"
        task = {"id": "same", "function": "pid", "needs": {"node": "b"}}
        assert red.submit(task).result(60).outputs != blue.submit(task).result(60).outputs
        assert refusal(blue.task("red/same").result, 30).code == "not_found"
        assert refusal(blue.submit({"function": "pid", "account": "red"}).result, 30).code == "forbidden"
        assert refusal(blue.submit(scale_task()).result, 30).code == "forbidden"
        located = red._run(red._client.connection.call(Locate(str(ref)), Located))

    async def ask_as_blue(opening):
        link = await dial([trio["b"].address], parse_credential(logins[1]["credential"]).context(), opening)
        with pytest.raises(edgesched.TaskError) as caught:
            await link.receive()
        return caught.value.code

    assert asyncio.run(ask_as_blue(Download(located.holding.digest, located.holding.ref))) == "not_found"
    assert asyncio.run(ask_as_blue(PeerStatus("x", 0, True, (), 99))) == "forbidden"
    assert asyncio.run(ask_as_blue(Tunnel())) == "forbidden"


def test_a_revoked_credential_is_cut_off_for_good(trio):
    old = trio["a"].add_service("leaky")
    with as_service(trio, old) as mesh:
        assert trio["b"].cli("service", "revoke", "leaky").returncode == 0
        assert "revoked" in refusal(mesh.status).message
    new = trio["a"].add_service("leaky")
    assert "revoked" in refusal(as_service, trio, old).message
    with as_service(trio, new) as mesh:
        assert mesh.status()["mesh"] == "default"


def test_another_meshs_credential_is_told_why(trio):
    error = refusal(
        as_service, trio, {"credential": mint(new_token("default"), "service", "operator").text()}
    )
    assert error.code == "forbidden" and "another mesh" in error.message


def test_a_client_that_ignores_the_servers_certificate_still_gets_nothing(trio):
    async def intrude():
        context = mint(new_token("default"), "node", "node").context()
        context.load_verify_locations(
            cadata=parse_credential(trio["a"].add_service("ca")["credential"]).authority
        )
        await (await dial([trio["a"].address], context, PeerStatus("x", 0, True, (), 99))).receive()

    with pytest.raises(ConnectionError):
        asyncio.run(intrude())


def test_another_protocol_is_refused_with_both_versions(trio):
    async def call():
        link = await connect(
            [trio["a"].address], parse_credential(trio["a"].add_service("v")["credential"]).context()
        )
        link.send(Hello(99, "9.0.0", msgspec.Raw(b"\xc0")))
        await link.receive()

    with pytest.raises(edgesched.TaskError, match=rf"{edgesched.__version__} .*9\.0\.0.* upgrade a$"):
        asyncio.run(call())


def test_a_wrong_token_is_told_why(trio, site):
    stranger = site.add("d", f"--peer={trio['a'].address}", token=new_token("default").text())
    assert stranger.process.wait(30) == 2
    assert "token is wrong" in stranger.log
    assert len(trio.ready()["nodes"]) == 3


def test_two_meshes_on_one_network_ignore_each_other(trio, tmp_path):
    with Site(tmp_path) as other:
        other.start("x")
        wait_for(lambda: "ignoring another mesh named 'default'" in other["x"].log, "x to see the others")
        other.start("y")
        assert [node["name"] for node in other.ready()["nodes"]] == ["x", "y"]
        assert [node["name"] for node in trio.ready()["nodes"]] == ["a", "b", "c"]
