import ast

import msgspec
import pytest

from edgesched._spec.kinds import KINDS
from edgesched._spec.task import Task
from tests.support.harness import ROOT

DRIVERS = ROOT / "agent/edgesched_agent/drivers"


def kinds_named(node):
    return {one.value for one in ast.walk(node) if isinstance(one, ast.Constant) and one.value in KINDS}


def mentions_kind(node):
    names = (getattr(one, "attr", None) or getattr(one, "id", "") for one in ast.walk(node))
    return any(name.rpartition("_")[2] == "kind" for name in names)


def kinds_asked_about(source):
    """Each kind that a comparison or a `match` tests for, or that keys a second table, with its line."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare) and mentions_kind(node):
            found = kinds_named(node)
        elif isinstance(node, ast.Match) and mentions_kind(node.subject):
            found = set().union(*(kinds_named(case.pattern) for case in node.cases))
        elif isinstance(node, ast.Dict):
            keys = {key.value for key in node.keys if isinstance(key, ast.Constant)}
            found = keys & KINDS.keys() if "opencl" in keys else set()
        else:
            continue
        yield from ((kind, node.lineno) for kind in sorted(found))


@pytest.mark.parametrize(
    "source",
    [
        'task.spec.kind == "opencl"',
        '"opencl" != kind',
        'task_kind in ("opencl", "other")',
        'match view.kind:\n    case "opencl": pass',
        'GUESS_MS = {"opencl": 600}',
    ],
)
def test_the_search_finds_each_way_of_asking(source):
    assert list(kinds_asked_about(source)) == [("opencl", 1)]


def test_only_the_table_and_a_kinds_own_folder_ask_which_kind_a_task_is():
    paths = [path for top in ("edgesched", "coordinator", "agent") for path in (ROOT / top).rglob("*.py")]
    paths.remove(ROOT / "edgesched/_spec/kinds.py")
    assert [
        f"{path.relative_to(ROOT)}:{line} asks for {kind}; use a trait"
        for path in paths
        for kind, line in kinds_asked_about(path.read_text())
        if not path.is_relative_to(DRIVERS / kind)
    ] == []


def test_each_row_has_a_folder_and_each_folder_a_row():
    assert {path.parent.name for path in DRIVERS.glob("*/driver.py")} == KINDS.keys()


def test_a_task_of_an_unknown_kind_does_not_decode():
    with pytest.raises(msgspec.ValidationError, match="kind"):
        msgspec.convert({"id": "t", "kind": "other", "entry": "f"}, Task)
