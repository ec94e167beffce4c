import pytest
import uvloop

from edgesched_agent.identity import settle_identity
from edgesched_agent.settings import Settings
from tests.agent.commands.bench import new_bench


@pytest.fixture(scope="session")
def identity(tmp_path_factory):
    return uvloop.run(settle_identity(Settings(state_dir=tmp_path_factory.mktemp("identity"), name="a")))


@pytest.fixture
def bench(tmp_path, identity, caplog):
    with new_bench(tmp_path, identity) as bench:
        yield bench
    assert not [record for record in caplog.get_records("call") if record.exc_info]
    assert not list(tmp_path.glob("*/commands/*"))
