import pytest
import uvloop

from edgesched_agent.config.settings import Settings
from edgesched_agent.storage.identity import settle_identity
from tests.support.commands import new_harness


@pytest.fixture(scope="session")
def identity(tmp_path_factory):
    return uvloop.run(settle_identity(Settings(state_dir=tmp_path_factory.mktemp("identity"), name="a")))


@pytest.fixture
def harness(tmp_path, identity, caplog):
    with new_harness(tmp_path, identity) as harness:
        yield harness
    assert not [record for record in caplog.get_records("call") if record.exc_info]
    assert not list(tmp_path.glob("*/commands/*"))
