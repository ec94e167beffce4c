"""A command's result waits for its log to be copied, but not for long."""

import pytest

from edgesched._errors import STOPPED
from edgesched._protocol.commands import Exit
from edgesched._protocol.wire import Finished, LogCopied
from edgesched._spec.task import Timings
from edgesched_coordinator import events
from edgesched_coordinator.ledger.rows import read
from tests.support.scheduler import FakeMesh

KEY = ("operator", "t")


def running_on_b(**fields):
    mesh = FakeMesh()
    mesh.submit("t", argv=["train"], needs={"node": "b"}, **fields)
    return mesh, mesh.running["t"][1].attempt


def ended(attempt, failure=STOPPED):
    return Finished(attempt, (), failure, Timings(), exit=Exit(143 if failure else 0))


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize("code", ["cancelled", "deadline_missed"])
def test_a_result_is_given_once_the_node_reports(code, durable):
    mesh, attempt = running_on_b(deadline_ms=2000, durable=durable)
    mesh.cancel("t") if code == "cancelled" else mesh.wait(3)
    mesh.wait(10)
    assert mesh.handle(events.Watch(KEY)).value is None and not mesh.reports
    assert not durable or read(mesh.disks["c"][KEY]).report.error.code == code
    mesh.hear("b", ended(attempt))
    assert mesh.code("t") == code


def test_a_command_that_is_slow_to_end_is_waited_for_only_until_its_log_is_copied():
    mesh, attempt = running_on_b()
    mesh.cancel("t")
    mesh.hear("b", LogCopied(attempt))
    assert mesh.code("t") == "cancelled"


def test_a_node_that_leaves_or_stays_silent_is_not_waited_for():
    (left, _), (silent, _) = running_on_b(), running_on_b()
    left.cancel("t"), silent.cancel("t")
    left.leave("b"), silent.wait(15)
    assert left.code("t") == silent.code("t") == "cancelled"


def test_a_gang_s_success_waits_for_every_rank():
    mesh = FakeMesh("ab")
    mesh.submit("t", argv=["train"], gang_size=2)
    assign = mesh.running["t"][1]
    first, second = (member.node for member in assign.launch.members)
    mesh.hear(first, ended(assign.attempt, None))
    assert not mesh.reports
    mesh.hear(second, ended(assign.attempt, None))
    assert mesh.reports["t"].state == "succeeded"


def test_a_node_that_comes_meanwhile_has_the_result_before_it_is_given():
    mesh = FakeMesh("a")
    mesh.submit("t", argv=["train"])
    attempt = mesh.running["t"][1].attempt
    mesh.cancel("t")
    mesh.slow.add("b")
    mesh.join("b")
    mesh.hear("a", LogCopied(attempt))
    assert not mesh.reports
    mesh.sync("b")
    assert mesh.code("t") == "cancelled"
