import pytest

from tests.support.harness import Site


@pytest.fixture
def site(tmp_path):
    """No agents yet."""
    with Site(tmp_path / "site") as site:
        yield site


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    """Three agents, for tests that leave them running. `a` coordinates."""
    with Site(tmp_path_factory.mktemp("trio")) as site:
        site.add("a", "--label=zone=north")
        site.add("b", "--label=zone=south", "--device=tpu:2")
        site.add("c", "--label=zone=south", "--label=power=battery")
        assert site.ready()["coordinator"] == "a"
        yield site


@pytest.fixture
def mesh(trio):
    with trio["a"].connect() as mesh:
        yield mesh
