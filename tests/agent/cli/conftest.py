import pytest

from tests.support.harness import Site


@pytest.fixture(scope="session")
def cli_site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("cli")) as site:
        site.add("a")
        site.add("b", "--label=note=[red]x\x1b[2J", "--device=npu:1")
        site.ready()
        yield site


@pytest.fixture
def agent(cli_site):
    return cli_site["a"]
