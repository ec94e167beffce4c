import pytest

from edgesched._errors import TaskError
from edgesched._protocol.records import Service
from edgesched_coordinator.cluster.registry import Registry


def write(registry, value, writer="a"):
    registry.merge([registry.draft(value, writer)])
    return registry


def camera(*rights, serial="1"):
    return Service("camera", "default", rights, serial, "hash")


@pytest.mark.parametrize("right", ["source", "command", "monitor"])
def test_plaintext_is_held_with_no_other_right(right):
    for attempt in (
        lambda: Registry().check_new(camera(right, "plaintext")),
        lambda: write(Registry(), camera(right)).with_rights("camera", ["plaintext"], []),
        lambda: write(Registry(), camera("plaintext")).with_rights("camera", [right], []),
    ):
        with pytest.raises(TaskError, match=f"both plaintext and {right}"):
            attempt()


def test_changes_of_rights_across_a_split_do_not_undo_a_revocation():
    here, there = write(Registry(), camera()), write(Registry(), camera())
    write(here, here.revoked("camera"))
    for right in ("source", "command", "monitor"):
        write(there, there.with_rights("camera", [right], []), "b")
    there.merge(here.records())
    with pytest.raises(TaskError, match="was revoked"):
        there.with_rights("camera", ["source"], [])
    assert write(there, camera(serial="2")).authorise("camera", "2")
