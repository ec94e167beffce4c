"""What a node does for its replicas, whatever the coordinator does."""

import asyncio

import numpy as np
import pytest

import edgesched
from edgesched._protocol.wire import Attach, Infer, Inference, Inferred, Ready, Routes
from edgesched._security.credential import parse_credential
from edgesched._spec.models import Tensor
from edgesched._transport.dial import dial
from tests.support import models

X = Tensor("x", "float32", (1, 4), np.ones(4, np.float32).tobytes())


def test_a_replica_outlives_its_coordinator_and_a_revoked_service_is_cut_off(site):
    a, b = site.add("a"), site.add("b")
    assert site.ready()["coordinator"] == "a"
    context = parse_credential(a.add_service("cam")["credential"]).context()
    with a.connect() as mesh:
        mesh.deploy("m", models.scaler(site.folder / "m.onnx", 1), needs={"node": "b"})

    async def replica_known_to(agent):
        link = await dial([agent.address], context, Attach(None))
        try:
            while not (isinstance(routes := await link.receive(), Routes) and routes.models[0].routes):
                pass
            return routes.models[0].routes[0].replica
        finally:
            link.close()

    async def story():
        replica = await replica_known_to(a)
        link = await dial([b.address], context, Inference(None))
        await link.expect(Ready)
        a.kill()
        link.send(Infer(1, replica, None, (X,)))
        assert (await link.expect(Inferred)).outputs[0].data == X.data
        assert site.ready()["coordinator"] == "b"
        assert await replica_known_to(b) == replica

        assert b.cli("service", "revoke", "cam").returncode == 0
        for cut in (link, await dial([b.address], context, Inference(None))):
            with pytest.raises(edgesched.TaskError, match="revoked"):
                await cut.receive()
            cut.close()

    asyncio.run(story())
