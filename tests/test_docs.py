"""What can be checked of every page without a mesh."""

import re
import shlex

import click
import pytest

from edgesched_agent.cli.root import _edgesched
from scripts import cli_reference
from tests.mesh.test_manual import blocks
from tests.support.harness import ROOT

PAGES = [str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])]


def anchors(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_every_example_names_real_commands_and_options():
    """Also those that a test cannot run, as they need a site's own files or servers."""
    text = "".join(block for page in PAGES for kind in ("sh", "console") for block in blocks(page, kind))
    lines = re.findall(r"(?:^|[$(] ?|sudo )edgesched ([^|>)\n]*)", text.replace("\\\n", " "), re.MULTILINE)
    assert len(lines) > 30
    for line in lines:
        command, words = _edgesched, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
            assert command, line
        command.make_parser(click.Context(command)).parse_args(words)


def test_the_built_command_line_page_has_each_command_s_help():
    page = cli_reference.on_page_markdown((ROOT / "docs/reference/cli.md").read_text())
    assert "### edgesched model deploy\n" in page and "--replicas N" in page


def test_the_pages_that_the_source_names_exist():
    packages = ("agent", "bitstreams", "coordinator", "edgesched")
    source = "".join(path.read_text() for package in packages for path in (ROOT / package).rglob("*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", source))
    assert named and named - set(PAGES) == set()


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/contributing.md"])
def test_the_paths_named_exist(page):
    paths = re.findall(
        r"`((?:agent|bitstreams|coordinator|edgesched|tests)/[\w./]*)`", (ROOT / page).read_text()
    )
    in_full = {path: re.sub(r"^(\w+)/", r"\1/edgesched_\1/", path) for path in paths}
    assert paths
    assert [
        path for path in paths if not (ROOT / path).exists() and not (ROOT / in_full[path]).exists()
    ] == []
