"""A coordinator that has lost its records does not turn a good service away for good."""

import asyncio

import pytest

import edgesched
from edgesched._protocol.wire import Attach
from edgesched._security.credential import parse_credential
from edgesched._transport.dial import dial


def test_a_service_is_told_to_retry_until_a_node_that_knows_it_returns(site):
    a, b = site.start("a", "b").agents.values()
    credential = a.add_service("cam")["credential"]
    b.end(), a.kill()
    for name in ("records.json", "contact.json"):
        (a.state_dir / name).unlink()
    a.start()
    assert len(site.ready()["nodes"]) == 1

    async def story():
        link = await dial([a.address], parse_credential(credential).context(), Attach(None))
        with pytest.raises(edgesched.TaskError, match="yet to hear of the service 'cam'") as caught:
            await link.receive()
        link.close()
        assert caught.value.retryable
        b.start()
        async with edgesched.connect_async(credential=credential, peer=a.address, timeout=30) as mesh:
            assert len((await mesh.status())["nodes"]) == 2

    asyncio.run(story())
