"""Each part of a task is written only by the module or folder that owns it."""

import ast
import inspect
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import get_type_hints

import pytest

import edgesched_agent
import edgesched_coordinator
from edgesched_coordinator.tasks import attempts
from edgesched_coordinator.tasks.state import TaskState

ROOT = Path(edgesched_coordinator.__file__).parent
NOBODY = "nobody"
OWNERS = {
    **dict.fromkeys(
        ["service", "account", "submitted_at", "client_node", "key", "traits", "program"], NOBODY
    ),
    **dict.fromkeys(["spec", "bound"], "placement/binding.py"),
    "queue": "placement/",
    "ledger": "ledger/",
    **dict.fromkeys(["graph", "attempts"], "lifecycle/"),
    **dict.fromkeys(["phase", "report", "ended_at"], "tasks/transitions.py"),
}
CLUSTER_OWNERS = {"parked": "placement/", "running": "lifecycle/", "failed_on": "lifecycle/"}
PARTS = {
    name: kind.__struct_fields__
    for name, kind in get_type_hints(TaskState).items()
    if name != "spec" and OWNERS.get(name) != NOBODY and hasattr(kind, "__struct_fields__")
}
CONTAINER_WRITES = {
    "add",
    "append",
    "clear",
    "discard",
    "extend",
    "insert",
    "pop",
    "remove",
    "sort",
    "update",
}


def assigning_methods(module):
    return {
        function.name
        for function in ast.walk(ast.parse(inspect.getsource(module)))
        if isinstance(function, ast.FunctionDef)
        and any(isinstance(one, ast.Attribute) and type(one.ctx) is ast.Store for one in ast.walk(function))
    }


ATTEMPT_WRITES = assigning_methods(attempts)


def path_of(node, aliases):
    """`task.graph.earlier[0]` gives ["task", "graph", "earlier"]."""
    match node:
        case ast.Attribute():
            return [*path_of(node.value, aliases), node.attr]
        case ast.Subscript() | ast.NamedExpr():
            return path_of(node.value, aliases)
        case ast.Name():
            return aliases.get(node.id, [node.id])
    return ["?"]


def aliases_in(function):
    """The local names for attributes, as after `ours = task.attempts`."""
    aliases = {}
    for node in ast.walk(function):
        if isinstance(node, ast.Assign | ast.NamedExpr):
            target, value = node.targets[0] if isinstance(node, ast.Assign) else node.target, node.value
            unpacks = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
            for name, one in zip(target.elts, value.elts, strict=False) if unpacks else [(target, value)]:
                if isinstance(name, ast.Name) and isinstance(one, ast.Attribute):
                    aliases[name.id] = path_of(one, aliases)
    return aliases


def owner_of(path):
    """Of what this path leads into, if that is a task's. Types are not known, so names decide."""
    for holder, name in pairwise(path):
        if name in PARTS.get(holder, ()) or (holder == "attempts" and name in ATTEMPT_WRITES):
            return OWNERS[holder]
        if holder.lstrip("_") == "cluster" and name in CLUSTER_OWNERS:
            return CLUSTER_OWNERS[name]
    return OWNERS.get(path[-1]) if len(path) > 1 and path[-2] != "self" else None


def writes(source):
    """Each line that writes to a task, with the owner of what it writes."""
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        aliases = aliases_in(function)
        for node in ast.walk(function):
            match node:
                case ast.Attribute(ctx=ast.Store() | ast.Del()):
                    owner = owner_of(path_of(node, aliases))
                case ast.Subscript(ctx=ast.Store() | ast.Del()):
                    owner = owner_of([*path_of(node, aliases), "[]"])
                case ast.Call(ast.Attribute(attr=method)) if method in CONTAINER_WRITES | ATTEMPT_WRITES:
                    owner = owner_of(path_of(node.func, aliases))
                case _:
                    owner = None
            if owner:
                yield node.lineno, owner


def trespasses(name, source):
    return [f"{name}:{line} is for {owner}" for line, owner in writes(source) if not name.startswith(owner)]


def test_every_field_has_an_owner():
    assert {field.name for field in fields(TaskState)} == OWNERS.keys()
    assert PARTS.keys() == {"bound", "queue", "ledger", "graph", "attempts"}


def test_no_module_writes_what_it_does_not_own():
    above = [*ROOT.glob("node/**/*.py"), *Path(edgesched_agent.__file__).parent.rglob("*.py")]
    paths = (path for path in ROOT.rglob("*.py") if path not in above)
    sources = {str(path.relative_to(ROOT)): path.read_text() for path in paths}
    for path in above:  # these have other things with a `report`
        if "TaskState" in (source := path.read_text()):
            sources[str(path)] = source
    assert [one for name, source in sources.items() for one in trespasses(name, source)] == []
    assert {owner for source in sources.values() for _, owner in writes(source)} == {*OWNERS.values()} - {
        NOBODY
    }


@pytest.mark.parametrize(
    ("code", "owner"),
    [
        ("task.account = 'other'", NOBODY),
        ("attempt.task.phase = 'done'", "tasks/transitions.py"),
        ("task.spec, size = spec, 0", "placement/binding.py"),
        ("task.bound.blobs[ref] = held", "placement/binding.py"),
        ("task.queue = Queueing(order)", "placement/"),
        ("task.queue.share.turns += 1", "placement/"),
        ("other.ledger.told = True", "ledger/"),
        ("task.graph.earlier.append(other)", "lifecycle/"),
        ("task.attempts.merge(records)", "lifecycle/"),
        ("task.attempts.set_fate(1, fate)", "lifecycle/"),
        ("ours, size = task.attempts, 0; ours.dispatches = 1", "lifecycle/"),
        ("del self._cluster.running[task]", "lifecycle/"),
    ],
)
def test_a_write_from_elsewhere_is_caught(code, owner):
    source = f"def change():\n    {code}"
    assert trespasses("views/status.py", source) == [f"views/status.py:2 is for {owner}"]
    assert trespasses(owner, source) == []
